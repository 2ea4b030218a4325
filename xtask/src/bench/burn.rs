//! What the runtime adds to a step: one worker of `gpt`, as a user starts it, beside the same model
//! in a plain Burn loop. Both have one compute thread, the same allocator and the same micro-batches.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Bar, Options, Row};
use crate::shell;

pub(super) const METHOD: &str = "One worker's step of `gpt`, from commit to commit, beside a \
    plain Burn loop with the same micro-batches and allocator. Each figure is the first decile \
    of all rounds' steps, 12 in each, as steps on a shared core come at two speeds that differ \
    by half.";

/// Short runs in turn, so that a drift in the machine's speed falls on both sides.
const ROUNDS: usize = 10;
const STEPS: usize = 16;
/// The steps at the start of each run that are left out, while allocators and caches fill.
const WARM_UP: usize = 4;

/// One device, and the programs that train on it.
pub(super) struct Contest<'a> {
    pub(super) device: &'a str,
    pub(super) binaries: PathBuf,
    pub(super) rounds: usize,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let cases = [
        ("gpt step, 1 micro-batch of 12, beside a plain loop", [1, 12]),
        ("gpt step, 2 micro-batches of 6, beside a plain loop", [2, 6]),
    ];
    let cases: Vec<_> = cases.into_iter().filter(|(name, _)| options.wants(name)).collect();
    if cases.is_empty() {
        return Ok(Vec::new());
    }
    let contest = Contest { device: "cpu", binaries: build(&[], true)?, rounds: ROUNDS };
    cases.into_iter().map(|(name, shape)| contest.row(name, shape, Bar::AtMost(1.05))).collect()
}

/// Builds the Burn programs with the GPU `backends`, and returns their folder.
pub(super) fn build(backends: &[&str], release: bool) -> Result<PathBuf> {
    let mut build = shell::cargo_for_burn("build", backends);
    shell::run(build.args(["--bins", "--examples"]).args(release.then_some("--release")))?;
    Ok(shell::target_dir().join(if release { "release" } else { "debug" }))
}

impl Contest<'_> {
    /// Our step and the plain loop's, for a `shape` of so many micro-batches of so many sequences.
    pub(super) fn row(&self, name: &str, shape: [usize; 2], bar: Bar) -> Result<Row> {
        // Times depend on the size of the alphabet, which is tiny Shakespeare's, and not on the words.
        let text = shell::target_dir().join("bench-burn.txt");
        fs::write(
            &text,
            Vec::from_iter((0..4000_u32).map(|i| b'0' + ((i + i * i / 97) % 65) as u8)),
        )?;
        let (mut ours, mut plain) = (Vec::new(), Vec::new());
        for _ in 0..self.rounds {
            plain.push(plain_steps(self, &text, shape)?);
            ours.push(our_steps(self, &text, shape)?);
        }
        let row = Row::new(name, quick_ms(ours.concat()), quick_ms(plain.concat()), "ms", bar);
        Ok(row.with_spread(ours.into_iter().map(quick_ms).zip(plain.into_iter().map(quick_ms))))
    }
}

/// The first decile of `seconds`. Where a core is shared with another tenant, steps come at two
/// speeds, and a median jumps between them by far more than is measured here.
fn quick_ms(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    1e3 * seconds[seconds.len() / 10]
}

/// The seconds of each warm step of the plain loop.
fn plain_steps(
    contest: &Contest<'_>,
    text: &Path,
    [micro_batches, size]: [usize; 2],
) -> Result<Vec<f64>> {
    let mut plain = Command::new(contest.binaries.join("examples/plain_loop"));
    let numbers = [STEPS, micro_batches, size].map(|n| n.to_string());
    let output = shell::output(plain.arg(contest.device).arg(text).args(numbers))?;
    Ok(output.lines().skip(WARM_UP).map(str::parse).collect::<Result<_, _>>()?)
}

/// The seconds from commit to commit of each warm step of a run.
fn our_steps(
    contest: &Contest<'_>,
    text: &Path,
    [micro_batches, size]: [usize; 2],
) -> Result<Vec<f64>> {
    let (dir, device) = (shell::target_dir().join("bench-burn"), contest.device);
    if dir.exists() {
        fs::remove_dir_all(&dir)?;
    }
    let flags = format!(
        "run --workers 1 --device {device} --steps {STEPS} --micro-batches {micro_batches} \
         --micro-batch-size {size} --set sample=0 --set"
    );
    let output = Command::new(contest.binaries.join("gpt"))
        .args(flags.split_whitespace())
        .args([format!("data={}", text.display()), format!("--run-dir={}", dir.display())])
        .stdin(Stdio::null())
        .output()?;
    ensure!(output.status.success(), "gpt failed: {}", String::from_utf8_lossy(&output.stderr));

    let commits = commit_times(&dir)?;
    ensure!(commits.len() == STEPS, "gpt committed {} steps of {STEPS}", commits.len());
    Ok(commits[WARM_UP - 1..].windows(2).map(|pair| pair[1] - pair[0]).collect())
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
