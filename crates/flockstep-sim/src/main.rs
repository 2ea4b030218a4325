//! A seeded simulator for the scheduler's and the devices' real state machines.
//!
//! A seed picks a [`Scenario`]: settings, a cluster and a list of faults. The [`World`] plays it in
//! simulated time, with real arithmetic on a tiny model, and the `oracle` holds all that happens to
//! the guarantees. The network, the communication actor, the store and the launcher are models.
//! Nothing else is an input, so a seed replays exactly.

mod oracle;
mod resident;
mod scenario;
mod share;
#[cfg(test)]
mod spares;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::Parser;
use flockstep_core::patch::Patches;
use oracle::{Reference, Violation};
use scenario::Scenario;
use world::{Outcome, World};

/// Runs the real state machines through seeded faults, and checks the guarantees.
#[derive(Parser)]
#[command(name = "cargo xtask sim")]
struct Options {
    /// Play this one seed, and print its faults and events
    #[arg(long, conflicts_with_all = ["seeds", "first"])]
    seed: Option<u64>,
    /// With --seed, print every message too
    #[arg(long, requires = "seed")]
    messages: bool,
    /// Play this many seeds
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    first: u64,
    /// Print the scheduler's microseconds for a step with this many workers
    #[arg(long, value_name = "WORKERS", value_parser = clap::value_parser!(u32).range(1..=4096))]
    time_scheduler: Option<u32>,
}

/// How much of a run is printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trace {
    Nothing,
    Events,
    Messages,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let result = if let Some(workers) = options.time_scheduler {
        let outcome = World::play(&Scenario::large(workers), None, Trace::Nothing);
        outcome
            .map(|outcome| println!("{}", outcome.scheduler_step.as_secs_f64() * 1e6))
            .map_err(|violation| violation.to_string())
    } else {
        let (seeds, trace) = match options.seed {
            Some(seed) => (
                seed..seed.saturating_add(1),
                if options.messages { Trace::Messages } else { Trace::Events },
            ),
            None => (options.first..options.first.saturating_add(options.seeds), Trace::Nothing),
        };
        let count = seeds.end - seeds.start;
        play_seeds(seeds, trace).map(|seen| {
            seen.iter().for_each(|(what, times)| println!("{times:>9} {what}"));
            println!("{count} seeds kept every guarantee");
        })
    };
    result
        .inspect_err(|violation| eprintln!("{violation}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Plays each seed, and counts the faults and events of each kind.
fn play_seeds(
    seeds: impl Iterator<Item = u64>,
    trace: Trace,
) -> Result<BTreeMap<String, u64>, String> {
    let mut seen = BTreeMap::new();
    for seed in seeds {
        let played =
            std::panic::catch_unwind(|| play(seed, trace)).unwrap_or(Err(Violation::Panicked));
        let outcome = played.map_err(|violation| {
            format!("seed {seed}: {violation}\nReplay it: cargo xtask sim --seed {seed}")
        })?;
        if outcome.seen.contains_key("Audited") && !outcome.seen.contains_key("Lie") {
            *seen.entry("audited history with no wrong device".into()).or_default() += 1;
        }
        outcome.seen.into_iter().for_each(|(what, times)| *seen.entry(what).or_default() += times);
    }
    Ok(seen)
}

fn play(seed: u64, trace: Trace) -> Result<Outcome, Violation> {
    let scenario = Scenario::from_seed(seed);
    if trace > Trace::Nothing {
        println!("{scenario:?}");
    }
    if scenario.has_windows() {
        return World::play(&scenario, None, trace);
    }
    // The faults decide at which steps patches land. A first playing finds those for the reference.
    let patches = match scenario.is_patched() {
        true => World::play(&scenario, None, trace)?.patches,
        false => Patches::default(),
    };
    let alone = World::play(&scenario.undisturbed(patches), None, Trace::Nothing)?;
    World::play(&scenario, Some(Reference::from_events(&alone.events)), trace)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use flockstep_core::config::{Interval, Length, Mode};
    use flockstep_core::window::{Contribution, Ledger};
    use flockstep_core::{Event, WorkerId};
    use scenario::Fault;

    use super::*;

    fn assert_reached(seeds: impl Iterator<Item = u64>, events: &[&str]) {
        let seen =
            play_seeds(seeds, Trace::Nothing).unwrap_or_else(|violation| panic!("{violation}"));
        for &event in events {
            assert!(seen.contains_key(event), "no seed reached {event}: {seen:?}");
        }
    }

    #[test]
    fn a_few_hundred_seeds_keep_every_guarantee_and_reach_every_recovery() {
        let events = [
            "TransferStarted",
            "LeaseTakenOver",
            "ReplicaDiverged",
            "MixedDevices",
            "CheckpointRestored",
            "CheckpointFailed",
            "ShareMoved",
            "SharesHeld",
            "WentBack",
            "Audited",
            "DeviceEvicted",
            "Rewound",
            "Patched",
            "WorkloadSwitched",
            "overdue save",
            "save that found a difference",
            "RunStopped",
            "Waiting",
            "eviction for silence",
            "eviction for a link",
            "eviction for hung compute",
            "pause for a joiner",
            "sum from a group",
            "trial that found a difference",
            "group that hung",
        ];
        assert_reached((0..600).step_by(2), &events);
    }

    #[test]
    fn a_worker_may_leave_while_too_few_are_there_to_restore_the_shares() {
        assert_reached([1700, 21986].into_iter(), &["Leave", "Waiting"]);
    }

    #[test]
    fn a_late_holder_is_heard_before_a_check_trusts_its_share() {
        assert_reached([16376].into_iter(), &["LeaseTakenOver", "WentBack"]);
    }

    #[test]
    fn so_do_the_modes_that_train_in_windows() {
        // Only a worker that lies could send an update from the future, or of the wrong shape.
        let events = [
            "Merged",
            "Gossiped",
            "barrier",
            "update dropped as duplicate",
            "update dropped as evicted",
            "update dropped as not_finite",
            "update dropped as too_late",
            "update dropped as too_stale",
            "StepSkipped",
            "end for a cursed micro-batch",
            "TransferStarted",
            "ReplicaDiverged",
            "CheckpointRestored",
            "Patched",
            "RunStopped",
            "eviction for a link",
        ];
        assert_reached((1..400).step_by(2), &events);
    }

    /// Four workers, with nothing to stop for until the end.
    fn four_workers(mode: Mode, window: u32, windows: u64) -> Scenario {
        let mut scenario = Scenario::large(4);
        let config = &mut scenario.config;
        (config.mode, config.windows.steps, config.micro_batches) = (mode, window, window);
        (config.length, config.min_workers) = (Length::Steps(windows), 1);
        config.checkpoint_every = Interval::Steps(u64::MAX);
        scenario
    }

    fn receipts(outcome: &Outcome) -> impl Iterator<Item = &Contribution> {
        outcome.events.iter().flat_map(|event| match event {
            Event::Merged { receipts, .. } => &receipts[..],
            _ => &[],
        })
    }

    #[test]
    fn in_gossip_nobody_waits_for_a_slow_workers_window() {
        let scenario = Scenario { straggler: 10, ..four_workers(Mode::Gossip, 50, 60) };
        let outcome = World::play(&scenario, None, Trace::Nothing).unwrap();
        let windows = |id| {
            receipts(&outcome).filter(move |by| by.worker == WorkerId(id) && by.window.is_some())
        };
        let [a, slow, b, c] = [0, 1, 2, 3].map(|id| windows(id).count());
        assert!(slow > 0 && a.min(b).min(c) >= 5 * slow, "{a} {slow} {b} {c}");
    }

    #[test]
    fn a_worker_that_hangs_is_not_waited_for_until_the_compute_timeout() {
        for mode in [Mode::Local, Mode::Async, Mode::Gossip] {
            let mut scenario = four_workers(mode, 5, 9);
            scenario.config.compute_timeout = Duration::from_mins(5);
            let stall = Fault::Stall(Duration::from_mins(4));
            scenario.faults = vec![(Duration::ZERO, stall)];
            for seed in 0..8 {
                let took =
                    World::play(&Scenario { seed, ..scenario.clone() }, None, Trace::Nothing)
                        .unwrap()
                        .seen["simulated seconds"];
                assert!(took < 15, "{mode}, seed {seed}: {took} s");
            }
        }
    }

    #[test]
    fn a_run_waits_at_the_ledgers_reach_and_then_goes_on() {
        let mut scenario = Scenario { straggler: 300, ..four_workers(Mode::Async, 4, 300) };
        scenario.config.windows.staleness = Some(1000);
        let outcome = World::play(&scenario, None, Trace::Nothing).unwrap();
        let is_slow = |by: &&Contribution| by.worker == WorkerId(1);
        let late = receipts(&outcome).find(is_slow).unwrap().window.unwrap();
        let before = receipts(&outcome).take_while(|by| !is_slow(by));
        assert_eq!(before.filter_map(|by| by.window).max(), Some(late + Ledger::REACH - 1));
        assert_eq!(receipts(&outcome).count(), 300);
    }

    #[test]
    fn a_donor_that_loses_every_window_still_heals_a_joiner() {
        let mut scenario = four_workers(Mode::Local, 2, 300);
        (scenario.config.windows.quorum, scenario.bulk) = (Some(1), Duration::from_millis(200));
        scenario.faults = vec![(Duration::ZERO, Fault::Join); 4];
        let outcome = World::play(&scenario, None, Trace::Nothing).unwrap();
        assert_eq!(outcome.seen["TransferStarted"], 4);
    }

    #[test]
    fn a_seed_replays_exactly() {
        for seed in [14, 15] {
            let [first, second] = [seed; 2].map(|seed| play(seed, Trace::Nothing).unwrap());
            assert_eq!(first.events, second.events);
        }
    }

    #[test]
    fn a_thousand_workers_give_the_digest_of_one() {
        let mut scenario = Scenario::large(1024);
        scenario.config.length = Length::Steps(2);
        let alone =
            World::play(&scenario.undisturbed(Patches::default()), None, Trace::Nothing).unwrap();
        World::play(&scenario, Some(Reference::from_events(&alone.events)), Trace::Nothing)
            .unwrap();
    }
}
