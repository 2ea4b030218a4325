//! An audit that does not stop the run. If two workers or more are spare, that many at a time make a
//! *shift*: they take a turn of the audit, while the others make the step.
//!
//! # Invariants
//!
//! 1. One worker, the *anchor*, is in every shift. So all are compared through it, and workers that
//!    are wrong alike cannot vouch for each other.
//! 2. The step is committed only once its shift agrees, so a trial finds the state that they differ on.

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::audit::{Opinion, Trust};

use super::verdict::{self, Verdict};
use super::{Audit, Audits, MOST_TURNS, SPACING};
use crate::cluster::OrderId;
use crate::training::replica::{LEAST_GRACE, median};
use crate::training::run::Run;

/// If shifts delay the run more than to stop it would, it stops for this many audits.
const REST: u32 = 10;
/// The usual time of a step is the median of this many that had no shift.
const STEPS_TIMED: usize = 5;

#[derive(Debug)]
pub(super) struct Rota {
    pub(super) audit: Audit,
    anchor: WorkerId,
    /// The step after which it began.
    step: u64,
    /// The turns that each worker is to take, and those that each has taken.
    turns: u32,
    taken: BTreeMap<WorkerId, u32>,
    /// The workers whose turn is beside the step in flight, and since when that waits for them.
    shift: Vec<WorkerId>,
    waiting_since: Option<Duration>,
    /// The delay at which it is given up.
    allowance: Duration,
}

impl Rota {
    fn new(run: &Run, anchor: WorkerId) -> Self {
        let Audits { last, turn_cost, .. } = run.audits;
        let affordable = ((run.now() - last) / SPACING).div_duration_f64(turn_cost) as u32;
        let turns = affordable.clamp(1, MOST_TURNS);
        Self {
            audit: Audit::new(run, (0, Duration::ZERO)),
            anchor,
            step: run.history.step(),
            turns,
            taken: BTreeMap::new(),
            shift: Vec::new(),
            waiting_since: None,
            allowance: LEAST_GRACE.max(turn_cost * turns),
        }
    }

    fn owes_a_turn(&self, worker: &WorkerId) -> bool {
        *worker != self.anchor && self.taken.get(worker).is_none_or(|&taken| taken < self.turns)
    }

    pub(super) fn drop_shift(&mut self) {
        (self.shift, self.waiting_since) = (Vec::new(), None);
        self.audit.drop_turn();
    }

    /// Counts the turn of a shift that has no mismatch, and says whether it has shown anything.
    fn pass_shift(&mut self) -> bool {
        let audit = &mut self.audit;
        let has_anchor = audit.votes.iter().any(|vote| vote.worker == self.anchor);
        if !(has_anchor && audit.is_reproducible && audit.awaited().is_empty()) {
            return false;
        }
        audit.pass();
        self.shift.iter().for_each(|&worker| *self.taken.entry(worker).or_default() += 1);
        self.drop_shift();
        true
    }
}

impl Audits {
    /// Whether the workers of a shift differ.
    pub(in crate::training) fn has_suspicion(&self) -> bool {
        let differs = |it: &Audit| it.is_reproducible && verdict::of(&it.votes) != Verdict::Agreed;
        self.rota.as_ref().is_some_and(|rota| differs(&rota.audit))
    }

    /// The workers that have yet to finish their shift.
    pub(in crate::training) fn on_shift(&self) -> Vec<WorkerId> {
        self.rota.as_ref().map(|rota| rota.audit.awaited()).unwrap_or_default()
    }

    /// When the step in flight stops waiting for them.
    pub(in crate::training) fn shift_deadline(&self) -> Option<Duration> {
        let rota = self.rota.as_ref()?;
        Some(rota.waiting_since? + rota.allowance.saturating_sub(self.delay))
    }

    pub(in crate::training) fn take_off_shift(&mut self, worker: WorkerId) {
        self.rota.iter_mut().for_each(|rota| rota.audit.forget(worker));
    }

    /// `worker` had another state than the run's, so its vote says nothing of its device.
    pub(in crate::training) fn strike_vote(&mut self, worker: WorkerId) {
        self.rota.iter_mut().for_each(|rota| rota.audit.votes.retain(|it| it.worker != worker));
    }

    /// Adds to the delay what a step with a shift `took` beyond the usual. Workers may share cores
    /// or a device, so that can be more than it has `waited`. But a fault's time is not the shift's.
    fn charge(&mut self, took: Duration, waited: Duration) {
        let usual = median(self.step_times.iter().copied().map(Some)).unwrap_or(took - waited);
        let most = usual + self.turn_cost.max(waited);
        self.delay = (self.delay + took.min(most)).saturating_sub(usual);
    }
}

impl Run {
    /// How many workers the steps can do without, if a rota may use them.
    pub(super) fn spares_for_a_rota(&self) -> Option<usize> {
        let workers = self.auditees().len();
        let spares = workers.saturating_sub(self.config().leaves() as usize);
        // With still more shifts, a worker would be audited less often than by stopping the run.
        let suffice = spares >= 2 && workers <= (spares - 1) * SPACING as usize;
        // Whoever stood in for a worker would first have to fetch the shards of its lanes.
        let are_alike = !self.checks.is_mixed() && !self.history.model().outline.train.has_lanes;
        (suffice && are_alike && self.audits.rest == 0).then_some(spares)
    }

    /// Before a step's leases: gives the next shift its turn, if an audit is due.
    pub(in crate::training) fn start_shift(&mut self) {
        let rota = self.audits.rota.take();
        let is_due = self.audits.due && self.why_unaudited().is_none();
        let Some(spares) = is_due.then(|| self.spares_for_a_rota()).flatten() else { return };
        let workers = self.auditees();
        let goes_on = |it: &Rota| {
            workers.contains(&it.anchor) && workers.iter().any(|worker| it.owes_a_turn(worker))
        };
        let mut rota = rota.filter(goes_on).unwrap_or_else(|| Rota::new(self, workers[0]));
        let owing = workers.into_iter().filter(|worker| rota.owes_a_turn(worker));
        let shift = Vec::from_iter([rota.anchor].into_iter().chain(owing).take(spares));
        rota.drop_shift();
        rota.audit.go_on_with(self, &shift);
        rota.shift = shift;
        self.audits.trust = Some(Trust { next: rota.step, ..self.audits.trust(&self.history) });
        self.audits.rota = Some(rota);
    }

    /// Takes a result, and says whether it was the last of a shift.
    pub(in crate::training) fn shift_answered(
        &mut self,
        from: OrderId,
        opinion: Option<Opinion>,
    ) -> bool {
        let Self { audits, cluster, history, .. } = self;
        audits.rota.as_mut().is_some_and(|it| it.audit.answered(cluster, history, from, opinion))
    }

    /// Once all else is done of the step that was `started` then: ends its shift if it can, and
    /// says whether to commit.
    pub(in crate::training) fn end_shift(&mut self, started: Duration) -> bool {
        let (now, audits) = (self.now(), &mut self.audits);
        if audits.has_suspicion() {
            return false;
        }
        let Some(mut rota) = audits.rota.take_if(|it| !it.shift.is_empty()) else {
            if !self.history.head().is_open {
                audits.step_times.truncate(STEPS_TIMED - 1);
                audits.step_times.push_front(now - started);
            }
            return true;
        };
        let waited = now - *rota.waiting_since.get_or_insert(now);
        if !rota.audit.awaited().is_empty() && audits.delay + waited < rota.allowance {
            audits.rota = Some(rota);
            return false;
        }
        audits.charge(now - started, waited);
        let has_passed = rota.pass_shift();
        if !has_passed || audits.delay > rota.allowance {
            audits.rest = REST;
        }
        if has_passed && self.auditees().iter().any(|worker| rota.owes_a_turn(worker)) {
            self.audits.rota = Some(rota);
        } else if has_passed {
            self.audits.note_end(&rota.audit, now);
            self.note_passed(&rota.audit, rota.step);
        }
        true
    }
}
