//! How a workload says that it cannot go on.

use std::error::Error;
use std::fmt::Display;

/// A workload's failure, in its own words.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WorkloadError {
    /// The user asked for something that cannot work, such as a missing file. Trying again will
    /// not help, and the exit status is 2.
    #[error("{0}")]
    Usage(String),
    /// The work failed. Another worker may succeed.
    #[error("{0}")]
    Failed(String),
    /// The device can do no more work for this process. Even in a job, this ends the worker.
    #[error("{0}")]
    DeviceLost(String),
    /// A micro-batch does not fit the device. The state is intact, so if no other worker has it,
    /// it is saved before this one ends.
    #[error("{0}")]
    OutOfMemory(String),
}

impl WorkloadError {
    /// A [`Usage`](Self::Usage) error.
    pub fn usage(message: impl Display) -> Self {
        Self::Usage(message.to_string())
    }

    /// A [`Failed`](Self::Failed) error.
    pub fn failed(message: impl Display) -> Self {
        Self::Failed(message.to_string())
    }
}

impl From<std::io::Error> for WorkloadError {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error)
    }
}

impl From<flockstep_buffer::BufferError> for WorkloadError {
    fn from(error: flockstep_buffer::BufferError) -> Self {
        Self::failed(error)
    }
}

impl From<Box<dyn Error + Send + Sync>> for WorkloadError {
    fn from(error: Box<dyn Error + Send + Sync>) -> Self {
        Self::failed(error)
    }
}
