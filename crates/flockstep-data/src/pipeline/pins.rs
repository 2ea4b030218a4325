//! Which shards the micro-batches of this worker have announced, and may yet read.

use std::collections::HashMap;

/// Micro-batches are announced up to this many steps ahead.
const STEPS: u64 = 8;
/// A place in the step is taken to be another worker's after so many micro-batches at others.
const ELSEWHERE: u64 = 1024;

#[derive(Default)]
pub(super) struct Pins {
    /// For each shard, the place in the step and the step of the last micro-batch that named it.
    shards: HashMap<usize, (u32, u64)>,
    /// For each place, its latest step, and the clock when that was announced.
    places: HashMap<u32, (u64, u64)>,
    clock: u64,
}

impl Pins {
    pub(super) fn announce(&mut self, step: u64, place: u32, shards: impl Iterator<Item = usize>) {
        let is_repeated = |&(latest, _): &(u64, u64)| (step..=step + STEPS).contains(&latest);
        if !self.places.get(&place).is_some_and(is_repeated) {
            self.clock += 1;
            self.places.insert(place, (step, self.clock));
            self.places.retain(|_, (_, seen)| self.clock - *seen < ELSEWHERE);
            self.shards.retain(|_, (place, step)| {
                self.places.get(place).is_some_and(|(latest, _)| latest.abs_diff(*step) <= STEPS)
            });
        }
        self.shards.extend(shards.map(|shard| (shard, (place, step))));
    }

    pub(super) fn has(&self, shard: usize) -> bool {
        self.shards.contains_key(&shard)
    }
}
