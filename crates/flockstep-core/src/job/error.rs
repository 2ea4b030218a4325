//! Why a job was refused, or has no result.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// Why a job was refused, or has no result.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum JobError {
    /// A job with this id runs, or waits to be collected.
    #[error("there is a job {id:?} already; wait for it, cancel it, or give another id")]
    DuplicateId { id: String },
    /// No job has this id.
    #[error(
        "there is no job {id:?}: it was never submitted, or is collected, cancelled or expired"
    )]
    UnknownId { id: String },
    /// An assignment names a device that is not among the `known` ones.
    #[error("{device} is not one of the cluster's devices ({})", list(known))]
    UnknownDevice { device: WorkerId, known: Vec<WorkerId> },
    /// The job cannot be run as it is described, or its workload refuses it.
    #[error("job {id:?} cannot be run: {reason}")]
    Invalid { id: String, reason: String },
    /// No device can take the job, or what is left of it.
    #[error("no device can take job {id:?}: {reason}")]
    NoDevice { id: String, reason: String },
    /// The scheduler holds as many jobs as it may.
    #[error("the cluster holds {limit} jobs already (Limits::jobs); collect or cancel some")]
    TooManyJobs { limit: usize },
    /// The job's outputs do not fit beside those that are held.
    #[error(
        "with job {id:?}, the results held would be over {limit} bytes (Limits::result_bytes); \
         collect other jobs first, or submit fewer items at a time"
    )]
    TooLarge { id: String, limit: u64 },
    /// One batch has failed as often as the job allows, last on `device`.
    #[error("job {id:?} failed at items {items:?} (tries: {tries}), last on {device}: {cause}")]
    Failed { id: String, items: Range<u64>, tries: u32, device: WorkerId, cause: String },
    /// The wait is over, and the job goes on.
    #[error("job {id:?} has done {done} of {total} items after a wait of {timeout:?}, and goes on")]
    Timeout { id: String, timeout: Duration, done: u64, total: u64 },
    /// Another caller waits for the job, and will get its result.
    #[error("another caller waits for job {id:?} already")]
    Awaited { id: String },
    /// The job was cancelled during the wait.
    #[error("job {id:?} was cancelled")]
    Cancelled { id: String },
    /// Fewer devices than `wanted` were ready in time.
    #[error("{ready} of {wanted} devices are ready after a wait of {timeout:?}")]
    TooFewDevices { ready: usize, wanted: usize, timeout: Duration },
    /// The scheduler trains, and so takes no jobs.
    #[error("this scheduler trains, and takes no jobs; start a cluster for jobs on its checkpoint")]
    Training,
    /// The scheduler has stopped.
    #[error("the cluster has stopped")]
    Stopped,
}

fn list(devices: &[WorkerId]) -> String {
    match devices {
        [] => "it has none".into(),
        _ => {
            format!("it has {}", Vec::from_iter(devices.iter().map(WorkerId::to_string)).join(", "))
        }
    }
}
