//! Workers that are broken, stuck, slow or wrong.

use flockstep::Event;
use flockstep::config::Shard;
use integration_tests::harness::{Cluster, Member, Signal, eventually};
use integration_tests::toy::{Point, Verdict};
use integration_tests::{all, next};

use crate::{assert_mentions, cluster, endless};

fn member_of(cluster: &mut Cluster, pid: u32) -> Member {
    cluster.journal.members().into_iter().find(|member| member.pid == pid).unwrap()
}

#[test]
fn code_that_fails_on_every_worker_ends_the_run_in_its_own_words_after_few_tries() {
    for (verdict, words) in [
        (Verdict::Fail, ["the toy was told to fail", "step 3"]),
        (Verdict::Panic, ["the toy was told to panic", "script.rs"]),
    ] {
        let mut cluster = cluster("");
        cluster.director.inject(verdict, |call| call.computes(3));
        assert_mentions(&cluster.run("--workers 2 --max-restarts 2").exits(1), &words);
        let tries = cluster.director.calls().iter().filter(|call| call.computes(3)).count();
        assert!((2..=2 + 2).contains(&tries), "{tries} tries");
        assert_eq!(all!(cluster, Event::StepCommitted { step, .. } => step).iter().max(), Some(&2));
        assert_eq!(cluster.pids(), [0; 0]);
    }
}

#[test]
fn a_panic_on_one_worker_ends_its_process_and_not_the_run() {
    let mut cluster = endless("");
    let run = cluster.run("--workers 2");
    let victim = cluster.journal.ready(2)[0];
    let is_update = |point: &Point| matches!(point, Point::Apply { .. });
    cluster
        .director
        .inject(Verdict::Panic, move |call| call.pid == victim.pid && is_update(&call.point));
    let reason =
        next!(cluster, Event::WorkerLeft { worker, reason } if worker == victim.id => reason);
    assert_mentions(&reason, &["the toy was told to panic"]);
    eventually("its process to end", || (!cluster.pids().contains(&victim.pid)).then_some(()));
    cluster.journal.ready(2);
    cluster.stop_and_verify(run);
}

#[test]
fn a_first_step_of_three_heartbeat_timeouts_costs_no_worker_its_place() {
    let mut cluster = cluster("--steps 1 --micro-batches 2");
    cluster.finish("--workers 2 --min-workers 2 --heartbeat-timeout 1s --set compute-ms=3000");
    assert_eq!(all!(cluster, Event::WorkerLeft { reason, .. } => reason), [""; 0]);
    cluster.assert_equals_reference();
}

#[test]
fn a_frozen_worker_is_evicted_and_healed_when_it_wakes() {
    let mut cluster = endless("--heartbeat-timeout 1s");
    let run = cluster.run("--workers 3");
    let victim = cluster.journal.ready(3)[0];
    cluster.journal.advance(2);
    cluster.signal(victim.pid, Signal::STOP);
    next!(cluster, Event::WorkerLeft { worker, .. } if worker == victim.id);
    cluster.journal.advance(3);

    cluster.signal(victim.pid, Signal::CONT);
    next!(cluster, Event::TransferStarted { worker, .. } if worker == victim.id);
    assert!(cluster.journal.ready(3).contains(&victim));
    cluster.stop_and_verify(run);
}

#[test]
fn a_worker_whose_compute_hangs_is_dropped_and_named() {
    let mut cluster = endless("--compute-timeout 1s");
    let run = cluster.run("--workers 2");
    cluster.journal.ready(2);
    let gate = cluster.director.gate_once(|call| call.micro_batch().is_some());
    let call = gate.reached();
    let (victim, (step, index)) = (member_of(&mut cluster, call.pid), call.micro_batch().unwrap());

    let reason =
        next!(cluster, Event::WorkerLeft { worker, reason } if worker == victim.id => reason);
    assert_mentions(
        &reason,
        &["--compute-timeout", &format!("micro-batch {index} of step {step}")],
    );
    eventually("its process to end", || (!cluster.pids().contains(&victim.pid)).then_some(()));
    cluster.journal.ready(2);
    cluster.stop_and_verify(run);
}

#[test]
fn a_late_workers_lease_is_taken_over_and_it_works_again_when_it_is_free() {
    // Beyond 64 steps the late worker needs a transfer. Before, it replays the gradients.
    for steps_missed in [2, 80] {
        let mut cluster = endless("");
        let run = cluster.run("--workers 3");
        cluster.journal.ready(3);
        let gate = cluster.director.gate_once(|call| call.micro_batch().is_some());
        let late = member_of(&mut cluster, gate.reached().pid);
        next!(cluster, Event::LeaseTakenOver { worker, .. } if worker == late.id);
        cluster.journal.advance(steps_missed);

        let again =
            cluster.director.gate_once(move |c| c.pid == late.pid && c.micro_batch().is_some());
        gate.open();
        again.reached();
        again.open();
        assert_eq!(all!(cluster, Event::WorkerLeft { reason, .. } => reason), [""; 0]);
        cluster.stop_and_verify(run);
    }
}

/// Corrupts `victim` at its next update, and waits until the replicas agree again. Returns the
/// worker that was found to differ, and whether a majority said so.
fn corrupt(cluster: &mut Cluster, victim: Member) -> (flockstep::WorkerId, bool) {
    let mut armed = true;
    cluster.director.inject(Verdict::Corrupt, move |call| {
        call.pid == victim.pid
            && matches!(call.point, Point::Apply { .. })
            && std::mem::take(&mut armed)
    });
    let found =
        next!(cluster, Event::ReplicaDiverged { worker, majority, .. } => (worker, majority));
    next!(cluster, Event::WorkerReady { worker, .. } if worker == found.0);
    found
}

#[test]
fn a_replica_that_differs_is_healed_from_the_majority_even_if_it_ranks_first() {
    let mut cluster = endless("--check-every 5");
    let run = cluster.run("--workers 5");
    let first = cluster.journal.ready(5)[0];
    assert_eq!(corrupt(&mut cluster, first), (first.id, true));
    cluster.stop_and_verify(run);
}

#[test]
fn with_no_majority_the_run_says_so_and_follows_the_lowest_rank() {
    let mut cluster = endless("--check-every 5");
    let run = cluster.run("--workers 2");
    let members = cluster.journal.ready(2);
    assert_eq!(corrupt(&mut cluster, members[1]), (members[1].id, false));
    cluster.stop_and_verify(run);

    // The rule cannot know who is right: here the sound replica takes on the other's fault.
    let mut cluster = endless("--check-every 5");
    let run = cluster.run("--workers 2");
    let members = cluster.journal.ready(2);
    assert_eq!(corrupt(&mut cluster, members[0]), (members[1].id, false));
    run.signal(Signal::TERM);
    assert_mentions(&run.exits(75), &["majority"]);
    let saved = cluster.checkpoint();
    let sound = cluster.reference().train_to(saved.head.step).snapshot();
    assert_ne!(saved.snapshot.model["unused"], sound.model["unused"]);
    assert_eq!(saved.snapshot.model["weight"], sound.model["weight"]);
}

#[test]
fn random_kills_joins_and_freezes_do_not_change_the_result() {
    for (seed, size, shard) in
        [(0, 10_000, Shard::None), (1, 16, Shard::None), (2, 10_000, Shard::Optimizer)]
    {
        let (faults, _) = integration_tests::chaos::run(crate::TOY.as_ref(), seed, 10, size, shard);
        assert!(faults.worker_kills + faults.scheduler_kills >= 10);
    }
}
