//! Between two steps: what comes next, up to the run's end.

use flockstep_core::message::checkpoint::CheckpointError;
use flockstep_core::message::control::{Ending, FinalModel, Order};
use flockstep_core::{Event, Summary};

use super::checks::Check;
use super::evaluation::Evaluation;
use super::phase::Phase;
use super::replica::Member;
use super::saves::Obstacle;
use super::strategy::Strategy;
use super::{Machine, Run, checks, transfers};
use crate::cluster::OrderId;

/// What the head's state is wanted for, other than the next step.
#[derive(Debug, Clone, Copy)]
struct Plans {
    winding_down: bool,
    finishing: bool,
    evaluating: bool,
    /// It is the last state of its run or its workload, and so must have a checkpoint.
    must_save: bool,
    saving: bool,
    healing: bool,
    auditing: bool,
}

impl Plans {
    fn of(run: &Run, strategy: &dyn Strategy) -> Self {
        let (history, winding_down) = (&run.history, run.must_wind_down());
        let at_end = history.step() >= strategy.total_steps(run) || run.early_end().is_some();
        let switching = history.switch_is_next() && (!at_end || history.switch_outlasts_the_end());
        let must_save = winding_down || at_end || history.switch_is_next();
        let evaluation_is_due = run.evaluations.is_due() || at_end || switching;
        Self {
            winding_down,
            finishing: !winding_down && !switching && at_end,
            evaluating: !winding_down && evaluation_is_due && !run.evaluations.is_done(),
            must_save,
            saving: run.saves.is_wanted(history, must_save),
            auditing: run.audits.has_suspicion()
                || (!winding_down && !at_end && run.wants_audit(strategy.total_steps(run))),
            healing: !winding_down && run.cluster.members.iter().any(Member::awaits_transfer),
        }
    }

    /// Whether the replicas must first show that they agree.
    fn need_a_check(self, run: &Run) -> bool {
        // A save compares the replicas itself, but only if they all write it and should be equal.
        let unchecked_save = self.saving && (!run.equal_replicas || run.checks.is_mixed());
        let needs_digest = unchecked_save
            || run.checks.is_due()
            || self.auditing
            || self.evaluating
            || self.finishing;
        (needs_digest && run.checks.digest().is_none())
            || (!self.winding_down && checks::newcomer_is_ready(&run.cluster, run.history.step()))
    }
}

impl Machine {
    /// Returns the next phase, or `None` to wait here. It returns `Boundary` itself when it has
    /// taken work from a worker or let one go, because the list must then be read again.
    pub(super) fn at_boundary(&mut self) -> Option<Phase> {
        let run = &mut self.run;
        transfers::follow_those_on_head(&mut run.cluster, run.history.head());
        if !(run.cluster.members.iter().any(Member::has_state)
            && run.is_covered_by(Member::has_state))
        {
            return Some(self.start_over());
        }
        if run.history.head().is_open {
            return self.strategy.start(run);
        }
        if run.cluster.members.current_count() == 0 {
            return Some(Phase::Checking(Check::start(run)));
        }
        run.tend_shares();
        let plans = Plans::of(run, &*self.strategy);
        let relieved = self.strategy.relieve_stuck_workers(run);
        self.first_of(plans).or(relieved.then_some(Phase::Boundary))
    }

    /// Starts the first thing on this list that is wanted, or waits where it cannot.
    fn first_of(&mut self, plans: Plans) -> Option<Phase> {
        let Plans { winding_down, finishing, evaluating, must_save, saving, healing, auditing } =
            plans;
        let run = &mut self.run;
        if self.strategy.needs_barrier(run, evaluating || saving || finishing || healing) {
            return self.when_all_keep_up(Strategy::work_towards_barrier);
        }
        if plans.need_a_check(run) {
            return Some(Phase::Checking(Check::start(run)));
        }
        if !winding_down {
            transfers::start(run);
            if checks::awaits_alignment(&run.cluster, run.config()) {
                return None;
            }
        }

        if run.audits.is_disputed() {
            return self.seek_third_opinion();
        }
        if auditing {
            let last = self.strategy.total_steps(run);
            return Some(run.start_audit(last));
        }

        // If the last checkpoint keeps failing, the model is written first, so that it is not lost.
        let model_first = finishing && run.saves.model_should_go_first(run.history.step());
        if evaluating && !model_first && run.config().keep_best.is_some() {
            run.saves.want(run.history.step());
        }
        // Once the next step is committed, no replica could save the best one again.
        let may_be_best = run.equal_replicas && run.evaluations.may_be_best(&run.history);
        let required = must_save || may_be_best;
        if !model_first && run.saves.is_wanted(&run.history, required) {
            match run.saves.obstacle(&run.history, required, winding_down, run.now()) {
                None if !run.shares_are_checked() => {
                    return Some(Phase::Checking(Check::start(run)));
                }
                None => run.start_save(required),
                Some(Obstacle::Rescued) => return Some(Phase::Ended(run.stop())),
                Some(Obstacle::Lasting(cause)) => return Some(Phase::Ended(run.fail(cause))),
                Some(Obstacle::Passing(reason)) => {
                    run.wait_for(reason);
                    return None;
                }
            }
        }
        if evaluating {
            return Some(Phase::Evaluating(Evaluation::new(&run.history, run.now())));
        }
        if must_save && !model_first && run.saves.is_under_way() {
            return None;
        }

        if finishing {
            // The workload's own files should land in the run directory, if any worker has it.
            let able = run.cluster.members.able().into_iter().rev();
            let worker = able.max_by_key(|&worker| run.cluster.members[worker].has_run_dir)?;
            return Some(Phase::Finishing(run.cluster.order(worker, Order::Finish)));
        }
        if run.shutdown.is_draining() {
            return Some(Phase::Ended(run.stop()));
        }
        if winding_down {
            // The state is saved, so whoever comes next can restore it.
            self.release_all_leavers();
            return Some(Phase::Boundary);
        }
        if may_be_best && run.saves.is_saving(run.history.step()) {
            return None;
        }
        if run.lacks_workers() {
            run.wait_for_workers();
            return None;
        }
        run.note_lack_of_audits();
        self.when_all_keep_up(Strategy::start)
    }

    /// Does `next`, which may commit, unless a follower is too many commits behind.
    fn when_all_keep_up(
        &mut self,
        next: fn(&mut (dyn Strategy + 'static), &mut Run) -> Option<Phase>,
    ) -> Option<Phase> {
        let lost_a_follower = self.set_aside_stuck_laggards();
        let run = &mut self.run;
        let next = match transfers::awaited_laggard(&mut run.cluster, run.history.step()) {
            None => next(self.strategy.as_mut(), run),
            Some(laggard) => {
                run.wait_for(format!("{laggard} to catch up with step {}", run.history.step()));
                None
            }
        };
        next.or(lost_a_follower.then_some(Phase::Boundary))
    }

    /// Takes the answer to the order to write the final model.
    pub(super) fn finished(
        &mut self,
        from: OrderId,
        result: Result<FinalModel, CheckpointError>,
    ) -> bool {
        if !matches!(self.phase, Phase::Finishing(order) if order == from) {
            return false;
        }
        let (head, run) = (self.run.history.head(), &mut self.run);
        self.phase = match (result, run.checks.digest()) {
            _ if run.saves.is_failing(head.step) => {
                run.saves.note_model_written();
                Phase::Boundary
            }
            (Ok(FinalModel { best, note }), Some(digest)) => {
                let evaluation = run.evaluations.metrics();
                let mut summary = Summary::new(head.step, digest, head.loss, evaluation);
                (summary.reproducible, summary.best) = (head.reproducible, best);
                let is_short = head.step < self.strategy.total_steps(run);
                summary.stopped_early = run.early_end().filter(|_| is_short);
                Phase::Ended(run.end(Event::RunFinished { summary, note }, Ending::Finished))
            }
            (Ok(_), None) => Phase::Boundary,
            // The model is that of the last step for now. A later try, or a resume, writes the best.
            (Err(error @ CheckpointError::Away { .. }), _) => {
                run.wait_for(format!("the best checkpoint, as {error}"));
                let waited = run.saves.note_best_away(run.now());
                if waited < run.config().checkpoint_timeout {
                    Phase::Boundary
                } else {
                    Phase::Ended(run.stop())
                }
            }
            (Err(error), _) => Phase::Ended(run.fail(error.to_string())),
        };
        true
    }
}
