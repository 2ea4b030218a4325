//! The ways to train. `--mode` picks one here, and no other part of the device asks.
//!
//! Each has two halves, one for each thread: a [`Strategy`] in the state machine, and a [`RunState`]
//! beside the workload.

mod sync;
pub(crate) mod windows;

use std::fmt::Debug;
use std::sync::Arc;

use flockstep_core::config::Mode;
use flockstep_core::message::comm::{CommError, Tag};
use flockstep_core::message::control::{Commit, Ending, Order};
use flockstep_core::message::group::News;
use flockstep_core::workload::PendingSnapshot;
use flockstep_core::{Buffer, Digest, Head, Prefix, Round, Snapshot, WorkloadError};

use crate::executor::{Done, Instruction, Replica, Tools};
use crate::machine::Worker;

pub(crate) fn for_mode(mode: Mode) -> Box<dyn Strategy> {
    match mode {
        Mode::Sync => Box::<sync::Synchronous>::default(),
        Mode::Local | Mode::Diloco | Mode::Async | Mode::Gossip => {
            Box::<windows::Windows>::default()
        }
    }
}

/// Where the run's state is held, for a replica that has just been built.
pub(crate) fn run_state(
    mode: Mode,
    replica: &mut Replica,
) -> Result<Box<dyn RunState>, WorkloadError> {
    Ok(match mode {
        Mode::Sync => Box::new(sync::InWorkload),
        Mode::Local | Mode::Diloco | Mode::Async | Mode::Gossip => {
            let mut state = replica.built.workload.snapshot()?;
            Box::new(windows::Models::from_state(&mut state, &replica.built.spec.layout, mode)?)
        }
    })
}

/// How a worker gets from the scheduler's orders to the next commit. An `Err` ends the worker.
pub(crate) trait Strategy: Debug + Send {
    /// Takes an order to train. `head` is the history that the order assumes, or why this worker
    /// does not have that.
    fn obey(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Result<Head, Ending>,
        order: Order,
    ) -> Result<(), Ending>;

    /// What the compute thread should do, now that nothing else waits for it.
    fn next_instruction(&mut self, worker: &mut Worker) -> Option<Instruction>;

    /// Takes the result of one of its instructions, which is not `wanted` if the state has been
    /// replaced since. Says whether the worker need not report its progress after that.
    fn done(&mut self, worker: &mut Worker, done: Done, wanted: bool) -> bool;

    /// The instruction in hand has brought the start of its result to host memory.
    fn exported(&mut self, _worker: &mut Worker, _start: Prefix) {}

    /// Whether the communication task with this `tag` is one of its own.
    fn awaits(&self, tag: Tag) -> bool;

    fn communicated(
        &mut self,
        worker: &mut Worker,
        tag: Tag,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending>;

    /// A micro-batch has run out of memory. Says whether it has made room, and will try again.
    fn make_room(&mut self, _worker: &mut Worker) -> bool {
        false
    }

    /// Takes what the workload says of a `group`.
    fn group_news(&mut self, _worker: &mut Worker, _group: Round, _news: News) {}

    /// Takes the result of an [`Action::Merge`](crate::machine::Action::Merge).
    fn merged(
        &mut self,
        _worker: &mut Worker,
        _round: Round,
        _slice: usize,
        _result: Result<Arc<Buffer>, WorkloadError>,
    ) -> Result<(), Ending> {
        Ok(())
    }

    /// The instruction that applies `commit`, or `None` if this worker lacks its update.
    fn commit(&mut self, worker: &mut Worker, commit: Arc<Commit>) -> Option<Instruction>;

    /// Gives up the attempt at the next commit.
    fn drop_attempt(&mut self, worker: &mut Worker);

    /// Gives up whatever goes on beside the attempts.
    fn lose_scheduler(&mut self, worker: &mut Worker);

    /// Forgets what was computed from the state, which is being replaced.
    fn forget_gradients(&mut self) {}

    fn backlog(&self) -> Backlog;
}

/// What a strategy has in hand.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    /// The micro-batches that have yet to start.
    pub(crate) micro_batches: u32,
    /// The communication tasks that have yet to end.
    pub(crate) tasks: u32,
    /// Whether it trains on by itself, so that the worker is not idle between two instructions.
    pub(crate) trains_alone: bool,
    /// Whether it will soon answer the scheduler, which shows its progress.
    pub(crate) answers_soon: bool,
}

/// Holds the run's state on the compute thread: what is checked, saved, donated and evaluated.
/// By default that is simply the workload's own state.
pub(crate) trait RunState {
    /// Carries out an instruction that only this strategy gives.
    fn run(&mut self, _tools: Tools<'_>, instruction: Instruction) -> Result<Done, WorkloadError> {
        Err(WorkloadError::failed(format_args!(
            "{} is not part of this --mode",
            instruction.activity()
        )))
    }

    /// Whether training goes on between the blocks of an evaluation.
    fn trains_beside_evaluation(&self) -> bool {
        false
    }

    /// Gives the workload the run's model, so that it can evaluate or export that.
    fn show_model(&mut self, _tools: Tools<'_>) -> Result<(), WorkloadError> {
        Ok(())
    }

    /// The digest of what all replicas must agree on.
    fn shared_digest(&self, replica: &mut Replica) -> Result<Digest, WorkloadError> {
        replica.built.workload.digest()
    }

    /// The digest of the whole [`state`](Self::state).
    fn digest(&self, replica: &mut Replica) -> Result<Digest, WorkloadError> {
        replica.built.workload.digest()
    }

    fn state(&self, replica: &mut Replica) -> Result<Snapshot, WorkloadError> {
        replica.built.workload.snapshot()
    }

    fn begin_snapshot(&self, replica: &mut Replica) -> Result<PendingSnapshot, WorkloadError> {
        replica.built.workload.begin_snapshot()
    }

    fn load(&mut self, tools: Tools<'_>, state: Snapshot) -> Result<(), WorkloadError> {
        tools.replica.load(state)
    }
}

/// The end of a worker whose scheduler trains in another mode.
fn wrong_mode(order: &Order) -> Ending {
    Ending::Failed(format!("the order {order:?} is not part of this worker's --mode"))
}
