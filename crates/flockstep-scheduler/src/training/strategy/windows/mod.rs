//! Training in windows as the scheduler sees it, in order. Every mode but `sync` does this.
//!
//! 1. `start` leases each free worker a *window*: some micro-batches to train on by itself.
//! 2. `trained` takes a worker's report of its window, if the `gate` admits it.
//! 3. `close_round` orders a merge, once enough workers have reported or the round's time is up.
//! 4. `commit` runs once every follower holds the merged change.
//!
//! In `gossip` a window stays in its worker's own model, and its commit only records it. Workers
//! average in small groups instead, and all of them at a *barrier* when one model is needed.

mod gate;
mod gossip;
mod leases;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::Mode;
use flockstep_core::message::admin::Status;
use flockstep_core::message::control::{Commit, Order};
use flockstep_core::window::{Contribution, Dropped, MergePlan, WindowReport};
use flockstep_core::workload::Measure;
use flockstep_core::{Event, Round, WorkerId};
use gossip::Gossip;
use leases::{Leases, total_micro_batches};

use super::{Attempt, Phase, Run, Strategy};
use crate::cluster::OrderId;
use crate::training::replica::Member;

#[derive(Debug, Default)]
pub(super) struct Windows {
    leases: Leases,
    gossip: Gossip,
    /// What the attempt in flight merges.
    merging: Vec<Contribution>,
    /// The number of merges that have changed the model.
    merges: u64,
}

impl Strategy for Windows {
    fn start(&mut self, run: &mut Run) -> Option<Phase> {
        run.waiting_for = None;
        self.gossip.start_mixes(run);
        self.lease_windows(run);
        self.close_round(run)
    }

    fn trained(&mut self, run: &mut Run, from: OrderId, report: WindowReport) -> bool {
        self.leases.take_report(run, from, report)
    }

    /// A merge that cannot succeed opens its round again, as that may have lost its quorum. Joiners
    /// wait for the boundary, so that nothing is sent twice.
    fn review(&mut self, run: &mut Run, attempt: &mut Attempt) -> Option<Phase> {
        // A barrier is on the way to a stop or to a join, so it goes on.
        let halted =
            (run.must_wind_down() || run.lacks_workers()) && !self.leases.are_for_barrier();
        if halted || attempt.retry_is_due(run.now()) {
            return Some(Phase::Boundary);
        }
        // In any other case, a new window would be too late once this merge is committed.
        if run.config().windows.overlap || run.config().mode == Mode::Async {
            self.lease_windows(run);
        }
        None
    }

    fn commit(&mut self, run: &mut Run, attempt: &Attempt) -> Phase {
        run.cluster.record_time("reduce", attempt.started());
        self.merges += 1;
        self.commit_merge(run, attempt.round(), attempt.started(), true)
    }

    fn mixed(&mut self, from: OrderId) -> bool {
        self.gossip.mixed(from)
    }

    fn needs_barrier(&mut self, run: &Run, wanted: bool) -> bool {
        self.gossip.needs_barrier(run.config().mode == Mode::Gossip && wanted, &self.leases)
    }

    fn work_towards_barrier(&mut self, run: &mut Run) -> Option<Phase> {
        self.close_round(run).or_else(|| {
            let took_work_back = self.gossip.start_barrier(run, &mut self.leases);
            took_work_back.then_some(Phase::Boundary)
        })
    }

    /// An open round has a deadline for stuck workers. With none open, they lose their window and
    /// their exchange here, if another worker is idle.
    fn relieve_stuck_workers(&mut self, run: &mut Run) -> bool {
        let (members, timeout) = (&run.cluster.members, run.config().heartbeat_timeout);
        let has_help = members.iter().any(|member| member.is_prompt() && member.progress.idle);
        if self.leases.round_deadline().is_some() || !has_help {
            return false;
        }
        let is_stuck = |member: &Member| {
            member.is_stuck(timeout.max(4 * member.progress.pace.unwrap_or_default()), run.now())
        };
        let mut any = false;
        for worker in members.ids(is_stuck) {
            let lease = self.leases.first_of(worker);
            if lease.is_some() || self.gossip.awaits(worker) {
                lease
                    .into_iter()
                    .for_each(|lease| self.leases.discard(run, lease, &Dropped::TooLate));
                self.gossip.cancel_mixes_of(run, worker);
                run.cluster.members[worker].times_stuck += 1;
                run.mark_late(worker);
                any = true;
            }
        }
        any
    }

    fn send_leases(&mut self, run: &mut Run) {
        self.leases.send(&mut run.cluster);
    }

    fn set_aside(&mut self, run: &mut Run, worker: WorkerId) {
        self.leases.revoke(run, worker);
        self.gossip.cancel_mixes_of(run, worker);
    }

    fn forget(&mut self, worker: WorkerId) {
        self.leases.forget(worker);
    }

    fn adopted(&mut self, run: &Run) {
        // A checkpoint is made at a barrier.
        self.gossip.set_averaged(run.saves.latest().unwrap_or(0) == run.history.step());
    }

    fn training_at_boundary(&self) -> Option<Vec<WorkerId>> {
        (!self.leases.is_empty()).then(|| self.leases.training())
    }

    fn boundary_deadline(&self, now: Duration) -> Option<Duration> {
        let deadlines = self.leases.round_deadline().into_iter().chain(self.gossip.deadline());
        deadlines.filter(|&deadline| deadline > now).min()
    }

    fn total_steps(&self, run: &Run) -> u64 {
        let (config, head) = (run.config(), run.history.head());
        let total = total_micro_batches(run).div_ceil(config.windows.steps.into());
        let cursor = head.windows.cursor();
        let skipped = head.windows.open().take_while(|&window| window < total.min(cursor));
        let left = skipped.count() as u64 + total.saturating_sub(cursor);
        let together =
            if has_rounds(config.mode) { config.windows.quorum.unwrap_or(u32::MAX) } else { 1 };
        head.step
            .saturating_add(left.div_ceil(together.min(run.cluster.members.len()).max(1).into()))
    }

    fn has_equal_replicas(&self) -> bool {
        false
    }

    fn can_switch_workload(&self) -> bool {
        false
    }

    fn describe(&self, status: &mut Status) {
        status.aggregations = self.merges + self.gossip.mixes_started();
        status.dropped_updates = self.leases.dropped().clone();
    }
}

/// Whether a merge waits for several workers. If not, each window is committed by itself.
fn has_rounds(mode: Mode) -> bool {
    matches!(mode, Mode::Local | Mode::Diloco)
}

impl Windows {
    fn lease_windows(&mut self, run: &mut Run) {
        if self.leases.grant_windows(run, |worker| !self.gossip.holds_up(worker)) {
            self.gossip.set_averaged(false);
        }
    }

    /// Starts a merge if a quorum has reported or the round's deadline has passed.
    fn close_round(&mut self, run: &mut Run) -> Option<Phase> {
        let (mode, quorum) = (run.config().mode, run.config().windows.quorum);
        let mut reported = self.leases.first_reports();
        let quorum = if has_rounds(mode) || self.leases.are_for_barrier() {
            quorum.map_or(usize::MAX, |quorum| quorum as usize).min(self.leases.holders())
        } else {
            reported.truncate(1);
            1
        };
        let overdue = self.leases.round_deadline().is_some_and(|deadline| deadline <= run.now());
        if reported.is_empty() || (reported.len() < quorum && !overdue) {
            return None;
        }

        let (round, cluster, step) =
            (run.cluster.next_round(), &mut run.cluster, run.history.step());
        self.merging = reported.into_iter().map(|it| self.leases.contribution(it, step)).collect();
        let stays_with_its_worker = |by: &Contribution| mode == Mode::Gossip && by.window.is_some();
        let counted = self.merging.iter().filter(|by| by.weight > 0 && !stays_with_its_worker(by));
        let counted =
            Vec::from_iter(counted.map(|by| (cluster.members[by.worker].peer, by.clone())));
        if counted.is_empty() {
            return Some(self.commit_merge(run, round, run.now(), false));
        }
        let plan = Arc::new(MergePlan::new(counted, cluster.members.followers().collect()));
        for peer in plan.members.iter() {
            cluster.send(peer.id, round, Order::Merge(Arc::clone(&plan)));
        }
        Some(Phase::Training(Attempt::new(round, cluster.now(), &plan.members)))
    }

    /// Commits the merge of `round`. Every follower holds its change, if it `has_delta`.
    fn commit_merge(
        &mut self,
        run: &mut Run,
        round: Round,
        started: Duration,
        has_delta: bool,
    ) -> Phase {
        run.send_commits();
        let (receipts, base) = (std::mem::take(&mut self.merging), run.history.head());
        let (mut ledger, mut measure, mut samples) = (base.windows, Measure::default(), 0);
        for receipt in &receipts {
            let report = self.leases.merged(receipt.lease);
            measure.add(&report.measure);
            samples += report.samples;
            receipt.window.into_iter().for_each(|window| ledger.insert(window));
        }
        let steps = u64::from(run.config().windows.steps);
        let first_open = ledger.open().next().unwrap_or(0).saturating_mul(steps);
        let (_, position, _) =
            run.history.model().batching.locate(first_open.min(total_micro_batches(run)));
        let head = base.merged(round, ledger, position, measure.mean_loss());
        // Other windows are merged beside one that fails wherever it goes, so its failures count on.
        run.commit(head, |micro_batch| !ledger.contains(micro_batch / steps));

        let merged = BTreeSet::from_iter(receipts.iter().map(|receipt| receipt.worker));
        let mut commit = Commit::new(head);
        commit.attempt = has_delta.then_some(round);
        commit.leases = receipts.iter().map(|receipt| receipt.lease).collect();
        if run.config().mode == Mode::Gossip {
            self.gossip.committed(run, &mut self.leases, &receipts);
        }
        let (step, total_steps) = (head.step, self.total_steps(run));
        run.cluster.emit(Event::Merged {
            step,
            head: head.chain,
            base: base.chain,
            receipts,
            total_steps,
        });
        run.announce_commit(base.position.epoch, samples, &measure);

        // An evaluation that waits for a barrier is still due after the commits on the way.
        let evaluation_is_due = run.evaluations.is_due();
        run.publish(commit, started, |worker| merged.contains(&worker));
        if evaluation_is_due {
            run.evaluations.want();
        }
        self.leases.after_merge(run);
        Phase::Boundary
    }
}
