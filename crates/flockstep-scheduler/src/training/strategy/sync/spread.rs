//! [Closes an open head](flockstep_core::message::spread).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::control::{Commit, Order};
use flockstep_core::message::spread::{Handover, Spread};
use flockstep_core::tree::Node;
use flockstep_core::{Head, WorkerId};

use super::{Attempt, Run, orders};
use crate::training::replica::Member;

/// A worker is late once it has taken so many times as long as the last spread did.
const PATIENCE: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Spreading {
    handovers: Vec<Handover>,
    /// Those that have something to send, each with its notes once it has.
    senders: BTreeMap<WorkerId, Option<String>>,
    usual: Duration,
    /// When to look for late ones.
    pub(super) review_at: Option<Duration>,
}

impl Spreading {
    /// Orders an attempt at the spread that was `started` then.
    pub(super) fn attempt(&mut self, run: &mut Run, started: Duration) -> Attempt {
        let followers = Vec::from_iter(run.cluster.members.followers());
        let has_all = |it: &Member| !it.follows() || it.held.len() == run.units().len();
        let is_needed = !run.cluster.members.iter().all(has_all);
        let mut sources = run.divide_units(|member| is_needed && member.has_state());
        let leaf = |(start, &worker)| (Node { start, end: start + 1 }, worker);
        let cover = Vec::from_iter((0..).zip(sources.keys()).map(leaf));
        let owners = Vec::from_iter(sources.keys().copied());
        let mut reductions = match is_needed {
            true => {
                BTreeMap::from_iter(orders::reductions(run, cover, owners.len() as u32, &owners))
            }
            false => BTreeMap::new(),
        };

        self.handovers = run.handovers();
        let givers = self.handovers.iter().map(|handover| handover.from.id);
        self.senders = owners.into_iter().chain(givers).map(|worker| (worker, None)).collect();
        let patience = (PATIENCE * self.usual).max(run.config().heartbeat_timeout / 4);
        self.review_at = Some(run.now() + patience);
        let round = run.cluster.next_round();
        for &peer in &followers {
            let own = self.handovers.iter().filter(|it| it.from == peer || it.to == peer);
            let spread = Spread {
                reduction: reductions.remove(&peer.id),
                published: sources.remove(&peer.id).unwrap_or_default(),
                handovers: own.cloned().collect(),
            };
            run.cluster.send(peer.id, round, Order::Spread(spread));
        }
        Attempt::new(round, started, &followers)
    }

    pub(super) fn published(&mut self, run: &mut Run, worker: WorkerId, notes: String) {
        self.senders.entry(worker).and_modify(|own| *own = Some(notes));
        let member = &mut run.cluster.members[worker];
        (member.progress.applied, member.late) = (run.history.step(), false);
    }

    pub(super) fn awaited(&self) -> Vec<WorkerId> {
        self.senders.iter().filter(|(_, notes)| notes.is_none()).map(|(&id, _)| id).collect()
    }

    /// Says whether it has found a sender late, so that other holders should take its place.
    pub(super) fn finds_late(&mut self, run: &mut Run) -> bool {
        if self.review_at.take_if(|at| *at <= run.now()).is_none() {
            return false;
        }
        let mut late = self.awaited();
        late.retain(|&worker| run.cluster.members.get(worker).is_some_and(|it| !it.late));
        late.iter().for_each(|&worker| run.mark_late(worker));
        !late.is_empty()
    }

    pub(super) fn commit(&mut self, run: &mut Run, attempt: &Attempt) {
        let mut head: Head = run.history.head();
        head.is_open = false;
        run.commit(head, |_| false);
        let mut commit = Commit::new(head);
        let notes = std::mem::take(&mut self.senders).into_values().flatten().collect();
        (commit.attempt, commit.settles) = (Some(attempt.round()), Some(notes));
        let commit = Arc::new(commit);
        for member in run.cluster.members.iter_mut().filter(|member| member.follows()) {
            member.unsent_commit = Some(Arc::clone(&commit));
        }
        for Handover { to, units, .. } in self.handovers.drain(..) {
            run.cluster.members[to.id].held.extend(units);
        }
        (self.usual, self.review_at) = (run.now() - attempt.started(), None);
        run.cluster.record_time("spread", attempt.started());
    }
}
