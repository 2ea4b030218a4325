//! The shuffle of sharded data in runs of edition 1, in which every host reads every shard.
//!
//! # Invariants
//!
//! 1. An epoch puts the shards in a new order, and cuts that order into windows whose numbers of
//!    shards differ by at most one. It then permutes the samples of each window.
//! 2. Memory grows with the number of shards, and never with the number of samples.
//! 3. Results depend on this order, so it never changes.

use std::ops::Range;
use std::sync::Arc;

use flockstep_core::derive_seed;
use flockstep_core::workload::Shards;
use parking_lot::Mutex;

use crate::permutation::Permutation;
use crate::starts::Starts;

/// The order of sharded samples.
#[derive(Debug, Clone)]
pub(crate) struct Windows {
    stored: Starts,
    windows: u64,
    /// The shards' starts in the latest epochs asked for, by key. Looking ahead needs two.
    epochs: Arc<Mutex<Vec<(u64, Starts)>>>,
}

impl Windows {
    pub(crate) fn new(shards: &Shards) -> Self {
        let stored = Starts::new(shards.sizes.iter().copied());
        let windows = (stored.runs() as u64).div_ceil(shards.window.max(1).into());
        Self { stored, windows, epochs: Arc::default() }
    }

    /// The samples at `offsets` of the epoch that `key` stands for.
    pub(crate) fn samples(&self, key: u64, offsets: Range<u64>) -> Vec<u64> {
        let count = self.stored.runs() as u64;
        let shards = Permutation::new(count, key);
        let visited = self.epoch(key, shards);
        let sample = |offset| {
            let (place, _) = visited.locate(offset)?;
            let window = place as u64 * self.windows / count;
            let [start, end] = [window, window + 1]
                .map(|w| visited.start((w * count).div_ceil(self.windows) as usize));
            let mix = Permutation::new(end - start, derive_seed(key, "window", &[window]));
            let (place, within) = visited.locate(start + mix.get(offset - start))?;
            Some(self.stored.start(shards.get(place as u64) as usize) + within)
        };
        offsets.map_while(sample).collect()
    }

    fn epoch(&self, key: u64, shards: Permutation) -> Starts {
        let mut epochs = self.epochs.lock();
        if let Some((_, starts)) = epochs.iter().find(|(known, _)| *known == key) {
            return starts.clone();
        }
        let places = 0..self.stored.runs() as u64;
        let starts = Starts::new(places.map(|at| self.stored.size(shards.get(at) as usize)));
        epochs.truncate(1);
        epochs.insert(0, (key, starts.clone()));
        starts
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_plan_has_each_sample_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for key in 0..200 {
            let sizes: Vec<_> = (0..rng.usize(1..30)).map(|_| rng.u64(0..12)).collect();
            let len = sizes.iter().sum();
            let shards = Shards::new(sizes, rng.u32(1..10));
            let mut samples = Windows::new(&shards).samples(key, 0..len);
            samples.sort_unstable();
            assert!(samples.into_iter().eq(0..len), "{shards:?}");
        }
    }

    #[test]
    fn a_step_mixes_one_window_or_two_and_epochs_group_shards_anew() {
        let windows = Windows::new(&Shards::new([100; 40], 4));
        let shards = |key, start| -> BTreeSet<_> {
            windows.samples(key, start..start + 64).iter().map(|sample| sample / 100).collect()
        };
        for start in (0..4000 - 64).step_by(64) {
            let straddles = start / 400 != (start + 63) / 400;
            let expected = if straddles { 5..=8 } else { 4..=4 };
            assert!(expected.contains(&shards(1, start).len()), "{:?}", shards(1, start));
        }
        assert_ne!(shards(1, 0), shards(2, 0));
    }

    #[test]
    fn a_trillion_samples_need_no_table() {
        let windows = Windows::new(&Shards::new([1_000_000_000; 1000], 16));
        let last = windows.samples(1, 999_999_999_000..1_000_000_000_000);
        assert_eq!(BTreeSet::from_iter(last).len(), 1000);
    }

    /// A run that an earlier release saved must go on with the same samples.
    #[test]
    fn the_order_never_changes() {
        let samples = Windows::new(&Shards::new([3, 1, 2, 4], 2)).samples(7, 0..10);
        assert_eq!(samples, [0, 3, 1, 2, 9, 7, 5, 6, 4, 8]);
    }
}
