//! A workload's description of its model and its data.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Roles, Shards, Unit};
use crate::Digest;

/// A gradient crosses between a device and its host in about this many transfers,
const BUCKETS: usize = 8;
/// of from 1 to 64 MiB. A smaller one is mostly latency, and a larger one takes device memory.
const BUCKET_ELEMENTS: (usize, usize) = (1 << 18, 1 << 24);

/// What the runtime knows of a workload.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spec {
    /// The values that a step reduces.
    pub layout: Layout,
    /// The training data.
    pub train: Dataset,
    /// The validation sets, the main one first.
    pub validation: Vec<Split>,
    /// The limit on the L2 norm of a step's mean gradient.
    pub clip_norm: Option<f32>,
    /// A hash of the frozen parameters, which are never sent, so every worker must build the same.
    pub frozen: Option<Digest>,
    /// Whether the workload obeys [`Update::rate`](super::Update::rate), so that `lr` can be patched.
    pub takes_rate: bool,
    /// Whether its slots are outside host memory, on a device that may run behind the calls that
    /// give it work.
    pub on_device: bool,
    /// Whether a micro-batch's gradient depends on the others of its step.
    pub coupled: bool,
    /// Set if the workload [acts on evaluations](super::Hooks::evaluated), with the names of the
    /// metrics that it needs.
    pub reads: Option<Vec<String>>,
    /// One for each parameter, if the workload can [share](super::Sharing) its optimizer's state.
    pub units: Vec<Unit>,
    /// The least memory that it needs beside those, for its weights and a gradient. 0 is unknown.
    pub base_bytes: u64,
}

/// As much of a [`Spec`] as the scheduler needs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outline {
    /// The training data.
    pub train: Dataset,
    /// The validation sets, the main one first.
    pub validation: Vec<Split>,
    /// The entries of the layout that are parameters.
    pub parameters: usize,
    /// The `f32` values that a step reduces.
    pub elements: usize,
    /// How many of them, at the end, are buffers.
    pub buffer_elements: usize,
    /// See [`Spec::reads`].
    #[serde(default)]
    pub reads: Option<Vec<String>>,
    /// The bytes of each of the [`Spec::units`].
    #[serde(default)]
    pub units: Vec<u64>,
    /// See [`Spec::base_bytes`].
    #[serde(default)]
    pub base_bytes: u64,
}

impl Spec {
    /// A spec with no validation data, clipping or frozen parameters.
    pub fn new(layout: Layout, train: Dataset) -> Self {
        Self {
            layout,
            train,
            validation: Vec::new(),
            clip_norm: None,
            frozen: None,
            takes_rate: false,
            on_device: false,
            coupled: false,
            reads: None,
            units: Vec::new(),
            base_bytes: 0,
        }
    }

    /// What each of its tensors is to its units.
    pub fn roles(&self) -> Roles {
        Roles::new(self.layout.parameters().iter().map(|entry| &entry.name), &self.units)
    }

    /// What the scheduler is told.
    pub fn outline(&self) -> Outline {
        Outline {
            train: Dataset { shards: None, ..self.train.clone() },
            validation: self.validation.clone(),
            parameters: self.layout.parameters().len(),
            elements: self.layout.elements(),
            buffer_elements: self.layout.buffer_elements(),
            reads: self.reads.clone(),
            units: self.units.iter().map(|unit| unit.bytes).collect(),
            base_bytes: self.base_bytes,
        }
    }
}

/// The training data, as far as the order of samples needs it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Dataset {
    /// The samples in an epoch. With `None`, indices count up without end.
    pub len: Option<u64>,
    /// Changes when the content does, and not when a file moves. A hash is best.
    pub identity: String,
    /// Whether each epoch visits the samples in a new order.
    pub shuffle: bool,
    /// Whether an epoch's last step is left out when it would be short.
    pub drop_last: bool,
    /// How the samples are stored, if a shuffle must keep its reads together. Only workers order
    /// samples, so this is never sent: the run's revision holds its hash.
    #[serde(skip)]
    pub shards: Option<Shards>,
    /// Whether each place in the step reads data of its own, so that a worker should keep its places.
    #[serde(default)]
    pub has_lanes: bool,
}

impl Dataset {
    /// `len` samples, shuffled each epoch, with none left out.
    pub fn new(len: u64, identity: impl Into<String>) -> Self {
        Self { len: Some(len), shuffle: true, ..Self::endless(identity) }
    }

    /// Samples that are generated from their index, without end.
    pub fn endless(identity: impl Into<String>) -> Self {
        Self {
            len: None,
            identity: identity.into(),
            shuffle: false,
            drop_last: false,
            shards: None,
            has_lanes: false,
        }
    }
}

/// One set of validation data.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Split {
    /// Its name, such as `validation`.
    pub name: String,
    /// Its number of samples.
    pub len: u64,
}

impl Split {
    /// A split of `len` samples.
    pub fn new(name: impl Into<String>, len: u64) -> Self {
        Self { name: name.into(), len }
    }
}

/// One tensor in a [`Layout`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its path in the model.
    pub name: String,
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// Where its elements lie among the layout's.
    pub range: Range<usize>,
}

/// The order of the `f32` values that a step reduces: every trainable parameter, and then every
/// float buffer. A tied parameter is one entry.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    entries: Vec<Entry>,
    parameters: usize,
}

impl Layout {
    /// A layout of `parameters` and `buffers`, each a name and a shape.
    pub fn new(
        parameters: impl IntoIterator<Item = (String, Vec<usize>)>,
        buffers: impl IntoIterator<Item = (String, Vec<usize>)>,
    ) -> Self {
        let mut end = 0;
        let mut place = |(name, shape): (String, Vec<usize>)| {
            let start = end;
            end += shape.iter().product::<usize>();
            Entry { name, shape, range: start..end }
        };
        let mut entries: Vec<_> = parameters.into_iter().map(&mut place).collect();
        let parameters = entries.len();
        entries.extend(buffers.into_iter().map(place));
        Self { entries, parameters }
    }

    /// The parameters, and then the buffers. [`Touched`](super::Touched) indexes this.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The entries that are parameters.
    pub fn parameters(&self) -> &[Entry] {
        self.entries.get(..self.parameters).unwrap_or_default()
    }

    /// The `f32` values in all entries.
    pub fn elements(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.range.end)
    }

    /// The `f32` values in the buffers, which are the last of the [`elements`](Self::elements).
    pub fn buffer_elements(&self) -> usize {
        self.elements() - self.parameters().last().map_or(0, |entry| entry.range.end)
    }

    /// The entries in runs that are each worth one transfer. A large entry is never cut.
    pub fn buckets(&self) -> Vec<Range<usize>> {
        let size = (self.elements() / BUCKETS).clamp(BUCKET_ELEMENTS.0, BUCKET_ELEMENTS.1);
        let (mut buckets, mut first) = (Vec::new(), 0);
        for end in 1..=self.entries.len() {
            if end == self.entries.len() || self.span(first..end).len() >= size {
                buckets.push(std::mem::replace(&mut first, end)..end);
            }
        }
        buckets
    }

    /// Where the values of `entries` lie among the layout's.
    pub fn span(&self, entries: Range<usize>) -> Range<usize> {
        let start =
            |index| self.entries.get(index).map_or(self.elements(), |e: &Entry| e.range.start);
        start(entries.start)..start(entries.end)
    }

    pub(super) fn digest(&self) -> Digest {
        Digest::of_parts(self.entries.iter().enumerate().map(|(index, entry)| {
            let role = if index < self.parameters { "parameter" } else { "buffer" };
            let shape: Vec<_> = entry.shape.iter().map(usize::to_string).collect();
            format!("{role} {} {}", entry.name, shape.join("x"))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buckets(sizes: &[usize]) -> Vec<Range<usize>> {
        Layout::new(sizes.iter().map(|&size| (String::new(), vec![size])), []).buckets()
    }

    #[test]
    fn buckets_are_few_and_large_and_cover_every_entry() {
        assert_eq!(buckets(&[10; 1000]), [Range { start: 0, end: 1000 }]);
        assert_eq!(
            buckets(&[1 << 16; 800]),
            Vec::from_iter((0..8).map(|n| n * 100..n * 100 + 100))
        );
        assert_eq!(buckets(&[5, 1 << 30, 1 << 24, 0, 5]), [0..2, 2..3, 3..5]);
    }
}
