//! What devices and the scheduler ask of the checkpoint actor.
//!
//! A save is [begun](CheckpointMsg::Begin) by the scheduler. Each worker then
//! [writes](CheckpointMsg::Write) its share through its own actor, and the scheduler
//! [commits](CheckpointMsg::Commit) the receipts, or [aborts](CheckpointMsg::Abort).

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use crate::config::{Best, Length};
use crate::patch::Patches;
use crate::rewind::SetAside;
use crate::workload::{Hashes, Selection, UnitSet};
use crate::{BestStep, Constants, Digest, Head, Port, Revision, Snapshot, Tensors, WorkerId};

/// The version of the stored format that this release writes.
pub const FORMAT: u32 = 1;

/// The checkpoint actor's mailbox. It answers each request exactly once, in order.
#[derive(Debug)]
pub enum CheckpointMsg {
    /// Opens a save. No chunk is collected until it is committed or aborted.
    Begin,
    /// Stores one share of a state. Nothing is visible until the commit.
    Write {
        /// The whole state, of which every writer has a copy, unless it [is a part](Capture::part).
        state: Capture,
        /// The part to store.
        share: Share,
        /// Told once that part is durable.
        reply: Port<Result<Receipt, CheckpointError>>,
    },
    /// Completes the open save, whole or not at all, and drops what is no longer kept.
    Commit {
        /// What was saved.
        descriptor: Box<Descriptor>,
        /// One for each share, in order. All have the descriptor's digest.
        receipts: Vec<Receipt>,
        /// Told once the checkpoint is durable.
        reply: Port<Result<(), CheckpointError>>,
    },
    /// Gives up the open save, and frees what it wrote.
    Abort,
    /// Reads the newest intact checkpoint. The answer is `None` only if none was ever completed.
    Restore {
        /// Gets the checkpoint.
        reply: Port<Result<Option<Restored>, CheckpointError>>,
    },
    /// The same under `--shard`, for a worker that needs only some of the tensors.
    RestorePart {
        /// Those tensors. The others may be absent.
        wanted: Selection,
        /// Checkpoints of later steps are passed over.
        latest: u64,
        /// Gets the checkpoint.
        reply: Port<Result<Option<Restored>, CheckpointError>>,
    },
    /// Reads the checkpoint that `--keep-best` keeps for the latest workload, if there is one. Only
    /// a run with that setting asks.
    RestoreBest {
        /// The setting.
        by: Best,
        /// The tensors that are needed. The others may be absent.
        wanted: Selection,
        /// Gets the checkpoint.
        reply: Port<Result<Option<BestCheckpoint>, CheckpointError>>,
    },
    /// Writes `weights` as the run's `model.safetensors`, whole or not at all.
    Export {
        /// The model's tensors.
        weights: Tensors,
        /// Told once the file is durable.
        reply: Port<Result<(), CheckpointError>>,
    },
    /// The run has gone back. No restore may find a checkpoint that the `patches`
    /// [abandon](Patches::abandon) from now on.
    SetAside {
        /// All the run's patches.
        patches: Patches,
        /// Told once that is durable.
        reply: Port<Result<SetAside, CheckpointError>>,
    },
    /// A message of a save whose store has failed. The save goes to the run directory in its place.
    /// Only this project's own actor gets these.
    Rescue(Box<CheckpointMsg>),
}

/// The state with the best evaluation.
#[derive(Debug, Clone, PartialEq)]
pub struct BestCheckpoint {
    /// Its step and its metrics.
    pub step: BestStep,
    /// The state.
    pub snapshot: Snapshot,
}

/// Where a save goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Destination {
    /// The run's store.
    Store,
    /// The run directory, as a [rescue](CheckpointMsg::Rescue).
    RunDir,
}

impl Destination {
    /// `message`, on its way there.
    pub fn address(self, message: CheckpointMsg) -> CheckpointMsg {
        match self {
            Self::Store => message,
            Self::RunDir => CheckpointMsg::Rescue(Box::new(message)),
        }
    }
}

/// One of the `count` parts that a state is stored in. The store decides what each holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// From 0.
    pub index: u32,
    /// The shares of this save.
    pub count: u32,
}

/// What a worker copies of its state, for its share of a save or of a transfer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Portion {
    /// All of it, so that it could supply any other share too.
    Whole,
    /// An even part, which equal replicas work out alike.
    Even,
    /// These units, which it holds, and an even part of what belongs to no unit.
    Units(UnitSet),
}

/// A share is durable.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Receipt {
    /// The digest of the writer's whole snapshot, so that every save compares the replicas. For a
    /// [part](Capture::part), it is the [checksum](Capture::checksum).
    pub digest: Digest,
    /// The hashes of the tensors that a part has.
    pub part: Option<Hashes>,
    /// What the store must know of the share at the commit, in its own encoding.
    pub contents: Vec<u8>,
}

impl Receipt {
    /// A receipt for a share of the state that has `digest`.
    pub fn new(digest: Digest, contents: Vec<u8>) -> Self {
        Self { digest, part: None, contents }
    }
}

/// What a checkpoint is of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Descriptor {
    /// The commit.
    pub head: Head,
    /// The digest on which its writers agreed.
    pub digest: Digest,
    /// The run's revision.
    pub revision: Revision,
    /// Every patch that was recorded before it was completed.
    pub patches: Patches,
    /// The length that the run's schedules are stretched over.
    pub schedule_length: Option<Length>,
    /// The writer of each share.
    pub workers: Vec<WorkerId>,
    /// The evaluation of this step, if there was one in time.
    pub metrics: BTreeMap<String, f64>,
    /// Whether it is kept however old it gets.
    pub pinned: bool,
}

impl Descriptor {
    /// A descriptor with nothing else to tell.
    pub fn new(head: Head, digest: Digest) -> Self {
        Self {
            head,
            digest,
            revision: Revision::default(),
            patches: Patches::default(),
            schedule_length: None,
            workers: Vec::new(),
            metrics: BTreeMap::new(),
            pinned: false,
        }
    }
}

/// A replica's state for one save. It may still be being copied, behind training.
#[derive(Clone)]
pub struct Capture(Arc<Captured>);

/// A snapshot, with the checksum of the whole state if it is only a part of that.
type Copied = Result<(Snapshot, Option<Digest>), CheckpointError>;

struct Captured {
    copied: LazyLock<Copied, Box<dyn FnOnce() -> Copied + Send>>,
    constants: Option<Constants>,
    abandoned: AtomicBool,
}

impl Capture {
    /// The state that `snapshot` will wait for.
    pub fn new(
        snapshot: impl FnOnce() -> Result<Snapshot, CheckpointError> + Send + 'static,
        constants: Option<Constants>,
    ) -> Self {
        Self::part(|| Ok((snapshot()?, None)), constants)
    }

    /// The same for a writer that may have only its own share, which is every tensor that is not
    /// absent. Such a share comes with a [checksum](Self::checksum).
    pub fn part(
        copy: impl FnOnce() -> Result<(Snapshot, Option<Digest>), CheckpointError> + Send + 'static,
        constants: Option<Constants>,
    ) -> Self {
        let copied = LazyLock::new(Box::new(copy) as Box<_>);
        Self(Arc::new(Captured { copied, constants, abandoned: AtomicBool::new(false) }))
    }

    /// Blocks until the copy is whole.
    pub fn snapshot(&self) -> Result<&Snapshot, CheckpointError> {
        self.0.copied.as_ref().map(|copied| &copied.0).map_err(Clone::clone)
    }

    /// If the snapshot is a part, something of the writer's whole state on which equal replicas
    /// agree. It blocks too.
    pub fn checksum(&self) -> Option<Digest> {
        self.0.copied.as_ref().ok()?.1
    }

    /// The rest of the model. `None` means that it is as in the last save that this scheduler
    /// committed, so that frozen weights are not copied again.
    pub fn constants(&self) -> Option<&Constants> {
        self.0.constants.as_ref()
    }

    /// Says that the save is over, so that a writer may stop early.
    pub fn abandon(&self) {
        self.0.abandoned.store(true, Ordering::Relaxed);
    }

    /// Whether the save is over.
    pub fn is_abandoned(&self) -> bool {
        self.0.abandoned.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Capture")
    }
}

/// A replica's state at one commit.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The commit.
    pub head: Head,
    /// The digest on which the replicas agreed.
    pub digest: Digest,
    /// The state.
    pub snapshot: Snapshot,
}

impl Checkpoint {
    /// The `snapshot` at `head`, which has `digest`.
    pub fn new(head: Head, digest: Digest, snapshot: Snapshot) -> Self {
        Self { head, digest, snapshot }
    }
}

/// The newest intact checkpoint.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Restored {
    /// The checkpoint.
    pub checkpoint: Checkpoint,
    /// What is wrong with each newer one.
    pub skipped: Vec<String>,
}

impl Restored {
    /// A `checkpoint` than which none is newer.
    pub fn new(checkpoint: Checkpoint) -> Self {
        Self { checkpoint, skipped: Vec::new() }
    }
}

/// The store could not do what was asked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message covers its fields")]
pub enum CheckpointError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: String, path: PathBuf, cause: String },
    #[error("the store {location} is away: {cause}")]
    Away { location: String, cause: String },
    #[error("the workload's snapshot failed: {cause}")]
    Snapshot { cause: String },
    #[error("its write for an earlier save has still not ended")]
    Stuck,
    #[error("the save was given up")]
    Abandoned,
    #[error("no checkpoint in {} is intact: {}", path.display(), problems.join("; "))]
    NoneIntact { path: PathBuf, problems: Vec<String> },
    #[error("{} has format version {found}, and this release reads up to {supported}: upgrade Flockstep", path.display())]
    NewerFormat { path: PathBuf, found: u32, supported: u32 },
    #[error("tensor {name} cannot be stored: {cause}")]
    BadTensor { name: String, cause: String },
    #[error("cannot use the store {location}: {cause}")]
    BadLocation { location: String, cause: String },
    #[error("another run has taken over the store {}: start this one again to take it back, or give each its own --store", path.display())]
    Claimed { path: PathBuf },
    #[error("the save of step {step} is incomplete: {cause}")]
    Incomplete { step: u64, cause: String },
    #[error("{} has no {what}", path.display())]
    NotFound { path: PathBuf, what: String },
    #[error("{id} is damaged: {cause}")]
    Damaged { id: String, cause: String },
    #[error("cannot read weights from {}: {cause}", path.display())]
    BadWeights { path: PathBuf, cause: String },
    #[error("the store refused a request: {cause}")]
    Refused { cause: String },
}
