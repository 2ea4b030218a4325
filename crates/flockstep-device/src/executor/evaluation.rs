//! A worker's part in an evaluation.

use flockstep_core::codec::MAX_MESSAGE_BYTES;
use flockstep_core::workload::{EvalBatch, Measure};
use flockstep_core::{Workload, WorkloadError};

/// What a message has room for, beside the sums.
const MOST_PREDICTIONS: usize = MAX_MESSAGE_BYTES - (1 << 20);

pub(super) fn measure(
    workload: &mut dyn Workload,
    batches: impl Iterator<Item = EvalBatch>,
) -> Result<Measure, WorkloadError> {
    let mut total = Measure::default();
    for (count, batch) in (1..).zip(batches) {
        total.add(&workload.evaluate(&batch)?);
        if total.predictions.len() > MOST_PREDICTIONS {
            return Err(WorkloadError::usage(format_args!(
                "a batch's predictions take {} KiB, which is too much to gather: return only what \
                 the metrics need, such as the argmax of the logits",
                total.predictions.len() / count / 1024
            )));
        }
    }
    Ok(total)
}

/// After the `last` part, the measure's metrics are those over all the predictions.
pub(super) fn gather(
    workload: &mut dyn Workload,
    predictions: &str,
    first: bool,
    last: bool,
) -> Result<Measure, WorkloadError> {
    let mut measure = Measure::default();
    if let Some(hooks) = workload.hooks() {
        measure.metrics = hooks.gather(predictions, first, last)?;
    }
    Ok(measure)
}
