//! One synchronous step as a worker sees it, in order.
//!
//! 1. `obey` takes the lease, which is some subtrees of the step, and starts the reduction.
//! 2. `next_instruction` has the compute thread do the lease's micro-batches, one at a time
//!    (`executor/subtree.rs`).
//! 3. `exported` and `done` pass each subtree's sum on to the communication actor.
//! 4. `communicated` keeps the sum of the whole step, and tells the scheduler.
//! 5. `commit` has the compute thread apply that sum (`executor/replica.rs`).
//!
//! The scheduler's side is `training/strategy/sync/mod.rs` in `flockstep-scheduler`.

mod step;

use std::sync::Arc;

use flockstep_core::message::comm::{CommError, Tag};
use flockstep_core::message::control::{Commit, Ending, Order};
use flockstep_core::{Buffer, Head, Prefix, Round};
use step::Step;

use super::{Backlog, RunState, Strategy, wrong_mode};
use crate::executor::{Done, Instruction};
use crate::machine::Worker;

#[derive(Debug, Default)]
pub(super) struct Synchronous {
    step: Step,
}

impl Strategy for Synchronous {
    fn obey(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Result<Head, Ending>,
        order: Order,
    ) -> Result<(), Ending> {
        let Order::Step(reduction) = order else { return Err(wrong_mode(&order)) };
        self.step.begin_attempt(worker, round, head?, reduction)
    }

    fn next_instruction(&mut self, worker: &mut Worker) -> Option<Instruction> {
        worker.compute.is_able().then(|| self.step.next_micro_batch(worker))?
    }

    fn exported(&mut self, worker: &mut Worker, start: Prefix) {
        self.step.exported(worker, start);
    }

    fn done(&mut self, worker: &mut Worker, done: Done, wanted: bool) -> bool {
        match done {
            Done::Computed(computed) => wanted && self.step.computed(worker, computed),
            Done::Unloaded(sum) => wanted && self.step.unloaded(worker, sum),
            other => unreachable!("a step does not ask for {other:?}"),
        }
    }

    fn awaits(&self, tag: Tag) -> bool {
        self.step.awaits(tag)
    }

    fn communicated(
        &mut self,
        worker: &mut Worker,
        _: Tag,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        self.step.reduced(worker, result)
    }

    fn commit(&mut self, commit: Arc<Commit>) -> Option<Instruction> {
        let sum = match commit.attempt {
            Some(round) => Some(self.step.take_sum(round)?),
            None => None,
        };
        Some(Instruction::Apply { commit, sum })
    }

    fn drop_attempt(&mut self, worker: &mut Worker) {
        self.step.drop_attempt(worker);
    }

    fn forget_gradients(&mut self) {
        self.step.forget_subtrees();
    }

    fn backlog(&self) -> Backlog {
        let (micro_batches, tasks) = self.step.in_hand();
        let answers_soon = self.step.unfinished().is_some();
        Backlog { micro_batches, tasks, answers_soon, trains_alone: false }
    }
}

/// Every replica is the same, so the run's state is the workload's own.
pub(super) struct InWorkload;

impl RunState for InWorkload {}
