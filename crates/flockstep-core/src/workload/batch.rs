//! What goes into a workload's methods, and what comes out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One micro-batch. Every field is a pure function of the run's settings, step and index.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MicroBatch {
    /// The step being computed, from 1.
    pub step: u64,
    /// The epochs completed before it.
    pub epoch: u64,
    /// Its index in the step.
    pub index: u32,
    /// The seed for all of its randomness, such as dropout and augmentation.
    pub seed: u64,
    /// Its indices into the training data.
    pub samples: Vec<u64>,
    /// If that has [shards](super::Shards), an index into each that the next micro-batches at this
    /// place in the step will read.
    pub nearby: Vec<u64>,
}

/// One batch of validation data.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EvalBatch {
    /// An index into [`Spec::validation`](super::Spec::validation).
    pub split: usize,
    /// The seed for any randomness. It is the same at every evaluation.
    pub seed: u64,
    /// Its indices into that split.
    pub samples: Vec<u64>,
}

/// Sums over a batch. The runtime adds them over batches, and divides once by the total weight.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measure {
    /// The summed loss.
    pub loss: f64,
    /// The tokens or samples that were summed over. A batch with none contributes nothing.
    pub count: u64,
    /// What the sums are divided by. It is the count, unless the terms have weights.
    pub weight: f64,
    /// Further sums, such as the number of right answers under `accuracy`.
    pub metrics: BTreeMap<String, f64>,
    /// In an evaluation, what [`Hooks::gather`](super::Hooks::gather) needs for metrics that are not
    /// means, in the workload's own encoding. Those of several batches are joined end to end.
    pub predictions: String,
}

impl Measure {
    /// A `loss` summed over `count` tokens or samples.
    pub fn new(loss: f64, count: u64) -> Self {
        Self { loss, count, weight: count as f64, ..Self::default() }
    }

    /// Adds a metric, as a `sum` over the same count.
    #[must_use]
    pub fn with_metric(mut self, name: impl Into<String>, sum: f64) -> Self {
        self.metrics.insert(name.into(), sum);
        self
    }

    /// The mean loss, if that is finite.
    pub fn mean_loss(&self) -> Option<f64> {
        Some(self.loss / self.weight).filter(|loss| loss.is_finite())
    }

    /// The metrics as means. JSON has no NaN, so those that are not finite are left out.
    pub fn mean_metrics(&self) -> BTreeMap<String, f64> {
        let means = self.metrics.iter().map(|(name, sum)| (name.clone(), sum / self.weight));
        means.filter(|(_, mean)| mean.is_finite()).collect()
    }

    /// Adds the predictions of `other` and, unless its count is 0, its sums.
    pub fn add(&mut self, other: &Self) {
        self.predictions += &other.predictions;
        if other.count == 0 {
            return;
        }
        self.loss += other.loss;
        self.weight += other.weight;
        self.count = self.count.saturating_add(other.count);
        for (name, sum) in &other.metrics {
            *self.metrics.entry(name.clone()).or_default() += sum;
        }
    }
}

/// A set of [`Layout`](super::Layout) entries, by index.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Touched(Vec<u64>);

impl Touched {
    /// Adds `entry` to the set.
    pub fn insert(&mut self, entry: usize) {
        self.0.resize(self.0.len().max(entry / 64 + 1), 0);
        self.0[entry / 64] |= 1 << (entry % 64);
    }

    /// Whether `entry` is in the set.
    pub fn contains(&self, entry: usize) -> bool {
        self.0.get(entry / 64).is_some_and(|word| word >> (entry % 64) & 1 == 1)
    }

    /// Whether one of the first `count` entries is in the set. A layout's parameters come first.
    pub fn any_below(&self, count: usize) -> bool {
        self.iter().next().is_some_and(|first| first < count)
    }

    /// The entries, in increasing order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.0.len() * 64).filter(|&entry| self.contains(entry))
    }
}

impl Extend<usize> for Touched {
    fn extend<I: IntoIterator<Item = usize>>(&mut self, entries: I) {
        entries.into_iter().for_each(|entry| self.insert(entry));
    }
}

impl FromIterator<usize> for Touched {
    fn from_iter<I: IntoIterator<Item = usize>>(entries: I) -> Self {
        let mut touched = Self::default();
        touched.extend(entries);
        touched
    }
}

/// What a micro-batch yields beside the contents of its slot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The loss, the count and the metrics.
    pub measure: Measure,
    /// The parameters that got a gradient, and the buffers that changed.
    pub touched: Touched,
    /// The integer buffers after the micro-batch, in the workload's own encoding. They cannot be
    /// averaged, so the step keeps those of its first micro-batch that counts.
    pub integer_buffers: Vec<u8>,
    /// False if a kernel ran whose bits may differ from one run to the next.
    pub reproducible: bool,
}

impl Outcome {
    /// A reproducible outcome with no integer buffers.
    pub fn new(measure: Measure, touched: Touched) -> Self {
        Self { measure, touched, integer_buffers: Vec::new(), reproducible: true }
    }
}

impl Default for Outcome {
    fn default() -> Self {
        Self::new(Measure::default(), Touched::default())
    }
}

/// What a committed step changes, beside the values that come with it.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// The step, from 1, and from 1 again in a workload that the run has switched to. A schedule
    /// reads its rate from this and nothing else.
    pub step: u64,
    /// The base learning rate, if a patch has replaced the workload's own. The schedule and the
    /// ratios between groups stay. See [`Spec::takes_rate`](super::Spec::takes_rate).
    pub rate: Option<f64>,
    /// The epochs completed before it.
    pub epoch: u64,
    /// The entries that any of the step's micro-batches touched.
    pub touched: Touched,
    /// The new [`Outcome::integer_buffers`].
    pub integer_buffers: Vec<u8>,
    /// The [notes](super::Summed::notes) of the step's subtrees, end to end and in order.
    pub notes: String,
    /// The sums over the step's micro-batches.
    pub measure: Measure,
    /// Whether it is the last step of its epoch.
    pub ends_epoch: bool,
}

/// What a workload has to tell the run, of its latest update and of its state.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Remarks {
    /// Values for the journal and the charts, such as the learning rate.
    pub logs: BTreeMap<String, f64>,
    /// The metrics of an evaluation that the workload has made by itself.
    pub evaluation: BTreeMap<String, f64>,
    /// Why the run should end here. It must follow from the state alone, so that a workload which
    /// has loaded that state says the same.
    pub stop: Option<String>,
}
