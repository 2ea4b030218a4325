//! Who computes which subtrees of the step in flight, and what has come back.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use flockstep_core::tree::{Leaves, Node};
use flockstep_core::{Tally, WorkerId};

use super::habit::Habit;
use super::plan::{self, Candidate, Work};
use crate::training::replica::{Cluster, Member, median};

/// The cost of a subtree is the median over this many steps.
const COSTS_KEPT: usize = 5;
/// A worker with no lease is thought this much faster with each step, so that one bad measurement
/// does not leave it idle for ever.
const BENEFIT_OF_THE_DOUBT: f64 = 0.97;

#[derive(Debug, Default)]
pub(super) struct Leases {
    leaves: Leaves,
    by_worker: BTreeMap<WorkerId, Lease>,
    /// What the exchange of one subtree has cost in the latest steps.
    subtree_costs: VecDeque<Duration>,
    /// Only for data that has lanes.
    habit: Option<Habit>,
}

#[derive(Debug, Default)]
pub(super) struct Lease {
    /// Each subtree, with its tally once it is computed.
    nodes: BTreeMap<Node, Option<Tally>>,
    /// When the worker could start on what it has yet to compute.
    pub(super) since: Duration,
}

impl Lease {
    pub(super) fn uncomputed(&self) -> impl Iterator<Item = Node> {
        self.nodes.iter().filter(|(_, tally)| tally.is_none()).map(|(&node, _)| node)
    }

    /// The number of leaves that are not computed.
    pub(super) fn outstanding(&self) -> u32 {
        self.uncomputed().map(|node| node.size()).sum()
    }
}

impl Leases {
    pub(super) fn start_step(&mut self, leaves: Leaves, has_lanes: bool) {
        self.leaves = leaves;
        self.habit = has_lanes.then(|| self.habit.take().unwrap_or_default());
        self.by_worker.clear();
    }

    pub(super) fn leaves(&self) -> Leaves {
        self.leaves
    }

    pub(super) fn len(&self) -> u32 {
        self.by_worker.len() as u32
    }

    pub(super) fn nodes_of(&self, worker: WorkerId) -> impl Iterator<Item = Node> {
        self.by_worker.get(&worker).into_iter().flat_map(|lease| lease.nodes.keys().copied())
    }

    pub(super) fn has_work(&self, worker: WorkerId) -> bool {
        self.nodes_of(worker).next().is_some()
    }

    pub(super) fn outstanding(&self, worker: WorkerId) -> u32 {
        self.by_worker.get(&worker).map_or(0, Lease::outstanding)
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = (WorkerId, &Lease)> {
        let all = self.by_worker.iter().map(|(&worker, lease)| (worker, lease));
        all.filter(|(_, lease)| lease.outstanding() > 0)
    }

    /// Every leased subtree with its worker, from left to right.
    pub(super) fn cover(&self) -> Vec<(Node, WorkerId)> {
        let own = |&worker: &WorkerId| self.nodes_of(worker).map(move |node| (node, worker));
        let mut cover = Vec::from_iter(self.by_worker.keys().flat_map(own));
        cover.sort_unstable();
        cover
    }

    /// The leaves that nobody has a lease on.
    fn gaps(&self) -> Vec<Range<u32>> {
        let cover = self.cover();
        let starts = [0].into_iter().chain(cover.iter().map(|(node, _)| node.end));
        let ends = cover.iter().map(|(node, _)| node.start).chain([self.leaves.count()]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
    }

    /// Ends the leases of workers that are not current, and shares all that has no lease among the
    /// `able` workers, by their speed.
    pub(super) fn fill_gaps(&mut self, cluster: &Cluster, able: &[WorkerId]) {
        let members = &cluster.members;
        self.by_worker.retain(|&worker, _| members.get(worker).is_some_and(Member::is_current));
        let fastest = able.iter().filter_map(|&worker| members[worker].progress.pace).min();
        let candidate = |&worker: &WorkerId| {
            let member = &members[worker];
            let doubt = BENEFIT_OF_THE_DOUBT.powf(member.steps_unleased.into());
            let pace = member.progress.pace.and_then(|pace| Some(pace.mul_f64(doubt)).max(fastest));
            Candidate {
                pace: pace.map(|pace| pace * self.leaves.chain),
                backlog: self.outstanding(worker),
                host: member.peer.address.ip(),
            }
        };
        let candidates = Vec::from_iter(able.iter().map(candidate));
        let subtree_cost = median(self.subtree_costs.iter().copied().map(Some));
        let (leaves, subtree_cost) = (self.leaves.count(), subtree_cost.unwrap_or_default());
        let work = Work { gaps: &self.gaps(), leaves, subtree_cost };
        let is_member = |worker| members.get(worker).is_some_and(Member::is_current);
        let habit = self.habit.as_mut().filter(|_| self.by_worker.is_empty() && !able.is_empty());
        let kept = habit.map(|habit| habit.share(&work, able, &candidates, is_member));
        let may_leave_gaps = kept.as_ref().is_some_and(|kept| kept.iter().any(|it| !it.is_empty()));
        let shares =
            kept.filter(|_| may_leave_gaps).unwrap_or_else(|| plan::share(&work, &candidates));

        for (&worker, nodes) in able.iter().zip(shares).filter(|(_, nodes)| !nodes.is_empty()) {
            let lease = self.by_worker.entry(worker).or_default();
            if lease.outstanding() == 0 {
                lease.since = cluster.now();
            }
            lease.nodes.extend(nodes.into_iter().map(|node| (node, None)));
        }
        if may_leave_gaps && !self.gaps().is_empty() {
            self.fill_gaps(cluster, able);
        }
    }

    /// Notes the tally of a subtree, and returns the worker's lease if the subtree is part of it.
    pub(super) fn computed(
        &mut self,
        worker: WorkerId,
        node: Node,
        tally: Tally,
        now: Duration,
    ) -> Option<&Lease> {
        let lease = self.by_worker.get_mut(&worker)?;
        if lease.nodes.get_mut(&node)?.replace(tally).is_none() {
            lease.since = now;
        }
        Some(lease)
    }

    /// Takes from `worker` the subtrees that it has not computed, and returns them.
    pub(super) fn take_uncomputed(&mut self, worker: WorkerId) -> Vec<Node> {
        let Some(lease) = self.by_worker.get_mut(&worker) else { return Vec::new() };
        lease.nodes.extract_if(.., |_, tally| tally.is_none()).map(|(node, _)| node).collect()
    }

    pub(super) fn take_tally(&mut self, worker: WorkerId, node: Node) -> Option<Tally> {
        self.by_worker.get_mut(&worker)?.nodes.get_mut(&node)?.take()
    }

    /// Measures what a subtree costs, from the time for which the step waited for its reduction. In
    /// that time the average worker has sent each of its subtrees, and received one more.
    pub(super) fn time_reduction(&mut self, cluster: &Cluster, started: Duration) {
        let computed = self.by_worker.values().map(|lease| lease.since).max().unwrap_or(started);
        cluster.record_time("reduce", computed);
        let subtrees: u32 = self.by_worker.values().map(|lease| lease.nodes.len() as u32).sum();
        let (workers, waited) = (self.len(), cluster.now() - computed);
        if workers > 1 {
            self.subtree_costs.truncate(COSTS_KEPT - 1);
            self.subtree_costs.push_front(waited * workers / (subtrees + workers));
        }
    }
}
