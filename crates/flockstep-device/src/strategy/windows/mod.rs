//! Training in windows as a worker sees it, in order. Every mode but `sync` does this.
//!
//! 1. `obey` takes a lease on a window, which is some micro-batches to train on alone.
//! 2. `next_instruction` has the compute thread make an optimizer step of each (`models.rs`).
//! 3. `done` keeps what the window has changed, its *delta*, and reports it.
//! 4. `obey` takes the order to merge, and the deltas are combined slice by slice (`merge.rs`).
//! 5. `commit` has the compute thread apply the result to the run's model.
//!
//! In `gossip`, workers average their models in small groups in place of steps 4 and 5.

mod flat;
mod gossip;
mod leases;
mod merge;
mod merger;
mod models;

use std::sync::Arc;

use flockstep_core::message::comm::{CommError, Tag};
use flockstep_core::message::control::{Commit, Ending, Order};
use flockstep_core::{Buffer, Head, Round, WorkloadError};
pub(crate) use merger::Slices;
pub use merger::{Gathered, Merger};
pub(super) use models::Models;

use super::{Backlog, Strategy, wrong_mode};
use crate::executor::{Done, Instruction};
use crate::machine::Worker;

#[derive(Debug, Default)]
pub(super) struct Windows {
    leases: leases::Leases,
    merge: Option<merge::Merge>,
    gossip: gossip::Gossip,
}

impl Strategy for Windows {
    fn obey(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Result<Head, Ending>,
        order: Order,
    ) -> Result<(), Ending> {
        match order {
            Order::Windows(leases) => self.leases.set(worker, leases),
            Order::Merge(plan) => {
                head?;
                self.drop_attempt(worker);
                let merge = self.merge.insert(merge::Merge::new(worker, round, plan)?);
                merge.start(worker, &self.leases)?;
            }
            Order::Mix { group } => self.gossip.mix(worker, round, group),
            Order::Unmix => self.gossip.unmix(worker),
            other => return Err(wrong_mode(&other)),
        }
        Ok(())
    }

    fn next_instruction(&mut self, worker: &mut Worker) -> Option<Instruction> {
        self.leases.next_micro_batch(worker.head?.step)
    }

    fn done(&mut self, worker: &mut Worker, done: Done, _: bool) -> bool {
        match done {
            Done::Trained(_, None) => return self.leases.is_training(),
            Done::Trained(lease, Some((report, delta))) => {
                self.leases.trained(worker, lease, report, delta)
            }
            Done::Offered(round, values) => self.gossip.offered(worker, round, values),
            other => unreachable!("a window does not ask for {other:?}"),
        }
        false
    }

    fn awaits(&self, tag: Tag) -> bool {
        self.gossip.awaits(tag) || self.merge.as_ref().is_some_and(|merge| merge.awaits(tag))
    }

    fn communicated(
        &mut self,
        worker: &mut Worker,
        tag: Tag,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        match self.merge.as_mut().filter(|merge| merge.awaits(tag)) {
            Some(merge) => return merge.slice_moved(worker, tag, result),
            None => self.gossip.exchanged(worker, result),
        }
        Ok(())
    }

    fn merged(
        &mut self,
        worker: &mut Worker,
        round: Round,
        slice: usize,
        result: Result<Arc<Buffer>, WorkloadError>,
    ) -> Result<(), Ending> {
        self.merge.as_mut().map_or(Ok(()), |merge| merge.merged(worker, round, slice, result))
    }

    fn commit(&mut self, _: &mut Worker, commit: Arc<Commit>) -> Option<Instruction> {
        self.leases.note_recorded(&commit.leases);
        match commit.attempt {
            Some(round) => self.merge.as_ref()?.instruction(round, commit.head.step),
            None => Some(Instruction::Apply { commit, sum: None }),
        }
    }

    fn drop_attempt(&mut self, worker: &mut Worker) {
        self.merge.take().into_iter().for_each(|merge| merge.cancel(worker));
    }

    fn lose_scheduler(&mut self, worker: &mut Worker) {
        self.gossip.unmix(worker);
        self.leases.set(worker, Vec::new());
    }

    fn backlog(&self) -> Backlog {
        Backlog {
            micro_batches: self.leases.micro_batches_left(),
            tasks: self.gossip.in_hand() + self.merge.as_ref().map_or(0, merge::Merge::in_hand),
            trains_alone: self.leases.is_training(),
            answers_soon: false,
        }
    }
}
