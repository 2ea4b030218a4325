//! What can go wrong between Burn and the runtime.

use burn::tensor::DType;
use flockstep_core::{WorkloadError, config};

use crate::ConversionError;

/// A workload cannot be built as it was described. Trying again will not help.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SetupError {
    #[error("--device {wanted}: {cause}")]
    NoDevice { wanted: config::Device, cause: String },
    #[error("--device {wanted} cannot be opened: {cause}")]
    Unopened { wanted: config::Device, cause: String },
    #[error(
        "--threads is {wanted}, but this thread already belongs to a Rayon pool of {found}: \
         build the workload on a thread of its own"
    )]
    OtherPool { wanted: usize, found: usize },
    #[error("cannot start {wanted} compute threads: {cause}; lower --threads")]
    NoThreads { wanted: usize, cause: rayon::ThreadPoolBuildError },
    #[error(
        "{first} and {second} have one ParamId, which ties them, but they are not the same \
         parameter: give one a new id with Param::from_tensor"
    )]
    FalseTie { first: String, second: String },
    #[error(
        "saving and loading {0} changes it, so no checkpoint could restore it: remove its mapper"
    )]
    LossyMapper(String),
    #[error("the model has two different tensors at the path {0}")]
    SamePath(String),
    #[error(
        "{path} is trainable and {}, but Burn restores optimizer state only as f32: \
         keep it in f32 and give --precision bf16, or freeze it", dtype.name()
    )]
    NotF32 { path: String, dtype: DType },
    #[error(
        "{0} is on a device without autodiff: build the model on the device that Model::init passes"
    )]
    NoAutodiff(String),
    #[error("the function given to Model::init builds other tensors on a GPU than on the CPU")]
    Unlike,
    #[error("the workload has no optimizer: call Builder::optimizer")]
    NoOptimizer,
    #[error(
        "Burn's scheduler gives every rate, so Builder::schedule and group_rate cannot be used"
    )]
    TwoSchedules,
    #[error(
        "Burn's metrics read the outputs of its steps: use Builder::from_steps with no eval_loss, \
         or Loss::with_metric"
    )]
    NoOutputs,
    #[error(
        "--precision bf16: Burn would compute a RotaryEncoding's table in bf16, which merges its \
         positions; make each one with flockstep_burn::rotary"
    )]
    RoundedRotary,
    #[error("--precision bf16: Burn has no bf16 arithmetic on {0}; use --device cuda")]
    NoBf16(config::Device),
    #[error(
        "--precision is {wanted}, but this process already computes in {} on {device}, which Burn \
         cannot change", found.name()
    )]
    OtherPrecision { wanted: config::Precision, found: DType, device: config::Device },
    #[error("{what} is {value}, but must be finite and at least 0")]
    BadRate { what: &'static str, value: f64 },
    #[error("the group given to Builder::group_rate matches no trainable parameter; they are {0}")]
    EmptyGroup(String),
    #[error("the validation set {name:?} {problem}")]
    BadValidation { name: String, problem: &'static str },
    #[error("the workload has no task {name:?}; Builder::task has given it {known:?}")]
    NoTask { name: String, known: Vec<String> },
    #[error("sample {index} cannot be hashed: {cause}; give the identity to Dataset::from_fn")]
    Unhashable { index: usize, cause: serde_json::Error },
}

/// A workload cannot do what the runtime asked.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RunError {
    #[error("the loss has {0} elements, but must have 1: reduce it with mean() or sum()")]
    LossNotScalar(usize),
    #[error(
        "the schedule gives {value} after {completed} steps, but must be finite and at least 0"
    )]
    BadSchedule { completed: u64, value: f64 },
    #[error("sample {index} is past the end of a dataset of {len}")]
    NoSample { index: u64, len: u64 },
    #[error("there is no validation set {0}")]
    NoSplit(usize),
    #[error("the device holds no sum")]
    NoSum,
    #[error("a metric was given the output of another step than its own")]
    OtherOutput,
    #[error("cannot read from the device: {0}")]
    Device(String),
    #[error("a bucket does not fit its buffer")]
    BucketSize,
    #[error("the update has {found} values, but the model has {expected}")]
    UpdateSize { found: usize, expected: usize },
    #[error("the update's integer buffers are not this model's")]
    IntegerBuffers,
    #[error("{path} is {found}, but the model was built with {expected}")]
    Changed { path: String, found: String, expected: String },
    #[error("the saved state has no {0}, which the model has")]
    Missing(String),
    #[error("the saved state has {0}, which the model does not train")]
    Unexpected(String),
    #[error("the optimizer cannot restore {0}: the state was saved by another kind of optimizer")]
    ForeignState(String),
    #[error("cannot convert the optimizer's state: {0}")]
    Record(String),
    #[error("{path}: {cause}")]
    Tensor { path: String, cause: ConversionError },
}

impl From<SetupError> for WorkloadError {
    fn from(error: SetupError) -> Self {
        Self::usage(error)
    }
}

impl From<RunError> for WorkloadError {
    fn from(error: RunError) -> Self {
        Self::failed(error)
    }
}
