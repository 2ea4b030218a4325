//! `deploy/train.sbatch` under a real Slurm. After `sbatch`, no test helps its job along.

use std::fs;
use std::time::Duration;

use flockstep::Event;
use integration_tests::harness::{Cluster, Network, Signal, Slurm, in_due_course};
use integration_tests::toy::Point;
use integration_tests::{all, next};

use crate::{assert_mentions, cluster};

const SETTINGS: &str = "--steps 300";

/// Submits a job on three nodes, and waits until all of them train.
fn train(slurm: &Slurm, cluster: &mut Cluster) {
    slurm.submit(cluster, 3, "--gres=none", "--heartbeat-timeout 3s");
    in_due_course("the job", || cluster.path("events.jsonl").exists().then_some(()));
    cluster.journal.ready(3);
    cluster.journal.advance(2);
    in_due_course("the standbys", || {
        (output(cluster).matches("standing by").count() == 2).then_some(())
    });
}

fn output(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.home().join("slurm-1.out")).unwrap_or_default()
}

/// Waits until the run has stopped, and has resumed from that very step.
#[track_caller]
fn await_requeue(cluster: &mut Cluster, stops: usize) {
    let (stopped, restored) = in_due_course("the job to come back", || {
        let stopped = all!(cluster, Event::RunStopped { step, .. } => step);
        let restored = all!(cluster, Event::CheckpointRestored { step, .. } => step);
        (restored.len() == stops).then_some((stopped, restored))
    });
    assert_eq!(stopped, restored);
    cluster.journal.ready(3);
    cluster.journal.advance(2);
}

#[track_caller]
fn assert_completes(slurm: &Slurm, cluster: &mut Cluster, restarts: &str) {
    assert_eq!(slurm.ending(), ["COMPLETED", "0:0", restarts], "{}", output(cluster));
    cluster.journal.assert_one_writer_at_a_time();
    cluster.assert_equals_reference();
    assert_eq!(
        cluster.summary().digest,
        crate::cluster(SETTINGS).undirected().finish("--workers 1").digest
    );
}

/// The process that Slurm has started for the task on `host`.
fn task(network: &Network, host: usize) -> u32 {
    let is_task = |pid: &u32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.split('\0').nth(1) == Some("launch")
    };
    network.hosts[host].pids().into_iter().find(is_task).unwrap()
}

#[test]
#[ignore = "needs root, iproute2 and nftables; slurm-wlm"]
fn a_job_outlives_a_failed_node_and_a_killed_task_and_reads_no_checkpoint() {
    let network = Network::new(4);
    let mut cluster = cluster(SETTINGS);
    let (slurm, pace) = (Slurm::start(&network, &mut cluster), cluster.director.pace());
    train(&slurm, &mut cluster);

    network.lose(2);
    in_due_course("Slurm to give the node up", || (slurm.job("NumNodes") == "2").then_some(()));
    cluster.journal.advance(2);
    cluster.signal(task(&network, 0), Signal::KILL);
    next!(cluster, Event::SchedulerStarted { .. });
    drop(pace);
    assert_completes(&slurm, &mut cluster, "0");
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables; slurm-wlm"]
fn a_job_comes_back_after_its_time_limits_signal_and_after_preemption() {
    let network = Network::new(4);
    let mut cluster = cluster(SETTINGS);
    let (slurm, pace) = (Slurm::start(&network, &mut cluster), cluster.director.pace());
    train(&slurm, &mut cluster);

    // srun then has this task's status to give, and not the run's.
    cluster.signal(task(&network, 1), Signal::KILL);
    slurm.ask("scontrol update JobId=1 TimeLimit=2");
    in_due_course("the signal", || all!(cluster, Event::RunStopped { .. } => ()).pop());
    slurm.ask("scontrol update JobId=1 TimeLimit=60");
    await_requeue(&mut cluster, 1);

    let saving = cluster.director.gate(|call| call.point == Point::Snapshot);
    slurm.ask("sbatch --partition=urgent --nodes=3 --chdir=/ --output=/dev/null --wrap=true");
    in_due_course("the preemption", || (slurm.job("JobState") != "RUNNING").then_some(()));
    saving.reached();
    // A real model's save takes time, in which neither Slurm nor srun may kill it.
    std::thread::sleep(Duration::from_secs(4));
    saving.open();
    await_requeue(&mut cluster, 2);
    drop(pace);
    assert_completes(&slurm, &mut cluster, "2");
}

#[test]
#[ignore = "needs root, iproute2 and nftables; slurm-wlm"]
fn a_job_outlives_the_node_that_has_its_script_and_its_scheduler() {
    let network = Network::new(5);
    let mut cluster = cluster(SETTINGS);
    let (slurm, pace) = (Slurm::start(&network, &mut cluster), cluster.director.pace());
    train(&slurm, &mut cluster);

    assert_eq!(slurm.job("BatchHost"), "host-0");
    network.lose(0);
    next!(cluster, Event::SchedulerStarted { .. });
    in_due_course("Slurm to give the node up", || (slurm.job("NumNodes") == "2").then_some(()));
    drop(pace);
    in_due_course("the run's end", || all!(cluster, Event::RunFinished { .. } => ()).pop());
    // The job is queued once more, only to end with the run's status.
    assert_completes(&slurm, &mut cluster, "1");
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [300]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables; slurm-wlm"]
fn a_job_whose_scheduler_has_no_successor_comes_back_from_its_last_checkpoint() {
    let network = Network::new(2);
    let mut cluster = cluster(SETTINGS);
    let slurm = Slurm::start(&network, &mut cluster);
    let gate = cluster.director.gate(|call| call.computes(150));
    slurm.submit(&mut cluster, 1, "--gres=none", "--checkpoint-every 100");
    next!(cluster, Event::CheckpointSaved { step: 100 });
    cluster.signal(task(&network, 0), Signal::KILL);
    gate.open();
    assert_completes(&slurm, &mut cluster, "1");
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [100]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables; slurm-wlm"]
fn a_job_that_loses_its_script_and_all_its_tasks_comes_back_from_its_last_checkpoint() {
    comes_back_after_losing(0, 1);
}

#[test]
#[ignore = "needs root, iproute2 and nftables; slurm-wlm"]
fn a_job_whose_script_waits_for_a_lost_node_and_has_no_task_left_comes_back() {
    comes_back_after_losing(1, 0);
}

/// Of a job's two nodes, one is `lost`, and the `other`'s task is killed.
fn comes_back_after_losing(lost: usize, other: usize) {
    let network = Network::new(4);
    let mut cluster = cluster(SETTINGS);
    let slurm = Slurm::start(&network, &mut cluster);
    let gate = cluster.director.gate(|call| call.computes(150));
    slurm.submit(&mut cluster, 2, "--gres=none", "--checkpoint-every 100 --min-workers 2");
    next!(cluster, Event::CheckpointSaved { step: 100 });
    network.lose(lost);
    cluster.signal(task(&network, other), Signal::KILL);
    gate.open();
    assert_completes(&slurm, &mut cluster, "1");
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [100]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables; slurm-wlm"]
fn a_job_that_holds_gpus_and_finds_none_fails_for_good() {
    let network = Network::new(2);
    let mut cluster = cluster(SETTINGS);
    let slurm = Slurm::start(&network, &mut cluster);
    slurm.submit(&mut cluster, 1, "--gres=gpu:1", "");
    assert_eq!(slurm.ending(), ["FAILED", "2:0", "0"]);
    assert_mentions(&output(&cluster), &["was given GPUs", "--device cpu"]);
    assert!(!cluster.path("").exists());
}
