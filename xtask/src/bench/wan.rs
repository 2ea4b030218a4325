//! DiLoCo over slow links: `gpt` with its default recipe, on two workers that talk over TCP.
//!
//! Bytes and losses come from whole runs, beside `sync` on unlimited links. The bytes are all that
//! crosses the loopback interface meanwhile, so nothing else should use it. Throughput comes from
//! short runs in turn, so that a drift in the machine's speed falls on both sides.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Bar, Options, Row, burn};
use crate::shell;

pub(super) const METHOD: &str = "Burn's `gpt` on tiny Shakespeare, with its default 2,000 steps, \
    on 2 workers over TCP. DiLoCo has `--window 50 --compression int8 --bandwidth-limit 20Mbit`, \
    and `sync` has the same tokens. Bytes are the loopback device's over the whole run, control \
    traffic included. Throughput is that of 3 windows.";

const TEXT_BYTES: u64 = 1_115_394;
const CLUSTER: &str = "run --workers 2 --min-workers 2 --transport tcp --set sample=0";
const LIMIT: &str = "--bandwidth-limit 20Mbit";
const DILOCO: &str = "--mode diloco --window 50 --compression int8";
const VARIANTS: [(&str, &str); 2] = [("diloco", ""), ("diloco with overlap", "--overlap")];
const MEASURES: [&str; 3] =
    ["throughput, beside unlimited links", "bytes, beside sync", "validation loss, beside sync"];
/// How often each side of a throughput is run, and the commits of one run, of which the first only
/// starts the clock.
const ROUNDS: usize = 2;
const COMMITS: usize = 4;

struct Gpt<'a> {
    options: &'a Options,
    binary: PathBuf,
    dir: PathBuf,
}

/// What a whole run came to.
#[derive(Clone, Copy)]
struct Outcome {
    megabytes: f64,
    tokens: f64,
    loss: f64,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let names = |variant| MEASURES.map(|measure| format!("{variant}, {measure}"));
    if !VARIANTS.iter().flat_map(|variant| names(variant.0)).any(|name| options.wants(&name)) {
        return Ok(Vec::new());
    }
    if let Some(text) = &options.text {
        let bytes = fs::metadata(text).with_context(|| format!("--text {}", text.display()))?.len();
        ensure!(bytes == TEXT_BYTES, "--text has {bytes} bytes, and tiny Shakespeare {TEXT_BYTES}");
    }
    let binary = burn::build(&[])?.join("gpt");
    let gpt = Gpt { options, binary, dir: shell::target_dir().join("bench-wan") };

    let (mut rows, mut sync) = (Vec::new(), None);
    for (variant, flags) in VARIANTS {
        let [throughput, bytes, loss] = names(variant);
        let (free, limited) = (format!("{DILOCO} {flags}"), format!("{DILOCO} {flags} {LIMIT}"));
        if options.wants(&throughput) {
            let round = |_| Ok((gpt.throughput(&limited)?, gpt.throughput(&free)?));
            let rounds: Vec<_> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
            rows.push(Row::of_rounds(throughput, rounds, "token/s", Bar::AtLeast(0.9)));
        }
        if options.wants(&bytes) || options.wants(&loss) {
            let (ours, peer) = (gpt.finish(&limited)?, sync.map_or_else(|| gpt.finish(""), Ok)?);
            sync = Some(peer);
            ensure!(ours.tokens == peer.tokens, "{} and {} tokens", ours.tokens, peer.tokens);
            rows.push(Row::new(bytes, ours.megabytes, peer.megabytes, "MB", Bar::AtMost(0.01)));
            rows.push(Row::new(loss, ours.loss, peer.loss, "nats", Bar::AtMost(1.05)));
        }
    }
    Ok(rows)
}

impl Gpt<'_> {
    /// The command for a new run.
    fn command(&self, flags: &str) -> Result<Command> {
        if self.dir.exists() {
            fs::remove_dir_all(&self.dir)?;
        }
        let mut command = Command::new(&self.binary);
        command.args(CLUSTER.split_whitespace()).args(flags.split_whitespace());
        command.args(self.options.text.iter().map(|text| format!("--set=data={}", text.display())));
        command.arg("--run-dir").arg(&self.dir).stdin(Stdio::null()).stdout(Stdio::null());
        Ok(command)
    }

    /// The time and the tokens of each commit so far.
    fn commits(&self) -> Vec<(f64, f64)> {
        let events = burn::events(&self.dir).unwrap_or_default().into_iter();
        let commits = events.filter(|event| event["event"] == "step_committed");
        commits.filter_map(|event| event["time"].as_f64().zip(event["count"].as_f64())).collect()
    }

    /// The tokens a second of a run's first commits.
    fn throughput(&self, flags: &str) -> Result<f64> {
        let mut child = self.command(flags)?.spawn()?;
        while self.commits().len() < COMMITS {
            if let Some(status) = child.try_wait()? {
                bail!("gpt {flags} ended early, with {status}");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        // Its scheduler and its workers die with it.
        child.kill()?;
        child.wait()?;
        let commits = &self.commits()[..COMMITS];
        let tokens: f64 = commits[1..].iter().map(|commit| commit.1).sum();
        Ok(tokens / (commits[COMMITS - 1].0 - commits[0].0))
    }

    fn finish(&self, flags: &str) -> Result<Outcome> {
        let before = loopback_bytes()?;
        shell::run(&mut self.command(flags)?)?;
        let megabytes = (loopback_bytes()? - before) as f64 / 1e6;
        let summary: Value = serde_json::from_slice(&fs::read(self.dir.join("summary.json"))?)?;
        let loss = summary["evaluation"]["loss"].as_f64().context("gpt has no validation loss")?;
        Ok(Outcome { megabytes, tokens: self.commits().iter().map(|commit| commit.1).sum(), loss })
    }
}

/// All that the loopback interface has carried, with its headers.
fn loopback_bytes() -> Result<u64> {
    let table = fs::read_to_string("/proc/net/dev")?;
    let counters = table.lines().find_map(|line| line.trim_start().strip_prefix("lo:"));
    let received = counters.and_then(|counters| counters.split_whitespace().next());
    Ok(received.context("/proc/net/dev lists no loopback interface")?.parse()?)
}
