//! Runs one batch of a job other than training, and checks what the workload made of it.

use std::time::{Duration, Instant};

use flockstep_core::job::{self, JobBatch, MAX_BATCH_BYTES};
use flockstep_core::message::job::Processed;
use flockstep_core::{Workload, WorkloadError};

/// An error is the job's and not the worker's, as `process` does not change the state. Only
/// the loss of the device ends the worker.
pub(super) fn run(
    workload: &mut dyn Workload,
    batch: &JobBatch,
) -> Result<Processed, WorkloadError> {
    let items = &batch.items;
    if items.is_empty() {
        return Ok(Processed::Done { outputs: Vec::new(), time: Duration::ZERO });
    }
    let started = Instant::now();
    let outputs = match workload.process(batch) {
        Ok(outputs) => outputs,
        Err(WorkloadError::Usage(reason)) => return Ok(Processed::Refused { reason }),
        Err(lost @ WorkloadError::DeviceLost(_)) => return Err(lost),
        Err(error) => return Ok(Processed::Failed { cause: error.to_string() }),
    };
    let (time, count, bytes) = (started.elapsed(), outputs.len() as u64, job::weight(&outputs));
    let reason = if count != items.end - items.start {
        format!("the workload made {count} outputs of items {items:?}, and must make one of each")
    } else if bytes > MAX_BATCH_BYTES {
        format!(
            "the outputs of items {items:?} take {bytes} bytes, and a batch's may take \
             {MAX_BATCH_BYTES}: lower the job's batch_size"
        )
    } else {
        metrics::counter!("flockstep_device_job_items_total").increment(count);
        return Ok(Processed::Done { outputs, time });
    };
    Ok(Processed::Refused { reason })
}
