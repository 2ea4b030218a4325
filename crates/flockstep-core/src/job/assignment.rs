//! One device's share of a job, as it was planned and as it was done.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// Gives a range of a job's items to a device.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Assignment {
    /// The device.
    pub device: WorkerId,
    /// Its share of the job. It must agree with `items`, to 0.01 or to one item.
    pub fraction: f64,
    /// Its items.
    pub items: Range<u64>,
    /// How long they should take. A strategy estimates that from what has been measured, if
    /// anything has. It is no deadline.
    pub estimated_time: Option<Duration>,
    /// The bytes of memory that they need, on this device or on one that takes them over.
    pub memory: Option<u64>,
}

impl Assignment {
    /// An assignment with no estimates.
    pub fn new(device: WorkerId, fraction: f64, items: Range<u64>) -> Self {
        Self { device, fraction, items, estimated_time: None, memory: None }
    }

    /// Cuts `items` into consecutive ranges by `fractions`, which must add up to 1. A fraction that
    /// is too small for one item gets no assignment.
    pub fn split(
        items: Range<u64>,
        fractions: impl IntoIterator<Item = (WorkerId, f64)>,
    ) -> Vec<Self> {
        let (total, mut sum, mut start) = (items.end.saturating_sub(items.start), 0.0, items.start);
        let cut = |(device, fraction): (WorkerId, f64)| {
            sum += fraction;
            let end = items.start.saturating_add((sum * total as f64).round() as u64);
            let items = std::mem::replace(&mut start, end)..end;
            // A fraction that makes no sense stays, so that the job is refused for it.
            let is_tiny = items.is_empty() && (0.0..=1.0).contains(&fraction);
            (!is_tiny).then(|| Self::new(device, fraction, items))
        };
        fractions.into_iter().filter_map(cut).collect()
    }

    /// Sets the estimated time.
    #[must_use]
    pub fn estimated_time(self, time: Duration) -> Self {
        Self { estimated_time: Some(time), ..self }
    }

    /// Sets the memory that is needed.
    #[must_use]
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }
}

/// The result of one assignment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completed {
    /// The assignment, as it was planned.
    pub assignment: Assignment,
    /// The output of each of its items, in order.
    pub outputs: Vec<Vec<u8>>,
    /// Who processed them, in order. It is the assigned device, unless another took items over.
    pub parts: Vec<Part>,
}

impl Completed {
    /// An assignment that has no outputs yet.
    pub fn new(assignment: Assignment) -> Self {
        Self { assignment, outputs: Vec::new(), parts: Vec::new() }
    }
}

/// Consecutive items that one device processed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Part {
    /// The device.
    pub device: WorkerId,
    /// The items.
    pub items: Range<u64>,
    /// The time that its workload spent on them.
    pub time: Duration,
}

impl Part {
    /// A part with these fields.
    pub fn new(device: WorkerId, items: Range<u64>, time: Duration) -> Self {
        Self { device, items, time }
    }
}
