//! Runs across hosts that share no disk, with TLS, on a network that fails.

use std::fs;

use flockstep::Event;
use flockstep_security::Credentials;
use integration_tests::harness::{Cluster, Host, Network, Process, eventually};
use integration_tests::{all, next};

use crate::{LARGE, assert_mentions, cluster, endless};

pub(crate) const SECURE: &str = "--credentials credentials";
/// The port is free, as the host is new.
pub(crate) const SCHEDULER: &str = "10.77.0.1:7000";
const IMPATIENT: &str = "--heartbeat-timeout 1s";

/// Makes credentials in the cluster's folder, and copies them to each host's disk.
pub(crate) fn hand_out_credentials(cluster: &mut Cluster, network: &Network) -> Credentials {
    cluster.start("credentials credentials").exits(0);
    let folder = cluster.home().join("credentials");
    for copy in network.hosts.iter().map(|host| host.disk().join("credentials")) {
        fs::create_dir(&copy).unwrap();
        for file in fs::read_dir(&folder).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.join(file.file_name())).unwrap();
        }
    }
    Credentials::in_dir(folder)
}

/// A scheduler on the first host, and a ready worker on each of the others.
pub(crate) fn form(cluster: &mut Cluster, hosts: &[Host], more: &str) -> (Process, Vec<Process>) {
    let scheduler = cluster.on(&hosts[0]).scheduler(SCHEDULER, &format!("{SECURE} {more}"));
    let workers = Vec::from_iter(hosts[1..].iter().map(|host| cluster.apart(host).worker(SECURE)));
    cluster.journal.ready(workers.len());
    (scheduler, workers)
}

/// The pods of an indexed Job. The scheduler's own name resolves to 127.0.1.1 on its host.
#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn n1_four_hosts_with_no_shared_disk_train_to_the_digest_of_one() {
    let network = Network::new(4);
    let settings = format!("{LARGE} --steps 6 --checkpoint-every 3");
    let mut many = cluster(&settings).undirected();
    hand_out_credentials(&mut many, &network);
    let mut pods = Vec::new();
    for (index, host) in network.hosts.iter().enumerate().rev() {
        host.add_name(
            "train-0.train",
            if index == 0 { [127, 0, 1, 1].into() } else { network.hosts[0].ip },
        );
        let pod = if index == 0 { many.on(host) } else { many.apart(host) };
        pod.through([
            "env",
            &format!("JOB_COMPLETION_INDEX={index}"),
            &format!("HOSTNAME=train-{index}"),
        ]);
        pods.push(pod.start(&format!(
            "launch --run-dir run {settings} --workers 4 --min-workers 4 {SECURE}"
        )));
    }
    pods.into_iter().for_each(|pod| drop(pod.exits(0)));

    assert_eq!(many.journal.scheduler().0, "10.77.0.1:27400");
    assert_eq!(all!(many, Event::StepCommitted { workers, .. } => workers), [4; 6]);
    assert_eq!(all!(many, Event::CheckpointSaved { step } => step), [3, 6]);
    assert!(network.hosts.iter().all(|host| !host.disk().join("run/checkpoints").exists()));
    many.assert_equals_reference();
    assert_eq!(many.summary().digest, cluster(&settings).finish("--workers 1").digest);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_host_that_is_cut_off_is_evicted_and_comes_back_when_it_is_reconnected() {
    let network = Network::new(4);
    let mut cluster = endless("").undirected();
    hand_out_credentials(&mut cluster, &network);
    let (scheduler, workers) = form(&mut cluster, &network.hosts, IMPATIENT);
    cluster.journal.advance(2);

    network.isolate(1);
    let is_member = |cluster: &mut Cluster| {
        cluster.journal.members().iter().any(|member| member.pid == workers[0].pid())
    };
    eventually("its eviction", || (!is_member(&mut cluster)).then_some(()));
    cluster.journal.skip_to_end();
    next!(cluster, Event::StepCommitted { workers: 2, .. });

    network.heal();
    cluster.journal.skip_to_end();
    next!(cluster, Event::StepCommitted { workers: 3, .. });
    cluster.stop_and_verify(scheduler);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_cut_between_two_workers_evicts_one_of_them_until_it_is_mended() {
    let network = Network::new(3);
    let mut cluster = endless("").undirected();
    hand_out_credentials(&mut cluster, &network);
    let (scheduler, _workers) = form(&mut cluster, &network.hosts, IMPATIENT);
    cluster.journal.advance(2);

    network.cut(1, 2);
    let reason =
        next!(cluster, Event::WorkerLeft { reason, .. } if reason.contains("link") => reason);
    assert_mentions(&reason, &["failed twice", "silent"]);
    next!(cluster, Event::StepCommitted { workers: 1, .. });

    network.heal();
    cluster.journal.skip_to_end();
    next!(cluster, Event::StepCommitted { workers: 2, .. });
    cluster.stop_and_verify(scheduler);
}
