//! Faults that strike while a joiner takes over its share of the optimizer.

use std::fs;

use flockstep::Event;
use integration_tests::harness::{Cluster, Network, Process, Signal};
use integration_tests::toy::Point;
use integration_tests::{all, next};

use crate::hosts::{SCHEDULER, SECURE, hand_out_credentials};
use crate::{assert_mentions, endless};

const SHARED: &str = "--shard optimizer --checkpoint-every 1000000 --heartbeat-timeout 3s";

/// Waits until two workers have all copies, has them save, and returns the checkpoint's step.
fn save_with_two_holders(cluster: &mut Cluster, access: &str, host: Option<&Network>) -> u64 {
    let hosts = next!(cluster, Event::SharesHeld { copies: 2, hosts, .. } => hosts);
    assert_eq!(hosts, if host.is_some() { 2 } else { 1 });
    cluster.journal.advance(3);
    host.inspect(|network| _ = cluster.on(&network.hosts[0]));
    cluster.start(&format!("checkpoint save run {access}")).exits(0);
    let step = next!(cluster, Event::CheckpointSaved { step } => step);
    cluster.journal.advance(3);
    step
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_lost_host_costs_nothing_and_both_givers_cost_the_steps_since_the_checkpoint() {
    for lost in [&[1][..], &[2], &[3], &[1, 2]] {
        let network = Network::new(4);
        let mut cluster = endless("");
        hand_out_credentials(&mut cluster, &network);
        let scheduler =
            cluster.on(&network.hosts[0]).scheduler(SCHEDULER, &format!("{SECURE} {SHARED}"));
        let join = |cluster: &mut Cluster, host: usize| -> Process {
            cluster.on(&network.hosts[host]).worker(SECURE)
        };
        let _givers = [1, 2].map(|host| join(&mut cluster, host));
        let saved = save_with_two_holders(&mut cluster, SECURE, Some(&network));

        let taking = cluster.director.gate(|call| call.point == Point::TakeOver);
        let joiner = join(&mut cluster, 3);
        assert_eq!(taking.reached().pid, joiner.pid());
        cluster.journal.skip_to_end();
        lost.iter().for_each(|&host| network.lose(host));
        taking.open();
        lost.iter().for_each(|_| next!(cluster, Event::WorkerLeft { .. }));
        cluster.stop_and_verify(scheduler);

        let restored = all!(cluster, Event::CheckpointRestored { step, .. } => step);
        assert_eq!(restored, Vec::from_iter((lost.len() > 1).then_some(saved)), "{lost:?}");
    }
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let mut cluster = endless("");
    let _run = cluster.run(&format!("{SHARED} --workers 2"));
    let saved = save_with_two_holders(&mut cluster, "", None);
    let giver = cluster.journal.members()[0].pid;

    let taking = cluster.director.gate(|call| call.point == Point::TakeOver);
    let _joiner = cluster.worker("");
    taking.reached();
    let claim = fs::read_dir(cluster.path("checkpoints/owner")).unwrap().next().unwrap().unwrap();
    std::os::unix::fs::symlink("/dev/full", claim.path().join("draft")).unwrap();
    cluster.signal(giver, Signal::KILL);
    next!(cluster, Event::WorkerLeft { .. });
    let _saving = cluster.start("checkpoint save run");
    taking.open();
    let cause = next!(cluster, Event::CheckpointFailed { cause, .. } => cause);
    assert_mentions(&cause, &["No space left on device"]);
    cluster.kill_all();

    let run = cluster.run(&format!("{SHARED} --workers 3"));
    assert_eq!(next!(cluster, Event::CheckpointRestored { step, .. } => step), saved);
    cluster.stop_and_verify(run);
}
