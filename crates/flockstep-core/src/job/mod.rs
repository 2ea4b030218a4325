//! Jobs other than training: a range of items, spread over devices, with one output for each item.
//!
//! A [`Job`] is cut into [`Assignment`]s, by hand or by a [`Strategy`]. A device is given one
//! [`JobBatch`] at a time, for [`Workload::process`](crate::Workload::process). The result is one
//! [`Completed`] for each assignment.

mod assignment;
mod error;

use std::ops::Range;
use std::time::Duration;

pub use assignment::{Assignment, Completed, Part};
pub use error::JobError;
use serde::{Deserialize, Serialize};

use crate::WorkerId;
use crate::workload::Probe;

/// The most bytes in a job's id, and in the name of its task.
pub const MAX_NAME_BYTES: usize = 256;
/// The most bytes of a job's input, which travels with every batch.
pub const MAX_INPUT_BYTES: usize = 64 << 10;
/// The most explicit assignments in a job.
pub const MAX_ASSIGNMENTS: usize = 4096;
/// The most that the outputs of one batch may [weigh](weight). They travel in one message.
pub const MAX_BATCH_BYTES: u64 = 8 << 20;
/// What an output weighs beside its bytes.
pub const ITEM_OVERHEAD: u64 = 32;

/// What `outputs` count against [`MAX_BATCH_BYTES`] and [`Limits::result_bytes`].
pub fn weight(outputs: &[Vec<u8>]) -> u64 {
    outputs.iter().map(|output| ITEM_OVERHEAD + output.len() as u64).sum()
}

/// Some work on a range of items. What an item is, is up to the workload.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the methods of the same names explain them")]
pub struct Job {
    pub id: String,
    pub items: Range<u64>,
    pub task: String,
    pub input: Vec<u8>,
    pub strategy: Strategy,
    pub batch_size: Option<u32>,
    pub memory: Option<u64>,
    pub retries: u32,
}

impl Job {
    /// A job on `items`, under an `id` that no other job has until this one is freed.
    pub fn new(id: impl Into<String>, items: Range<u64>) -> Self {
        Self {
            id: id.into(),
            items,
            task: String::new(),
            input: Vec::new(),
            strategy: Strategy::Adaptive,
            batch_size: None,
            memory: None,
            retries: 2,
        }
    }

    /// Names the work, for a workload that does several kinds. Speeds are measured for each task.
    #[must_use]
    pub fn task(self, task: impl Into<String>) -> Self {
        Self { task: task.into(), ..self }
    }

    /// Parameters for the workload, in its own encoding.
    #[must_use]
    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// How the items are shared out. The default is [`Strategy::Adaptive`].
    #[must_use]
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// Short for [`Strategy::Explicit`].
    #[must_use]
    pub fn assignments(self, assignments: impl IntoIterator<Item = Assignment>) -> Self {
        self.strategy(Strategy::Explicit(assignments.into_iter().collect()))
    }

    /// The items in one call of the workload. The default is the cluster's `micro_batch_size`.
    #[must_use]
    pub fn batch_size(self, items: u32) -> Self {
        Self { batch_size: Some(items), ..self }
    }

    /// The bytes of memory that a device needs for this job. One that reports less gets none of it.
    #[must_use]
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// How often one batch is tried again, after an error or the death of its device. The default
    /// is 2.
    #[must_use]
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }
}

/// How a job's items are shared out. All but `Explicit` cut only between batches.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Strategy {
    /// The same number of items for each device.
    Equal,
    /// In proportion to the speed that each device measured when it joined.
    ByCapability,
    /// In proportion to the memory that each device reports.
    ByMemory,
    /// All items to the one device that would return them soonest, given its speed, its round trip
    /// and the other jobs that it has.
    LowestLatency,
    /// In proportion to the speed measured on this task so far. A device that runs out of items
    /// then takes batches from the one that would finish last.
    Adaptive,
    /// As listed. The ranges must cover the job's items, each item once.
    Explicit(Vec<Assignment>),
}

/// What one call of [`Workload::process`](crate::Workload::process) works on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobBatch {
    /// The job's [task](Job::task()).
    pub task: String,
    /// The job's [input](Job::input()).
    pub input: Vec<u8>,
    /// The items. There is at least one.
    pub items: Range<u64>,
}

/// The bounds of a scheduler that serves jobs. Start from the default and assign to the fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The jobs that run, or wait to be collected. The default is 256.
    pub jobs: usize,
    /// The [weight] of all the outputs that are held. The default is 1 GiB.
    pub result_bytes: u64,
    /// How long a job that has ended waits to be collected. The default is an hour.
    pub keep: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { jobs: 256, result_bytes: 1 << 30, keep: Duration::from_hours(1) }
    }
}

/// A device that is ready for jobs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// Its name in assignments.
    pub id: WorkerId,
    /// Its process.
    pub pid: u32,
    /// What its workload measured when it joined.
    pub probe: Option<Probe>,
    /// The measured time of an order and its answer, without the work between them.
    pub round_trip: Duration,
    /// The items that it has processed.
    pub items: u64,
}

impl DeviceStatus {
    /// A status with these fields.
    pub fn new(
        id: WorkerId,
        pid: u32,
        probe: Option<Probe>,
        round_trip: Duration,
        items: u64,
    ) -> Self {
        Self { id, pid, probe, round_trip, items }
    }
}
