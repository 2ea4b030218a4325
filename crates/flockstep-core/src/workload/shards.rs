//! How training data is stored, where its order must allow for that.

use std::sync::Arc;

use crate::config::Mode;
use crate::{Config, Digest};

/// Each lane that a worker computes costs it up to two windows of memory.
const MOST_LANES: u32 = 32;

/// Runs of consecutive samples that are fetched together.
///
/// Each epoch visits the shards in a new order, `window` at a time, and mixes the samples of each
/// window.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shards {
    /// The samples in each shard. They add up to [`Dataset::len`](super::Dataset::len).
    pub sizes: Arc<[u64]>,
    /// The most shards whose samples are mixed in a micro-batch.
    pub window: u32,
    /// The shards in each run, which are visited in their order, as those of a compressed file are.
    pub runs: Arc<[u32]>,
    /// Whether different parts of a step may have windows of their own.
    pub may_have_lanes: bool,
}

impl Shards {
    /// Shards of `sizes` samples, mixed `window` at a time.
    pub fn new(sizes: impl Into<Arc<[u64]>>, window: u32) -> Self {
        let sizes = sizes.into();
        Self { runs: vec![1; sizes.len()].into(), sizes, window, may_have_lanes: false }
    }

    /// Deals these `runs` of shards out to the [lanes](Self::lanes) of a step.
    #[must_use]
    pub fn in_lanes(self, runs: impl Into<Arc<[u32]>>) -> Self {
        Self { runs: runs.into(), may_have_lanes: true, ..self }
    }

    /// The parts of a step that read different shards. Each has enough runs to fill a window.
    pub fn lanes(&self, config: &Config) -> u32 {
        // In the other modes, a worker computes whole steps.
        if !self.may_have_lanes || config.edition == 1 || config.mode != Mode::Sync {
            return 1;
        }
        let (full, leaves) = (self.runs.len() as u32 / self.window.max(1), config.leaves());
        let most = full.min(leaves).clamp(1, MOST_LANES);
        (most / 2 + 1..=most).rfind(|&lanes| leaves.is_multiple_of(lanes)).unwrap_or(most)
    }

    /// All that decides the order under `config`.
    pub(super) fn describe(&self, config: &Config) -> String {
        let plan = Digest::of_parts(self.sizes.iter().map(|size| size.to_le_bytes()));
        let mut text =
            format!("{} at a time of {} shards (plan {plan:.16})", self.window, self.sizes.len());
        if self.runs.len() < self.sizes.len() {
            let plan = Digest::of_parts(self.runs.iter().map(|run| run.to_le_bytes()));
            text += &format!(" in {} runs (plan {plan:.16})", self.runs.len());
        }
        if let lanes @ 2.. = self.lanes(config) {
            let Config { micro_batches, micro_batch_size, accumulate, .. } = config;
            text +=
                &format!(", in {lanes} lanes of {micro_batches}/{accumulate} x {micro_batch_size}");
        }
        text
    }

    pub(super) fn check(&self, len: Option<u64>) -> Result<(), String> {
        let total = self.sizes.iter().try_fold(0, |sum: u64, &size| sum.checked_add(size));
        let in_runs: usize = self.runs.iter().map(|&run| run as usize).sum();
        if self.window == 0 {
            Err("the shuffle window is 0 shards, but must be at least 1".into())
        } else if total.is_none() || total != len || in_runs != self.sizes.len() {
            Err("the sizes of the training data's shards do not add up to its length".into())
        } else {
            Ok(())
        }
    }
}
