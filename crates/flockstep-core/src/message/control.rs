//! What the scheduler and the devices say to each other.
//!
//! A device opens a session and registers. From then on the scheduler sends [`Command`]s, each
//! under a greater [`Round`] than the last, and the device answers with [`Report`]s that name the
//! round. A session delivers in order or breaks; after a break the device registers again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::admin::{PatchKind, Queues, Refusal, Request};
use super::checkpoint::{CheckpointError, Destination, Portion, Receipt, Share};
use super::comm::{Peer, Reduction};
use super::group::{GroupOrder, News};
use super::job::Processed;
use super::spread::Spread;
use crate::audit::Opinion;
use crate::job::JobBatch;
use crate::patch::{Patch, Patches, Switch};
use crate::tree::Node;
use crate::window::{Lease, MergePlan, WindowReport};
use crate::workload::{Hashes, Measure, Outline, Probe, Remarks, UnitSet};
use crate::{BestStep, Digest, Head, Port, Revision, Round, RunId, SessionId, Tally, WorkerId};

/// The mailbox of the scheduler, or of a proxy for a remote one.
#[derive(Debug)]
pub enum SchedulerMsg {
    /// Opens a session.
    Connect {
        /// The new session.
        session: SessionId,
        /// Gets the session's commands, and word of its end.
        device: Port<DeviceMsg>,
    },
    /// A report on an open session.
    Report {
        /// The session.
        session: SessionId,
        /// The report.
        report: Report,
    },
    /// A session has ended at the device's end, or on the way.
    Disconnect {
        /// The session.
        session: SessionId,
    },
    /// Give up the step in flight, save the latest commit, and stop the run.
    Drain,
    /// A user's request.
    Admin(Request),
}

/// The mailbox of a device, or of a proxy for a remote one.
#[derive(Debug)]
pub enum DeviceMsg {
    /// A command on an open session.
    Command {
        /// The session.
        session: SessionId,
        /// The command.
        command: Box<Command>,
    },
    /// A session could not be opened, or has ended.
    Disconnected {
        /// The session.
        session: SessionId,
        /// Why.
        cause: String,
    },
    /// Finish the step and leave the run.
    Drain,
}

/// One message from the scheduler to a device.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Command {
    /// The fence, and the id under which the order is answered.
    pub round: Round,
    /// Applied before the order. It rides along so that a step costs one round trip.
    pub commit: Option<Arc<Commit>>,
    /// What to do next.
    pub order: Order,
}

impl Command {
    /// A command that carries no commit.
    pub fn new(round: Round, order: Order) -> Self {
        Self { round, commit: None, order }
    }
}

/// Makes a step part of the history. Nothing else changes a model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Commit {
    /// The attempt whose reduced gradient or merged delta is meant, if the step has one.
    pub attempt: Option<Round>,
    /// The history with this step.
    pub head: Head,
    /// The step's totals, or `None` if the step changes nothing.
    pub tally: Option<Tally>,
    /// The leases whose windows it records.
    pub leases: Vec<Round>,
    /// The metrics of the step before, if the workload acts on them.
    pub evaluation: Option<BTreeMap<String, f64>>,
    /// If it closes an open head, the notes that were published.
    pub settles: Option<String>,
}

impl Commit {
    /// The commit that makes `head`, and changes no model.
    pub fn new(head: Head) -> Self {
        let (attempt, tally, leases, evaluation, settles) = Default::default();
        Self { attempt, head, tally, leases, evaluation, settles }
    }
}

/// What a device is told to do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Order {
    /// Nothing. It shows that the scheduler lives and has `members` workers.
    Heartbeat { members: u32 },
    /// An attempt at the next step: compute the subtrees in [`Reduction::nodes`] that are not held
    /// yet, and reduce. It replaces any earlier attempt.
    Step(Reduction),
    /// An attempt at closing the open head.
    Spread(Spread),
    /// Drop the state of all units but these.
    Hold(UnitSet),
    /// Something about the group that exchanges gradients from device to device.
    Group(GroupOrder),
    /// These are all the windows to train or to keep, in order. Any other is given up.
    Windows(Vec<Lease>),
    /// An attempt at the next merge. It replaces any earlier attempt.
    Merge(Arc<MergePlan>),
    /// Average the model as it is with those of `group`, which includes this worker.
    Mix { group: Arc<[Peer]> },
    /// Give that up.
    Unmix,
    /// Report the state's digest.
    Check,
    /// Compute micro-batch `index` of the next step by itself, and report its bits.
    Audit { index: u32 },
    /// Measure the samples `start..end` of validation set `split`.
    Evaluate { split: u32, start: u64, end: u64 },
    /// Take part of a validation set's predictions. The answer to the `last` has their metrics.
    Gather { predictions: String, first: bool, last: bool },
    /// Hold a `portion` of the state for a checkpoint, with the model's `constants` if asked, and
    /// write one `share` behind further training.
    Save { share: Share, portion: Portion, constants: bool, to: Destination },
    /// Write another share of the state that is held.
    Write { share: Share },
    /// Let go of the state that is held.
    Release,
    /// These are all the run's patches. One that is new holds for no step begun so far.
    Patches(Patches),
    /// Find out whether the workload can take this patch, and change nothing.
    Vet(Patch),
    /// Load the newest checkpoint, or the factory's state if there is none.
    Restore,
    /// The same for a checkpoint of no later than step `latest`, as the holder of `units`.
    RestoreShare { units: UnitSet, latest: u64 },
    /// The state differs from the run's: never offer it to a scheduler again.
    Discard,
    /// Load the state at `head`, one part from each of the `donors`. Later commits wait for it.
    /// The old state is kept until then, in case the donors die.
    Fetch { head: Head, donors: Vec<Peer> },
    /// Send one `share` of what the worker needs that fetches in round `fetch`.
    Donate { fetch: Round, to: Peer, share: Share, portion: Portion },
    /// Give up the donation to the fetch of round `fetch`.
    Revoke { fetch: Round },
    /// Try to reach each of `peers`.
    Probe { peers: Arc<[Peer]> },
    /// Write the final model, and run the workload's `finish`.
    Finish,
    /// Stop.
    Dismiss(Ending),
    /// Process one batch of a job. One with no items is answered without the workload.
    Process(Box<JobBatch>),
}

/// Why a worker stops.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The run is finished.
    Finished,
    /// The worker or the run was asked to stop.
    Drained,
    /// The worker does not belong in this run, or its settings cannot work.
    Refused(String),
    /// The worker or the run failed.
    Failed(String),
}

/// One message from a device to the scheduler.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Report {
    /// The first report of a session.
    Register(Box<Registration>),
    /// The worker lives. It never waits on compute.
    Heartbeat(Progress),
    /// The answer to the order of `round`.
    Answer { round: Round, answer: Answer },
    /// The worker was asked to stop, and waits to be dismissed.
    Leaving,
    /// The worker cannot go on, and stops.
    Failed { cause: String },
    /// The same, because of one micro-batch of the step in flight, or of the run if it has windows.
    ComputeFailed { micro_batch: u64, cause: String },
    /// The worker computes no more, as when a micro-batch does not fit its device. But its state is
    /// intact, and it waits to be dismissed with this `ending`.
    Unable { micro_batch: Option<u64>, ending: Ending },
    /// The workload refuses to go on, and would again.
    Refused { cause: String },
    /// The most memory that the worker has used on its device has grown to this many bytes.
    MemoryPeaked(u64),
    /// What the workload says at `step`. It comes before any answer that is made from that state.
    Remarks { step: u64, remarks: Remarks },
}

/// What came of an order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Answer {
    /// One subtree of the lease is complete. `pace` is the time that a micro-batch takes.
    Computed { node: Node, tally: Tally, pace: Duration },
    /// The worker has sent values that turned out wrong, so the step needs another attempt.
    Retracted,
    /// News of the group that this round has formed.
    Group(News),
    /// The window of this round's lease is trained.
    Trained(WindowReport),
    /// The exchange is over, whether or not it worked.
    Mixed,
    /// The worker has sent all that a spread asks of it, and these are its notes.
    Published(String),
    /// The worker holds the step's reduced gradient, the merged delta, or its part of a spread.
    Reduced,
    /// A step, a fetch or a probe failed because `from` cannot reach `peer`.
    Unreachable { from: WorkerId, peer: WorkerId, cause: String },
    /// The state's digest.
    Checked(Digest),
    /// The digest of what every replica has, and the hashes of all that this holder has.
    CheckedShare(Digest, Box<Hashes>),
    /// What came of the micro-batch, unless it failed.
    Audited(Option<Opinion>),
    /// The sums over the samples.
    Evaluated(Measure),
    /// The share is durable, or failed.
    Written(Result<Receipt, CheckpointError>),
    /// What the patch takes, with the workload that it switches to, or why it cannot be applied.
    Vetted(Result<(PatchKind, Option<Box<Switch>>), Refusal>),
    /// The state is now that of `head`. `skipped` says what is wrong with newer checkpoints.
    Restored { head: Box<Head>, skipped: Vec<String> },
    /// No checkpoint could be loaded.
    RestoreFailed { cause: String },
    /// The fetched state is loaded.
    Fetched,
    /// A fetch or a probe failed for a reason other than a link.
    TransferFailed { cause: String },
    /// Every peer was reached.
    Reached,
    /// The final model is written, or could not be.
    Finished(Result<FinalModel, CheckpointError>),
    /// A batch of a job is done, or has failed.
    Processed(Processed),
}

/// What was written at the end of a run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FinalModel {
    /// The step that it is of, under `--keep-best`.
    pub best: Option<BestStep>,
    /// What to show the user.
    pub note: Option<String>,
}

/// How far a device's compute thread is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The latest step that it has applied.
    pub applied: u64,
    /// Whether it has nothing to do.
    pub idle: bool,
    /// The time that a micro-batch takes, once one has been computed.
    pub pace: Option<Duration>,
    /// What the device has in hand.
    pub queues: Queues,
}

/// Who a worker is and what it holds: all that a new scheduler needs to carry on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Registration {
    /// The run that it means to join.
    pub run: RunId,
    /// Its id and address.
    pub peer: Peer,
    /// Its process.
    pub pid: u32,
    /// Its device and host, in words that are the same for any worker that has that device.
    pub device: String,
    /// Whether the run directory is on a disk that it can write.
    pub has_run_dir: bool,
    /// Whether what it sends to another host must be encrypted.
    pub has_tls: bool,
    /// Its model and data, with no patch.
    pub outline: Outline,
    /// What its workload found out about its device.
    pub probe: Option<Probe>,
    /// What its result depends on.
    pub revision: Revision,
    /// The greatest round that it has obeyed. A scheduler of a lesser term is out of date.
    pub round: Round,
    /// Its history, counting commits that it has yet to apply. `None` if it has no whole state.
    pub head: Option<Head>,
    /// Under `--shard`, the units whose state it holds at that head.
    pub held: Option<UnitSet>,
    /// How far its compute thread is.
    pub progress: Progress,
    /// The members that its last scheduler had, so that a new one knows how many to expect.
    pub members: u32,
}

impl Registration {
    /// That of a worker which has had no scheduler, and has the state that its factory built.
    pub fn new(run: RunId, peer: Peer, pid: u32, outline: Outline, revision: Revision) -> Self {
        Self {
            run,
            peer,
            pid,
            device: String::new(),
            has_run_dir: false,
            has_tls: true,
            outline,
            probe: None,
            revision,
            round: Round::default(),
            head: Some(Head::START),
            held: None,
            progress: Progress::default(),
            members: 0,
        }
    }
}
