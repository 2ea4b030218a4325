//! The latest reading of each worker, and the stretches of time that its figures are over.
//!
//! Figures are differences between two readings that each came soon after a commit, so they cover
//! whole steps however long those are.

use std::collections::{BTreeMap, VecDeque};

use flockstep_core::WorkerId;

use super::Reading;
use super::usage::{Mark, Usage};

/// Recent figures are over about this many seconds, or over one step if that is longer.
const WINDOW: f64 = 10.0;
/// The metrics of a worker that is silent for this many seconds are no longer exposed.
const STALE_AFTER: f64 = 10.0;
/// The most silent workers that are remembered.
const MAX_SILENT: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Fleet(BTreeMap<WorkerId, Worker>);

#[derive(Debug)]
struct Worker {
    heard: f64,
    latest: Reading,
    /// Its first reading, and then its first once it has computed.
    first: Mark,
    recent: VecDeque<Mark>,
}

impl Fleet {
    /// Takes a worker's `reading`, which came when the scheduler's `own` was made.
    pub(crate) fn hear(&mut self, id: WorkerId, latest: Reading, own: &Reading) {
        let mark = Mark::new(&latest, own);
        let (mut first, mut recent) = match self.0.remove(&id) {
            Some(known) if known.latest.uptime <= latest.uptime => (known.first, known.recent),
            _ => (mark, VecDeque::from([mark])),
        };
        if let Some(&last) = recent.back().filter(|last| last.steps < mark.steps) {
            // The time that it took to start is no part of a step.
            if first.micro_batches == 0.0 && last.micro_batches > 0.0 {
                first = last;
            }
            recent.push_back(mark);
        }
        while recent.len() > 2
            && (mark.uptime - recent[1].uptime >= WINDOW || recent[0].uptime < first.uptime)
        {
            recent.pop_front();
        }
        if recent.len() == 1 && self.0.len() > MAX_SILENT {
            let silent = self.0.iter().filter(|(_, it)| own.uptime - it.heard > STALE_AFTER);
            let mut silent = Vec::from_iter(silent.map(|(&id, it)| (it.heard, id)));
            silent.sort_by(|a, b| b.0.total_cmp(&a.0));
            silent.iter().skip(MAX_SILENT).for_each(|(_, id)| drop(self.0.remove(id)));
        }
        self.0.insert(id, Worker { heard: own.uptime, latest, first, recent });
    }

    /// The readings of the workers that still report.
    pub(crate) fn fresh(&self, own: &Reading) -> impl Iterator<Item = (WorkerId, &Reading)> {
        let since = own.uptime - STALE_AFTER;
        self.0.iter().filter(move |(_, it)| it.heard >= since).map(|(&id, it)| (id, &it.latest))
    }

    /// The usage of the last few seconds, by the workers that still report.
    pub(crate) fn recent(&self, own: &Reading) -> Usage {
        let fresh = self.fresh(own).map(|(id, _)| (id, &self.0[&id]));
        let mut usage = Usage::of(fresh.map(|(id, it)| (id, it.recent.front(), it.recent.back())));
        self.fresh(own).for_each(|(_, reading)| usage.add_depths(reading));
        usage
    }

    /// The usage of this scheduler's whole term.
    pub(crate) fn overall(&self) -> Usage {
        Usage::of(self.0.iter().map(|(&id, it)| (id, Some(&it.first), it.recent.back())))
    }
}
