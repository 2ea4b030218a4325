//! What a run tells its user. Each event is one line of `events.jsonl`.

mod figures;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::patch::Patch;
use crate::window::Contribution;
use crate::{Digest, Revision, WorkerId};

/// Something that happened to a run. Steps count from 1, and step 0 is the untrained model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Event {
    /// A scheduler listens on `address`, in a new `term`.
    SchedulerStarted { address: String, pid: u32, term: u64 },
    /// The first worker fixed the run's revision, or an allowed change made a new one.
    RevisionRecorded { revision: Revision },
    /// A worker registered. Ranks count up within a term and are not reused.
    WorkerJoined { worker: WorkerId, pid: u32, rank: u32 },
    /// A worker that has joined said what it runs on, and how fast.
    WorkerProbed { worker: WorkerId, device: String, workload: String, samples_per_second: f64 },
    /// The most memory that `worker` has used on its device has grown by a tenth or more, to `bytes`.
    MemoryPeaked { worker: WorkerId, bytes: u64 },
    /// Devices of two `kinds` have joined. They will be given one state at each check, and the
    /// result depends on who computed what.
    MixedDevices { kinds: Vec<String> },
    /// A worker was turned away, and the run goes on without it.
    WorkerRefused { worker: WorkerId, reason: String },
    /// A worker is no longer a member.
    WorkerLeft { worker: WorkerId, reason: String },
    /// A worker takes the state of `step` from `donors`.
    TransferStarted { worker: WorkerId, step: u64, donors: Vec<WorkerId> },
    /// A worker's digest at `step` was checked, and it may now get leases.
    WorkerReady { worker: WorkerId, step: u64 },
    /// The run was read from the checkpoint of `step`. `skipped` says why newer ones were not.
    CheckpointRestored { step: u64, skipped: Vec<String> },
    /// Training starts, or starts again, after `step`.
    TrainingStarted { step: u64, total_steps: u64 },
    /// There are more workers than the `micro_batches` have leaves, so `spares` of them only keep a replica.
    SpareWorkers { spares: u32, micro_batches: u32 },
    /// From `step` on, gradients are exchanged in this `form`: `alone`, `host`, `nccl` or `gloo`.
    ExchangeChosen { step: u64, form: String, reason: String },
    /// Each worker needs at least `bytes` of memory, beside its activations.
    MemoryPlanned { bytes: u64 },
    /// From `step` on, each tensor's state has at least `copies` holders, on at least so many `hosts`.
    /// The `shares` are in bytes.
    SharesHeld { step: u64, copies: u32, hosts: u32, shares: Vec<(WorkerId, u64)> },
    /// The state of `step` cannot be used, so the run goes back to a checkpoint.
    WentBack { step: u64, reason: String },
    /// A user took the run back `from` one step `to` another, and left out the data of the steps
    /// `skip`, with both ends. The checkpoints of the steps `kept` are abandoned, but set aside.
    Rewound { from: u64, to: u64, skip: Option<(u64, u64)>, kept: Vec<u64> },
    /// The run waits.
    Waiting { reason: String },
    /// `worker` was late, and `micro_batches` of its lease went to idle workers.
    LeaseTakenOver { step: u64, worker: WorkerId, micro_batches: u32 },
    /// A step is part of the history. `loss` and `metrics` are means over `count`, and a step that
    /// changed nothing has no loss. `workers` hold a checked replica. A metric need not be finite.
    StepCommitted {
        step: u64,
        epoch: u64,
        loss: Option<f64>,
        count: u64,
        samples: u64,
        workers: u32,
        #[serde(flatten, with = "figures::optional_metrics")]
        metrics: BTreeMap<String, f64>,
    },
    /// What the update of `step` has logged, such as its learning rate. A value need not be finite.
    StepLogged {
        step: u64,
        #[serde(flatten, with = "figures::values")]
        values: BTreeMap<String, f64>,
    },
    /// The commit of `step` made `head` out of `base` and the `receipts`. At the present number of
    /// workers, the run will have `total_steps`.
    Merged { step: u64, head: Digest, base: Digest, receipts: Vec<Contribution>, total_steps: u64 },
    /// An update was not merged. `kind` is [`Dropped::kind`](crate::window::Dropped::kind).
    UpdateDropped { step: u64, worker: WorkerId, window: Option<u64>, kind: String, reason: String },
    /// `workers` begin to average their models, after the first of them finished `window`.
    Gossiped { window: u64, workers: Vec<WorkerId> },
    /// A step was not finite and changes nothing, under `--on-non-finite skip`.
    StepSkipped { step: u64, reason: String },
    /// A step trains on nothing, as a rewind has left its data out.
    StepLeftOut { step: u64 },
    /// `workers` agreed on `digest`, and the run stood still for `seconds` to learn it.
    ReplicasChecked { step: u64, digest: Digest, workers: u32, seconds: f64 },
    /// A replica differed and will be healed. Without a `majority`, the run follows the largest
    /// group, and among equal groups the one with the lowest rank.
    ReplicaDiverged { step: u64, worker: WorkerId, majority: bool },
    /// `by` computed some of `worker`'s work of `step` again, and got the same bits.
    Audited { step: u64, worker: WorkerId, by: WorkerId },
    /// `workers` got different bits for the same micro-batches, and the run looks for who is wrong.
    AuditFailed { step: u64, workers: Vec<WorkerId> },
    /// Nobody can say which of `workers` is wrong, and the run ends. Whichever it is, the steps up
    /// to `sound_until` are trusted.
    AuditUndecided { step: u64, workers: Vec<WorkerId>, sound_until: u64 },
    /// `device`, which names its host too, computes wrong numbers and is kept out. Its work is
    /// trusted up to the step `sound_until`.
    DeviceEvicted { step: u64, worker: WorkerId, device: String, sound_until: u64 },
    /// The run has no audits until the next [`Audited`](Self::Audited).
    Unaudited { reason: String },
    /// A patch is recorded, and holds from the step after its own.
    Patched {
        #[serde(flatten)]
        patch: Patch,
    },
    /// The commit of `step` replaced the workload, and trained on nothing.
    WorkloadSwitched { step: u64, workload: String },
    /// `workers` begin to write their shares of the checkpoint of `step`.
    CheckpointStarted { step: u64, id: String, workers: Vec<WorkerId> },
    /// The share that `from` was writing goes `to` another worker.
    ShareMoved { step: u64, from: WorkerId, to: WorkerId },
    /// A checkpoint is durable.
    CheckpointSaved { step: u64 },
    /// A checkpoint could not be written. Older ones are intact.
    CheckpointFailed { step: u64, cause: String },
    /// A save was given up, as the run goes back to an earlier step.
    CheckpointDropped { step: u64 },
    /// The last save could not reach its store, so the state of `step` is kept in `path`. A resume
    /// moves it to the store.
    StoreAway { cause: String, step: u64, path: String },
    /// The validation data was measured. See [`Summary::evaluation`] for the keys. Here, a metric
    /// need not be finite.
    Evaluated {
        step: u64,
        #[serde(flatten, with = "figures::metrics")]
        metrics: BTreeMap<String, f64>,
    },
    /// The last event of a run that reached its end. `note` is what the workload wants shown.
    RunFinished { summary: Summary, note: Option<String> },
    /// The last event of a run that was asked to stop. It resumes after step `checkpoint`.
    RunStopped { step: u64, checkpoint: Option<u64> },
    /// The last event of a run that cannot go on.
    RunFailed { cause: String },
}

impl Event {
    /// How the cause of a [`RunFailed`](Self::RunFailed) starts if trying again will not help.
    pub const REFUSED: &str = "refused: ";
}

/// The result of a finished run, as in `summary.json`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The steps committed.
    pub steps: u64,
    /// The digest of the weights, buffers and optimizer state.
    pub digest: Digest,
    /// The mean training loss of the last step that had one.
    pub loss: Option<f64>,
    /// `loss`, `count` and the workload's metrics on the first validation set, and the same as
    /// `NAME/loss` and so on for each further one. A value that is not finite is left out.
    pub evaluation: BTreeMap<String, f64>,
    /// Whether the same settings would give the same digest again, on this kind of device. It is
    /// false after a nondeterministic kernel or lossy compression.
    pub reproducible: bool,
    /// Under `--keep-best`, the step whose weights are the final model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<BestStep>,
    /// Why the run ended before its length, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_early: Option<String>,
}

/// The step with the best evaluation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BestStep {
    /// The step.
    pub step: u64,
    /// Its metrics, as in [`Summary::evaluation`].
    pub evaluation: BTreeMap<String, f64>,
}

impl Summary {
    /// A reproducible summary with these fields.
    pub fn new(
        steps: u64,
        digest: Digest,
        loss: Option<f64>,
        evaluation: BTreeMap<String, f64>,
    ) -> Self {
        Self {
            steps,
            digest,
            loss,
            evaluation,
            reproducible: true,
            best: None,
            stopped_early: None,
        }
    }
}
