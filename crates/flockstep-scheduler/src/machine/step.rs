//! An attempt at a step: who computes what, who reduces it, and what has come back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::comm::{Peer, Reduction, Roster};
use flockstep_core::message::control::Order;
use flockstep_core::tree::{Leaves, Node};
use flockstep_core::window::Contribution;
use flockstep_core::{Round, Tally, WorkerId};

use super::member::Member;
use super::{Errand, Machine, Phase};
use crate::plan::{self, Candidate, Work};

/// A gradient gets one more owner for each this many bytes, so that small ones open few links.
const BYTES_PER_OWNER: usize = 256 << 10;
/// The cost of a subtree is the median over this many steps.
const COSTS_KEPT: usize = 5;
/// A worker with no lease is thought this much faster with each step, so that one bad measurement
/// does not leave it idle for ever.
const BENEFIT_OF_THE_DOUBT: f64 = 0.97;

#[derive(Debug)]
pub(super) struct Attempt {
    pub(super) round: Round,
    pub(super) leaves: Leaves,
    /// When the step's first attempt began.
    pub(super) started: Duration,
    pub(super) leases: BTreeMap<WorkerId, Lease>,
    /// The followers that do not hold the reduced gradient yet.
    pub(super) unreduced: BTreeSet<WorkerId>,
    /// Set once this attempt cannot succeed: when to make the next.
    pub(super) replan_at: Option<Duration>,
    /// The subtrees that were taken from late workers.
    pub(super) taken_over: Vec<Node>,
    /// In the modes that have windows, an attempt has no leases of its own, and merges these.
    pub(super) merging: Vec<Contribution>,
    /// When to look for late workers.
    pub(super) review_at: Option<Duration>,
}

#[derive(Debug, Default)]
pub(super) struct Lease {
    /// Each subtree, with its tally once it is computed.
    pub(super) nodes: BTreeMap<Node, Option<Tally>>,
    /// When the worker could start on what it has yet to compute.
    pub(super) since: Duration,
}

impl Lease {
    /// The leaves in the subtrees that are not computed.
    pub(super) fn outstanding(&self) -> u32 {
        self.nodes.iter().filter(|(_, tally)| tally.is_none()).map(|(node, _)| node.size()).sum()
    }
}

impl Attempt {
    pub(super) fn new(round: Round, leaves: Leaves, started: Duration) -> Self {
        Self {
            round,
            leaves,
            started,
            leases: BTreeMap::new(),
            unreduced: BTreeSet::new(),
            replan_at: None,
            taken_over: Vec::new(),
            merging: Vec::new(),
            review_at: None,
        }
    }

    /// Every leased subtree with its worker, from left to right.
    pub(super) fn cover(&self) -> Vec<(Node, WorkerId)> {
        let leases = self.leases.iter();
        let mut cover: Vec<_> = leases
            .flat_map(|(&worker, lease)| lease.nodes.keys().map(move |&node| (node, worker)))
            .collect();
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
}

impl Machine {
    pub(super) fn start_step(&mut self) {
        self.waiting_for = None;
        let leaves = self.model().batching.leaves(self.position());
        self.launch(Attempt::new(self.round, leaves, self.now));
    }

    /// Looks at the attempt after any change, and makes a new one if this one cannot succeed.
    pub(super) fn review_attempt(&mut self) {
        if self.must_wind_down() || self.current_count() < self.config.min_workers {
            return self.enter(Phase::Boundary);
        }
        self.take_over_late_leases();
        let joined = self.follow_those_on_head() | self.start_transfers();
        let failed = matches!(&self.phase, Phase::Stepping(attempt) if attempt.replan_at.is_some_and(|at| at <= self.now));
        if (joined || failed)
            && let Phase::Stepping(attempt) = std::mem::replace(&mut self.phase, Phase::Boundary)
        {
            self.launch(attempt);
        }
    }

    /// Leases out what `attempt` lacks, and orders it under a new round. Survivors keep their
    /// leases, so they compute nothing twice.
    fn launch(&mut self, mut attempt: Attempt) {
        attempt
            .leases
            .retain(|&worker, _| self.members.get(worker).is_some_and(Member::is_current));
        let able = self.members.prompt(Member::is_current);
        self.fill_gaps(&mut attempt, &able);

        let elements = self.model().outline.elements;
        let owners = (elements * size_of::<f32>() / BYTES_PER_OWNER).clamp(1, able.len());
        let mut owners = Vec::from_iter(able[..owners].iter().map(|&it| self.members[it].peer));
        // Each host's members take turns to deal with the owners, and so share those of another.
        owners.sort_by_key(|owner| owner.address.ip());
        let owners = Arc::<[Peer]>::from(owners);
        let followers = self.members.iter().filter(|member| member.follows());
        let members = followers.map(|member| member.peer).collect();
        let mut roster = Roster::new(members, attempt.cover());
        roster.has_neighbours = true;
        let roster = Arc::new(roster);

        attempt.round = self.next_round();
        attempt.unreduced = roster.members.iter().map(|peer| peer.id).collect();
        let owning: BTreeSet<_> = owners.iter().map(|peer| peer.id).collect();
        let hosts = roster.by_host();
        let shared = |host: &Roster| (2..roster.members.len()).contains(&host.members.len());
        let hosts = hosts.into_iter().filter(|(_, host)| shared(host));
        let hosts = BTreeMap::from_iter(hosts.map(|(address, host)| (address, Arc::new(host))));
        for Peer { id, address } in &roster.members {
            let mut reduction =
                Reduction::new(elements, attempt.leaves.count(), Arc::clone(&owners));
            reduction.neighbours = hosts.get(&address.ip()).cloned();
            let lease = attempt.leases.get(id).into_iter();
            reduction.nodes = lease.flat_map(|lease| lease.nodes.keys().copied()).collect();
            reduction.roster = owning.contains(id).then(|| Arc::clone(&roster));
            self.send(*id, attempt.round, Order::Step(reduction));
        }
        metrics::counter!("flockstep_scheduler_attempts_total").increment(1);
        attempt.replan_at = None;
        attempt.review_at = self.due_times(&attempt).into_iter().map(|due| due.1).min();
        self.phase = Phase::Stepping(attempt);
    }

    fn fill_gaps(&self, attempt: &mut Attempt, able: &[WorkerId]) {
        let fastest = able.iter().filter_map(|&worker| self.members[worker].progress.pace).min();
        let candidate = |worker: &WorkerId| {
            let member = &self.members[*worker];
            let doubt = BENEFIT_OF_THE_DOUBT.powf(member.steps_unleased.into());
            let pace = member.progress.pace.and_then(|pace| Some(pace.mul_f64(doubt)).max(fastest));
            Candidate {
                pace: pace.map(|pace| pace * attempt.leaves.chain),
                backlog: attempt.leases.get(worker).map_or(0, Lease::outstanding),
                host: member.peer.address.ip(),
            }
        };
        let candidates: Vec<_> = able.iter().map(candidate).collect();
        let subtree_cost = plan::median(self.subtree_costs.iter().copied().map(Some));
        let (leaves, subtree_cost) = (attempt.leaves.count(), subtree_cost.unwrap_or_default());
        let shares =
            plan::share(&Work { gaps: &attempt.gaps(), leaves, subtree_cost }, &candidates);

        for (&worker, nodes) in able.iter().zip(shares).filter(|(_, nodes)| !nodes.is_empty()) {
            let lease = attempt.leases.entry(worker).or_default();
            if lease.outstanding() == 0 {
                lease.since = self.now;
            }
            lease.nodes.extend(nodes.into_iter().map(|node| (node, None)));
        }
    }

    pub(super) fn computed(&mut self, from: Errand, node: Node, tally: Tally, pace: Duration) {
        let Phase::Stepping(attempt) = &mut self.phase else { return };
        let Some(lease) =
            attempt.leases.get_mut(&from.worker).filter(|_| from.round == attempt.round)
        else {
            return;
        };
        let Some(slot) = lease.nodes.get_mut(&node) else { return };
        if slot.replace(tally).is_none() {
            lease.since = self.now;
        }
        let member = &mut self.members[from.worker];
        member.progress.applied = self.head.step;
        member.progress.pace = Some(pace);
        member.late = false;
        // Until a step has been timed, the first lease to be finished is the yardstick.
        if self.usual_step.is_none() && lease.outstanding() == 0 {
            self.usual_step = Some(self.now - attempt.started);
            (attempt.review_at, self.stirred) = (Some(self.now), true);
        }
    }

    pub(super) fn retracted(&mut self, from: Errand) {
        if let Phase::Stepping(attempt) = &mut self.phase
            && from.round == attempt.round
        {
            (attempt.replan_at, self.stirred) = (Some(self.now), true);
        }
    }

    /// Measures what a subtree costs, from the time for which a step waited for its reduction. In
    /// that time the average worker has sent each of its subtrees, and received one more.
    fn note_subtree_cost(&mut self, attempt: &Attempt, waited: Duration) {
        let workers = attempt.leases.len() as u32;
        let subtrees = attempt.leases.values().map(|lease| lease.nodes.len() as u32).sum::<u32>();
        if workers > 1 {
            self.subtree_costs.truncate(COSTS_KEPT - 1);
            self.subtree_costs.push_front(waited * workers / (subtrees + workers));
        }
    }

    pub(super) fn reduced(&mut self, from: Errand) {
        let Phase::Stepping(attempt) = &mut self.phase else { return };
        if from.round == attempt.round
            && attempt.unreduced.remove(&from.worker)
            && attempt.unreduced.is_empty()
            && attempt.replan_at.is_none()
            && let Phase::Stepping(attempt) = std::mem::replace(&mut self.phase, Phase::Boundary)
        {
            self.stirred = true;
            let computed = attempt.leases.values().map(|lease| lease.since).max();
            let computed = computed.unwrap_or(attempt.started);
            self.record_phase("reduce", computed);
            self.note_subtree_cost(&attempt, self.now - computed);
            if self.has_windows() { self.commit_merge(attempt, true) } else { self.commit(attempt) }
        }
    }
}
