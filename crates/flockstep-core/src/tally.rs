//! The small numbers that are added up beside the gradients, in the same tree.

use serde::{Deserialize, Serialize};

use crate::workload::Outcome;

/// The micro-batch in which a NaN or an infinity first appeared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Culprit {
    /// Its index in the step.
    pub micro_batch: u32,
    /// Its samples.
    pub samples: Vec<u64>,
}

impl Culprit {
    /// The culprit at index `micro_batch`.
    pub fn new(micro_batch: u32, samples: Vec<u64>) -> Self {
        Self { micro_batch, samples }
    }
}

/// The outcomes of a subtree's micro-batches. One whose count is 0 leaves no trace here.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tally {
    /// The sums, the union of what was touched, and the first integer buffers.
    pub outcome: Outcome,
    /// The [notes](crate::workload::Summed::notes) of its subtrees, end to end.
    pub notes: String,
    /// The micro-batches that count.
    pub micro_batches: u32,
    /// Set if a loss, a gradient or a buffer is not finite.
    pub culprit: Option<Culprit>,
}

impl Tally {
    /// The tally of one micro-batch.
    pub fn of(outcome: Outcome) -> Self {
        match outcome.measure.count {
            0 => Self::default(),
            _ => Self { outcome, micro_batches: 1, ..Self::default() },
        }
    }

    /// The tally of `self` and the sibling to its `right`.
    #[must_use]
    pub fn plus(mut self, right: Self) -> Self {
        if self.micro_batches == 0 {
            return Self { notes: self.notes + &right.notes, ..right };
        }
        self.outcome.measure.add(&right.outcome.measure);
        self.outcome.touched.extend(right.outcome.touched.iter());
        self.outcome.reproducible &= right.outcome.reproducible;
        self.notes += &right.notes;
        self.micro_batches += right.micro_batches;
        self.culprit = self.culprit.or(right.culprit);
        self
    }
}
