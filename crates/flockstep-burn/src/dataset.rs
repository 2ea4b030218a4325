//! Samples by index, with an identity that changes when they do.

use std::fmt;

use burn::serde::Serialize;
use flockstep_core::{Context, Digest, WorkloadError, workload};
use flockstep_data::Pipeline;

use crate::error::{RunError, SetupError};

enum Source<I> {
    Function(Box<dyn Fn(u64) -> Result<I, WorkloadError>>),
    Pipeline(Pipeline<I>),
}

/// Samples of type `I`, for training or for validation. It converts from a [`Pipeline`].
///
/// Its identity is part of the run's revision, so a resume or a join with other training data is
/// refused. The runtime chooses the indices: a dataset knows nothing of workers or of order.
pub struct Dataset<I> {
    pub(crate) spec: workload::Dataset,
    source: Source<I>,
}

impl<I> Dataset<I> {
    /// Samples in memory. Their identity is a hash of all of them.
    pub fn from_items(items: impl IntoIterator<Item = I>) -> Result<Self, WorkloadError>
    where
        I: Clone + Serialize + 'static,
    {
        let items: Vec<I> = items.into_iter().collect();
        let mut hashes = Vec::with_capacity(items.len());
        for (index, item) in items.iter().enumerate() {
            let text = serde_json::to_vec(item);
            hashes
                .push(Digest::of(&text.map_err(|cause| SetupError::Unhashable { index, cause })?));
        }
        let identity = format!("{:.16}", Digest::of_parts(hashes.iter().map(Digest::as_bytes)));
        Ok(Self::from_fn(items.len() as u64, identity, move |i| Ok(items[i as usize].clone())))
    }

    /// `len` samples that `get` reads on demand. It must give the same sample for an index each
    /// time, and `identity` must change when the samples do: a hash of their source is best.
    pub fn from_fn(
        len: u64,
        identity: impl Into<String>,
        get: impl Fn(u64) -> Result<I, WorkloadError> + 'static,
    ) -> Self {
        Self {
            spec: workload::Dataset::new(len, identity),
            source: Source::Function(Box::new(get)),
        }
    }

    /// One of Burn's datasets, under the rules of [`from_fn`](Self::from_fn).
    pub fn from_burn<E: std::error::Error + Send + Sync + 'static>(
        dataset: impl burn::data::dataset::Dataset<I, E> + 'static,
        identity: impl Into<String>,
    ) -> Self {
        Self::from_fn(dataset.len() as u64, identity, move |index| {
            dataset.get(index as usize).map_err(WorkloadError::failed)
        })
    }

    /// Training samples that `get` generates from their index, without end and without epochs.
    pub fn endless(
        identity: impl Into<String>,
        get: impl Fn(u64) -> Result<I, WorkloadError> + 'static,
    ) -> Self {
        Self { spec: workload::Dataset::endless(identity), source: Source::Function(Box::new(get)) }
    }

    /// Leaves out an epoch's last training step when it would be short.
    #[must_use]
    pub fn drop_last(mut self) -> Self {
        self.spec.drop_last = true;
        self
    }

    /// Trains on the samples in the order of their indices, instead of a new order each epoch.
    #[must_use]
    pub fn in_order(mut self) -> Self {
        self.spec.shuffle = false;
        self
    }

    /// The number of steps to stretch a schedule over, when training on this dataset. It stays as
    /// first launched when a finished run is trained on.
    pub fn total_steps(&self, context: &Context) -> u64 {
        context.total_steps(&self.spec)
    }

    pub(crate) fn items(&self, indices: &[u64]) -> Result<Vec<I>, WorkloadError> {
        let get = match &self.source {
            Source::Function(get) => get,
            Source::Pipeline(pipeline) => return Ok(pipeline.get(indices)?),
        };
        let item = |&index: &u64| match self.spec.len {
            Some(len) if index >= len => Err(RunError::NoSample { index, len }.into()),
            _ => get(index),
        };
        indices.iter().map(item).collect()
    }

    pub(crate) fn announce(&self, batch: &flockstep_core::workload::MicroBatch) {
        if let Source::Pipeline(pipeline) = &self.source {
            pipeline.announce(batch);
        }
    }
}

impl<I> From<Pipeline<I>> for Dataset<I> {
    fn from(pipeline: Pipeline<I>) -> Self {
        Self { spec: pipeline.descriptor().dataset.clone(), source: Source::Pipeline(pipeline) }
    }
}

impl<I> fmt::Debug for Dataset<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.fmt(f)
    }
}
