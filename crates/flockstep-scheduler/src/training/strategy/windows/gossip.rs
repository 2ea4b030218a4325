//! `gossip`: who averages with whom, and the barrier at which all do.
//!
//! A worker that has finished a window starts a *mix*: it averages its model with those of peers
//! that the seed picks. They do so between two of their own micro-batches, so nobody waits for
//! another's window. Each worker is in one mix at a time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::control::Order;
use flockstep_core::window::{Contribution, Dropped, Lease};
use flockstep_core::{Event, Round, WorkerId, derive_seed};

use super::leases::Leases;
use crate::cluster::OrderId;
use crate::training::replica::Member;
use crate::training::run::Run;

#[derive(Debug, Default)]
pub(super) struct Gossip {
    /// Whether no worker has trained since the run's model was made their average.
    averaged: bool,
    /// The workers that are to start a mix, each with the window that it has finished.
    pending: VecDeque<(WorkerId, u64)>,
    mixes: BTreeMap<Round, Mix>,
    mixes_started: u64,
    /// When a barrier stops waiting for the windows in progress.
    barrier_at: Option<Duration>,
}

#[derive(Debug)]
struct Mix {
    starter: WorkerId,
    awaited: BTreeSet<WorkerId>,
    deadline: Duration,
}

fn deadline_from_now(run: &Run) -> Duration {
    run.now() + run.config().windows.round_timeout.unwrap_or(run.config().compute_timeout)
}

impl Gossip {
    /// Whether `worker` must finish a mix before its next window.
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

    pub(super) fn mixes_started(&self) -> u64 {
        self.mixes_started
    }

    pub(super) fn set_averaged(&mut self, averaged: bool) {
        self.averaged = averaged;
    }

    /// Takes the `receipts` of a commit, which are either of windows or of a barrier.
    pub(super) fn committed(
        &mut self,
        run: &mut Run,
        leases: &mut Leases,
        receipts: &[Contribution],
    ) {
        self.pending.extend(receipts.iter().filter_map(|by| Some((by.worker, by.window?))));
        self.averaged = receipts.iter().all(|by| by.window.is_none());
        if self.averaged {
            // These workers have missed the barrier.
            for (lease, worker) in leases.all() {
                run.mark_late(worker);
                leases.discard(run, lease, &Dropped::TooLate);
            }
        }
    }

    /// Gives up the mixes that are overdue, and starts those whose workers are free.
    pub(super) fn start_mixes(&mut self, run: &mut Run) {
        let overdue = self.mixes.values().filter(|mix| mix.deadline <= run.now());
        for worker in Vec::from_iter(overdue.flat_map(|mix| mix.awaited.iter().copied())) {
            // Nobody knows which of them holds the others up. Those that are well go on at once.
            self.cancel_mixes_of(run, worker);
        }
        let mut busy =
            BTreeSet::from_iter(self.mixes.values().flat_map(|mix| &mix.awaited).copied());
        for (starter, window) in std::mem::take(&mut self.pending) {
            let mut workers = run.cluster.members.ids(|it| it.is_prompt() && it.id() != starter);
            let seed = run.config().seed;
            workers
                .sort_by_cached_key(|peer| derive_seed(seed, "gossip", &[window, peer.0.into()]));
            workers.truncate(run.config().windows.fanout as usize);
            workers.insert(0, starter);
            let free = workers.iter().all(|worker| !busy.contains(worker));
            // One that must wait keeps its peers from later ones, so that it gets its turn.
            busy.extend(&workers);
            if !free {
                self.pending.push_back((starter, window));
            } else if workers.len() > 1 {
                self.start_mix(run, window, workers);
            }
        }
    }

    fn start_mix(&mut self, run: &mut Run, window: u64, workers: Vec<WorkerId>) {
        let (deadline, cluster) = (deadline_from_now(run), &mut run.cluster);
        let round = cluster.next_round();
        let group: Arc<[_]> = workers.iter().map(|&worker| cluster.members[worker].peer).collect();
        for &worker in &workers {
            cluster.send(worker, round, Order::Mix { group: Arc::clone(&group) });
        }
        let mix = Mix { starter: workers[0], awaited: workers.iter().copied().collect(), deadline };
        self.mixes.insert(round, mix);
        self.mixes_started += 1;
        cluster.emit(Event::Gossiped { window, workers });
    }

    /// Takes a worker's word that its mix is over, and says whether that was awaited.
    pub(super) fn mixed(&mut self, from: OrderId) -> bool {
        let Some(mix) = self.mixes.get_mut(&from.round) else { return false };
        let was_awaited = mix.awaited.remove(&from.worker);
        self.mixes.retain(|_, mix| !mix.awaited.is_empty());
        was_awaited
    }

    pub(super) fn cancel_mixes_of(&mut self, run: &mut Run, worker: WorkerId) {
        self.pending.retain(|next| next.0 != worker);
        let involved = self.mixes.extract_if(.., |_, mix| mix.awaited.contains(&worker));
        for worker in involved.flat_map(|(_, mix)| mix.awaited) {
            run.cluster.order(worker, Order::Unmix);
        }
    }

    /// Whether a barrier is under way, or must be made because one model is `wanted`.
    pub(super) fn needs_barrier(&mut self, wanted: bool, leases: &Leases) -> bool {
        let needed = (wanted && !self.averaged) || leases.are_for_barrier();
        if !needed {
            self.barrier_at = None;
        }
        needed
    }

    /// Asks every worker for its model, once the windows and mixes in progress are over. They are
    /// given up if they take too long or the run is to stop, and it says whether any were.
    pub(super) fn start_barrier(&mut self, run: &mut Run, leases: &mut Leases) -> bool {
        if leases.are_for_barrier() {
            return false;
        }
        self.pending.clear();
        let overdue = *self.barrier_at.get_or_insert(deadline_from_now(run)) <= run.now();
        let quiet = leases.is_empty() && self.mixes.is_empty();
        if !(quiet || overdue || run.must_wind_down()) {
            return false;
        }
        self.barrier_at = None;
        for (lease, _) in leases.all() {
            match overdue {
                true => leases.discard(run, lease, &Dropped::TooLate),
                false => leases.withdraw(lease),
            }
        }
        for worker in run.cluster.members.ids(|_| true) {
            self.cancel_mixes_of(run, worker);
        }
        // A late worker is asked too, as its model has windows that no other has.
        for worker in run.cluster.members.ids(Member::is_current) {
            leases.grant(worker, None, Lease::new(run.cluster.next_round(), 0..0), run.now());
        }
        !quiet
    }
}
