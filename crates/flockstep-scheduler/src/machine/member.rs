//! What the scheduler keeps for each worker.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::admin::MemberStatus;
use flockstep_core::message::comm::Peer;
use flockstep_core::message::control::{Commit, Ending, Progress, Registration};
use flockstep_core::{Head, Round, SessionId, WorkerId};

/// A member's way from registering to getting leases.
///
/// ```text
/// Stale -> Fetching -> Unchecked -> Current
/// ```
///
/// The last three are the *followers*: they take part in every reduction and get every commit.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Standing {
    /// It needs the run's state, unless it is known to hold a `head` with the same history.
    Stale { head: Option<Head> },
    /// It is evicted for a failed link, and probes its peers until it reaches them all.
    Cut { head: Option<Head>, probe: Probe },
    /// It takes the state from `donors`.
    Fetching { round: Round, donors: Vec<WorkerId> },
    /// It has the run's history, but no check has confirmed its state.
    Unchecked,
    /// It agreed in the latest check.
    Current,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Probe {
    DueAt(Duration),
    Sent(Round),
}

#[derive(Debug)]
pub(super) struct Member {
    pub(super) peer: Peer,
    pub(super) pid: u32,
    pub(super) rank: u32,
    pub(super) session: SessionId,
    pub(super) has_run_dir: bool,
    /// Its [kind](flockstep_core::workload::Probe::kind) of device.
    pub(super) kind: String,
    pub(super) heard: Duration,
    pub(super) standing: Standing,
    pub(super) progress: Progress,
    /// Its compute thread missed a deadline. Nothing more is asked of it until it reports idle.
    pub(super) late: bool,
    /// It fell so far behind that the run pauses for it.
    pub(super) awaited: bool,
    /// While its heartbeats show it busy at one step and getting nothing done: that step, and the
    /// time of the first.
    pub(super) busy_since: Option<(u64, Duration)>,
    /// How often the run has stopped waiting for it.
    pub(super) times_stuck: u32,
    pub(super) leaving: bool,
    /// Why it is leaving, if that is because it cannot go on, and the micro-batch at fault.
    pub(super) unable: Option<(Ending, Option<u64>)>,
    /// The steps to which it has contributed, and those since the latest.
    pub(super) updates: u64,
    pub(super) steps_unleased: u32,
    /// The transfers to it that have failed, or given a wrong state, since it was last current.
    pub(super) failed_heals: u32,
    /// It takes the state of another kind of device, and the run waits for that.
    pub(super) aligning: bool,
    /// It has been current.
    pub(super) proven: bool,
    /// The commit that rides on its next command.
    pub(super) unsent_commit: Option<Arc<Commit>>,
}

impl Member {
    pub(super) fn id(&self) -> WorkerId {
        self.peer.id
    }

    pub(super) fn is_current(&self) -> bool {
        self.standing == Standing::Current
    }

    /// Whether it has the run's state, or will once it has applied its commits.
    pub(super) fn has_state(&self) -> bool {
        matches!(self.standing, Standing::Unchecked | Standing::Current)
    }

    pub(super) fn awaits_transfer(&self) -> bool {
        matches!(self.standing, Standing::Stale { .. }) && self.progress.idle
    }

    pub(super) fn follows(&self) -> bool {
        self.has_state() || matches!(self.standing, Standing::Fetching { .. })
    }

    /// The history that it holds, when the run's is `head`.
    pub(super) fn history(&self, head: Head) -> Option<Head> {
        match self.standing {
            Standing::Stale { head } | Standing::Cut { head, .. } => head,
            Standing::Fetching { .. } => None,
            Standing::Unchecked | Standing::Current => Some(head),
        }
    }

    /// The commits up to `head` that it is not known to have applied.
    pub(super) fn lag(&self, head: &Head) -> u64 {
        head.step.saturating_sub(self.progress.applied)
    }

    /// Whether its compute has got nothing done for longer than `patience`. That doubles each time,
    /// so that even the slowest job fits in the end.
    pub(super) fn is_stuck(&self, patience: Duration, now: Duration) -> bool {
        let patience = patience.saturating_mul(2_u32.saturating_pow(self.times_stuck));
        self.busy_since.is_some_and(|(_, since)| now - since > patience)
    }

    pub(super) fn note(&mut self, progress: Progress, now: Duration) {
        // A window keeps a worker at one step for long, but its queue shrinks.
        let advances = progress.queues.compute < self.progress.queues.compute;
        let same = self.busy_since.filter(|&(step, _)| step == progress.applied && !advances);
        self.busy_since = same.or(Some((progress.applied, now))).filter(|_| !progress.idle);
        self.late &= !progress.idle;
        // A fetching worker speaks of a state that it has given up.
        if !matches!(self.standing, Standing::Fetching { .. }) {
            self.progress = progress;
        }
    }

    pub(super) fn status(&self, now: Duration) -> MemberStatus {
        let mut status = MemberStatus::new(self.peer, self.rank);
        (status.step, status.queues) = (self.progress.applied, self.progress.queues);
        (status.last_seen, status.active) = (now - self.heard, self.is_current());
        status.updates = self.updates;
        status
    }
}

/// The members, in rank order. Indexing is for ids that are known to be members.
#[derive(Debug, Default)]
pub(super) struct Members {
    by_rank: BTreeMap<u32, Member>,
    ranks: BTreeMap<WorkerId, u32>,
    sessions: BTreeMap<SessionId, WorkerId>,
    next_rank: u32,
}

impl Members {
    pub(super) fn insert(
        &mut self,
        session: SessionId,
        registration: &Registration,
        now: Duration,
    ) {
        let rank = self.next_rank;
        self.next_rank += 1;
        self.ranks.insert(registration.peer.id, rank);
        self.sessions.insert(session, registration.peer.id);
        let member = Member {
            peer: registration.peer,
            pid: registration.pid,
            rank,
            session,
            has_run_dir: registration.has_run_dir,
            kind: registration.probe.as_ref().map(|probe| probe.kind.clone()).unwrap_or_default(),
            heard: now,
            standing: Standing::Stale { head: registration.head },
            progress: registration.progress,
            late: false,
            awaited: false,
            busy_since: None,
            times_stuck: 0,
            leaving: false,
            unable: None,
            updates: 0,
            steps_unleased: 0,
            failed_heals: 0,
            aligning: false,
            proven: false,
            unsent_commit: None,
        };
        self.by_rank.insert(rank, member);
    }

    pub(super) fn remove(&mut self, worker: WorkerId) -> Option<Member> {
        let member = self.by_rank.remove(&self.ranks.remove(&worker)?)?;
        self.sessions.remove(&member.session);
        Some(member)
    }

    pub(super) fn get(&self, worker: WorkerId) -> Option<&Member> {
        self.by_rank.get(self.ranks.get(&worker)?)
    }

    pub(super) fn of_session(&self, session: SessionId) -> Option<WorkerId> {
        self.sessions.get(&session).copied()
    }

    pub(super) fn len(&self) -> u32 {
        self.by_rank.len() as u32
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Member> + Clone {
        self.by_rank.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.by_rank.values_mut()
    }

    pub(super) fn ids(&self, wanted: impl Fn(&Member) -> bool) -> Vec<WorkerId> {
        self.iter().filter(|member| wanted(member)).map(Member::id).collect()
    }

    /// The `wanted` members that are not late, or all of them if all are.
    pub(super) fn prompt(&self, wanted: impl Fn(&Member) -> bool) -> Vec<WorkerId> {
        let prompt = self.ids(|member| wanted(member) && !member.late);
        if prompt.is_empty() { self.ids(wanted) } else { prompt }
    }
}

impl Index<WorkerId> for Members {
    type Output = Member;

    fn index(&self, worker: WorkerId) -> &Member {
        &self.by_rank[&self.ranks[&worker]]
    }
}

impl IndexMut<WorkerId> for Members {
    fn index_mut(&mut self, worker: WorkerId) -> &mut Member {
        self.by_rank.get_mut(&self.ranks[&worker]).expect("both maps have the same members")
    }
}
