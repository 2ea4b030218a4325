//! What a user asks of a live scheduler.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::comm::Peer;
use super::job::JobRequest;
use crate::patch::{Patches, Settings};
use crate::rewind::{Rewind, SetAside};
use crate::{Head, Port, WorkerId};

/// A request, with the port for its one answer. A scheduler that stops drops the port.
#[derive(Debug)]
pub enum Request {
    /// Describe the run.
    Status(Port<Status>),
    /// Save a checkpoint at the end of the step in flight. The answer is its step, once it is
    /// durable, or why there is none.
    Save(Port<Result<u64, String>>),
    /// Change settings.
    Patch {
        /// The new values.
        settings: Settings,
        /// The last step that is to keep the old values. By default, the one in flight.
        after: Option<u64>,
        /// Told once the patch is recorded or refused.
        reply: Port<Result<Applied, Refusal>>,
    },
    /// Take the run back. The answer comes once that is durable, or says why it is refused.
    Rewind(Rewind, Port<Result<SetAside, String>>),
    /// Something about jobs. A scheduler that trains refuses it.
    Job(JobRequest),
}

/// A patch is durable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Applied {
    /// The last step with the old values.
    pub step: u64,
    /// What it takes of the workers.
    pub kind: PatchKind,
}

impl Applied {
    /// A patch of `kind` that holds after `step`.
    pub fn new(step: u64, kind: PatchKind) -> Self {
        Self { step, kind }
    }
}

/// What a patch takes of the workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PatchKind {
    /// Nothing: they use the new values.
    Hot,
    /// They build the workload again, and load the live state into it.
    Warm,
    /// They save a checkpoint, and build another workload.
    Switch {
        /// The new model's trainable parameters and buffers.
        tensors: usize,
        /// How many of them start from the old model's values.
        inherited: usize,
    },
}

/// Why a patch changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// It is cold: a live run cannot take it.
    #[error("requires restart: {0}")]
    RequiresRestart(String),
    /// It is wrong, or cannot be checked now.
    #[error("rejected: {0}")]
    Rejected(String),
}

/// A run, as its scheduler sees it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// What the run is doing, such as `training`, or what it waits for.
    pub state: String,
    /// The scheduler's term.
    pub term: u64,
    /// The steps committed.
    pub step: u64,
    /// The steps that the run will have, once a worker has described the data.
    pub total_steps: Option<u64>,
    /// The epochs completed.
    pub epoch: u64,
    /// The mean loss of the latest step that had one.
    pub loss: Option<f64>,
    /// The merges that this scheduler has committed. In `gossip`, each exchange counts too.
    pub aggregations: u64,
    /// The updates that it has dropped, by [kind](crate::window::Dropped::kind).
    pub dropped_updates: BTreeMap<String, u64>,
    /// The members, in rank order.
    pub workers: Vec<MemberStatus>,
    /// The step of the newest checkpoint.
    pub checkpoint: Option<u64>,
    /// The save under way, or else this scheduler's last.
    pub save: Option<SaveStatus>,
    /// Every recorded patch.
    pub patches: Patches,
}

/// What the scheduler keeps for each worker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberStatus {
    /// Its id and address.
    pub peer: Peer,
    /// Its place in the order of joining.
    pub rank: u32,
    /// The latest step that it is known to have applied.
    pub step: u64,
    /// The time since it was last heard.
    pub last_seen: Duration,
    /// Whether its replica is checked, so that it may get leases.
    pub active: bool,
    /// The committed steps to which it contributed.
    pub updates: u64,
    /// What it had in hand at its last heartbeat.
    pub queues: Queues,
}

impl MemberStatus {
    /// A member that is not active, and has done nothing yet.
    pub fn new(peer: Peer, rank: u32) -> Self {
        Self {
            peer,
            rank,
            step: 0,
            last_seen: Duration::ZERO,
            active: false,
            updates: 0,
            queues: Queues::default(),
        }
    }
}

/// The work that a device has started or queued, by who does it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Queues {
    /// Instructions for its compute thread, with the micro-batches left of its lease.
    pub compute: u32,
    /// Tasks for its communication actor.
    pub communication: u32,
    /// Requests to its checkpoint actor.
    pub checkpoint: u32,
}

/// One attempt at a checkpoint.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SaveStatus {
    /// Unique in its run.
    pub id: String,
    /// The step that it holds.
    pub step: u64,
    /// The epochs completed by then.
    pub epoch: u64,
    /// The store's folder or URL.
    pub path: String,
    /// The writer of each share.
    pub workers: Vec<ShareStatus>,
    /// How far it is.
    pub state: SaveState,
}

impl SaveStatus {
    /// A save of `head`, with no writers yet.
    pub fn new(id: String, head: &Head, path: String, state: SaveState) -> Self {
        Self { id, step: head.step, epoch: head.position.epoch, path, workers: Vec::new(), state }
    }
}

/// Who writes one share of a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShareStatus {
    /// The writer.
    pub worker: WorkerId,
    /// Whether the share is durable.
    pub done: bool,
}

impl ShareStatus {
    /// The share of `worker`.
    pub fn new(worker: WorkerId, done: bool) -> Self {
        Self { worker, done }
    }
}

/// How far a checkpoint is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SaveState {
    /// Workers write their shares.
    Writing,
    /// The manifest is being written.
    Committing,
    /// It is durable.
    Complete,
    /// It was given up.
    Aborted,
}
