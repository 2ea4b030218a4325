//! An audit that does not stop the run. If two workers or more are spare, that many at a time make a
//! *shift*: they take a turn of the audit, while the others make the step.
//!
//! The step is committed only once its shift agrees, so a trial finds the state that they differ on.

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::audit::Opinion;

use super::verdict::{self, Verdict};
use super::{Audit, Audits, MOST_TURNS, SPACING};
use crate::cluster::OrderId;
use crate::training::replica::LEAST_GRACE;
use crate::training::run::Run;

/// If shifts hold the run up for longer than to stop it would, it stops for this many audits.
const REST: u32 = 10;

#[derive(Debug)]
pub(super) struct Rota {
    pub(super) audit: Audit,
    /// The step after which it began.
    step: u64,
    /// The turns that each worker is to take, and those that each has taken.
    turns: u32,
    taken: BTreeMap<WorkerId, u32>,
    /// The workers whose turn is beside the step in flight.
    shift: Vec<WorkerId>,
    /// How much longer steps may wait for shifts in all, and since when this one does.
    allowance: Duration,
    waiting_since: Option<Duration>,
}

impl Rota {
    fn new(run: &Run) -> Self {
        let Audits { last, turn_cost, .. } = run.audits;
        let affordable = ((run.now() - last) / SPACING).div_duration_f64(turn_cost) as u32;
        let turns = affordable.clamp(1, MOST_TURNS);
        Self {
            audit: Audit::new(run, (0, Duration::ZERO)),
            step: run.history.step(),
            turns,
            taken: BTreeMap::new(),
            shift: Vec::new(),
            allowance: LEAST_GRACE.max(turn_cost * turns),
            waiting_since: None,
        }
    }

    fn owes_a_turn(&self, worker: &WorkerId) -> bool {
        self.taken.get(worker).is_none_or(|&taken| taken < self.turns)
    }

    pub(super) fn drop_shift(&mut self) {
        (self.shift, self.waiting_since) = (Vec::new(), None);
        self.audit.drop_turn();
    }
}

impl Audits {
    /// Whether the workers of a shift differ.
    pub(in crate::training) fn has_suspicion(&self) -> bool {
        self.rota.as_ref().is_some_and(|rota| verdict::of(&rota.audit.votes) != Verdict::Agreed)
    }

    /// The workers that have yet to finish their shift.
    pub(in crate::training) fn on_shift(&self) -> Vec<WorkerId> {
        self.rota.as_ref().map(|rota| rota.audit.awaited()).unwrap_or_default()
    }

    /// When the step in flight stops waiting for them.
    pub(in crate::training) fn shift_deadline(&self) -> Option<Duration> {
        self.rota.as_ref().and_then(|rota| Some(rota.waiting_since? + rota.allowance))
    }

    /// No check will show that `worker` had the run's state, so its vote says nothing.
    pub(in crate::training) fn set_aside(&mut self, worker: WorkerId) {
        if let Some(Rota { audit, .. }) = &mut self.rota {
            audit.forget(worker);
            audit.votes.retain(|vote| vote.worker != worker);
        }
    }
}

impl Run {
    /// How many workers the steps can do without, if a rota may use them.
    pub(super) fn spares_for_a_rota(&self) -> Option<usize> {
        let workers = self.auditees().len();
        let spares = workers.saturating_sub(self.config().leaves() as usize);
        // With still more shifts, a worker would be audited less often than by stopping the run.
        let suffice = spares >= 2 && workers <= spares * SPACING as usize;
        // Whoever stood in for a worker would first have to fetch the shards of its lanes.
        let are_alike = !self.checks.is_mixed() && !self.history.model().outline.train.has_lanes;
        (suffice && are_alike && self.audits.rest == 0).then_some(spares)
    }

    /// Before a step's leases: gives the next shift its turn, if an audit is due.
    pub(in crate::training) fn start_shift(&mut self) {
        let rota = self.audits.rota.take();
        let is_due = self.audits.due && self.why_unaudited().is_none();
        let Some(spares) = is_due.then(|| self.spares_for_a_rota()).flatten() else { return };
        let mut rota = rota.unwrap_or_else(|| Rota::new(self));
        let (mut shift, others): (Vec<_>, Vec<_>) =
            self.auditees().into_iter().partition(|worker| rota.owes_a_turn(worker));
        let size = shift.len().clamp(2, spares);
        shift.extend(others);
        shift.truncate(size);
        rota.drop_shift();
        rota.audit.go_on_with(self, &shift);
        rota.shift = shift;
        self.audits.rota = Some(rota);
    }

    /// Takes a result, and says whether it was the last of a shift.
    pub(in crate::training) fn shift_answered(
        &mut self,
        from: OrderId,
        opinion: Option<Opinion>,
    ) -> bool {
        let Some(mut rota) = self.audits.rota.take() else { return false };
        let is_over = rota.audit.answered(self, from, opinion);
        self.audits.rota = Some(rota);
        is_over
    }

    /// Once all else of a step is done: ends its shift if it can, and says whether to commit.
    pub(in crate::training) fn end_shift(&mut self) -> bool {
        if self.audits.has_suspicion() {
            return false;
        }
        let now = self.now();
        let Some(mut rota) = self.audits.rota.take_if(|it| !it.shift.is_empty()) else {
            return true;
        };
        let waited = now - *rota.waiting_since.get_or_insert(now);
        let is_over = rota.audit.awaited().is_empty();
        if !is_over && waited < rota.allowance {
            self.audits.rota = Some(rota);
            return false;
        }
        self.audits.delay += waited;
        if !is_over || !rota.audit.is_reproducible {
            self.audits.rest = REST;
            return true;
        }
        rota.allowance = rota.allowance.saturating_sub(waited);
        rota.shift.iter().for_each(|&worker| *rota.taken.entry(worker).or_default() += 1);
        rota.audit.pass();
        rota.drop_shift();
        if self.auditees().iter().any(|worker| rota.owes_a_turn(worker)) {
            self.audits.rota = Some(rota);
        } else {
            self.audits.note_end(&rota.audit, now);
            self.note_passed(&rota.audit, rota.step);
        }
        true
    }
}
