//! What the two halves say to each other, as JSON. They ship in one binary, so it has no version.

use std::collections::BTreeMap;
use std::path::Path;

use flockstep_core::DType;
use flockstep_core::config::{Deterministic, Precision};
use flockstep_core::message::group::Libraries;
use flockstep_core::workload::{Measure, MicroBatch, Remarks, UnitSet};
use serde::{Deserialize, Serialize};

use crate::error::BridgeError;
use crate::lending::Loan;

#[derive(Serialize)]
pub(crate) struct Envelope<'a> {
    pub request: &'a Request<'a>,
    pub buffer: Option<Loan>,
}

/// Each is a method of `server.py`. "The buffer" is the one that is lent with it.
#[derive(Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(crate) enum Request<'a> {
    /// Answers with [`Survey`]. It needs no workload.
    Hardware,
    /// Reads standard input from the file that comes with it, and shows only the user's frames.
    Debug,
    /// Answers with a [`Description`](crate::build::Description).
    Build {
        target: &'a str,
        device: String,
        seed: u64,
        threads: usize,
        micro_batch_size: u32,
        precision: Precision,
        deterministic: Deterministic,
        compile: bool,
        loader_workers: u32,
        debug: bool,
        init: Option<&'a Path>,
        edition: u32,
        /// Those that one optimizer step is made of.
        micro_batches: u32,
        synchronous: bool,
        sharded: bool,
        /// The `--set` values, in the form that `codec.py` decodes.
        set: serde_json::Value,
    },
    /// Tries the workload on the run's first micro-batches, and compiles for them if anything is compiled.
    Prepare { batches: Vec<Batch> },
    /// Times a micro-batch, and answers with [`Probed`].
    Probe { batch: Batch },
    /// Makes a [`Pass`](flockstep_core::workload::Pass), and answers with [`Passed`]. The last one
    /// exports the sum to the buffer, or leaves it in the `target`, if there is one of those. The
    /// sums to `forget` are those on the device that have no handle any more. A subtree's
    /// first pass comes with its `whole` step, if the micro-batches are coupled.
    Compute {
        batch: Batch,
        whole: Vec<Batch>,
        ahead: Vec<Batch>,
        slot: usize,
        chained: bool,
        merges: usize,
        last: bool,
        target: Option<String>,
        forget: Vec<String>,
    },
    /// Exports the sum that is `named`, or else the one that was kept, to the buffer.
    Unload { named: Option<String> },
    /// Serves groups on the channel that comes with it, as `groups.rs` describes.
    OpenGroups,
    /// Steps with the sum that is in the buffer or `named`, or else the one that was kept, and
    /// answers with [`Stepped`]. `notes` are those of its [`Summed`]s.
    Step {
        named: Option<String>,
        forget: Vec<String>,
        means: Divisors,
        step: u64,
        epoch: u64,
        seed: u64,
        rate: Option<f64>,
        touched: Vec<usize>,
        notes: &'a str,
        ends_epoch: bool,
        /// The step's means.
        loss: Float,
        metrics: Floats,
    },
    /// Drops the optimizer's state for all but these units.
    Hold { units: &'a UnitSet },
    /// Writes their weights to the buffer, and answers with notes on their state.
    Publish { units: &'a UnitSet },
    /// Takes the notes of all who have published.
    Follow { notes: &'a str },
    /// Holds these units too, with the tensors in the buffer.
    Take { units: &'a UnitSet, contents: &'a Contents, offsets: &'a [usize] },
    /// Ends an update with the weights in the buffer, if there is one, and answers with [`Remarked`].
    Settle,
    /// Gives hot settings new values, each in the form that `codec.py` decodes.
    Set { values: BTreeMap<&'a str, serde_json::Value> },
    /// Answers with [`Sums`].
    Evaluate { split: usize, seed: u64, samples: &'a [u64] },
    /// Takes part of a validation set's predictions, and answers the `last` with their [`Floats`].
    Gather { predictions: &'a str, seed: u64, first: bool, last: bool },
    /// Acts on the metrics of the present state, and answers with [`Remarked`].
    Evaluated { metrics: Floats, seed: u64 },
    /// Answers with the [`Contents`] of `part`.
    Describe { part: Part },
    /// Leaves out all but some of the tensors that were just described, which are numbered anew.
    Narrow { kept: Vec<usize> },
    /// Writes tensors that were just described to the buffer, starting with number `first`.
    Read { first: usize, offsets: &'a [usize] },
    /// Starts to write all the tensors that were just described. It comes with a channel of its
    /// own, which brings the file to write to and takes the outcome. If replicas are to be
    /// `compared`, that is a checksum of all that was described, even what was left out.
    Copy { offsets: &'a [usize], compared: bool },
    /// Replaces the frozen parameters with the tensors in the buffer, and answers with their hash.
    LoadFrozen { contents: &'a Contents, offsets: &'a [usize] },
    /// Replaces the state with the tensors in the buffer, and answers with [`Remarked`].
    Load { contents: &'a Contents, offsets: &'a [usize] },
    /// Runs the workload's `export`, and answers whether it has one.
    Finish { folder: &'a Path, seed: u64 },
    /// Feeds `on_event` from byte `start` of the journal, until the channel closes.
    Observe { journal: &'a Path, start: u64 },
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Part {
    State,
    /// All of `model.safetensors`.
    Weights,
    /// The frozen parameters, with the tied tensors' names as its values.
    Constants,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer<T> {
    Done(T),
    Failed {
        error: String,
        usage: bool,
    },
    OutOfMemory {
        error: String,
    },
    /// Comes before the answer: torch has begun to compile.
    Compiling,
    /// Comes before the answer: so many bytes at the start of the buffer are final.
    Exported(usize),
    /// A question in the middle of a build. It is answered with `{"steps": N}`.
    TotalSteps {
        len: Option<u64>,
        drop_last: bool,
    },
}

impl<T> Answer<T> {
    pub(crate) fn done(self) -> Result<T, BridgeError> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Failed { error, usage } => Err(BridgeError::Python { text: error, usage }),
            Self::OutOfMemory { error } => Err(BridgeError::OutOfMemory(error)),
            Self::Compiling | Self::Exported(_) | Self::TotalSteps { .. } => {
                Err(BridgeError::Protocol("it speaks out of turn".into()))
            }
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Batch {
    step: u64,
    epoch: u64,
    seed: u64,
    samples: Vec<u64>,
    index: u32,
    nearby: Vec<u64>,
}

impl From<&MicroBatch> for Batch {
    fn from(batch: &MicroBatch) -> Self {
        let MicroBatch { step, epoch, seed, samples, index, nearby, .. } = batch.clone();
        Self { step, epoch, seed, samples, index, nearby }
    }
}

#[derive(Deserialize)]
pub(crate) struct Probed {
    pub device: String,
    pub kind: String,
    pub serial: Option<String>,
    /// `None` for the host's own.
    pub memory: Option<u64>,
    /// `None` if the micro-batch failed.
    pub seconds: Option<f64>,
    pub libraries: Libraries,
}

#[derive(Deserialize)]
pub(crate) struct Survey {
    pub backend: String,
    /// The name and the memory of each CUDA device.
    pub gpus: Vec<(String, u64)>,
    /// Why there is none.
    pub note: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Passed {
    Partway,
    Summed(Summed),
    Again,
}

#[derive(Deserialize)]
pub(crate) struct Summed {
    pub measures: Vec<Sums>,
    pub touched: Vec<usize>,
    /// The buffers that are not added up, in Python's own encoding.
    pub notes: String,
    pub reproducible: bool,
    pub finite: bool,
    pub peak_memory: u64,
    /// How long the device has waited for batches.
    pub data_seconds: f64,
    /// How long it went on with the last update after that was answered.
    pub late_update_seconds: f64,
}

#[derive(Serialize)]
pub(crate) struct Divisors {
    pub weight: f64,
    pub micro_batches: u32,
    pub clip_norm: Option<f64>,
}

#[derive(Deserialize)]
pub(crate) struct Sums {
    loss: Float,
    count: u64,
    weight: Float,
    metrics: Floats,
    #[serde(default)]
    predictions: String,
}

impl From<Sums> for Measure {
    fn from(Sums { loss, count, weight, metrics, predictions }: Sums) -> Self {
        let mut measure = Self::new(loss.0, count);
        (measure.weight, measure.metrics) = (weight.0, metrics.into());
        measure.predictions = predictions;
        measure
    }
}

#[derive(Deserialize)]
pub(crate) struct Stepped {
    pub finite: bool,
    pub remarks: Remarked,
}

#[derive(Deserialize)]
pub(crate) struct Remarked {
    logs: Floats,
    evaluation: Floats,
    stop: Option<String>,
}

impl Remarked {
    pub(crate) fn add_to(self, remarks: &mut Remarks) {
        remarks.logs.extend(BTreeMap::from(self.logs));
        remarks.evaluation.extend(BTreeMap::from(self.evaluation));
        remarks.stop = self.stop;
    }
}

/// A float as text, because JSON has no NaN.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Float(pub f64);

impl TryFrom<String> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<Float> for String {
    fn from(Float(value): Float) -> Self {
        format!("{value:?}")
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Floats(BTreeMap<String, Float>);

impl<'a> FromIterator<(&'a String, f64)> for Floats {
    fn from_iter<I: IntoIterator<Item = (&'a String, f64)>>(values: I) -> Self {
        Self(values.into_iter().map(|(name, value)| (name.clone(), Float(value))).collect())
    }
}

impl From<Floats> for BTreeMap<String, f64> {
    fn from(Floats(values): Floats) -> Self {
        values.into_iter().map(|(name, Float(value))| (name, value)).collect()
    }
}

/// A snapshot without its tensors' bytes. Tensors are numbered through `model` and then `state`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    pub model: Vec<Header>,
    pub state: Vec<Header>,
    pub values: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub absent: bool,
}

impl Contents {
    /// Those that have bytes.
    pub(crate) fn headers(&self) -> Vec<&Header> {
        self.model.iter().chain(&self.state).filter(|header| !header.absent).collect()
    }
}
