//! Checks: the workers hash their state, and those that differ from the majority are healed.
//!
//! Devices of several kinds compute updates that differ in their last bits, with nobody at fault.
//! In such a *mixed* run:
//!
//! 1. Current members of one kind have the same bits. A difference among them is a divergence.
//! 2. At each check the largest group of equal replicas leads, and the run stands still while the
//!    others *align*: they load its state and are checked again. So what is saved, evaluated or
//!    left at the end is one state.
//! 3. A member keeps its own state until it has the leader's, in case the leaders die.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flockstep_core::config::Interval;
use flockstep_core::message::control::Order;
use flockstep_core::workload::Hashes;
use flockstep_core::{Config, Digest, Event, Round, WorkerId};

use super::history::History;
use super::replica::{Cluster, Member, Standing};
use super::run::Run;
use super::shares;
use super::vote::{self, Verdict};
use crate::cluster::OrderId;

/// By default, replicas are checked this often, unless that takes too much of the run's time.
pub(super) const PERIOD: Duration = Duration::from_secs(10);
/// The time between two checks is at least this many times their cost, which keeps them to 0.5%.
const SPACING: u32 = 200;
/// A newcomer is checked once it is this near the head, as the others wait while it gets there.
const NEAR_ENOUGH: u64 = 2;

/// When the next check is due, and what the last one found.
#[derive(Debug, Default)]
pub(super) struct Checks {
    due: bool,
    /// A save has shown that the replicas differ, and no check has settled it yet.
    in_doubt: bool,
    /// The digest on which the replicas agreed, if they were checked at the head.
    digest: Option<Digest>,
    last: Duration,
    /// The time of the shortest check so far. A longer one also waited for something else.
    cost: Option<Duration>,
    /// How much longer the run last stood still for members to align.
    alignment_cost: Duration,
    /// The first two kinds of device that have joined.
    kinds: Vec<String>,
    /// How often holders have differed since the run last got past that, and at which step.
    ruins: (u32, u64),
}

impl Checks {
    pub(super) fn is_due(&self) -> bool {
        self.due || self.in_doubt
    }

    pub(super) fn digest(&self) -> Option<Digest> {
        self.digest
    }

    pub(super) fn cost(&self) -> Duration {
        self.cost.unwrap_or_default() + self.alignment_cost
    }

    pub(super) fn want(&mut self) {
        self.due = true;
    }

    pub(super) fn doubt(&mut self) {
        (self.digest, self.in_doubt) = (None, true);
    }

    /// A run stays mixed once it is, because a member may hold the bits of a kind that has left.
    pub(super) fn is_mixed(&self) -> bool {
        self.kinds.len() > 1
    }

    pub(super) fn note_kind_of(&mut self, cluster: &mut Cluster, worker: WorkerId) {
        let kind = &cluster.members[worker].kind;
        if !self.is_mixed() && !self.kinds.contains(kind) {
            self.kinds.push(kind.clone());
            if self.is_mixed() {
                cluster.emit(Event::MixedDevices { kinds: self.kinds.clone() });
            }
        }
    }

    pub(super) fn adopt(&mut self, now: Duration) {
        let (in_doubt, kinds) = (self.in_doubt, std::mem::take(&mut self.kinds));
        *self = Self { in_doubt, kinds, last: now, ruins: self.ruins, ..Self::default() };
    }

    pub(super) fn count_ruin(&mut self, step: u64) -> u32 {
        self.ruins = (self.ruins.0 + 1, step);
        self.ruins.0
    }

    pub(super) fn after_commit(&mut self, history: &History, now: Duration) {
        let spacing = self.cost() * SPACING;
        let every = history.config().check_every.unwrap_or(Interval::Time(spacing.max(PERIOD)));
        (self.due, self.digest) = (every.is_due(&history.head(), now - self.last), None);
    }

    /// If the check that ends now follows an alignment, measures how long that took.
    pub(super) fn time_alignment(&mut self, cluster: &Cluster) {
        if self.digest.is_some() && cluster.members.iter().any(|member| member.aligning) {
            self.alignment_cost = cluster.now() - self.last;
        }
    }

    /// Notes that a check which was `started` then has found the `digest` of `step`.
    pub(super) fn record(
        &mut self,
        cluster: &mut Cluster,
        step: u64,
        digest: Digest,
        started: Duration,
    ) {
        let cost = cluster.now() - started;
        self.ruins.0 *= u32::from(step < self.ruins.1);
        (self.digest, self.in_doubt, self.last) = (Some(digest), false, cluster.now());
        self.cost = Some(self.cost.map_or(cost, |least| least.min(cost)));
        cluster.record_time("check", started);
        let (workers, seconds) = (cluster.members.current_count(), cost.as_secs_f64());
        cluster.emit(Event::ReplicasChecked { step, digest, workers, seconds });
    }
}

/// The check that is under way.
#[derive(Debug)]
pub(super) struct Check {
    round: Round,
    started: Duration,
    voters: BTreeSet<WorkerId>,
    awaited: BTreeSet<WorkerId>,
    /// Those that were late already. They are waited for only if their votes could matter.
    late: BTreeSet<WorkerId>,
    digests: BTreeMap<WorkerId, Digest>,
    /// If the optimizer is shared out, its units, and what each holder has of them.
    units: usize,
    shares: BTreeMap<WorkerId, Box<Hashes>>,
    /// When to stop waiting for the rest, once there is a vote.
    deadline: Option<Duration>,
}

#[derive(Debug, Default)]
pub(super) struct CheckResult {
    pub(super) started: Duration,
    /// The workers that were waited for in vain.
    pub(super) unanswered: Vec<WorkerId>,
    /// The digest that has won, unless nobody has voted.
    pub(super) digest: Option<Digest>,
    pub(super) findings: Vec<(WorkerId, Finding)>,
    /// Whether the holders of a shared optimizer differ, so that no replica can be trusted.
    pub(super) is_ruined: bool,
}

/// What a check has found of one replica.
#[derive(Debug, Clone, Copy)]
pub(super) enum Finding {
    Agrees,
    /// It differs from replicas that it should equal, which may be a `majority`.
    Diverged {
        majority: bool,
    },
    /// It differs only as its kind of device does, and must align.
    OtherKind,
    /// It was not asked, or has not answered.
    Absent,
}

impl Check {
    /// The current members vote. A newcomer must match them and cannot outvote them, so newcomers
    /// vote only when there is nobody else.
    pub(super) fn start(run: &mut Run) -> Self {
        let (units, step, cluster) = (run.units().len(), run.history.step(), &mut run.cluster);
        let mut voters = BTreeSet::from_iter(cluster.members.ids(Member::is_current));
        if voters.is_empty() {
            voters.extend(cluster.members.ids(Member::has_state));
        }
        let mut awaited = voters.clone();
        awaited.extend(cluster.members.ids(|member| is_ready(member, step) || is_holder(member)));
        let (round, started) = (cluster.next_round(), cluster.now());
        awaited.iter().for_each(|&worker| cluster.send(worker, round, Order::Check));
        let late = awaited.extract_if(.., |&worker| cluster.members[worker].late).collect();
        let (digests, shares, deadline) = Default::default();
        Self { round, started, voters, awaited, late, digests, units, shares, deadline }
    }

    pub(super) fn deadline(&self, cluster: &Cluster) -> Option<Duration> {
        self.deadline.filter(|_| self.is_covered(cluster, self.digests.keys()))
    }

    fn is_covered<'a>(&self, cluster: &Cluster, by: impl Iterator<Item = &'a WorkerId>) -> bool {
        self.units == 0 || shares::cover(self.units, by.map(|&worker| &cluster.members[worker]))
    }

    pub(super) fn awaited(&self) -> Vec<WorkerId> {
        self.awaited.iter().copied().collect()
    }

    pub(super) fn forget(&mut self, worker: WorkerId) {
        self.voters.remove(&worker);
        self.awaited.remove(&worker);
        self.late.remove(&worker);
        self.digests.remove(&worker);
        self.shares.remove(&worker);
    }

    /// Takes a worker's digest, and says whether the check may have a result now.
    pub(super) fn answered(
        &mut self,
        cluster: &mut Cluster,
        history: &History,
        from: OrderId,
        digest: Digest,
        share: Option<Box<Hashes>>,
    ) -> bool {
        let (OrderId { worker, round }, now) = (from, cluster.now());
        if round != self.round || !(self.awaited.remove(&worker) || self.late.remove(&worker)) {
            return false;
        }
        self.digests.insert(worker, digest);
        self.shares.extend(share.map(|hashes| (worker, hashes)));
        let member = &mut cluster.members[worker];
        (member.progress.applied, member.progress.idle, member.late) =
            (history.step(), true, false);
        if self.voters.contains(&worker) {
            let patience = (4 * (now - self.started)).max(history.config().heartbeat_timeout);
            self.deadline.get_or_insert(now + patience);
        }
        self.awaited.is_empty() || self.units > 0
    }

    /// The result, once all have answered who could change it, or the time is up.
    pub(super) fn result(&self, cluster: &Cluster, is_mixed: bool) -> Option<CheckResult> {
        if !self.is_covered(cluster, self.digests.keys()) {
            let asked = self.digests.keys().chain(&self.awaited).chain(&self.late);
            return (!self.is_covered(cluster, asked)).then(CheckResult::default);
        }
        let votes = self.votes(cluster, |member| self.voters.contains(&member.id()));
        let verdict = vote::count(votes.into_iter(), self.voters.len());
        // A majority says nothing of a share, which only its other holders have.
        let has_share = |&worker: &WorkerId| is_holder(&cluster.members[worker]);
        let settled = self.late.is_empty()
            || (verdict.is_some_and(|it| it.majority) && !self.late.iter().any(has_share));
        let overdue = self.deadline.is_some_and(|deadline| deadline <= cluster.now());
        if !(overdue || (self.awaited.is_empty() && settled)) {
            return None;
        }
        let replicas = cluster.members.iter().filter(|member| member.has_state());
        let find = |member: &Member| {
            Some((member.id(), self.finding(cluster, member, verdict?, is_mixed)))
        };
        let (findings, digest) = (replicas.filter_map(find).collect(), verdict.map(|it| it.digest));
        let (started, unanswered) = (self.started, self.awaited());
        let mut result = CheckResult { started, unanswered, digest, findings, is_ruined: false };
        if self.units > 0 && digest.is_some() {
            result.digest = self.unite(cluster, &result.findings);
            result.is_ruined = result.digest.is_none();
        }
        Some(result)
    }

    /// The digest of the state that the shares make, unless any two that matter differ.
    fn unite(&self, cluster: &Cluster, findings: &[(WorkerId, Finding)]) -> Option<Digest> {
        let mut whole: Option<Hashes> = None;
        for (worker, finding) in findings {
            let member = &cluster.members[*worker];
            match (finding, self.shares.get(worker)) {
                (Finding::Agrees, Some(share)) => {
                    whole.get_or_insert_with(|| Hashes::clone(share)).merge(share).then_some(())?;
                }
                (Finding::Diverged { .. }, _) if member.is_current() || is_holder(member) => {
                    return None;
                }
                _ => {}
            }
        }
        whole.map(|whole| whole.digest())
    }

    /// The rank and the digest of each `wanted` member that has answered.
    fn votes(&self, cluster: &Cluster, wanted: impl Fn(&Member) -> bool) -> Vec<(u32, Digest)> {
        let all = self.digests.iter().map(|(&worker, &digest)| (&cluster.members[worker], digest));
        all.filter(|(member, _)| wanted(member))
            .map(|(member, digest)| (member.rank, digest))
            .collect()
    }

    fn finding(
        &self,
        cluster: &Cluster,
        member: &Member,
        verdict: Verdict,
        is_mixed: bool,
    ) -> Finding {
        let Some(&digest) = self.digests.get(&member.id()) else { return Finding::Absent };
        if digest == verdict.digest {
            return Finding::Agrees;
        }
        if !is_mixed {
            return Finding::Diverged { majority: verdict.majority };
        }
        let alike = self.votes(cluster, |other| other.is_current() && other.kind == member.kind);
        match vote::count(alike.iter().copied(), alike.len()) {
            Some(Verdict { digest: usual, majority }) if member.is_current() && usual != digest => {
                Finding::Diverged { majority }
            }
            _ => Finding::OtherKind,
        }
    }
}

fn is_holder(member: &Member) -> bool {
    member.has_state() && !member.held.is_empty()
}

fn is_ready(member: &Member, step: u64) -> bool {
    member.standing == Standing::Unchecked && !member.late && member.lag(step) <= NEAR_ENOUGH
}

pub(super) fn newcomer_is_ready(cluster: &Cluster, step: u64) -> bool {
    cluster.members.iter().any(|member| is_ready(member, step))
}

/// Makes a worker that has agreed at `step` current.
pub(super) fn confirm(cluster: &mut Cluster, worker: WorkerId, step: u64) {
    let member = &mut cluster.members[worker];
    let is_routine = member.is_current() || (member.aligning && member.has_been_current);
    (member.standing, member.has_been_current) = (Standing::Current, true);
    (member.failed_heals, member.aligning) = (0, false);
    if !is_routine {
        cluster.emit(Event::WorkerReady { worker, step });
    }
}

/// Whether the run must wait for a member to align. It goes on without one that is cut off or
/// stuck, which is then healed as any other is.
pub(super) fn awaits_alignment(cluster: &Cluster, config: &Config) -> bool {
    cluster.members.iter().any(|member| {
        member.aligning
            && !member.late
            && !member.is_partitioned()
            && !member.is_stuck(config.heartbeat_timeout, cluster.now())
    })
}
