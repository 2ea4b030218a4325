//! Samples by index, from any of four kinds of source.

mod descriptor;
mod pins;
mod resident;
mod source;

use std::fmt;
use std::sync::Arc;

pub use descriptor::{Descriptor, Kind};
use flockstep_core::derive_seed;
use flockstep_core::workload::{Dataset, MicroBatch, Shards};
pub(crate) use resident::Payload;
use resident::Resident;
use source::{ByIndex, Mapped, Source};

use crate::microshards::Microshards;
use crate::{DataError, Plan, Record, Registration, Upstream};

/// The shards that are mixed at once, unless the user says otherwise. Results depend on it.
const WINDOW: u32 = 16;

/// Samples of type `T`, for training or for validation.
///
/// The runtime chooses the indices: a pipeline knows nothing of workers or of order. Every function
/// given to it must return the same for the same arguments, in any process.
#[must_use]
pub struct Pipeline<T> {
    descriptor: Descriptor,
    source: Arc<dyn Source<T>>,
}

impl Pipeline<Record> {
    /// The samples of registered files. Microshards are fetched when they are needed.
    pub fn sharded(registration: Registration) -> Self {
        let (identity, upstream) = (registration.identity(), registration.upstream());
        let shards = Microshards::new(registration);
        let (sizes, runs) = (shards.sizes(), shards.runs());
        let mut pipeline =
            Self::of_shards(Kind::Sharded, identity, sizes, move |number| shards.read(number));
        let own = &mut pipeline.descriptor.dataset.shards;
        *own = own.take().map(|shards| shards.in_lanes(runs));
        pipeline.descriptor.upstream = Some(upstream);
        pipeline
    }

    /// The [`sharded`](Self::sharded) pipeline of a new [`Registration::scan`].
    pub fn scan(upstream: impl Into<Upstream>, plan: impl Into<Plan>) -> Result<Self, DataError> {
        Registration::scan(upstream, plan).map(Self::sharded)
    }
}

impl<T: 'static> Pipeline<T> {
    /// `len` samples that `get` reads in any order. `identity` must change when they do.
    pub fn indexed(
        identity: impl Into<String>,
        len: u64,
        get: impl Fn(u64) -> Result<T, DataError> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Kind::Indexed, Dataset::new(len, identity), ByIndex(get))
    }

    /// Samples that `make(index, seed)` generates: `len` of them, or without end. `recipe` must
    /// change when they do. A seed depends on the recipe and the index alone.
    pub fn generated(
        recipe: impl Into<String>,
        len: Option<u64>,
        make: impl Fn(u64, u64) -> Result<T, DataError> + Send + Sync + 'static,
    ) -> Self {
        let recipe = recipe.into();
        let key = derive_seed(0, &recipe, &[]);
        let dataset = match len {
            Some(len) => Dataset::new(len, recipe),
            None => Dataset::endless(recipe),
        };
        let get = move |index| make(index, derive_seed(key, "generated", &[index]));
        Self::new(Kind::Generated, dataset, ByIndex(get))
    }

    /// The user's own shards, such as a database's partitions. `identity` must change when their
    /// content does, `plan` has the number of samples in each, and `payload(n)` loads the `n`th.
    pub fn micro_epoch(
        identity: impl Into<String>,
        plan: impl IntoIterator<Item = u64>,
        payload: impl Fn(usize) -> Result<Vec<T>, DataError> + Send + Sync + 'static,
    ) -> Self
    where
        T: Clone + Send + Sync,
    {
        Self::of_shards(Kind::MicroEpoch, identity.into(), plan.into_iter().collect(), payload)
    }

    /// Turns each sample into another when it is read.
    pub fn map<U: 'static>(
        self,
        map: impl Fn(T) -> Result<U, DataError> + Send + Sync + 'static,
    ) -> Pipeline<U> {
        Pipeline { descriptor: self.descriptor, source: Arc::new(Mapped(self.source, map)) }
    }

    /// Reads every sample now, and keeps them as an indexed pipeline. A bad sample is then found
    /// before training starts, and any sample may follow any other.
    pub fn in_memory(self) -> Result<Self, DataError>
    where
        T: Clone + Send + Sync,
    {
        let samples = self.all()?;
        let mut descriptor = self.descriptor;
        (descriptor.kind, descriptor.dataset.shards) = (Kind::Indexed, None);
        let source = ByIndex(move |index| Ok(samples[index as usize].clone()));
        Ok(Self { descriptor, source: Arc::new(source) })
    }

    fn new(kind: Kind, dataset: Dataset, source: impl Source<T> + 'static) -> Self {
        Self { descriptor: Descriptor { kind, upstream: None, dataset }, source: Arc::new(source) }
    }

    fn of_shards<P: Payload<Sample = T>>(
        kind: Kind,
        identity: String,
        sizes: Vec<u64>,
        load: impl Fn(usize) -> Result<P, DataError> + Send + Sync + 'static,
    ) -> Self {
        let source = Resident::new(&sizes, Box::new(load));
        let len = sizes.iter().copied().fold(0, u64::saturating_add);
        let mut dataset = Dataset::new(len, identity);
        dataset.shards = Some(Shards::new(sizes, WINDOW));
        Self::new(kind, dataset, source).window(WINDOW)
    }
}

impl<T> Pipeline<T> {
    /// Mixes the samples of this many shards at once, in place of 16. Up to twice as many are in
    /// memory for each lane. Without shards, it changes nothing.
    pub fn window(mut self, shards: u32) -> Self {
        self.descriptor.dataset.shards.iter_mut().for_each(|own| own.window = shards);
        self.source.set_window(shards);
        self
    }

    /// What this pipeline is.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// The samples at `indices`, in that order.
    pub fn get(&self, indices: &[u64]) -> Result<Vec<T>, DataError> {
        if let Some(len) = self.descriptor.dataset.len
            && let Some(&index) = indices.iter().find(|&&index| index >= len)
        {
            return Err(DataError::NoSample { index, len });
        }
        self.source.get(indices)
    }

    /// Every sample, in order.
    pub fn all(&self) -> Result<Vec<T>, DataError> {
        let endless = || DataError::setup("an endless pipeline does not fit in memory");
        let len = self.descriptor.dataset.len.ok_or_else(endless)?;
        let mut samples = Vec::new();
        for start in (0..len).step_by(1024) {
            samples.extend(self.get(&Vec::from_iter(start..len.min(start + 1024)))?);
        }
        Ok(samples)
    }

    /// Starts to fetch the shards that hold `indices`, and returns at once.
    pub fn prefetch(&self, indices: &[u64]) {
        self.source.prefetch(indices);
    }

    /// The same for a `batch` and what is [near](MicroBatch::nearby) it. They stay in memory while
    /// micro-batches at that place in the step are announced that need them.
    pub fn announce(&self, batch: &MicroBatch) {
        self.source.announce(batch);
    }
}

impl<T> fmt::Debug for Pipeline<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.descriptor.fmt(f)
    }
}
