//! Hosts that share a run directory: who may write it, and who does once the first is lost.

use std::fs;
use std::process::Command;

use flockstep::Event;
use integration_tests::harness::{Cluster, Network, Process, Signal, eventually, own_loopback};
use integration_tests::toy::Point;
use integration_tests::{all, next};
use rustix::fs::{CWD, RenameFlags};

use crate::hosts::{SECURE, hand_out_credentials};
use crate::{assert_mentions, cluster, endless};

/// The shortest lease, for a holder that is a rank.
const IMPATIENT: &str = "--heartbeat-timeout 2s";

/// Starts one of three tasks of a Slurm step, where the cluster's next process is to start.
fn task(cluster: &mut Cluster, index: usize, more: &str) -> Process {
    let variables = format!(
        "env SLURM_JOB_ID=7 SLURM_STEP_NODELIST=host-[0-2] SLURM_STEP_NUM_TASKS=3 SLURM_PROCID={index}"
    );
    cluster.through(variables.split(' ')).lead("launch", &format!("{SECURE} {more}"))
}

/// A job on three hosts, two of which stand by.
fn job(cluster: &mut Cluster, network: &Network, more: &str) -> [Process; 3] {
    hand_out_credentials(cluster, network);
    let tasks = [0, 1, 2].map(|index| task(cluster.on(&network.hosts[index]), index, more));
    cluster.journal.ready(3);
    tasks[1..].iter().for_each(|task| task.says("standing by"));
    cluster.journal.advance(2);
    tasks
}

/// Has every later `flock` of the cluster's processes end with `statement`, in C.
fn replace_flock(cluster: &mut Cluster, statement: &str) {
    let source = format!("#include <errno.h>\nint flock(int file, int how) {{ {statement}; }}");
    let [file, library] = ["flock.c", "flock.so"].map(|name| cluster.home().join(name));
    fs::write(&file, source).unwrap();
    let built =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &file]).status();
    assert!(built.unwrap().success());
    cluster.variables.push(("LD_PRELOAD", library.display().to_string()));
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn with_default_settings_the_survivors_of_the_first_host_carry_on_and_read_no_checkpoint() {
    let network = Network::new(3);
    let mut three = cluster("--steps 100");
    let pace = three.director.pace();
    let [_first, second, third] = job(&mut three, &network, "--status-file status");

    network.lose(0);
    next!(three, Event::SchedulerStarted { .. });
    next!(three, Event::StepCommitted { workers: 2, .. });
    drop(pace);
    second.exits(0);
    third.exits(0);
    println!("training stopped for {:.1} s", three.journal.longest_pause());
    assert_eq!(all!(three, Event::CheckpointRestored { step, .. } => step), [0; 0]);
    assert_eq!(fs::read_to_string(three.home().join("status")).unwrap(), "0\n");
    three.assert_equals_reference();
    assert_eq!(three.summary().digest, cluster("--steps 100").finish("--workers 1").digest);
}

#[test]
fn a_job_on_one_host_outlives_rank_0() {
    let (mut cluster, host) = (endless(""), format!("MASTER_ADDR={}", own_loopback()));
    let [first, second] = [0, 1].map(|index| {
        let variables = format!("env RANK={index} LOCAL_RANK={index} WORLD_SIZE=2");
        cluster.through(variables.split(' ')).through([&host]).lead("launch", "")
    });
    cluster.journal.ready(2);
    second.says("standing by");
    cluster.journal.skip_to_end();
    first.signal(Signal::KILL);
    next!(cluster, Event::SchedulerStarted { .. });
    cluster.stop_and_verify(second);
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);
}

#[test]
fn pods_that_are_all_stopped_at_once_save_before_any_hands_the_run_over() {
    let (mut cluster, first) = (endless(""), format!("MASTER_ADDR={}", own_loopback()));
    let pods = [0, 1, 2].map(|index| {
        let index = format!("JOB_COMPLETION_INDEX={index}");
        cluster.through(["env", &index, &first]).lead("launch", "--workers 3")
    });
    cluster.journal.ready(3);
    let reached = cluster.journal.advance(3);
    pods.iter().for_each(|pod| pod.signal(Signal::TERM));
    pods.into_iter().for_each(|pod| drop(pod.exits(75)));
    assert!(cluster.checkpoint().head.step >= reached);
}

#[test]
fn a_first_pod_that_starts_while_its_predecessor_saves_resumes_the_run() {
    let (mut cluster, first) = (endless(""), format!("MASTER_ADDR={}", own_loopback()));
    let pod = |cluster: &mut Cluster| {
        cluster.through(["env", "JOB_COMPLETION_INDEX=0", &first]).lead("launch", "--workers 1")
    };
    let old = pod(&mut cluster);
    cluster.journal.advance(3);
    let saving = cluster.director.gate(|call| call.point == Point::Snapshot);
    old.signal(Signal::TERM);
    saving.reached();
    // The new pod's worker is too late to hear of the stop.
    let scheduler = all!(cluster, Event::SchedulerStarted { pid, .. } => pid)[0];
    cluster.signal(scheduler, Signal::STOP);
    let new = pod(&mut cluster);
    new.says("standing by");
    let children = format!("/proc/{0}/task/{0}/children", new.pid());
    let worker =
        eventually("its worker", || fs::read_to_string(&children).ok()?.trim().parse().ok());
    cluster.signal(worker, Signal::STOP);
    cluster.signal(scheduler, Signal::CONT);
    saving.open();
    old.exits(75);
    cluster.signal(worker, Signal::CONT);
    next!(cluster, Event::CheckpointRestored { .. });
    cluster.stop_and_verify(new);
}

/// Its `flock` stays, as that of a dead host does on NFS.
#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_first_host_that_was_frozen_writes_nothing_more_and_comes_back_as_a_worker() {
    let network = Network::new(3);
    let mut cluster = endless("--checkpoint-every 7");
    let tasks = job(&mut cluster, &network, IMPATIENT);

    network.hosts[0].signal(Signal::STOP);
    next!(cluster, Event::SchedulerStarted { .. });
    next!(cluster, Event::CheckpointSaved { .. });
    network.hosts[0].signal(Signal::CONT);
    tasks[0].says("leads no more");
    cluster.journal.ready(3);
    cluster.journal.advance(3);

    tasks.iter().for_each(|task| task.signal(Signal::USR1));
    tasks.into_iter().for_each(|task| drop(task.exits(75)));
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);
    cluster.journal.assert_one_writer_at_a_time();
    cluster.assert_equals_reference();
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn hosts_with_a_copy_of_the_directory_do_not_take_the_run_over() {
    let network = Network::new(3);
    let mut cluster = endless("").undirected();
    hand_out_credentials(&mut cluster, &network);
    let more = format!("{IMPATIENT} --join-timeout 5s --status-file status");
    let _first = task(cluster.on(&network.hosts[0]), 0, &more);
    cluster.journal.ready(1);
    let disk = network.hosts[1].disk();
    network.hosts[0].signal(Signal::STOP);
    cluster.through(["cp", "-r", "run"]).through([&disk]).program("").exits(0);
    network.hosts[0].signal(Signal::CONT);
    let copied = fs::read(disk.join("run/run.json")).unwrap();
    let second = task(cluster.apart(&network.hosts[1]), 1, &more);
    cluster.journal.ready(2);

    network.lose(0);
    assert!(!second.exits(1).contains("standing by"));
    assert_eq!(fs::read(disk.join("run/run.json")).unwrap(), copied);
    assert!(!disk.join("status").exists(), "no status asks a job's script to resume the run");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn one_host_at_a_time_has_a_run_whether_flock_is_local_to_each_or_absent() {
    for flock in ["return 0", "errno = ENOSYS; return -1"] {
        let network = Network::new(2);
        let [one, other] = &network.hosts[..] else { unreachable!() };
        let mut cluster = endless("--checkpoint-every 7").undirected();
        replace_flock(&mut cluster, flock);
        let rank = ["env", "RANK=0", "WORLD_SIZE=1"];
        let mut rivals =
            [one, other].map(|host| cluster.on(host).through(rank).lead("launch", IMPATIENT));
        let loser =
            eventually("a refusal", || rivals.iter_mut().position(|it| it.status() == Some(2)));
        assert_mentions(&rivals[loser].output(), &["is in use by a live run"]);
        next!(cluster, Event::CheckpointSaved { .. });
        assert_mentions(&cluster.on(&network.hosts[loser]).run("").exits(2), &["in use"]);

        network.lose(1 - loser);
        cluster.journal.skip_to_end();
        let run = cluster.on(&network.hosts[loser]).run("--workers 1");
        next!(cluster, Event::CheckpointRestored { .. });
        cluster.stop_and_verify(run);
        cluster.journal.assert_one_writer_at_a_time();
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn random_kills_freezes_and_partitions_of_hosts_do_not_change_the_result() {
    integration_tests::chaos::hosts::run(crate::TOY.as_ref(), 1, 10, 10_000);
}

#[test]
fn a_stale_flock_with_no_lease_delays_a_restart() {
    let mut cluster = cluster("--steps 5");
    cluster.finish("");
    fs::remove_dir_all(cluster.path(".lease")).unwrap();
    let stale = fs::File::open(cluster.path(".lock")).unwrap();
    stale.lock().unwrap();
    let run = cluster.run("--steps 8");
    run.says("waiting for the lock");
    stale.unlock().unwrap();
    run.exits(0);
    assert_eq!(cluster.summary().steps, 8);
}

#[test]
fn a_first_rank_that_loses_the_file_system_does_not_say_that_the_run_has_failed() {
    let mut cluster = endless("");
    let more = format!("{IMPATIENT} --max-restarts 0 --status-file status");
    let first = cluster.through(["env", "RANK=0", "WORLD_SIZE=1"]).lead("launch", &more);
    cluster.journal.advance(3);
    let [dir, file] = ["run", "file"].map(|name| cluster.home().join(name));
    // Every path through it gives an error other than "not found".
    fs::write(&file, "").unwrap();
    rustix::fs::renameat_with(CWD, &file, CWD, &dir, RenameFlags::EXCHANGE).unwrap();
    first.exits(1);
    assert!(!cluster.home().join("status").exists());
}
