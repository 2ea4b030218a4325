//! What failures and stragglers cost. Compute is simulated by waiting, as cores are few.
//!
//! Our side is the `recovery` binary of `integration-tests`, and the peers' is
//! `xtask/peers/recovery.py`. Both print the times of commits and kills, and the same code here
//! turns those into the time lost.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Bar, Better, Options, Row, median};
use crate::{peers, servers, shell};

pub(super) const METHOD: &str = "Compute is simulated by waiting, and a step takes 300 ms. A \
    kill is a SIGKILL in the middle of a step. The time lost is the longest gap between commits \
    less the usual one. torchft's README sets a timeout of 5 s. The most lost is of 10 kills of \
    workers, 5 of the scheduler, or 8 of a leader whose lease is 2 s. The straggler's step has \
    21 micro-batches, and the checks are of a million weights.";

const STEP_MS: f64 = 300.0;
/// How often each side of a comparison is run. The sides take turns.
const ROUNDS: usize = 3;

/// The peers of one SIGKILL: the script's name for each, the row's, and the bar.
const PEERS: [(&str, &str, Bar); 3] = [
    ("torchrun", "worker kill: time lost, beside torchrun", Bar::AtMost(0.1)),
    (
        "torchft",
        "worker kill: time lost, beside torchft as its README sets it up",
        Bar::AtMost(0.1),
    ),
    (
        "torchft-impatient",
        "worker kill: time lost, beside torchft with a 400 ms join timeout",
        Bar::None,
    ),
];

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let ours = Ours(shell::build_release(&["integration-tests"])?.join("recovery"));
    let mut rows = Vec::new();
    for case in [beside_peers, worker_kills, scheduler_kills, failovers, straggler, checks, memory]
    {
        rows.extend(case(&ours, options)?);
    }
    Ok(rows)
}

struct Ours(PathBuf);

impl Ours {
    fn run<T: DeserializeOwned>(&self, scenario: &str) -> Result<T> {
        parse(Command::new(&self.0).args(scenario.split(' ')))
    }
}

fn parse<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let output = shell::output(command)?;
    serde_json::from_str(&output).with_context(|| format!("{command:?} printed {output}"))
}

/// A run with kills, in Unix seconds.
#[derive(Deserialize)]
struct Timeline {
    commits: Vec<f64>,
    kills: Vec<f64>,
}

impl Timeline {
    /// The milliseconds between the commits that came in `from..to` and the one before each.
    fn gaps(&self, from: f64, to: f64) -> impl Iterator<Item = f64> {
        let pairs = self.commits.windows(2).filter(move |pair| (from..to).contains(&pair[1]));
        pairs.map(|pair| 1e3 * (pair[1] - pair[0]))
    }

    /// For each kill, by how much every step until the next kill outlasted an undisturbed one.
    fn delays(&self) -> Vec<Vec<f64>> {
        let usual = median(self.gaps(0.0, self.kills.first().copied().unwrap_or(0.0)));
        let ends = self.kills.iter().skip(1).chain([&f64::INFINITY]);
        let delays = |(&kill, &end)| self.gaps(kill, end).map(|gap| gap - usual).collect();
        self.kills.iter().zip(ends).map(delays).collect()
    }

    /// The time lost to each kill: the longest gap between commits, less the usual one.
    fn lost(&self) -> impl Iterator<Item = f64> + use<> {
        self.delays().into_iter().map(|delays| delays.into_iter().fold(f64::NAN, f64::max))
    }
}

fn beside_peers(ours: &Ours, options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (peer, name, bar) in PEERS.into_iter().filter(|(_, name, _)| options.wants(name)) {
        let (mut our_losses, mut their_losses) = (Vec::new(), Vec::new());
        for victim in 0..ROUNDS {
            our_losses.extend(ours.run::<Timeline>("worker-kills 1")?.lost());
            let mut script = Command::new(peers::bin()?.join("python"));
            script.arg(peers::script("recovery.py")).args([peer, &victim.to_string()]);
            their_losses.extend(parse::<Timeline>(&mut script)?.lost());
        }
        let rounds = our_losses.into_iter().zip(their_losses);
        rows.push(Row::of_rounds(name, rounds, "ms", bar).against_rival(Better::Lower));
    }
    Ok(rows)
}

fn worker_kills(ours: &Ours, options: &Options) -> Result<Vec<Row>> {
    #[derive(Deserialize)]
    struct Run {
        #[serde(flatten)]
        timeline: Timeline,
        computed: f64,
        committed: f64,
    }

    let names @ [worst, total, committed] = [
        "a kill every 6 steps: most time lost to one, beside a step plus 100 ms",
        "a kill every 6 steps: all delay until it is replaced, beside a step",
        "a kill every 6 steps: micro-batches committed, beside computed",
    ];
    if !names.iter().any(|name| options.wants(name)) {
        return Ok(Vec::new());
    }
    let run: Run = ours.run("worker-kills 10")?;
    let most_lost = run.timeline.lost().fold(f64::NAN, f64::max);
    let all_delay = median(run.timeline.delays().iter().map(|delays| delays.iter().sum()));
    Ok(vec![
        Row::new(worst, most_lost, STEP_MS + 100.0, "ms", Bar::AtMost(1.0)),
        Row::new(total, all_delay, STEP_MS, "ms", Bar::None),
        Row::new(committed, run.committed, run.computed, "batches", Bar::AtLeast(0.9)),
    ])
}

fn failovers(ours: &Ours, options: &Options) -> Result<Vec<Row>> {
    const LEASE: u32 = 2;
    let name = "leader kill under etcd: most time lost to one, beside the lease and a second";
    if !options.wants(name) {
        return Ok(Vec::new());
    }
    let Some(server) = servers::ETCD.program()? else {
        eprintln!("SKIPPED: {name}. To measure it, {}", servers::ETCD.how_to_get_it());
        return Ok(Vec::new());
    };
    let mut command = Command::new(&ours.0);
    command.env(servers::ETCD.variable, server).args(["failovers", "8", &LEASE.to_string()]);
    let most_lost = parse::<Timeline>(&mut command)?.lost().fold(f64::NAN, f64::max);
    Ok(vec![Row::new(name, most_lost, 1e3 * f64::from(LEASE + 1), "ms", Bar::AtMost(1.0))])
}

fn scheduler_kills(ours: &Ours, options: &Options) -> Result<Vec<Row>> {
    let name = "scheduler kill: most time lost to one, beside a second";
    if !options.wants(name) {
        return Ok(Vec::new());
    }
    let most_lost = ours.run::<Timeline>("scheduler-kills 5")?.lost().fold(f64::NAN, f64::max);
    Ok(vec![Row::new(name, most_lost, 1e3, "ms", Bar::AtMost(1.0))])
}

/// With equal shares, a step ends when the slow worker has done a third of it. So does a step of
/// three workers that are all slow, which is what is measured.
fn straggler(ours: &Ours, options: &Options) -> Result<Vec<Row>> {
    #[derive(Deserialize)]
    struct Run {
        steps_per_second: f64,
    }

    let name = "straggler: one of three 3x slower, beside equal shares";
    if !options.wants(name) {
        return Ok(Vec::new());
    }
    let speed = |paces| ours.run::<Run>(paces).map(|run| run.steps_per_second);
    let rounds = (0..ROUNDS).map(|_| Ok((speed("paces 10 10 30")?, speed("paces 30 30 30")?)));
    let rounds: Vec<_> = rounds.collect::<Result<_>>()?;
    Ok(vec![Row::of_rounds(name, rounds, "steps/s", Bar::AtLeast(2.1))])
}

fn checks(ours: &Ours, options: &Options) -> Result<Vec<Row>> {
    #[derive(Deserialize)]
    struct Run {
        checking: f64,
        seconds: f64,
    }

    let name = "replica checks: their time, beside the run's";
    if !options.wants(name) {
        return Ok(Vec::new());
    }
    let Run { checking, seconds } = ours.run("checks 3")?;
    Ok(vec![Row::new(name, checking, seconds, "s", Bar::AtMost(0.01))])
}

fn memory(ours: &Ours, options: &Options) -> Result<Vec<Row>> {
    #[derive(Deserialize)]
    struct Run {
        early: [f64; 3],
        late: [f64; 3],
    }

    let names = ["launcher", "scheduler", "3 workers"]
        .map(|process| format!("memory: {process} at step 100,000, beside step 10,000"));
    if !names.iter().any(|name| options.wants(name)) {
        return Ok(Vec::new());
    }
    let Run { early, late } = ours.run("memory 100000")?;
    let row =
        |(i, name): (usize, String)| Row::new(name, late[i], early[i], "MiB", Bar::AtMost(1.1));
    Ok(names.into_iter().enumerate().map(row).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_lost_is_the_longest_gap_after_each_kill_less_the_usual_one() {
        let commits = vec![1.0, 2.0, 3.0, 6.0, 7.5, 8.5, 10.0];
        let timeline = Timeline { commits, kills: vec![3.5, 9.0] };
        assert_eq!(timeline.delays(), [vec![2000.0, 500.0, 0.0], vec![500.0]]);
        assert!(timeline.lost().eq([2000.0, 500.0]));
    }
}
