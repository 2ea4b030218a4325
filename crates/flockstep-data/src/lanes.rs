//! A shuffle under which a host needs only its share of the shards, and few of them at a time.
//!
//! A step is cut into *lanes* of micro-batches. Each epoch deals the shards out to the lanes, so a
//! worker that keeps its place in the step reads only those of its own lanes.
//!
//! A lane lines its shards up as they are stored, and cuts that line into as many *strands* as a
//! window has shards. Each strand visits its shards in a new order, but those of a run in theirs. A
//! *window* has the next shard of every strand, and its samples are permuted. So it draws on all
//! parts of the data, however that is sorted. The lanes take turns at the stretches of a strand, so
//! that a step draws on as many parts as all of their windows have shards.
//!
//! # Invariants
//!
//! 1. The order depends on the run's settings, and not on the workers.
//! 2. Memory grows with the number of shards, and never with the number of samples.
//! 3. Results depend on this order, so it never changes.

use std::ops::Range;
use std::sync::Arc;

use flockstep_core::workload::Shards;
use flockstep_core::{Config, derive_seed};
use parking_lot::Mutex;

use crate::permutation::Permutation;
use crate::starts::Starts;

#[derive(Debug, Clone)]
pub(crate) struct Lanes {
    /// The shards of each run.
    runs: Arc<[Vec<Part>]>,
    window: usize,
    /// The lanes' samples in a full step.
    widths: Starts,
    len: u64,
    /// The latest epochs asked for, by key. Looking ahead needs two.
    epochs: Arc<Mutex<Vec<(u64, Epoch)>>>,
}

type Epoch = Arc<[Lane]>;

/// A shard, or as much of it as one lane has.
#[derive(Debug, Clone)]
struct Part {
    samples: Range<u64>,
    run: usize,
}

#[derive(Debug)]
struct Lane {
    key: u64,
    /// The first sample of each part, in the order of the windows.
    firsts: Vec<u64>,
    /// Their samples, and the windows' parts.
    parts: Starts,
    windows: Starts,
}

impl Lanes {
    pub(crate) fn new(config: &Config, shards: &Shards) -> Self {
        let stored = Starts::new(shards.sizes.iter().copied());
        let mut all = (0..stored.runs()).map(|shard| stored.range(shard));
        let runs = shards.runs.iter().enumerate().map(|(run, &count)| {
            let own = all.by_ref().take(count as usize).filter(|samples| !samples.is_empty());
            own.map(|samples| Part { samples, run }).collect()
        });
        let (lanes, leaves) = (shards.lanes(config), config.leaves());
        let start = |lane: u32| {
            let leaf = (u64::from(lane) * u64::from(leaves)).div_ceil(lanes.into());
            let index =
                (leaf * u64::from(config.accumulate.max(1))).min(config.micro_batches.into());
            index * u64::from(config.micro_batch_size.max(1))
        };
        Self {
            runs: runs.collect(),
            window: shards.window.max(1) as usize,
            widths: Starts::new((0..lanes).map(|lane| start(lane + 1) - start(lane))),
            len: stored.total(),
            epochs: Arc::default(),
        }
    }

    /// The samples at `offsets` of the epoch that `key` stands for, and one sample of each shard
    /// that the lane of the last is reading or will soon read.
    pub(crate) fn samples(&self, key: u64, offsets: Range<u64>) -> (Vec<u64>, Vec<u64>) {
        let (lanes, step) = (self.epoch(key), self.widths.total());
        let place = |offset: u64| {
            let (lane, within) = self.widths.locate(offset % step)?;
            Some((&lanes[lane], offset / step * self.widths.size(lane) + within))
        };
        let nearby =
            offsets.clone().next_back().and_then(place).and_then(|(lane, at)| lane.nearby(at));
        let samples =
            offsets.map_while(|offset| place(offset).and_then(|(lane, at)| lane.sample(at)));
        (samples.collect(), nearby.unwrap_or_default().into())
    }

    fn epoch(&self, key: u64) -> Epoch {
        let mut epochs = self.epochs.lock();
        if let Some((_, lanes)) = epochs.iter().find(|(known, _)| *known == key) {
            return lanes.clone();
        }
        let lanes: Epoch = self.deal(key).into();
        epochs.truncate(1);
        epochs.insert(0, (key, lanes.clone()));
        lanes
    }

    fn deal(&self, key: u64) -> Vec<Lane> {
        // Each lane gets one of every so many neighbours, and so has some of every source.
        let count = self.widths.runs() as u64;
        let run = |(lane, round): (u64, u64)| {
            let seat = Permutation::new(count, derive_seed(key, "deal", &[round])).get(lane);
            self.runs.get((round * count + seat) as usize)
        };
        let rounds = (self.runs.len() as u64).div_ceil(count);
        let seats = (0..count).flat_map(|lane| (0..rounds).map(move |round| (lane, round)));
        let mut dealt = seats.filter_map(run).flatten().cloned().peekable();

        // The steps decide how many samples a lane has, so it passes the rest on to the next.
        let (steps, rest) = (self.len / self.widths.total(), self.len % self.widths.total());
        let lane = |number: usize| {
            let (in_step, mut own) = (self.widths.range(number), Vec::new());
            let mut lacking = steps * self.widths.size(number)
                + rest.clamp(in_step.start, in_step.end)
                - in_step.start;
            while let Some(next) = dealt.peek_mut().filter(|_| lacking > 0) {
                let end = next.samples.end.min(next.samples.start.saturating_add(lacking));
                own.push(Part { samples: next.samples.start..end, run: next.run });
                (lacking, next.samples.start) = (lacking - (end - next.samples.start), end);
                dealt.next_if(|next| next.samples.is_empty());
            }
            Lane::new(own, self.window, key, (number as u64, count))
        };
        (0..self.widths.runs()).map(lane).collect()
    }
}

impl Lane {
    fn new(mut parts: Vec<Part>, window: usize, epoch: u64, (lane, lanes): (u64, u64)) -> Self {
        parts.sort_unstable_by_key(|part| part.samples.start);
        let (key, length) =
            (derive_seed(epoch, "lane", &[lane]), parts.len().div_ceil(window).max(1));
        let strands = Vec::from_iter(parts.chunks(length).zip(0..).map(|(strand, number)| {
            let runs = Vec::from_iter(strand.chunk_by(|a, b| a.run == b.run));
            let stretches = Permutation::new(lanes, derive_seed(epoch, "stretches", &[number]));
            let run = |turn: u64| {
                let stretch = stretches.get((turn + lane) % lanes);
                let [start, end] = [stretch, stretch + 1].map(|at| at * runs.len() as u64 / lanes);
                let key = derive_seed(key, "stretch", &[number, stretch]);
                let round = Some(turn / lanes).filter(|round| start + round < end)?;
                Some(runs[(start + Permutation::new(end - start, key).get(round)) as usize])
            };
            Vec::from_iter((0..runs.len() as u64 + lanes).filter_map(run).flatten())
        }));
        let window =
            |number| strands.iter().filter_map(move |strand: &Vec<&Part>| strand.get(number));
        let visited = (0..length).flat_map(window).map(|part| &part.samples);
        Self {
            key,
            firsts: visited.clone().map(|samples| samples.start).collect(),
            parts: Starts::new(visited.map(|samples| samples.end - samples.start)),
            windows: Starts::new((0..length).map(|number| window(number).count() as u64)),
        }
    }

    /// The window that holds `position`, and all of its positions.
    fn window(&self, position: u64) -> Option<(usize, Range<u64>)> {
        let (window, _) = self.windows.locate(self.parts.locate(position)?.0 as u64)?;
        let parts = self.windows.range(window);
        Some((window, self.parts.start(parts.start as usize)..self.parts.start(parts.end as usize)))
    }

    fn sample(&self, position: u64) -> Option<u64> {
        let (window, Range { start, end }) = self.window(position)?;
        let mix = Permutation::new(end - start, derive_seed(self.key, "window", &[window as u64]));
        let (part, within) = self.parts.locate(start + mix.get(position - start))?;
        Some(self.firsts[part] + within)
    }

    /// The next window is fetched during the second half of this one.
    fn nearby(&self, position: u64) -> Option<&[u64]> {
        let (window, Range { start, end }) = self.window(position)?;
        let last = window + usize::from(position - start >= (end - start) / 2);
        let parts =
            self.windows.start(window)..self.windows.start(self.windows.runs().min(last + 1));
        Some(&self.firsts[parts.start as usize..parts.end as usize])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn lanes(sizes: &[u64], window: u32, run: usize, (micro_batches, size): (u32, u32)) -> Lanes {
        let mut config = Config::default();
        (config.micro_batches, config.micro_batch_size) = (micro_batches, size);
        let runs = sizes.chunks(run).map(|run| run.len() as u32);
        Lanes::new(&config, &Shards::new(sizes, window).in_lanes(Vec::from_iter(runs)))
    }

    #[test]
    fn every_plan_has_each_sample_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for key in 0..400 {
            let sizes: Vec<_> = (0..rng.usize(1..60)).map(|_| rng.u64(0..12)).collect();
            let (len, step) = (sizes.iter().sum(), (rng.u32(1..10), rng.u32(1..5)));
            let (mut samples, _) =
                lanes(&sizes, rng.u32(1..6), rng.usize(1..4), step).samples(key, 0..len);
            samples.sort_unstable();
            assert!(samples.into_iter().eq(0..len), "{sizes:?}");
        }
    }

    #[test]
    fn a_quarter_of_each_step_needs_a_quarter_of_the_shards_and_has_every_source() {
        let order = lanes(&[96; 512], 16, 1, (8, 48));
        let quarter = |key| (0..128).map(move |step| (key, 384 * step + 96..384 * step + 192));
        let shards = |(key, offsets)| order.samples(key, offsets).0.into_iter().map(|it| it / 96);
        let needed = |key| BTreeSet::from_iter(quarter(key).flat_map(shards));
        assert_eq!(needed(1).len(), 128);
        assert_ne!(needed(1), needed(2));
        for part in quarter(1) {
            assert_eq!(BTreeSet::from_iter(shards(part).map(|shard| shard / 128)).len(), 4);
        }
    }

    #[test]
    fn a_run_is_read_in_its_order_and_each_shard_is_announced_before_it_is_needed() {
        let order = lanes(&[10; 64], 4, 8, (1, 5));
        let (mut read, mut announced) = (Vec::new(), BTreeSet::new());
        for start in (0..640).step_by(5) {
            let (samples, nearby) = order.samples(3, start..start + 5);
            for shard in samples.iter().map(|sample| sample / 10) {
                assert!(shard % 8 == 0 || read.contains(&(shard - 1)));
                assert!(start == 0 || announced.contains(&shard));
                read.push(shard);
            }
            assert!(nearby.len() <= 8);
            announced = nearby.iter().map(|sample| sample / 10).collect();
        }
    }

    /// A stored run must go on with the same samples.
    #[test]
    fn the_order_never_changes() {
        let (samples, _) = lanes(&[3, 1, 2, 4, 2, 2], 2, 1, (2, 2)).samples(7, 0..14);
        assert_eq!(samples, [3, 12, 10, 6, 13, 1, 11, 7, 0, 2, 8, 9, 4, 5]);
    }
}
