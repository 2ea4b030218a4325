//! Closing a round: which reports make the next merge, and its commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use flockstep_core::config::Mode;
use flockstep_core::message::control::{Commit, Order};
use flockstep_core::tree::Leaves;
use flockstep_core::window::{Contribution, MergePlan};
use flockstep_core::workload::Measure;
use flockstep_core::{Event, Round};

use super::commit::{mean_loss, means};
use super::step::Attempt;
use super::windows::Fate;
use super::{Machine, Phase};

impl Machine {
    /// The leases of the next merge: each worker's first that is reported, in the order of arrival.
    /// In `async`, and in `gossip` between barriers, only the very first.
    fn next_merge(&self) -> Vec<Round> {
        let mut workers = BTreeSet::new();
        let reported = self.windows.reported.iter().copied();
        let firsts = reported.filter(|lease| workers.insert(self.windows.leases[lease].worker));
        let in_rounds =
            matches!(self.config.mode, Mode::Local | Mode::Diloco) || self.is_at_barrier();
        firsts.take(if in_rounds { usize::MAX } else { 1 }).collect()
    }

    /// Starts a merge if a quorum has reported or the deadline has passed, and says whether it did.
    pub(super) fn close_round(&mut self) -> bool {
        let reported = self.next_merge().len();
        let leased = BTreeSet::from_iter(self.windows.leases.values().map(|tenure| tenure.worker));
        let quorum = match self.config.mode {
            Mode::Local | Mode::Diloco => {
                self.config.windows.quorum.map_or(usize::MAX, |q| q as usize)
            }
            _ if self.is_at_barrier() => usize::MAX,
            _ => 1,
        };
        let overdue = self.windows.deadline.is_some_and(|deadline| deadline <= self.now);
        let closes = reported > 0 && (reported >= quorum.min(leased.len()) || overdue);
        if closes {
            self.launch_merge();
        }
        closes
    }

    /// Looks at the merge after any change. One that cannot succeed opens its round again, as that
    /// may have lost its quorum. Joiners wait for the boundary, so that nothing is sent twice.
    pub(super) fn review_merge(&mut self) {
        let Phase::Stepping(attempt) = &self.phase else { return };
        let failed = attempt.replan_at.is_some_and(|at| at <= self.now);
        let halted = self.must_wind_down() || self.current_count() < self.config.min_workers;
        // A barrier is on the way to a stop, or to a join.
        if failed || (halted && !self.is_at_barrier()) {
            self.enter(Phase::Boundary);
        } else if self.config.windows.overlap || self.config.mode == Mode::Async {
            // Any other window would be too late once this merge is committed.
            self.lease_windows();
        }
    }

    fn launch_merge(&mut self) {
        let gossip = self.config.mode == Mode::Gossip;
        let mut attempt =
            Attempt::new(self.next_round(), Leaves { micro_batches: 0, chain: 1 }, self.now);
        attempt.merging = self.next_merge().into_iter().map(|lease| self.receipt(lease)).collect();
        // A window in `gossip` stays with its worker, so its commit only records it.
        let counts = |by: &&Contribution| by.weight > 0 && !(gossip && by.window.is_some());
        let contributions = attempt.merging.iter().filter(counts);
        let contributions =
            Vec::from_iter(contributions.map(|by| (self.members[by.worker].peer, by.clone())));
        if contributions.is_empty() {
            return self.commit_merge(attempt, false);
        }
        let followers = self.members.iter().filter(|member| member.follows());
        let members = followers.map(|member| member.peer).collect();
        let plan = Arc::new(MergePlan::new(contributions, members));
        attempt.unreduced = plan.members.iter().map(|peer| peer.id).collect();
        for peer in plan.members.iter() {
            self.send(peer.id, attempt.round, Order::Merge(Arc::clone(&plan)));
        }
        metrics::counter!("flockstep_scheduler_attempts_total").increment(1);
        self.phase = Phase::Stepping(attempt);
    }

    fn receipt(&self, lease: Round) -> Contribution {
        let tenure = &self.windows.leases[&lease];
        let report = tenure.report.clone().unwrap_or_default();
        let weight = if tenure.window.is_some() { report.measure.count } else { 1 };
        let mut receipt = Contribution::new(tenure.worker, lease, tenure.window, weight);
        (receipt.age, receipt.norm) = (self.head.step - report.base, report.norm);
        let loss = report.measure.loss;
        receipt.metrics = means(&report.measure.with_metric("loss", loss));
        let quality = report.validation_loss.filter(|loss| loss.is_finite());
        receipt.metrics.extend(quality.map(|loss| (Contribution::VALIDATION_LOSS.into(), loss)));
        receipt
    }

    /// Commits the merge of `attempt`. Every follower holds its delta, if it `has_delta`.
    pub(super) fn commit_merge(&mut self, attempt: Attempt, has_delta: bool) {
        self.send_commits();
        let (receipts, base) = (attempt.merging, self.head);
        let (mut ledger, mut measure, mut samples) = (base.windows, Measure::default(), 0);
        for receipt in &receipts {
            let report =
                self.end_lease(receipt.lease, Fate::Merged).and_then(|tenure| tenure.report);
            let report = report.unwrap_or_default();
            measure.add(&report.measure);
            samples += report.samples;
            receipt.window.into_iter().for_each(|window| ledger.insert(window));
        }
        let first_open =
            ledger.open().next().unwrap_or(0).saturating_mul(self.config.windows.steps.into());
        let (_, position, _) =
            self.model().batching.locate(first_open.min(self.total_micro_batches()));
        let loss = mean_loss(&measure);
        self.set_head(base.merged(attempt.round, ledger, position, loss));

        let (step, epoch, workers) = (self.head.step, base.position.epoch, self.current_count());
        let (count, metrics) = (measure.count, means(&measure));
        let merged = BTreeSet::from_iter(receipts.iter().map(|receipt| receipt.worker));
        let leases = receipts.iter().map(|receipt| receipt.lease).collect();
        self.note_gossip(&receipts);
        let total_steps = self.total_steps();
        self.emit(Event::Merged {
            step,
            head: self.head.chain,
            base: base.chain,
            receipts,
            total_steps,
        });
        self.emit(Event::StepCommitted { step, epoch, loss, count, samples, workers, metrics });
        self.windows.aggregations += u64::from(has_delta);

        let mut commit = Commit::new(self.head);
        (commit.attempt, commit.leases) = (has_delta.then_some(attempt.round), leases);
        // An evaluation that waits for a barrier is still owed after the commits on the way.
        let owed = self.at_head.evaluation_due && self.at_head.evaluation.is_none();
        self.publish(commit, attempt.started, |worker| merged.contains(&worker));
        self.at_head.evaluation_due |= owed;
        self.drop_old_leases();
        self.windows.deadline = None;
        self.open_round();
    }
}
