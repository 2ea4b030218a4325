//! Burn's `gpt` as a user starts it, beside the same model in a plain loop and on Burn's `Learner`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Bar, Better, Options, Row};
use crate::{cuda, peers, shell};

pub(super) const METHOD: &str = "The step of `gpt`, in release, with one allocator on all sides. \
    A lone worker and the plain loop have one compute thread each, the same micro-batches and the \
    same features of Burn. `Learner` has two CPU devices and all cores, clips nothing, and runs its \
    optimizer in whichever of its two places is faster. The sides take 3 turns, by SIGSTOP, and a \
    round's figure is its median step. The bytes are the worker's metric `exported_bytes`.";

const ROUNDS: usize = 3;
pub(super) const BAR: Bar = Bar::AtMost(1.05);

/// Each round's figures, by the names that `burn.py` gives them.
pub(super) struct Rounds(Vec<BTreeMap<String, f64>>);

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (what, shape) in [("1 micro-batch of 12", "1 12"), ("2 micro-batches of 6", "2 6")] {
        let name = format!("gpt step, {what}, beside a plain loop");
        if options.wants(&name) {
            let rounds = Rounds::of(&build(&[])?, &format!("cpu {shape} ours plain"))?;
            rows.push(rounds.times(name, "ours", &["plain"], BAR));
        }
    }
    let name = "gpt step, 2 workers, beside Burn's Learner on 2 devices";
    if options.wants(name) {
        let rounds = Rounds::of(&build(&[])?, "cpu 2 6 two main sharded")?;
        let row = rounds.times(name, "two", &["main", "sharded"], Bar::AtMost(1.0));
        rows.push(row.against_rival(Better::Lower));
    }
    let name = "gpt on software Vulkan";
    if options.wants(name)
        && let Some((folder, _)) = find("wgpu", |gpu| gpu["auto"] == false)?
    {
        let rounds = Rounds::of(&folder, "wgpu 2 1 ours host plain")?;
        let beside = format!("{name}, 2 micro-batches of 1, beside a plain loop");
        rows.extend([rounds.times(beside, "ours", &["plain"], BAR), rounds.exported(name)]);
    }
    Ok(rows)
}

/// Builds the Burn programs with the GPU `backends`, and returns their folder.
pub(super) fn build(backends: &[&str]) -> Result<PathBuf> {
    let mut build = shell::cargo_for_burn("build", backends);
    if backends.contains(&"cuda") {
        cuda::with_llvm(&mut build)?;
    }
    shell::run(build.args(["--release", "--bins", "--examples"]))?;
    Ok(shell::target_dir().join("release"))
}

/// The programs for `backend`, and the name of its first device, if that `suits`.
pub(super) fn find(backend: &str, suits: fn(&Value) -> bool) -> Result<Option<(PathBuf, String)>> {
    let folder = build(&[backend])?;
    let listing = shell::output(Command::new(folder.join("gpt")).args(["devices", "--json"]))?;
    let listing: Value = serde_json::from_str(&listing)?;
    let mut devices = listing["devices"].as_array().into_iter().flatten();
    let first = devices.find(|found| found["device"] == format!("{backend}:0"));
    let name = first.filter(|gpu| suits(gpu)).and_then(|gpu| gpu["name"].as_str());
    if name.is_none() {
        eprintln!("SKIPPED: Burn on {backend}, which has no such device here: {listing}");
    }
    Ok(name.map(|name| (folder, name.into())))
}

impl Rounds {
    pub(super) fn of(folder: &Path, arguments: &str) -> Result<Self> {
        let round = |_| peers::measure("burn.py", folder.as_ref(), arguments);
        (0..ROUNDS).map(round).collect::<Result<_>>().map(Self)
    }

    /// The step of `ours` beside that of the fastest of the `peers`.
    pub(super) fn times(
        &self,
        name: impl Into<String>,
        ours: &str,
        peers: &[&str],
        bar: Bar,
    ) -> Row {
        let pair = |round: &BTreeMap<String, f64>| {
            let fastest = peers.iter().map(|&peer| round[peer]).fold(f64::INFINITY, f64::min);
            (1e3 * round[ours], 1e3 * fastest)
        };
        Row::of_rounds(name, self.0.iter().map(pair), "ms", bar)
    }

    pub(super) fn exported(&self, name: &str) -> Row {
        let name = format!("{name}, gradient bytes read back in a step, beside `--exchange host`");
        let [ours, host] = ["ours exported", "host exported"].map(|side| self.0[0][side]);
        Row::new(name, ours, host, "B", Bar::AtMost(0.0))
    }
}

/// The events of the run in `dir`, but for one that is still being written.
pub(super) fn events(dir: &Path) -> Result<Vec<Value>> {
    let journal = fs::read_to_string(dir.join("events.jsonl"))?;
    let whole = journal.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    Ok(whole.map(serde_json::from_str).collect::<Result<_, _>>()?)
}

/// When the run in `dir` committed each step.
pub(super) fn commit_times(dir: &Path) -> Result<Vec<f64>> {
    let commits = events(dir)?.into_iter().filter(|event| event["event"] == "step_committed");
    commits.map(|event| event["time"].as_f64().context("a commit has no time")).collect()
}
