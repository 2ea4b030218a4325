//! Training in windows, which every mode but `sync` does.
//!
//! A run's micro-batches are numbered in the order in which `sync` would use them, and cut into
//! windows of `--window`. A worker trains a window by itself, with one optimizer step for each
//! micro-batch. A *merge* combines what some windows changed, and is the run's next commit.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::message::comm::Peer;
use crate::workload::Measure;
use crate::{Round, WorkerId};

/// Which windows are part of a history.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// The first window that is not merged.
    first: u64,
    /// A bit for each window from that one on.
    merged: [u128; 2],
}

impl Ledger {
    /// The ledger of no windows.
    pub const EMPTY: Self = Self { first: 0, merged: [0; 2] };
    /// How far a window may be ahead of the first that is not merged.
    pub const REACH: u64 = 256;

    /// The ledger in which all below `cursor` are merged but the `outstanding`, if those are in reach.
    pub fn new(cursor: u64, outstanding: &[Range<u64>]) -> Option<Self> {
        let first = outstanding.iter().map(|range| range.start).fold(cursor, u64::min);
        let mut ledger =
            (cursor - first <= Self::REACH).then_some(Self { first, merged: [0; 2] })?;
        let is_merged = |window: &u64| !outstanding.iter().any(|range| range.contains(window));
        (first..cursor).filter(is_merged).for_each(|window| ledger.insert(window));
        Some(ledger)
    }

    /// Whether `window` is merged.
    pub fn contains(&self, window: u64) -> bool {
        let Some(at) = window.checked_sub(self.first) else { return true };
        at < Self::REACH && self.merged[at as usize / 128] >> (at % 128) & 1 == 1
    }

    /// Notes that `window`, which is one of the [`open`](Self::open), is merged.
    pub fn insert(&mut self, window: u64) {
        let Some(at) = window.checked_sub(self.first).filter(|&at| at < Self::REACH) else {
            return;
        };
        self.merged[at as usize / 128] |= 1 << (at % 128);
        while let [low, high] = self.merged
            && low & 1 == 1
        {
            *self = Self { first: self.first + 1, merged: [low >> 1 | high << 127, high >> 1] };
        }
    }

    /// The windows that are in reach and not merged, in order.
    pub fn open(&self) -> impl Iterator<Item = u64> + use<> {
        let ledger = *self;
        (self.first..self.first.saturating_add(Self::REACH)).filter(move |&w| !ledger.contains(w))
    }

    /// How many windows are merged.
    pub fn count(&self) -> u64 {
        self.first + self.merged.iter().map(|bits| u64::from(bits.count_ones())).sum::<u64>()
    }

    /// The window after the last that is merged.
    pub fn cursor(&self) -> u64 {
        let bits = match self.merged {
            [low, 0] => 128 - low.leading_zeros(),
            [_, high] => 256 - high.leading_zeros(),
        };
        self.first + u64::from(bits)
    }

    /// The windows below the [`cursor`](Self::cursor) that are not merged.
    pub fn outstanding(&self) -> Vec<Range<u64>> {
        let open = Vec::from_iter(self.open().take_while(|&window| window < self.cursor()));
        open.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1).collect()
    }
}

/// One worker's right to train one window.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lease {
    /// The round in which it was given, which names it.
    pub round: Round,
    /// The window's micro-batches. In `gossip`, a lease on none asks for the worker's model as it is.
    pub micro_batches: Range<u64>,
    /// The micro-batches that the whole run has trained when the window starts, for the schedule.
    pub progress: u64,
    /// How many more it trains for each one of this window.
    pub pace: u32,
}

impl Lease {
    /// The lease of a worker that trains alone.
    pub fn new(round: Round, micro_batches: Range<u64>) -> Self {
        Self { round, progress: micro_batches.start, micro_batches, pace: 1 }
    }
}

/// What a worker says of a window that it has trained. It keeps the delta itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WindowReport {
    /// The commit that the worker had when it began.
    pub base: u64,
    /// The sums over the window. Their count is the contribution's weight.
    pub measure: Measure,
    /// The samples in it.
    pub samples: u64,
    /// The values in the delta.
    pub elements: usize,
    /// The L2 norm of the delta's parameters. It is NaN if a loss or a gradient was not finite.
    pub norm: f64,
    /// The worker's loss on the first validation batches, if the merge policy asks for it.
    pub validation_loss: Option<f64>,
}

/// One contribution to a merge, as `events.jsonl` records it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Contribution {
    /// Who trained it.
    pub worker: WorkerId,
    /// Its lease.
    pub lease: Round,
    /// Its window. A model that is averaged at a barrier has none.
    pub window: Option<u64>,
    /// Its tokens, or else its samples. At a barrier, 1.
    pub weight: u64,
    /// The commits between its base and the head that it was merged into.
    pub age: u64,
    /// The L2 norm of its delta.
    pub norm: f64,
    /// Its mean `loss` and metrics, and any `validation_loss`.
    pub metrics: BTreeMap<String, f64>,
}

impl Contribution {
    /// The key of the validation loss among the metrics.
    pub const VALIDATION_LOSS: &str = "validation_loss";

    /// A contribution with no metrics.
    pub fn new(worker: WorkerId, lease: Round, window: Option<u64>, weight: u64) -> Self {
        Self { worker, lease, window, weight, age: 0, norm: 0.0, metrics: BTreeMap::new() }
    }
}

/// An attempt at a merge. The deltas are cut into slices, which the contributors own in turn. An
/// owner gets its slice from each contributor, merges it, and sends the result to every member.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MergePlan {
    /// In the order of arrival, each with a weight above 0.
    pub contributions: Vec<(Peer, Contribution)>,
    /// Everyone who gets the result.
    pub members: Arc<[Peer]>,
}

impl MergePlan {
    /// A plan with these fields.
    pub fn new(contributions: Vec<(Peer, Contribution)>, members: Arc<[Peer]>) -> Self {
        Self { contributions, members }
    }
}

/// What one window changed, or a slice of that, as a merge policy sees it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Delta<'a> {
    /// The trained parameters less those that the window started from.
    pub values: &'a [f32],
    /// Its weight, norm and metrics.
    pub contribution: &'a Contribution,
}

impl<'a> Delta<'a> {
    /// The `values` of `contribution`.
    pub fn new(values: &'a [f32], contribution: &'a Contribution) -> Self {
        Self { values, contribution }
    }
}

/// A program's own merge policy. See [`Factory::with_merge`](crate::Factory::with_merge).
pub type CustomMerge = Arc<dyn Fn(&[Delta<'_>], &mut [f32]) + Send + Sync>;

/// Why an update is not merged. Its window is leased again, unless it is a duplicate.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message covers its fields")]
pub enum Dropped {
    #[error("it was reported before")]
    Duplicate,
    #[error("it starts from step {base}, and the run is only at step {head}")]
    FutureStep { base: u64, head: u64 },
    #[error("it has {found} values, and the model has {expected}")]
    WrongShape { found: usize, expected: usize },
    #[error("its loss, a gradient or its delta has NaN or infinity")]
    NotFinite,
    #[error("its worker was evicted or set aside while it trained")]
    Evicted,
    #[error("it is {age} merges behind, and the limit is {limit} (--staleness)")]
    TooStale { age: u64, limit: u64 },
    #[error("its round closed without it (--quorum, --round-timeout)")]
    TooLate,
}

impl Dropped {
    /// Its name in events and in `status`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Duplicate => "duplicate",
            Self::FutureStep { .. } => "future_step",
            Self::WrongShape { .. } => "wrong_shape",
            Self::NotFinite => "not_finite",
            Self::Evicted => "evicted",
            Self::TooStale { .. } => "too_stale",
            Self::TooLate => "too_late",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ledger_is_a_cursor_and_the_windows_outstanding_below_it() {
        let mut ledger = Ledger::EMPTY;
        [0, 1, 4, 200, 6].into_iter().for_each(|window| ledger.insert(window));
        assert_eq!((ledger.count(), ledger.cursor()), (5, 201));
        assert_eq!(ledger.outstanding(), [2..4, 5..6, 7..200]);
        assert_eq!(Ledger::new(201, &ledger.outstanding()), Some(ledger));
        assert_eq!(ledger.open().last(), Some(2 + Ledger::REACH - 1));

        ledger.outstanding().into_iter().flatten().for_each(|window| ledger.insert(window));
        assert_eq!(Ledger::new(201, &[]), Some(ledger));
        assert_eq!(Ledger::new(1000, &[3..4, 9..10]), None);
    }
}
