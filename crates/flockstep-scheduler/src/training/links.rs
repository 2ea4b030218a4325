//! Links between two workers that fail while both still reach the scheduler.
//!
//! A dead worker's links fail a moment before its session does, so a link gets a second chance.
//! If it fails again, one end is evicted, and readmitted once it reaches every follower.

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::message::control::Order;
use flockstep_core::{Config, WorkerId};

use super::replica::{Cluster, LinkProbe, Member, Standing};
use crate::cluster::OrderId;

#[derive(Debug, Default)]
pub(super) struct Links {
    /// The links that have failed once, each with the time at which that is forgotten.
    suspects: BTreeMap<[WorkerId; 2], Duration>,
}

impl Links {
    /// Notes a failure. If it is the link's second, returns the end to evict and the other end.
    pub(super) fn failed(
        &mut self,
        cluster: &Cluster,
        config: &Config,
        mut ends: [WorkerId; 2],
    ) -> Option<(WorkerId, WorkerId)> {
        ends.sort_unstable();
        let [one, other] = [cluster.members.get(ends[0])?, cluster.members.get(ends[1])?];
        // The end to evict is the one that has missed heartbeats, else the one that is not current,
        // else the one with more failed links, else the one that joined later.
        let blame = |member: &Member| {
            let failures = self.suspects.keys().filter(|ends| ends.contains(&member.id())).count();
            (cluster.is_quiet(member), !member.is_current(), failures, member.rank)
        };
        let (evicted, spared) = if blame(one) > blame(other) { (one, other) } else { (other, one) };
        self.suspects.insert(ends, cluster.now() + 3 * config.heartbeat_timeout)?;
        self.suspects.remove(&ends);
        (!evicted.is_partitioned()).then(|| (evicted.id(), spared.id()))
    }

    pub(super) fn forget_old_failures(&mut self, now: Duration) {
        self.suspects.retain(|_, forgotten| *forgotten > now);
    }

    pub(super) fn forget(&mut self, worker: WorkerId) {
        self.suspects.retain(|ends, _| !ends.contains(&worker));
    }
}

fn probe_of(member: &Member) -> Option<LinkProbe> {
    if let Standing::Partitioned { probe, .. } = member.standing { Some(probe) } else { None }
}

fn set_probe(member: &mut Member, next: LinkProbe) {
    if let Standing::Partitioned { probe, .. } = &mut member.standing {
        *probe = next;
    }
}

/// Has the evicted workers whose time has come try their links again.
pub(super) fn send_probes(cluster: &mut Cluster) {
    let now = cluster.now();
    let is_due =
        |member: &Member| matches!(probe_of(member), Some(LinkProbe::DueAt(at)) if at <= now);
    for worker in cluster.members.ids(is_due) {
        let peers = cluster.members.followers().collect();
        let round = cluster.order(worker, Order::Probe { peers }).round;
        set_probe(&mut cluster.members[worker], LinkProbe::Sent(round));
    }
}

pub(super) fn probe_failed(cluster: &mut Cluster, config: &Config, from: OrderId) {
    let next = LinkProbe::DueAt(cluster.now() + config.heartbeat_interval());
    let member = &mut cluster.members[from.worker];
    if probe_of(member) == Some(LinkProbe::Sent(from.round)) {
        set_probe(member, next);
    }
}

/// Takes a worker's word that it reaches all its peers, and says whether that was awaited.
pub(super) fn reached(cluster: &mut Cluster, from: OrderId) -> bool {
    let is_awaited = probe_of(&cluster.members[from.worker]) == Some(LinkProbe::Sent(from.round));
    if is_awaited {
        readmit(cluster, from.worker);
    }
    is_awaited
}

/// Ends a worker's eviction, if it is evicted.
pub(super) fn readmit(cluster: &mut Cluster, worker: WorkerId) {
    if let Standing::Partitioned { head, .. } = cluster.members[worker].standing {
        cluster.members[worker].standing = Standing::Stale { head };
        cluster.announce(worker);
    }
}
