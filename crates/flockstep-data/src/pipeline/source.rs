//! What stands behind a pipeline.

use std::sync::Arc;

use flockstep_core::workload::MicroBatch;

use crate::DataError;

/// Gives samples by index. The pipeline has checked that they exist.
pub(super) trait Source<T>: Send + Sync {
    fn get(&self, indices: &[u64]) -> Result<Vec<T>, DataError>;

    fn prefetch(&self, _indices: &[u64]) {}

    fn announce(&self, _batch: &MicroBatch) {}

    fn set_window(&self, _shards: u32) {}
}

/// A function from an index to its sample.
pub(super) struct ByIndex<F>(pub(super) F);

impl<T, F: Fn(u64) -> Result<T, DataError> + Send + Sync> Source<T> for ByIndex<F> {
    fn get(&self, indices: &[u64]) -> Result<Vec<T>, DataError> {
        indices.iter().copied().map(&self.0).collect()
    }
}

/// A source, and a function of its samples.
pub(super) struct Mapped<S, F>(pub(super) Arc<dyn Source<S>>, pub(super) F);

impl<S, T, F: Fn(S) -> Result<T, DataError> + Send + Sync> Source<T> for Mapped<S, F> {
    fn get(&self, indices: &[u64]) -> Result<Vec<T>, DataError> {
        self.0.get(indices)?.into_iter().map(&self.1).collect()
    }

    fn prefetch(&self, indices: &[u64]) {
        self.0.prefetch(indices);
    }

    fn announce(&self, batch: &MicroBatch) {
        self.0.announce(batch);
    }

    fn set_window(&self, shards: u32) {
        self.0.set_window(shards);
    }
}
