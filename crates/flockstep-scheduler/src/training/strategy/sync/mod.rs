//! One synchronous step as the scheduler sees it, in order.
//!
//! 1. `start` leases the step's micro-batches out, as subtrees of one fixed tree. Spares may be
//!    audited meanwhile.
//! 2. `computed` takes each subtree's loss and counts. The workers add the gradients up themselves,
//!    in the form that `exchange` picks.
//! 3. `review` makes another attempt if a worker is lost, late or new.
//! 4. `commit` runs once every follower holds the sum. The commit is sent with the next lease.
//! 5. If the optimizer is shared out, that leaves the head open, and the next attempt is a `spread`.
//!
//! The worker's side is `strategy/sync/mod.rs` in `flockstep-device`.

mod exchange;
mod form;
mod group;
mod habit;
mod leases;
mod orders;
mod plan;
mod spread;
mod stragglers;
mod switch;
mod totals;

use std::time::Duration;

use exchange::Exchange;
use flockstep_core::config::Compression;
use flockstep_core::message::control::Commit;
use flockstep_core::message::group::News;
use flockstep_core::tree::Node;
use flockstep_core::{Event, Tally, WorkerId};
use leases::Leases;
use spread::Spreading;
use stragglers::Stragglers;

use super::{Attempt, Phase, Run, Strategy};
use crate::cluster::OrderId;
use crate::training::replica::Member;
use crate::training::transfers;

#[derive(Debug, Default)]
pub(super) struct Synchronous {
    leases: Leases,
    stragglers: Stragglers,
    exchange: Exchange,
    spreading: Spreading,
    /// The number of workers that were left without a lease, as the user was last told.
    spares: u32,
}

impl Strategy for Synchronous {
    fn start(&mut self, run: &mut Run) -> Option<Phase> {
        if run.history.head().is_open {
            return Some(Phase::Training(self.spreading.attempt(run, run.now())));
        }
        self.note_spares(run);
        if run.history.switch_is_next() {
            switch::commit(run);
            self.stragglers = Stragglers::default();
            return Some(Phase::Boundary);
        }
        run.waiting_for = None;
        if !run.history.trains_next() {
            run.send_commits();
            run.cluster.emit(Event::StepLeftOut { step: run.history.step() + 1 });
            let commit = commit_step(run, None);
            run.publish(commit, run.now(), |_| false);
            return Some(Phase::Boundary);
        }
        let model = run.history.model();
        let leaves = model.batching.leaves(run.history.position());
        self.leases.start_step(leaves, model.outline.train.has_lanes);
        self.stragglers.start_step();
        self.exchange.start_step(run);
        run.start_shift();
        Some(Phase::Training(self.attempt(run, None)))
    }

    fn computed(
        &mut self,
        run: &mut Run,
        attempt: &Attempt,
        worker: WorkerId,
        node: Node,
        tally: Tally,
        pace: Duration,
    ) -> bool {
        let now = run.now();
        let Some(lease) = self.leases.computed(worker, node, tally, now) else { return false };
        let member = &mut run.cluster.members[worker];
        (member.progress.applied, member.progress.pace) = (run.history.step(), Some(pace));
        member.late = false;
        self.exchange.computed(now);
        lease.outstanding() == 0 && self.stragglers.time_first_lease(attempt.started(), now)
    }

    fn review(&mut self, run: &mut Run, attempt: &mut Attempt) -> Option<Phase> {
        if run.history.head().is_open && run.is_covered_by(Member::has_state) {
            let joined = transfers::follow_those_on_head(&mut run.cluster, run.history.head());
            if self.spreading.finds_late(run) || joined || attempt.retry_is_due(run.now()) {
                *attempt = self.spreading.attempt(run, attempt.started());
            }
            return None;
        }
        let must_stop = run.must_wind_down() || run.lacks_workers() || run.history.end().is_some();
        if must_stop || run.audits.has_suspicion() {
            self.exchange.give_up(run);
            return Some(Phase::Boundary);
        }
        self.stragglers.take_over(run, attempt, &mut self.leases);
        let joined = transfers::follow_those_on_head(&mut run.cluster, run.history.head())
            | transfers::start(run);
        if joined || attempt.retry_is_due(run.now()) || self.exchange.has_broken(run, &self.leases)
        {
            *attempt = self.attempt(run, Some(attempt));
        }
        None
    }

    fn commit(&mut self, run: &mut Run, attempt: &Attempt) -> Phase {
        if run.history.head().is_open {
            self.spreading.commit(run, attempt);
            return Phase::Boundary;
        }
        self.leases.time_reduction(&run.cluster, attempt.started());
        let tally = match totals::of_step(run, &mut self.leases) {
            Ok(tally) => tally,
            Err(cause) => return Phase::Ended(run.fail(cause)),
        };
        let mut commit = commit_step(run, tally);
        commit.attempt = Some(attempt.round());
        run.publish(commit, attempt.started(), |worker| self.leases.has_work(worker));
        self.stragglers.time_step(run.now() - attempt.started());
        self.exchange.committed(run.now(), attempt.started());
        Phase::Boundary
    }

    fn published(&mut self, run: &mut Run, worker: WorkerId, notes: String) {
        self.spreading.published(run, worker, notes);
    }

    fn group_news(&mut self, run: &mut Run, from: OrderId, news: News) -> bool {
        self.exchange.hear(run, from, news)
    }

    fn set_aside(&mut self, run: &mut Run, worker: WorkerId) {
        self.exchange.lose(run, worker);
    }

    fn computing(&self) -> Vec<WorkerId> {
        self.leases.unfinished().map(|(worker, _)| worker).collect()
    }

    fn attempt_deadline(&self, run: &Run) -> Option<Duration> {
        if run.history.head().is_open {
            self.spreading.review_at
        } else {
            self.stragglers.review_at()
        }
    }

    fn total_steps(&self, run: &Run) -> u64 {
        run.history.steps_by_data()
    }

    fn has_equal_replicas(&self) -> bool {
        true
    }

    fn can_switch_workload(&self) -> bool {
        true
    }
}

/// Makes the next step part of the history. With no `tally` it changes nothing.
fn commit_step(run: &mut Run, tally: Option<Tally>) -> Commit {
    let (at, batching) = (run.history.position(), run.history.model().batching);
    let samples = if run.history.trains_next() { batching.samples(at) } else { 0 };
    let measure = tally.as_ref().map(|it| it.outcome.measure.clone()).unwrap_or_default();
    let mut head = run.next_head(batching.after(at), measure.mean_loss());
    head.reproducible &= run.config().compression == Compression::None
        && !run.checks.is_mixed()
        && !run.audits.found_impurity()
        && tally.as_ref().is_none_or(|tally| tally.outcome.reproducible);
    head.is_open = run.config().is_sharded() && tally.is_some();
    head.lead = run.evaluations.lead(&run.history);
    let mut commit = Commit::new(head);
    (commit.tally, commit.evaluation) = (tally, run.evaluations.for_workload(&run.history));
    run.commit(head, |_| false);
    run.announce_commit(at.epoch, samples, &measure);
    commit
}

impl Synchronous {
    /// Leases out what nobody has, and orders the step under a new round. Workers keep their leases
    /// from an `earlier` attempt, so they compute nothing twice.
    fn attempt(&mut self, run: &mut Run, earlier: Option<&Attempt>) -> Attempt {
        let started = earlier.map_or(run.now(), Attempt::started);
        let (able, auditing) = (run.cluster.members.able(), run.audits.on_shift());
        let free =
            Vec::from_iter(able.iter().copied().filter(|it| auditing.binary_search(it).is_err()));
        self.leases.fill_gaps(&run.cluster, if free.is_empty() { &able } else { &free });
        let attempt = self.exchange.attempt(run, &self.leases, &able, started, earlier.is_none());
        self.stragglers.watch(run, &attempt, &self.leases);
        attempt
    }

    fn note_spares(&mut self, run: &mut Run) {
        let micro_batches = run.config().micro_batches;
        let spares = run.cluster.members.current_count().saturating_sub(run.config().leaves());
        if std::mem::replace(&mut self.spares, spares) < spares {
            run.cluster.emit(Event::SpareWorkers { spares, micro_batches });
        }
    }
}
