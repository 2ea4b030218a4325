//! Between two steps: what comes next.

use std::collections::BTreeMap;

use flockstep_core::{Digest, Event, Position};

use super::Machine;
use super::member::Member;

/// What is known of the state at the head, and what is owed to it. Each commit starts a new one.
#[derive(Debug, Default)]
pub(super) struct AtHead {
    /// The digest on which the replicas agreed.
    pub(super) digest: Option<Digest>,
    pub(super) evaluation: Option<BTreeMap<String, f64>>,
    pub(super) check_due: bool,
    pub(super) evaluation_due: bool,
    /// Whether the model was written ahead of a last checkpoint that keeps failing.
    pub(super) exported: bool,
}

impl Machine {
    /// Starts the first thing on this list that is owed, or waits where it cannot.
    pub(super) fn at_boundary(&mut self) {
        self.follow_those_on_head();
        if !self.members.iter().any(Member::has_state) {
            return self.gather();
        }
        if self.current_count() == 0 {
            return self.start_check();
        }

        let winding_down = self.must_wind_down();
        let at_end = self.head.step >= self.total_steps();
        let switching = !winding_down
            && self.patches.switches_after(self.head.step)
            && (!at_end || self.switch_outlasts_the_end());
        let finishing = !winding_down && !switching && at_end;
        let evaluate = (self.at_head.evaluation_due || finishing || switching)
            && !winding_down
            && self.at_head.evaluation.is_none();
        let saving = self.save_is_owed(self.must_save()) && !self.save_is_put_off();
        let joining = !winding_down && self.members.iter().any(Member::awaits_transfer);
        if self.has_windows() {
            self.relieve_stuck_workers();
        }
        if self.tend_barrier(evaluate || saving || finishing || joining) {
            return;
        }
        // With windows a save has one writer, so it compares no replicas itself. Writers of several
        // kinds must first be given one state.
        let needs_digest = (saving && (self.has_windows() || self.is_mixed()))
            || self.at_head.check_due
            || self.replicas_in_doubt
            || evaluate
            || finishing;
        if (needs_digest && self.at_head.digest.is_none())
            || (!winding_down && self.newcomer_awaits_check())
        {
            return self.start_check();
        }

        if !winding_down {
            self.start_transfers();
            if self.awaits_alignment() {
                return;
            }
        }
        if finishing && self.last_save_is_failing() && !self.at_head.exported {
            return if evaluate { self.start_evaluation() } else { self.start_finish() };
        }
        let must_save = self.must_save();
        self.saves.due |= evaluate && self.config.keep_best.is_some() && self.save_is_owed(true);
        if self.save_is_owed(must_save) && !self.try_save() {
            return;
        }
        if evaluate {
            return self.start_evaluation();
        }
        if must_save && self.saves.is_under_way() {
            return;
        }
        if finishing {
            return self.start_finish();
        }
        if self.draining {
            return self.stop();
        }
        if winding_down {
            // The state is saved, so whoever comes next can restore it.
            let leavers = self.members.ids(|member| member.leaving);
            return leavers.into_iter().for_each(|worker| self.release(worker));
        }

        if self.current_count() < self.config.min_workers {
            return self.wait_for_workers(self.current_count());
        }
        if self.wait_for_laggards() {
            return;
        }
        if self.has_windows() {
            self.waiting_for = None;
            self.tend_mixes();
            self.lease_windows();
            self.close_round();
        } else {
            self.note_spares();
            if switching { self.switch_workload() } else { self.start_step() }
        }
    }

    /// Whether the head's state is the last of its run or its workload, and so needs a checkpoint.
    pub(super) fn must_save(&self) -> bool {
        self.must_wind_down()
            || self.head.step >= self.total_steps()
            || self.patches.switches_after(self.head.step)
    }

    pub(super) fn wait_for_workers(&mut self, have: u32) {
        let need = self.config.min_workers;
        self.wait_for(format!("workers: {have} of {need} are ready (--min-workers)"));
    }

    fn note_spares(&mut self) {
        let micro_batches = self.config.micro_batches;
        let spares = self.current_count().saturating_sub(self.config.leaves());
        if std::mem::replace(&mut self.spares, spares) < spares {
            self.emit(Event::SpareWorkers { spares, micro_batches });
        }
    }

    /// Where the next step starts. A changed revision may have left the head's own place unusable.
    pub(super) fn position(&self) -> Position {
        self.model().batching.settle(self.head.position)
    }

    pub(super) fn total_steps(&self) -> u64 {
        if self.has_windows() {
            return self.head.step.saturating_add(self.merges_left());
        }
        self.model().batching.total_steps(self.config.length, self.head.step, self.position())
    }
}
