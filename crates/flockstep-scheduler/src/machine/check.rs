//! Comparing the replicas' digests.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flockstep_core::message::control::Order;
use flockstep_core::{Digest, Event, Round, WorkerId};

use super::member::{Member, Standing};
use super::{Errand, Machine, Phase};
use crate::vote::{self, Verdict};

/// A newcomer is checked once it is this near the head, as the others wait while it gets there.
const NEAR_ENOUGH: u64 = 2;

#[derive(Debug)]
pub(super) struct Check {
    round: Round,
    started: Duration,
    voters: BTreeSet<WorkerId>,
    pub(super) awaited: BTreeSet<WorkerId>,
    /// Those that were late already. They are waited for only if their votes could matter.
    late: BTreeSet<WorkerId>,
    digests: BTreeMap<WorkerId, Digest>,
    /// When to stop waiting for the rest, once there is a vote.
    pub(super) deadline: Option<Duration>,
}

impl Check {
    pub(super) fn forget(&mut self, worker: WorkerId) {
        self.voters.remove(&worker);
        self.awaited.remove(&worker);
        self.late.remove(&worker);
        self.digests.remove(&worker);
    }
}

impl Machine {
    fn is_ready_for_check(&self, member: &Member) -> bool {
        member.standing == Standing::Unchecked
            && !member.late
            && member.lag(&self.head) <= NEAR_ENOUGH
    }

    pub(super) fn newcomer_awaits_check(&self) -> bool {
        self.members.iter().any(|member| self.is_ready_for_check(member))
    }

    /// The current members vote. A newcomer must match them and cannot outvote them, so newcomers
    /// vote only when there is nobody else.
    pub(super) fn start_check(&mut self) {
        let mut voters = BTreeSet::from_iter(self.members.ids(Member::is_current));
        if voters.is_empty() {
            voters.extend(self.members.ids(Member::has_state));
        }
        let mut awaited = voters.clone();
        awaited.extend(self.members.ids(|member| self.is_ready_for_check(member)));
        let round = self.next_round();
        awaited.iter().for_each(|&worker| self.send(worker, round, Order::Check));
        let late = awaited.extract_if(.., |&worker| self.members[worker].late).collect();
        self.phase = Phase::Checking(Check {
            round,
            started: self.now,
            voters,
            awaited,
            late,
            digests: BTreeMap::new(),
            deadline: None,
        });
    }

    pub(super) fn checked(&mut self, from: Errand, digest: Digest) {
        let Phase::Checking(check) = &mut self.phase else { return };
        if from.round != check.round
            || !(check.awaited.remove(&from.worker) || check.late.remove(&from.worker))
        {
            return;
        }
        check.digests.insert(from.worker, digest);
        let member = &mut self.members[from.worker];
        (member.progress.applied, member.progress.idle, member.late) =
            (self.head.step, true, false);
        if check.voters.contains(&from.worker) {
            let patience = (4 * (self.now - check.started)).max(self.config.heartbeat_timeout);
            check.deadline.get_or_insert(self.now + patience);
        }
        self.stirred |= check.awaited.is_empty();
    }

    pub(super) fn review_check(&mut self) {
        let Phase::Checking(check) = &self.phase else { return };
        let votes = check.digests.iter().filter(|(worker, _)| check.voters.contains(worker));
        let votes = votes.map(|(&worker, &digest)| (self.members[worker].rank, digest));
        let verdict = vote::count(votes, check.voters.len());
        let settled = check.late.is_empty() || verdict.is_some_and(|verdict| verdict.majority);
        let overdue = check.deadline.is_some_and(|deadline| deadline <= self.now);
        if !(overdue || (check.awaited.is_empty() && settled)) {
            return;
        }
        let Phase::Checking(check) = std::mem::replace(&mut self.phase, Phase::Boundary) else {
            return;
        };
        self.stirred = true;
        check.awaited.iter().for_each(|&worker| self.mark_late(worker));
        // With no vote, the voters have gone. The boundary starts a check among whoever is left.
        let Some(verdict) = verdict else { return };

        let step = self.head.step;
        let diverged = self.diverged(&check.digests, verdict);
        if self.at_head.digest.is_some() && self.members.iter().any(|member| member.aligning) {
            self.cadence.alignment_cost = self.now - self.cadence.checked;
        }
        for worker in self.members.ids(Member::has_state) {
            match (check.digests.get(&worker), diverged.get(&worker)) {
                (Some(&digest), _) if digest == verdict.digest => self.confirm(worker),
                (_, Some(&Verdict { majority, .. })) => {
                    self.emit(Event::ReplicaDiverged { step, worker, majority });
                    self.order(worker, Order::Discard);
                    self.heal_failed(worker, "its digest differs from the run's");
                }
                (Some(_), None) => self.align(worker),
                // Only checked replicas lead.
                (None, None) => {
                    self.members[worker].standing = Standing::Unchecked;
                    self.abort_fetches_from(worker);
                    self.relieve_writer(worker, false);
                    self.revoke_leases(worker);
                }
            }
        }
        let cost = self.now - check.started;
        (self.at_head.digest, self.replicas_in_doubt) = (Some(verdict.digest), false);
        self.cadence.checked = self.now;
        self.cadence.check_cost =
            Some(self.cadence.check_cost.map_or(cost, |least| least.min(cost)));
        self.record_phase("check", check.started);
        let (digest, workers) = (verdict.digest, self.current_count());
        self.emit(Event::ReplicasChecked { step, digest, workers, seconds: cost.as_secs_f64() });
    }

    fn confirm(&mut self, worker: WorkerId) {
        let member = &mut self.members[worker];
        member.failed_heals = 0;
        let routine = std::mem::take(&mut member.aligning) && member.proven;
        member.proven = true;
        if std::mem::replace(&mut member.standing, Standing::Current) != Standing::Current
            && !routine
        {
            self.emit(Event::WorkerReady { worker, step: self.head.step });
        }
    }
}
