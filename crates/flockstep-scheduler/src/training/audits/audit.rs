//! The audit that is under way. In each *turn*, all its workers compute the same micro-batch.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flockstep_core::audit::Opinion;
use flockstep_core::message::control::Order;
use flockstep_core::{Event, Round, WorkerId};

use super::verdict::{self, Verdict, Vote};
use crate::cluster::OrderId;
use crate::training::history::History;
use crate::training::replica::{Cluster, Member};
use crate::training::run::Run;

/// The turns that follow a mismatch. They take each micro-batch twice.
const TRIAL: u32 = 16;

#[derive(Debug)]
pub(in crate::training) struct Audit {
    pub(super) started: Duration,
    /// The device of each of its workers, and whether that worker may have contributed to a step.
    pub(super) workers: BTreeMap<WorkerId, (String, bool)>,
    /// Those that have stopped answering, as they are late or gone.
    pub(super) absent: BTreeSet<WorkerId>,
    /// Those that were absent, and have been asked once more.
    recalled: BTreeSet<WorkerId>,
    /// The votes of the turn in hand, and after a mismatch all since then.
    pub(super) votes: Vec<Vote>,
    /// The number of turns that each worker has passed, with another that had its bits.
    pub(super) passed: BTreeMap<WorkerId, (u32, WorkerId)>,
    pub(super) is_reproducible: bool,
    pub(super) turns: u32,
    /// The turns that may follow, and the time after which none starts unless there is a mismatch.
    left: u32,
    until: Duration,
    /// The micro-batch of the turn in hand, which may be past the step's last, and then wraps round.
    pub(super) index: u32,
    /// The one on which workers first differed.
    pub(super) mismatch: Option<u32>,
    round: Round,
    turn_started: Duration,
    awaited: BTreeSet<WorkerId>,
    deadline: Option<Duration>,
}

impl Audit {
    /// One of up to so many `turns` within that `time`. It has no workers yet.
    pub(super) fn new(run: &Run, (turns, time): (u32, Duration)) -> Self {
        let (absent, recalled, votes, passed, awaited, round) = Default::default();
        Self {
            started: run.now(),
            workers: BTreeMap::new(),
            absent,
            recalled,
            votes,
            passed,
            is_reproducible: true,
            turns: 0,
            left: turns,
            until: run.now() + time,
            index: run.audits.next_index,
            mismatch: None,
            round,
            turn_started: run.now(),
            awaited,
            deadline: None,
        }
    }

    /// Makes the turns that follow a trial, of the workers whose votes differ.
    pub(super) fn note_mismatch(&mut self, run: &mut Run) {
        let workers = self.votes.iter().map(|vote| vote.worker).collect();
        run.cluster.emit(Event::AuditFailed { step: run.history.step() + 1, workers });
        (self.mismatch, self.left) = (Some(self.index), TRIAL - 1);
    }

    /// Whether `worker` might settle a dispute: it is new to the trial, or has missed some of it.
    pub(super) fn lacks(&self, worker: WorkerId) -> bool {
        !self.workers.contains_key(&worker)
            || (self.absent.contains(&worker) && !self.recalled.contains(&worker))
    }

    pub(super) fn drop_turn(&mut self) {
        self.awaited.clear();
        self.votes.clear();
    }

    /// Starts the next turn with `workers`. After a mismatch, the trial starts again.
    pub(super) fn go_on_with(&mut self, run: &mut Run, workers: &[WorkerId]) {
        if let Some(index) = self.mismatch {
            (self.index, self.left) = (index, TRIAL);
            self.recalled.extend(workers.iter().filter(|it| self.absent.contains(it)));
        }
        self.absent = self.workers.keys().copied().filter(|it| !workers.contains(it)).collect();
        let describe =
            |member: &Member| (member.id(), (member.device.clone(), member.has_worked()));
        self.workers.extend(workers.iter().map(|&worker| describe(&run.cluster.members[worker])));
        self.order(run);
    }

    fn order(&mut self, run: &mut Run) {
        self.awaited =
            self.workers.keys().copied().filter(|it| !self.absent.contains(it)).collect();
        (self.round, self.turn_started, self.deadline) =
            (run.cluster.next_round(), run.now(), None);
        let index = self.micro_batch(&run.history);
        for &worker in &self.awaited {
            run.cluster.send(worker, self.round, Order::Audit { index });
        }
    }

    fn micro_batch(&self, history: &History) -> u32 {
        self.index % history.model().batching.micro_batches(history.position()).max(1)
    }

    pub(in crate::training) fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub(in crate::training) fn awaited(&self) -> Vec<WorkerId> {
        self.awaited.iter().copied().collect()
    }

    /// Its votes stay, as a faulty device is likely to crash too.
    pub(in crate::training) fn forget(&mut self, worker: WorkerId) {
        self.awaited.remove(&worker);
        self.absent.extend(self.workers.contains_key(&worker).then_some(worker));
    }

    /// Takes a worker's result, and says whether the turn is over.
    pub(in crate::training) fn answered(
        &mut self,
        cluster: &Cluster,
        history: &History,
        from: OrderId,
        opinion: Option<Opinion>,
    ) -> bool {
        if from.round != self.round || !self.awaited.remove(&from.worker) {
            return false;
        }
        let (members, now) = (&cluster.members, cluster.now());
        if let Some(Opinion { digest, reproducible }) = opinion {
            let (worker, member, index) =
                (from.worker, &members[from.worker], self.micro_batch(history));
            let (kind, is_veteran) =
                (member.kind.clone(), member.is_audited || member.has_worked());
            self.votes.push(Vote { worker, kind, is_veteran, index, digest });
            self.is_reproducible &= reproducible;
        }
        self.deadline.get_or_insert_with(|| {
            let paces = self.awaited.iter().filter_map(|&worker| members[worker].progress.pace);
            let slowest = paces.fold(now - self.turn_started, Duration::max);
            now + (4 * slowest).max(history.config().heartbeat_timeout)
        });
        self.awaited.is_empty()
    }

    /// Ends the turn if it is over, and starts the next. Says whether there is none.
    pub(in crate::training) fn review(&mut self, run: &mut Run) -> bool {
        if self.mismatch.is_none() && run.must_wind_down() {
            self.absent.extend(self.workers.keys());
            self.votes.clear();
            return true;
        }
        if !self.awaited.is_empty() && self.deadline.is_none_or(|deadline| run.now() < deadline) {
            return false;
        }
        for worker in self.awaited() {
            run.mark_late(worker);
            self.forget(worker);
        }
        (self.turns, self.left) = (self.turns + 1, self.left - 1);
        match self.mismatch {
            _ if !self.is_reproducible => return true,
            Some(_) => self.index += u32::from(self.left.is_multiple_of(2)),
            None if verdict::of(&self.votes) == Verdict::Agreed => self.pass(),
            None => self.note_mismatch(run),
        }
        let next_ends = 2 * run.now() - self.turn_started;
        let is_over = self.left == 0
            || (self.mismatch.is_none() && next_ends > self.until)
            || self.absent.len() == self.workers.len();
        if !is_over {
            self.order(run);
        }
        is_over
    }

    pub(super) fn pass(&mut self) {
        self.votes.sort_by_key(|vote| (vote.digest, vote.worker));
        for alike in self.votes.chunk_by(|a, b| a.digest == b.digest).filter(|it| it.len() > 1) {
            for (vote, next) in alike.iter().zip(alike.iter().cycle().skip(1)) {
                self.passed.entry(vote.worker).or_insert((0, next.worker)).0 += 1;
            }
        }
        self.votes.clear();
        self.index += 1;
    }
}
