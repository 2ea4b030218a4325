//! The work that is done on the compute thread, and what comes of it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flockstep_core::job::JobBatch;
use flockstep_core::message::checkpoint::{
    BestCheckpoint, Capture, CheckpointError, Portion, Restored, Share,
};
use flockstep_core::message::comm::{Peer, Tag};
use flockstep_core::message::control::{Answer, Commit};
use flockstep_core::patch::Patch;
use flockstep_core::tree::Node;
use flockstep_core::window::{Lease, WindowReport};
use flockstep_core::workload::{DeviceSum, Outline, Probe, Remarks, Roles, Sum, UnitSet};
use flockstep_core::{Buffer, Head, Revision, Round, Tally, Tensors};

use super::{LeasedMicroBatch, Publication};
use crate::strategy::windows::Slices;

/// One piece of work. A `round` is the order that it answers.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Instruction {
    /// Build the workload.
    Build,
    /// Compute a micro-batch of the step after `head`, and add it to the sum of its subtree.
    Compute { head: Head, leased: LeasedMicroBatch },
    /// Bring a sum that is on the device to host memory.
    Unload(Sum),
    /// Apply a commit, whose reduced gradient is `sum` if it has one.
    Apply { commit: Arc<Commit>, sum: Option<Sum> },
    /// Read the new weights of the `published` units, and the state of each set of `gifts`.
    Publish { round: Round, published: UnitSet, gifts: Vec<UnitSet> },
    /// Apply a commit that closes the head, with the `weights` that were published.
    Settle { commit: Arc<Commit>, weights: Option<Arc<Buffer>>, gains: Vec<(UnitSet, Arc<Buffer>)> },
    /// Drop the state of all units but these.
    Hold(UnitSet),
    /// Train micro-batch `number` of a window, with the commit of step `head` applied. They come in
    /// order, and the first starts a new window.
    Train { lease: Lease, number: u64, head: u64 },
    /// Apply the commit of `step`, which `merged` deltas of which the oldest had `age`.
    Absorb { step: u64, merged: Slices, age: u64 },
    /// Take a window's `delta` out of the worker's own model.
    Undo { delta: Slices },
    /// Copy the worker's own model, for its peers.
    Offer { round: Round },
    /// Move that model by as much as the peers' `mean` is from what was `offered`.
    Mix { round: Round, offered: Arc<Buffer>, mean: Arc<Buffer> },
    /// Hash the state.
    Check { round: Round },
    /// Compute micro-batch `index` of the step after `head` by itself, and hash the result.
    Audit { round: Round, head: Head, index: u32, interrupt: Arc<AtomicBool> },
    /// Measure some validation samples.
    Evaluate { round: Round, split: u32, start: u64, end: u64 },
    /// Take part of a validation set's predictions.
    Gather { round: Round, predictions: String, first: bool, last: bool },
    /// Start the snapshot for a checkpoint.
    Save { round: Round, part: (Share, Portion), constants: bool },
    /// Try a patch out.
    Vet { round: Round, patch: Box<Patch> },
    /// Load a checkpoint, or go back to the factory's state, perhaps as the holder of `units`.
    Restore { round: Round, restored: Option<Box<Restored>>, units: Option<UnitSet> },
    /// Encode one part of the state for a joiner.
    Donate { tag: Tag, to: Peer, part: (Share, Portion) },
    /// Load the state of `step` from its parts.
    Assemble { round: Round, step: u64, parts: Vec<Arc<Buffer>> },
    /// Read the final weights: those of the `best` checkpoint, if the store has given one.
    Export { round: Round, best: Result<Option<BestCheckpoint>, CheckpointError> },
    /// Run the workload's last hook, on the model that was exported.
    Finish { round: Round },
    /// Do one batch of a user's job.
    Process { round: Round, batch: Box<JobBatch> },
}

impl Instruction {
    /// The step that the state is at after this instruction, if the instruction changes the state.
    pub(crate) fn reaches(&self) -> Option<u64> {
        match self {
            Self::Apply { commit, .. } | Self::Settle { commit, .. } => Some(commit.head.step),
            Self::Restore { restored, .. } => {
                Some(restored.as_ref().map_or(0, |r| r.checkpoint.head.step))
            }
            Self::Assemble { step, .. } | Self::Absorb { step, .. } => Some(*step),
            _ => None,
        }
    }

    /// The step whose settings the instruction needs, if any matter to it.
    pub(super) fn settings_of(&self) -> Option<u64> {
        match self {
            Self::Compute { head, .. } | Self::Audit { head, .. } => Some(head.step + 1),
            Self::Train { head, .. } => Some(head + 1),
            Self::Evaluate { round, .. } | Self::Finish { round } => Some(round.step),
            Self::Apply { .. }
            | Self::Settle { .. }
            | Self::Absorb { .. }
            | Self::Restore { .. }
            | Self::Assemble { .. } => self.reaches(),
            Self::Build
            | Self::Unload(_)
            | Self::Publish { .. }
            | Self::Hold(_)
            | Self::Undo { .. }
            | Self::Offer { .. }
            | Self::Mix { .. }
            | Self::Check { .. }
            | Self::Gather { .. }
            | Self::Save { .. }
            | Self::Vet { .. }
            | Self::Donate { .. }
            | Self::Export { .. }
            | Self::Process { .. } => None,
        }
    }

    pub(super) fn reads_the_model(&self) -> bool {
        matches!(
            self,
            Self::Evaluate { .. }
                | Self::Export { .. }
                | Self::Finish { .. }
                | Self::Process { .. }
        )
    }

    pub(crate) fn activity(&self) -> Activity {
        match self {
            Self::Build => Activity::Other("build"),
            Self::Compute { head, leased } => {
                Activity::Compute { step: head.step + 1, index: leased.index }
            }
            Self::Unload(_) => Activity::Other("export"),
            Self::Apply { commit, .. } => Activity::Update { step: commit.head.step },
            Self::Publish { .. } | Self::Settle { .. } | Self::Hold(_) => Activity::Other("spread"),
            Self::Train { number, .. } => Activity::Train { number: *number },
            Self::Absorb { step, .. } => Activity::Update { step: *step },
            Self::Undo { .. } | Self::Offer { .. } | Self::Mix { .. } => {
                Activity::Other("exchange")
            }
            Self::Check { .. } => Activity::Other("check"),
            Self::Audit { .. } => Activity::Other("audit"),
            Self::Evaluate { .. } | Self::Gather { .. } => Activity::EVALUATION,
            Self::Save { .. } | Self::Donate { .. } | Self::Export { .. } => {
                Activity::Other("snapshot")
            }
            Self::Restore { .. } | Self::Assemble { .. } => Activity::Other("load"),
            Self::Vet { .. } => Activity::Other("patch"),
            Self::Finish { .. } => Activity::Other("finish"),
            Self::Process { .. } => Activity::Other("job"),
        }
    }
}

/// An instruction, as errors and metrics name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    Compute { step: u64, index: u32 },
    Train { number: u64 },
    Update { step: u64 },
    Other(&'static str),
}

impl Activity {
    pub(crate) const EVALUATION: Self = Self::Other("evaluation");

    pub(crate) fn phase(self) -> &'static str {
        match self {
            Self::Compute { .. } | Self::Train { .. } => "compute",
            Self::Update { .. } => "update",
            Self::Other(phase) => phase,
        }
    }
}

impl std::fmt::Display for Activity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Compute { step, index } => write!(f, "micro-batch {index} of step {step}"),
            Self::Train { number } => write!(f, "the run's micro-batch {number}"),
            Self::Update { step } => write!(f, "the update of step {step}"),
            Self::Other(phase) => write!(f, "the workload's {phase}"),
        }
    }
}

/// What came of an [`Instruction`].
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Done {
    /// The workload is built.
    Built(Box<Description>),
    /// A micro-batch is added.
    Computed(Computed),
    /// A sum that was on the device is in host memory.
    Unloaded(Arc<Buffer>),
    /// A micro-batch of a lease is trained, and its window is over if this holds a report.
    Trained(Round, Option<(WindowReport, Slices)>),
    /// The worker's own model is ready for its peers.
    Offered(Round, Arc<Buffer>),
    /// A commit is applied, and the workload may have something to say of it.
    Applied(Remarks),
    /// A commit is applied to the units that this worker holds, and the head is open.
    Opened,
    /// What this worker sends in a spread is ready.
    Published(Publication),
    /// The state of other units is dropped.
    Held,
    /// A check has its answer.
    Checked(Round, Answer, Remarks),
    /// The order of a round has its answer.
    Answered(Round, Answer),
    /// The state for a checkpoint is taken, or is being copied.
    Captured(Round, Capture),
    /// The final weights are ready for the store.
    Weights(Round, Tensors),
    /// A part of the state is ready to send.
    Donation { tag: Tag, to: Peer, data: Arc<Buffer> },
}

/// What a worker tells the scheduler of its workload.
#[derive(Debug, Clone)]
pub struct Description {
    pub(crate) outline: Outline,
    pub(crate) revision: Revision,
    pub(crate) probe: Option<Probe>,
    pub(crate) on_device: bool,
    pub(crate) roles: Roles,
}

/// How far a micro-batch has brought its subtree.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Computed {
    /// It has more micro-batches.
    Partway,
    /// It is complete.
    Whole(Subtree),
    /// It must be computed again from its start.
    Again,
}

/// A complete subtree. It stays unchanged until the commit.
#[derive(Debug)]
pub struct Subtree {
    pub(crate) node: Node,
    pub(crate) tally: Tally,
    pub(crate) sum: Sum,
    pub(crate) peak_memory: Option<u64>,
}

impl Subtree {
    pub(crate) fn is_in(&self, place: Option<&DeviceSum>) -> bool {
        matches!(&self.sum, Sum::Device(own) if Some(own) == place)
    }
}
