//! Audits, and what follows from a mismatch.

use flockstep::{Event, WorkerId};
use integration_tests::harness::{Cluster, Process, Signal};
use integration_tests::toy::{Call, Verdict};
use integration_tests::{all, next};

use crate::{assert_ends_undisturbed, assert_mentions, cluster};

const THREE: &str = "--workers 3 --min-workers 2";

/// Starts a run in which one worker is wrong in each `nth` micro-batch from step 50 on.
fn with_a_liar(cluster: &mut Cluster, more: &str, workers: usize, nth: u32) -> (Process, WorkerId) {
    let gate = cluster.director.gate(|call| call.computes(40));
    let run = cluster.run(&format!("{more} --set compute-ms=0.5"));
    let liar = cluster.journal.ready(workers).remove(1);
    let mut count = 0;
    cluster.director.inject(Verdict::Flip(20), move |call: &Call| {
        let is_due = call.pid == liar.pid && call.micro_batch().is_some_and(|(step, _)| step >= 50);
        count += u32::from(is_due);
        is_due && count % nth == 0
    });
    gate.open();
    (run, liar.id)
}

#[test]
fn a_device_that_flips_a_bit_is_named_kept_out_and_undone_with_default_settings() {
    let mut cluster = cluster("--steps 100 --set gpus=3");
    let (run, liar) = with_a_liar(&mut cluster, "--device auto", 3, 1);
    let device =
        next!(cluster, Event::DeviceEvicted { worker, device, .. } if worker == liar => device);
    assert_mentions(&run.exits(0), &[&device, "computes wrong numbers"]);
    let mut undisturbed = crate::cluster("--steps 100 --set gpus=3");
    assert_eq!(cluster.summary().digest, undisturbed.finish("--device cuda:0").digest);

    let (gpu, _) = device.split_once(' ').unwrap();
    let again = format!("--device {gpu}");
    assert_mentions(&cluster.run(&again).exits(2), &[&device, "--allow-change evicted-device"]);
    cluster.finish(&format!("{again} --allow-change evicted-device"));
}

#[test]
fn the_run_goes_back_to_before_the_last_good_audit_and_keeps_a_checkpoint_for_that() {
    let mut cluster =
        cluster("--steps 100 --checkpoint-every 4 --keep-checkpoints 1 --audit-every 30");
    let (run, liar) = with_a_liar(&mut cluster, THREE, 3, 1);
    run.exits(0);
    let evicted = all!(cluster, Event::DeviceEvicted { step, worker, sound_until, .. } => (step, worker, sound_until));
    assert_eq!(evicted, [(61, liar, 30)]);
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [28]);
    assert_mentions(&cluster.start("checkpoint list run").exits(0), &["abandoned-0000000056-1"]);
    assert_ends_undisturbed(&cluster);
}

#[test]
fn a_device_that_is_wrong_once_in_ten_is_undone_though_it_has_passed_audits() {
    let mut cluster = cluster("--steps 500 --checkpoint-every 10 --audit-every 3");
    let (run, liar) = with_a_liar(&mut cluster, THREE, 3, 10);
    run.exits(0);
    let evicted = all!(cluster, Event::DeviceEvicted { step, worker, .. } => (worker, step));
    assert!(matches!(evicted[..], [(worker, _)] if worker == liar), "{evicted:?}");
    println!("found at step {}", evicted[0].1);
    assert_ends_undisturbed(&cluster);
}

#[test]
fn a_run_with_spares_finds_a_wrong_device_and_undoes_its_work() {
    for nth in [1, 10] {
        let mut cluster =
            cluster("--steps 500 --micro-batches 2 --checkpoint-every 10 --audit-every 3");
        let (run, liar) = with_a_liar(&mut cluster, "--workers 4 --min-workers 3", 4, nth);
        run.exits(0);
        let evicted = all!(cluster, Event::DeviceEvicted { step, worker, .. } => (worker, step));
        // A fault that comes every tenth time may keep in step with the shifts, until the last audit.
        let is_in_time = |step| step < 499 || nth > 1;
        assert!(
            matches!(evicted[..], [(it, step)] if it == liar && is_in_time(step)),
            "{evicted:?}"
        );
        assert_ends_undisturbed(&cluster);
    }
}

#[test]
fn the_audit_before_the_last_step_that_trains_finds_such_a_device_with_default_settings() {
    let skipping = || {
        let mut cluster = cluster("--steps 100");
        cluster.finish("");
        cluster.start("rewind run --to 0 --skip 99..100").exits(0);
        cluster.journal.skip_to_end();
        cluster
    };
    let mut cluster = skipping();
    with_a_liar(&mut cluster, THREE, 3, 10).0.exits(0);
    assert_eq!(all!(cluster, Event::DeviceEvicted { worker, .. } => worker).len(), 1);
    assert_eq!(cluster.summary().digest, skipping().finish("").digest);
}

#[test]
fn two_workers_that_differ_are_both_named_and_the_resume_is_right() {
    let mut cluster = cluster("--steps 100 --checkpoint-every 10 --audit-every 20");
    let (run, _) = with_a_liar(&mut cluster, "--workers 2", 2, 1);
    assert_mentions(&run.exits(2), &["worker 0 (cpu on", "worker 1 (cpu on", "no third worker"]);
    assert!(all!(cluster, Event::DeviceEvicted { worker, .. } => worker).is_empty());
    cluster.finish("");
    assert_ends_undisturbed(&cluster);
}

#[test]
fn joiners_with_stale_data_are_turned_away_before_their_work_counts() {
    let mut cluster = cluster("--steps 1000000 --set compute-ms=1");
    let run = cluster.run("--workers 1");
    cluster.journal.advance(3);
    let stale = [(); 2].map(|()| cluster.worker("--set stale=0.001"));
    (0..2).for_each(|_| next!(cluster, Event::WorkerReady { .. }));
    let _another = cluster.worker("");
    for worker in stale {
        assert_mentions(&worker.exits(2), &["computes wrong numbers"]);
    }
    cluster.stop_and_verify(run);
    assert!(all!(cluster, Event::WentBack { step, .. } => step).is_empty());
}

#[test]
fn an_impure_workload_is_said_to_be_so_and_no_device_is_accused() {
    let mut cluster = cluster("--steps 20");
    let mut computed = std::collections::BTreeSet::new();
    cluster.director.inject(Verdict::Flip(3), move |call| {
        call.micro_batch().is_some_and(|it| !computed.insert((call.pid, it)) || computed.len() == 1)
    });
    assert!(!cluster.finish("--workers 3 --min-workers 3").reproducible);
    let reasons = all!(cluster, Event::Unaudited { reason } => reason);
    assert!(matches!(&reasons[..], [reason] if reason.contains("impure")), "{reasons:?}");
    assert!(all!(cluster, Event::DeviceEvicted { worker, .. } => worker).is_empty());
}

#[test]
fn no_new_scheduler_follows_a_worker_that_has_the_wrong_steps() {
    let mut cluster =
        cluster("--steps 100 --checkpoint-every 10 --audit-every 20 --heartbeat-timeout 2s");
    let (run, _) = with_a_liar(&mut cluster, "--workers 4", 4, 1);
    let gate = cluster.director.gate(|call| call.computes(58));
    gate.reached();
    let sleeper = cluster.journal.members().remove(3).pid;
    cluster.signal(sleeper, Signal::STOP);
    gate.open();
    next!(cluster, Event::WentBack { .. });
    let (_, scheduler) = cluster.journal.scheduler();
    cluster.signal(scheduler, Signal::KILL);
    cluster.signal(sleeper, Signal::CONT);
    run.exits(0);
    assert_ends_undisturbed(&cluster);
}
