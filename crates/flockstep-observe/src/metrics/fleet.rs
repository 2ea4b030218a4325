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
    /// Where its figures begin. Until a commit `has_begun` them, it is its first reading.
    first: Mark,
    has_begun: bool,
    recent: VecDeque<Mark>,
}

impl Fleet {
    /// Takes a worker's `reading`, which came when the scheduler's `own` was made.
    pub(crate) fn hear(&mut self, id: WorkerId, latest: Reading, own: &Reading) {
        let mark = Mark::new(&latest, own);
        let (mut first, mut has_begun, mut recent) = match self.0.remove(&id) {
            Some(known) if known.latest.uptime <= latest.uptime => {
                (known.first, known.has_begun, known.recent)
            }
            _ => (mark, false, VecDeque::from([mark])),
        };
        if let Some(last) = recent.back().filter(|last| last.steps < mark.steps) {
            // The time that it took to start is no part of a step, so its figures begin after that.
            if !has_begun || last.warmth() != mark.warmth() || mark.warmth() == [false; 2] {
                (first, has_begun) = (mark, true);
            }
            recent.push_back(mark);
        }
        while recent[0].uptime < first.uptime
            || (recent.len() > 2 && mark.uptime - recent[1].uptime >= WINDOW)
        {
            recent.pop_front();
        }
        if !has_begun && self.0.len() > MAX_SILENT {
            let silent = self.0.iter().filter(|(_, it)| own.uptime - it.heard > STALE_AFTER);
            let mut silent = Vec::from_iter(silent.map(|(&id, it)| (it.heard, id)));
            silent.sort_by(|a, b| b.0.total_cmp(&a.0));
            silent.iter().skip(MAX_SILENT).for_each(|(_, id)| drop(self.0.remove(id)));
        }
        self.0.insert(id, Worker { heard: own.uptime, latest, first, has_begun, recent });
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
