//! Tests of audits in shifts, which need a clock that no other program disturbs.

use std::time::Duration;

use flockstep_core::Event;
use flockstep_core::config::{Interval, Length};
use flockstep_core::patch::Patches;

use crate::Trace;
use crate::oracle::Reference;
use crate::scenario::{Fault, Scenario};
use crate::world::{Outcome, World};

/// Steps of four micro-batches. A seed that is a multiple of 3 would have a stream.
fn scenario(workers: u32, seed: u64) -> Scenario {
    let mut scenario = Scenario { seed, pace: Duration::from_secs(1), ..Scenario::large(workers) };
    let config = &mut scenario.config;
    (config.micro_batches, config.length, config.min_workers) = (4, Length::Steps(100), 1);
    (config.audit_every, config.checkpoint_every) =
        (Some(Interval::Steps(10)), Interval::Steps(1000));
    scenario
}

/// Requires the digest of one worker.
fn play(scenario: &Scenario) -> Outcome {
    let alone = World::play(&scenario.undisturbed(Patches::default()), None, Trace::Nothing);
    let reference = Reference::from_events(&alone.unwrap().events);
    World::play(scenario, Some(reference), Trace::Nothing)
        .unwrap_or_else(|violation| panic!("seed {}: {violation}", scenario.seed))
}

#[test]
fn with_two_spares_every_worker_is_audited_and_the_run_does_not_stop() {
    let cost = |workers| {
        let (audited, mut plain) = (play(&scenario(workers, 1)), scenario(workers, 1));
        plain.config.audits = false;
        assert!(audited.seen["Audited"] >= 10 * u64::from(workers));
        audited.seen["simulated seconds"] as f64 / play(&plain).seen["simulated seconds"] as f64
    };
    let [one, two] = [5, 6].map(cost);
    assert!(one > 1.09 && two < 1.04, "{one} with one spare, and {two} with two");
}

#[test]
fn workers_that_are_wrong_alike_do_not_vouch_for_each_other() {
    for seed in (1..90).step_by(3) {
        let faults = vec![(Duration::ZERO, Fault::Lie); 2];
        let outcome = play(&Scenario { faults, ..scenario(6, seed) });
        let is_late = |event: &Event| matches!(event, Event::DeviceEvicted { step: 20.., .. });
        assert!(outcome.seen.contains_key("DeviceEvicted") && !outcome.events.iter().any(is_late));
    }
}

#[test]
fn a_worker_that_dies_after_its_shift_has_its_work_undone() {
    for seed in (1..30).step_by(3) {
        let faults = vec![(Duration::ZERO, Fault::Lie)];
        let outcome = play(&Scenario { faults, liars_crash: true, ..scenario(6, seed) });
        assert_eq!(outcome.seen["DeviceEvicted"], 1);
    }
}
