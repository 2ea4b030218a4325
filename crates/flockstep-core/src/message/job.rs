//! What a user asks of a scheduler that serves [jobs](crate::job), and what its devices report.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Port;
use crate::job::{Assignment, Completed, DeviceStatus, Job, JobError};

/// Takes the one answer to a [`JobRequest`]. A scheduler that dies drops it.
pub type JobReply<T> = Port<Result<T, JobError>>;

/// A request about jobs.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum JobRequest {
    /// List the devices that are ready, by id.
    Devices { reply: JobReply<Vec<DeviceStatus>> },
    /// Start a job. The answer is its assignments.
    Submit { job: Box<Job>, reply: JobReply<Vec<Assignment>> },
    /// Answer when the job has ended, and free it. After `timeout`, answer and let it go on.
    Wait { id: String, timeout: Duration, reply: JobReply<Vec<Completed>> },
    /// Give the job up, and free it.
    Cancel { id: String, reply: JobReply<()> },
}

impl JobRequest {
    /// Answers with `error`.
    pub fn refuse(self, error: JobError) {
        match self {
            Self::Devices { reply } => reply.send(Err(error)),
            Self::Submit { reply, .. } => reply.send(Err(error)),
            Self::Wait { reply, .. } => reply.send(Err(error)),
            Self::Cancel { reply, .. } => reply.send(Err(error)),
        }
    }
}

/// What came of one batch of a job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Processed {
    /// The workload made these `outputs`, one for each item, in this `time`.
    Done { outputs: Vec<Vec<u8>>, time: Duration },
    /// It failed, and the device lives on. Another try may succeed.
    Failed { cause: String },
    /// No try can succeed.
    Refused { reason: String },
}
