//! The shards that are in memory.
//!
//! # Invariants
//!
//! 1. The shards that micro-batches have announced are kept. Others fill two windows at most, or one
//!    beside those.
//! 2. A shard is loaded by one thread at a time, and the others wait for that one.
//! 3. A prefetch is a hint. It never blocks, and its failure shows only when the shard is read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use flockstep_core::workload::MicroBatch;
use parking_lot::Mutex;

use super::Source;
use super::pins::Pins;
use crate::DataError;
use crate::starts::Starts;

/// The most threads that fetch ahead for one pipeline.
const FETCHERS: usize = 4;

/// The samples of one shard.
pub(crate) trait Payload: Send + Sync + 'static {
    type Sample;

    fn len(&self) -> usize;
    fn sample(&self, index: usize) -> Self::Sample;
}

impl<T: Clone + Send + Sync + 'static> Payload for Vec<T> {
    type Sample = T;

    fn len(&self) -> usize {
        self.len()
    }

    fn sample(&self, index: usize) -> T {
        self[index].clone()
    }
}

type Loaded<P> = Arc<Mutex<Option<Arc<P>>>>;
type Load<P> = Box<dyn Fn(usize) -> Result<P, DataError> + Send + Sync>;

pub(super) struct Resident<P> {
    starts: Starts,
    load: Load<P>,
    window: AtomicUsize,
    state: Mutex<State<P>>,
}

struct State<P> {
    /// The shard that was asked for last is at the back.
    slots: VecDeque<(usize, Loaded<P>)>,
    wanted: VecDeque<usize>,
    fetchers: usize,
    pins: Pins,
}

impl<P: Payload> Resident<P> {
    pub(super) fn new(sizes: &[u64], load: Load<P>) -> Arc<Self> {
        let state = State {
            slots: VecDeque::new(),
            wanted: VecDeque::new(),
            fetchers: 0,
            pins: Pins::default(),
        };
        let starts = Starts::new(sizes.iter().copied());
        Arc::new(Self { starts, load, window: AtomicUsize::new(1), state: Mutex::new(state) })
    }

    fn shard(&self, number: usize) -> Result<Arc<P>, DataError> {
        let slot = {
            let State { slots, pins, .. } = &mut *self.state.lock();
            let known = slots.iter().rposition(|(held, _)| *held == number);
            let slot = known.and_then(|at| slots.remove(at)).map(|(_, slot)| slot);
            let slot = slot.unwrap_or_default();
            slots.push_back((number, slot.clone()));
            if known.is_none() {
                let loose = slots.iter().filter(|(held, _)| !pins.has(*held)).count();
                let windows = if loose == slots.len() { 2 } else { 1 };
                let mut excess =
                    loose.saturating_sub(windows * self.window.load(Ordering::Relaxed));
                slots.retain(|(held, _)| {
                    let goes = excess > 0 && !pins.has(*held);
                    excess -= usize::from(goes);
                    !goes
                });
            }
            slot
        };
        let mut slot = slot.lock();
        if let Some(payload) = &*slot {
            return Ok(payload.clone());
        }
        let payload = (self.load)(number)?;
        let (found, planned) = (payload.len() as u64, self.starts.size(number));
        if found != planned {
            return Err(DataError::setup(format_args!(
                "shard {number} has {found} samples, but the plan gives it {planned}"
            )));
        }
        Ok(slot.insert(Arc::new(payload)).clone())
    }

    fn shards_of(&self, indices: &[u64]) -> impl Iterator<Item = usize> {
        indices.iter().filter_map(|&index| Some(self.starts.locate(index)?.0))
    }

    fn fetch_wanted(&self) {
        loop {
            let mut state = self.state.lock();
            let Some(number) = state.wanted.pop_front() else { return state.fetchers -= 1 };
            drop(state);
            _ = self.shard(number);
        }
    }
}

impl<P: Payload> Source<P::Sample> for Arc<Resident<P>> {
    fn get(&self, indices: &[u64]) -> Result<Vec<P::Sample>, DataError> {
        let places = indices.iter().filter_map(|&index| self.starts.locate(index));
        let mut places: Vec<_> = places.zip(0..).collect();
        places.sort_unstable();
        let shards = places.chunk_by(|((a, _), _), ((b, _), _)| a == b);
        if shards.clone().nth(1).is_some() {
            self.prefetch(indices);
        }
        let mut samples: Vec<(usize, _)> = Vec::with_capacity(indices.len());
        for wanted in shards {
            let shard = self.shard(wanted[0].0.0)?;
            samples.extend(wanted.iter().map(|&((_, at), to)| (to, shard.sample(at as usize))));
        }
        samples.sort_unstable_by_key(|(to, _)| *to);
        Ok(samples.into_iter().map(|(_, sample)| sample).collect())
    }

    fn prefetch(&self, indices: &[u64]) {
        let state = &mut *self.state.lock();
        let window = self.window.load(Ordering::Relaxed);
        for number in self.shards_of(indices) {
            let known = state.wanted.contains(&number)
                || state.slots.iter().any(|(held, _)| *held == number);
            if !known && state.wanted.len() < window {
                state.wanted.push_back(number);
            }
        }
        while state.fetchers < state.wanted.len().min(FETCHERS) {
            let (this, thread) = (self.clone(), std::thread::Builder::new());
            if thread.name("flockstep-data".into()).spawn(move || this.fetch_wanted()).is_err() {
                break;
            }
            state.fetchers += 1;
        }
    }

    fn announce(&self, MicroBatch { step, index, samples, nearby, .. }: &MicroBatch) {
        // Without it, each sample could be of another shard.
        if !nearby.is_empty() {
            let shards = self.shards_of(samples).chain(self.shards_of(nearby));
            self.state.lock().pins.announce(*step, *index, shards);
        }
        self.prefetch(samples);
        self.prefetch(nearby);
    }

    fn set_window(&self, shards: u32) {
        self.window.store(shards.max(1) as usize, Ordering::Relaxed);
    }
}
