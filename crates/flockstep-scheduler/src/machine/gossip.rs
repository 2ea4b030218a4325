//! `gossip`: who averages with whom, and the barrier at which all do.
//!
//! A worker that has finished a window averages with seeded peers, who do so between two of their
//! own micro-batches. It waits for nobody's window. Each worker is in one exchange at a time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::Mode;
use flockstep_core::message::control::Order;
use flockstep_core::window::{Contribution, Dropped, Lease};
use flockstep_core::{Event, Round, WorkerId, derive_seed};

use super::member::Member;
use super::windows::Fate;
use super::{Errand, Machine};

#[derive(Debug, Default)]
pub(super) struct Gossip {
    /// Whether no worker has trained since the canonical model was their average.
    pub(super) averaged: bool,
    /// The workers that are to start an exchange, each with the window that it has finished.
    pending: VecDeque<(WorkerId, u64)>,
    mixes: BTreeMap<Round, Mix>,
    /// When a barrier stops waiting for the windows in progress.
    barrier_at: Option<Duration>,
}

#[derive(Debug)]
struct Mix {
    starter: WorkerId,
    awaited: BTreeSet<WorkerId>,
    deadline: Duration,
}

impl Gossip {
    /// Whether `worker` must finish an exchange before its next window.
    pub(super) fn holds_up(&self, worker: WorkerId) -> bool {
        let started = |mix: &Mix| mix.starter == worker && mix.awaited.contains(&worker);
        self.pending.iter().any(|next| next.0 == worker) || self.mixes.values().any(started)
    }

    pub(super) fn awaits(&self, worker: WorkerId) -> bool {
        self.mixes.values().any(|mix| mix.awaited.contains(&worker))
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.mixes.values().map(|mix| mix.deadline).chain(self.barrier_at).min()
    }
}

impl Machine {
    pub(super) fn is_at_barrier(&self) -> bool {
        self.windows.leases.values().next().is_some_and(|tenure| tenure.window.is_none())
    }

    /// Notes what a commit of `receipts` means for the exchanges.
    pub(super) fn note_gossip(&mut self, receipts: &[Contribution]) {
        if self.config.mode != Mode::Gossip {
            return;
        }
        let finished = receipts.iter().filter_map(|by| Some((by.worker, by.window?)));
        self.gossip.pending.extend(finished);
        self.gossip.averaged = receipts.iter().all(|by| by.window.is_none());
        if self.gossip.averaged {
            for lease in Vec::from_iter(self.windows.leases.keys().copied()) {
                self.mark_late(self.windows.leases[&lease].worker);
                self.drop_lease(lease, &Dropped::TooLate);
            }
        }
    }

    /// Starts the exchanges whose workers are free, and gives up those that are overdue.
    pub(super) fn tend_mixes(&mut self) {
        let overdue = self.gossip.mixes.values().filter(|mix| mix.deadline <= self.now);
        for worker in Vec::from_iter(overdue.flat_map(|mix| mix.awaited.iter().copied())) {
            // Nobody knows which of them holds the others up. Those that are well go on at once.
            self.cancel_mixes_of(worker);
        }
        let mut busy =
            BTreeSet::from_iter(self.gossip.mixes.values().flat_map(|mix| &mix.awaited).copied());
        for (starter, window) in std::mem::take(&mut self.gossip.pending) {
            let mut workers = self
                .members
                .ids(|member| member.is_current() && !member.late && member.id() != starter);
            let place =
                |peer: &WorkerId| derive_seed(self.config.seed, "gossip", &[window, peer.0.into()]);
            workers.sort_by_cached_key(place);
            workers.truncate(self.config.windows.fanout as usize);
            workers.insert(0, starter);
            let free = workers.iter().all(|worker| !busy.contains(worker));
            // One that must wait keeps its peers from later ones, so that it gets its turn.
            busy.extend(&workers);
            if !free {
                self.gossip.pending.push_back((starter, window));
            } else if workers.len() > 1 {
                self.start_mix(window, workers);
            }
        }
    }

    fn start_mix(&mut self, window: u64, workers: Vec<WorkerId>) {
        let round = self.next_round();
        let group: Arc<[_]> = workers.iter().map(|&worker| self.members[worker].peer).collect();
        workers
            .iter()
            .for_each(|&id| self.send(id, round, Order::Mix { group: Arc::clone(&group) }));
        let deadline =
            self.now + self.config.windows.round_timeout.unwrap_or(self.config.compute_timeout);
        let mix = Mix { starter: workers[0], awaited: workers.iter().copied().collect(), deadline };
        self.gossip.mixes.insert(round, mix);
        self.windows.aggregations += 1;
        self.emit(Event::Gossiped { window, workers });
    }

    pub(super) fn mixed(&mut self, from: Errand) {
        if let Some(mix) = self.gossip.mixes.get_mut(&from.round) {
            self.stirred |= mix.awaited.remove(&from.worker);
            self.gossip.mixes.retain(|_, mix| !mix.awaited.is_empty());
        }
    }

    pub(super) fn cancel_mixes_of(&mut self, worker: WorkerId) {
        self.gossip.pending.retain(|next| next.0 != worker);
        let involved = self.gossip.mixes.extract_if(.., |_, mix| mix.awaited.contains(&worker));
        for worker in Vec::from_iter(involved.flat_map(|(_, mix)| mix.awaited)) {
            self.order(worker, Order::Unmix);
            self.stirred = true;
        }
    }

    /// Works towards the average of all workers if that is `wanted`, and says whether the run must
    /// wait for it. The windows in progress are finished first, unless the run is to stop.
    pub(super) fn tend_barrier(&mut self, wanted: bool) -> bool {
        let wanted = wanted && self.config.mode == Mode::Gossip && !self.gossip.averaged;
        if !wanted && !self.is_at_barrier() {
            self.gossip.barrier_at = None;
            return false;
        }
        if self.wait_for_laggards() || self.close_round() || self.is_at_barrier() {
            return true;
        }
        self.gossip.pending.clear();
        let patience = self.config.windows.round_timeout.unwrap_or(self.config.compute_timeout);
        let overdue = *self.gossip.barrier_at.get_or_insert(self.now + patience) <= self.now;
        let quiet = self.windows.leases.is_empty() && self.gossip.mixes.is_empty();
        if quiet || overdue || self.must_wind_down() {
            self.gossip.barrier_at = None;
            for lease in Vec::from_iter(self.windows.leases.keys().copied()) {
                match overdue {
                    true => self.drop_lease(lease, &Dropped::TooLate),
                    false => _ = self.end_lease(lease, Fate::Dropped),
                }
            }
            self.members.ids(|_| true).into_iter().for_each(|worker| self.cancel_mixes_of(worker));
            // A late worker too, as its model has windows that no other has.
            for worker in self.members.ids(Member::is_current) {
                let lease = Lease::new(self.next_round(), 0..0);
                self.grant(worker, None, lease);
            }
        }
        true
    }
}
