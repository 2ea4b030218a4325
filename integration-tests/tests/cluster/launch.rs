//! `launch`, with the variables that each launcher would set.

use std::net::{IpAddr, TcpListener};

use flockstep::Event;
use integration_tests::harness::{Cluster, Network, Process, Signal, own_loopback};
use integration_tests::{all, next};

use crate::{assert_mentions, cluster, endless};

/// Starts one rank with `variables`, which are `NAME=VALUE` between spaces.
fn rank(cluster: &mut Cluster, variables: &str, more: &str) -> Process {
    cluster.through(["env"].into_iter().chain(variables.split_whitespace())).lead("launch", more)
}

/// A step of three tasks on nodes whose names are loopback addresses, the first of them `first`.
fn srun(first: IpAddr, job: u32, task: u32) -> String {
    let nodes = first.to_string();
    let (net, host) = nodes.rsplit_once('.').unwrap();
    format!(
        "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_STEP_NODELIST={net}.[{host}-252] \
         SLURM_STEP_NUM_TASKS=3 SLURM_PROCID={task} SLURM_LOCALID=0"
    )
}

#[test]
fn slurms_signal_saves_one_step_and_every_task_exits_75() {
    let (mut cluster, first) = (endless(""), own_loopback());
    let tasks = [2, 1, 0].map(|task| rank(&mut cluster, &srun(first, 7, task), ""));
    cluster.journal.ready(3);
    cluster.journal.advance(3);
    tasks.iter().for_each(|task| task.signal_group(Signal::USR1));
    for task in tasks {
        task.exits(75);
    }
    let saved = cluster.assert_equals_reference();

    let more = format!("--steps {} --min-workers 3", saved + 5);
    for task in [0, 1, 2].map(|task| rank(&mut cluster, &srun(first, 8, task), &more)) {
        task.exits(0);
    }
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [saved]);
    assert_eq!(cluster.summary().steps, saved + 5);
}

#[test]
fn mpi_ranks_meet_in_the_run_directory_and_none_dies_with_its_worker() {
    let mut cluster = endless("");
    let [second, first] = [1, 0].map(|index| {
        let variables = format!("OMPI_COMM_WORLD_RANK={index} OMPI_COMM_WORLD_SIZE=2");
        rank(&mut cluster, &variables, &format!("--advertise {}", own_loopback()))
    });
    for victim in cluster.journal.ready(2) {
        cluster.journal.advance(2);
        cluster.signal(victim.pid, Signal::KILL);
        next!(cluster, Event::WorkerJoined { .. });
        cluster.journal.ready(2);
    }
    cluster.stop_and_verify(first);
    second.exits(75);
}

#[test]
fn a_workload_that_always_fails_ends_every_rank() {
    let (mut cluster, first) = (cluster("--set fault=\"fail\" --set fault-step=3"), own_loopback());
    let job = |index| format!("RANK={index} WORLD_SIZE=2 MASTER_ADDR={first}");
    let first = rank(&mut cluster, &job(0), "--min-workers 2 --max-restarts 1");
    cluster.journal.scheduler();
    // A worker that is being replaced as the run ends waits this long.
    let second = rank(&mut cluster, &job(1), "--join-timeout 5s");
    assert_mentions(&first.exits(1), &["told to fail"]);
    assert_mentions(&second.exits(1), &["this rank's worker"]);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn n1_hosts_whose_names_resolve_to_loopback_give_their_peers_reachable_addresses() {
    let network = Network::new(2);
    let mut cluster = cluster("").undirected();
    let refused = cluster.on(&network.hosts[0]).lead("scheduler --listen host-0:0", "").exits(2);
    assert_mentions(&refused, &["--listen host-0:0", "127.0.1.1"]);

    let ranks = [0, 1, 2].map(|index| {
        let variables = format!("RANK={index} WORLD_SIZE=3 MASTER_ADDR=host-0");
        rank(cluster.on(&network.hosts[index / 2]), &variables, "--insecure --min-workers 3")
    });
    for rank in ranks {
        rank.exits(0);
    }
    assert!(cluster.journal.scheduler().0.starts_with(&format!("{}:", network.hosts[0].ip)));
    assert_eq!(all!(cluster, Event::WorkerLeft { reason, .. } => reason), [""; 0]);
    cluster.assert_equals_reference();
}

#[test]
fn n3_a_second_job_on_the_same_port_is_told_so_and_the_first_is_unharmed() {
    let (mut first, mut second, host) = (endless(""), endless(""), own_loopback());
    let port = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().port();
    let port = format!("--port {port}");
    let [leader, _others @ ..] =
        [0, 1, 2].map(|task| rank(&mut first, &srun(host, 7, task), &port));
    let members = first.journal.ready(3);

    let taken = rank(&mut second, &srun(host, 8, 0), &port).exits(2);
    assert_mentions(&taken, &["cannot listen", "in use", "--port"]);
    assert!(!second.path("").exists());
    let stranger = rank(&mut second, &srun(host, 8, 1), &port).exits(2);
    assert_mentions(&stranger, &["is not this job's (srun 8.0)", "--port"]);
    let other_model = rank(&mut first, &srun(host, 7, 1), &format!("{port} --set size=17"));
    assert_mentions(&other_model.exits(2), &["size", "17"]);

    assert_eq!(first.journal.members(), members);
    first.stop_and_verify(leader);
}

#[test]
fn under_mpirun_a_rank_that_is_stopped_alone_stays_until_the_run_ends() {
    let mut cluster = endless("");
    let [first, second] = [0, 1].map(|index| {
        let variables = format!("OMPI_COMM_WORLD_RANK={index} OMPI_COMM_WORLD_SIZE=2");
        rank(&mut cluster, &variables, &format!("--advertise {}", own_loopback()))
    });
    cluster.journal.ready(2);
    second.signal(Signal::TERM);
    next!(cluster, Event::WorkerLeft { .. });
    second.says("the run goes on");
    cluster.stop_and_verify(first);
    second.exits(0);
}
