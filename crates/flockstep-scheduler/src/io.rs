//! All that goes into a scheduler's state machine, and all that comes out.

use std::fmt;

use flockstep_core::message::admin::Request;
use flockstep_core::message::checkpoint::{CheckpointError, Descriptor, Destination, Receipt};
use flockstep_core::message::control::{Command, Report};
use flockstep_core::patch::Patches;
use flockstep_core::rewind::SetAside;
use flockstep_core::{Event, Port, Revision, Round, RunId, SessionId};

/// What a scheduler knows before any worker has spoken. See [`SchedulerArgs`](crate::SchedulerArgs).
#[derive(Debug, Clone)]
#[expect(missing_docs, reason = "the arguments of the same names explain them")]
pub struct Start {
    pub run: RunId,
    pub term: u64,
    pub revision: Option<Revision>,
    pub patches: Patches,
    pub checkpoint: Option<u64>,
    pub committed: u64,
    pub expected_workers: u32,
    pub uses_checkpoint_actor: bool,
}

impl Start {
    /// That of a run with no history.
    pub fn new(run: RunId, term: u64) -> Self {
        let (revision, patches, checkpoint, committed, expected_workers, uses_checkpoint_actor) =
            Default::default();
        Self {
            run,
            term,
            revision,
            patches,
            checkpoint,
            committed,
            expected_workers,
            uses_checkpoint_actor,
        }
    }
}

/// Something that happened.
#[derive(Debug)]
pub enum Input {
    /// A report came on an open session.
    Report(SessionId, Report),
    /// A session has ended.
    Closed(SessionId),
    /// A user asks for something.
    Request(Request),
    /// The store has answered the commit of a save.
    Committed(Round, Result<(), CheckpointError>),
    /// The store has set abandoned checkpoints aside.
    SetAside(Round, Result<SetAside, CheckpointError>),
    /// The run is asked to stop.
    Drain,
    /// Time has passed.
    Tick,
}

/// Something to do.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "each lives only until it is carried out")]
pub enum Action {
    /// Send a command.
    Send(SessionId, Box<Command>),
    /// Close a session, after what was sent on it, for this reason.
    Close(SessionId, String),
    /// Record an event.
    Emit(Event),
    /// Tell the store.
    Store(Destination, StoreRequest),
    /// Answer a user.
    Reply(Reply),
    /// Stop. This is the last action.
    Stop,
}

impl Action {
    /// Answers after the actions before it, so that what the answer tells of is durable.
    pub(crate) fn reply<T: Send + 'static>(port: Port<T>, answer: T) -> Self {
        Self::Reply(Reply(Box::new(move || port.send(answer))))
    }
}

/// A [`CheckpointMsg`](flockstep_core::message::checkpoint::CheckpointMsg) without its reply port.
#[derive(Debug)]
#[expect(missing_docs, reason = "each mirrors a message")]
pub enum StoreRequest {
    Begin,
    Commit { id: Round, descriptor: Box<Descriptor>, receipts: Vec<Receipt> },
    Abort,
    SetAside { id: Round, patches: Patches },
}

/// An answer with the port that it is for.
pub struct Reply(Box<dyn FnOnce() + Send>);

impl Reply {
    /// Delivers it.
    pub fn send(self) {
        (self.0)();
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reply")
    }
}
