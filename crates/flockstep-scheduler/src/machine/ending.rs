//! The ways in which a run ends: finished, stopped, failed, or taken over by a newer scheduler.

use std::time::Duration;

use flockstep_core::message::checkpoint::CheckpointError;
use flockstep_core::message::control::{Ending, Order};
use flockstep_core::{Event, Summary};

use super::member::Member;
use super::{Action, Errand, Machine, Phase};

/// How long dismissed workers have to close their sessions, which shows that they were told.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Farewell {
    pub(super) ending: Ending,
    pub(super) deadline: Duration,
}

impl Machine {
    pub(super) fn start_finish(&mut self) {
        // The workload's own files should land in the run directory, if any worker has it.
        let able = self.members.prompt(Member::is_current).into_iter().rev();
        if let Some(worker) = able.max_by_key(|&worker| self.members[worker].has_run_dir) {
            self.phase = Phase::Finishing(self.order(worker, Order::Finish));
        }
    }

    pub(super) fn finished(
        &mut self,
        from: Errand,
        result: Result<Option<String>, CheckpointError>,
    ) {
        if !matches!(self.phase, Phase::Finishing(errand) if errand == from) {
            return;
        }
        if self.last_save_is_failing() {
            // The model was written in case the checkpoint never is.
            self.at_head.exported = true;
            return self.enter(Phase::Boundary);
        }
        match (result, self.at_head.digest) {
            (Ok(note), Some(digest)) => {
                let evaluation = self.at_head.evaluation.take().unwrap_or_default();
                let mut summary = Summary::new(self.head.step, digest, self.head.loss, evaluation);
                summary.reproducible = self.head.reproducible;
                self.end(Event::RunFinished { summary, note }, Ending::Finished);
            }
            (Ok(_), None) => self.enter(Phase::Boundary),
            (Err(error), _) => self.fail(error.to_string()),
        }
    }

    pub(super) fn stop(&mut self) {
        if let Some(cause) = self.doom.clone() {
            return self.fail(cause);
        }
        let checkpoint = self.saves.latest;
        let step = self.head.step.max(checkpoint.unwrap_or(0));
        self.end(Event::RunStopped { step, checkpoint }, Ending::Drained);
    }

    /// Saves what can be saved, and then ends the run for what its user must change.
    pub(super) fn refuse(&mut self, cause: &str) {
        self.doom.get_or_insert_with(|| format!("{}{cause}", Event::REFUSED));
        (self.draining, self.stirred) = (true, true);
    }

    /// Ends the run for `cause`, or for the earlier one that it was draining for.
    pub(super) fn fail(&mut self, cause: String) {
        let cause = self.doom.take().unwrap_or(cause);
        self.end(
            Event::RunFailed { cause: cause.clone() },
            Ending::Failed(format!("the run failed: {cause}")),
        );
    }

    /// Ends this scheduler but not its workers, who will find the one of the greater `term`.
    pub(super) fn step_down(&mut self, term: u64) {
        for worker in self.members.ids(|_| true) {
            self.remove(worker, "its scheduler is out of date".into());
        }
        if !matches!(self.phase, Phase::Ended(_) | Phase::Stopped) {
            let cause = format!(
                "a scheduler of term {term} has replaced this one, of term {}",
                self.round.term
            );
            self.emit(Event::RunFailed { cause });
        }
        self.halt();
    }

    fn end(&mut self, event: Event, ending: Ending) {
        if matches!(self.phase, Phase::Ended(_) | Phase::Stopped) {
            return;
        }
        self.abort_save("the run has ended".into());
        self.emit(event);
        for worker in self.members.ids(|_| true) {
            self.order(worker, Order::Dismiss(ending.clone()));
        }
        self.enter(Phase::Ended(Farewell { ending, deadline: self.now + FAREWELL }));
    }

    pub(super) fn review_farewell(&mut self) {
        if self.members.len() == 0
            || matches!(&self.phase, Phase::Ended(farewell) if farewell.deadline <= self.now)
        {
            self.halt();
        }
    }

    fn halt(&mut self) {
        if !matches!(std::mem::replace(&mut self.phase, Phase::Stopped), Phase::Stopped) {
            self.actions.push(Action::Stop);
        }
    }
}
