//! The parts that every phase and every strategy works with, and what takes two of them at once.

use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::control::{Commit, Ending, Order};
use flockstep_core::patch::Patch;
use flockstep_core::workload::{Measure, Remarks};
use flockstep_core::{Config, Event, Head, Position, WorkerId};

use super::audits::Audits;
use super::checks::Checks;
use super::evaluation::Evaluation;
use super::history::History;
use super::replica::{Cluster, Member};
use super::rewind::SettingAside;
use super::saves::Saves;
use super::shares::Plan;
use super::shutdown::{Dismissal, Shutdown};
use super::transfers;
use super::verdicts::{self, Evaluations};
use crate::io::Start;

#[derive(Debug)]
pub(super) struct Run {
    pub(super) cluster: Cluster,
    pub(super) history: History,
    pub(super) checks: Checks,
    pub(super) audits: Audits,
    pub(super) evaluations: Evaluations,
    pub(super) saves: Saves,
    pub(super) shutdown: Shutdown,
    pub(super) plan: Plan,
    pub(super) setting_aside: Option<SettingAside>,
    /// Whether all replicas hold the same whole state, so that each can supply a part of it.
    pub(super) equal_replicas: bool,
    /// What the run last said that it waits for, until it trains again.
    pub(super) waiting_for: Option<String>,
    /// The latest step whose logs are in the journal. Every worker sends the same.
    logged: u64,
}

impl Run {
    pub(super) fn new(config: &Config, start: Start, equal_replicas: bool, now: Duration) -> Self {
        let mut run = Self {
            cluster: Cluster::new(config, &start, now),
            checks: Checks::default(),
            audits: Audits::default(),
            setting_aside: None,
            evaluations: Evaluations::default(),
            saves: Saves::new(config, &start),
            history: History::new(config, start.patches, start.committed),
            shutdown: Shutdown::default(),
            plan: Plan::default(),
            equal_replicas,
            waiting_for: None,
            logged: 0,
        };
        if run.history.patches().go_back() {
            run.set_checkpoints_aside(None);
        }
        run
    }

    pub(super) fn now(&self) -> Duration {
        self.cluster.now()
    }

    pub(super) fn config(&self) -> &Config {
        self.history.config()
    }

    /// Whether the run, or every worker that holds some part of its state, has been asked to stop.
    pub(super) fn must_wind_down(&self) -> bool {
        let mut current = self.cluster.members.iter().filter(|member| member.is_current());
        self.shutdown.is_draining()
            || current.all(|member| member.leaving)
            || !self.is_covered_by(|member| member.has_state() && !member.leaving)
    }

    pub(super) fn lacks_workers(&self) -> bool {
        self.cluster.members.current_count() < self.config().min_workers
            || self.plan.shortage.is_some()
    }

    /// Says why the run stands still, unless that was the last thing said.
    pub(super) fn wait_for(&mut self, reason: String) {
        if self.waiting_for.replace(reason.clone()).as_ref() != Some(&reason) {
            self.cluster.emit(Event::Waiting { reason });
        }
    }

    pub(super) fn wait_for_workers(&mut self) {
        let (have, need) = (self.cluster.members.current_count(), self.config().min_workers);
        let usual = || format!("workers: {have} of {need} are ready (--min-workers)");
        self.wait_for(self.plan.shortage.clone().unwrap_or_else(usual));
    }

    /// Makes `head` the run's history, though this scheduler did not commit it.
    pub(super) fn adopt(&mut self, head: Head) {
        self.history.move_to(head);
        self.cluster.set_step(head.step);
        // Its holders may have yet to apply it.
        self.logged = head.step.saturating_sub(1);
        self.plan = Plan::default();
        let now = self.now();
        self.saves.adopt(&self.history, now);
        self.checks.adopt(now);
        self.audits.adopt(&self.history, now);
        self.evaluations.adopt(&self.history, self.saves.latest().unwrap_or(0), now);
    }

    /// Makes `patch` durable, and then tells the workers.
    pub(super) fn record(&mut self, patch: Patch) {
        self.history.add_patch(patch.clone());
        self.cluster.emit(Event::Patched { patch });
        self.cluster.order_all(&Order::Patches(self.history.patches().clone()));
    }

    /// The head after one more step, which has the mean `loss` and ends at `position`.
    pub(super) fn next_head(&mut self, position: Position, loss: Option<f64>) -> Head {
        let round = self.cluster.next_round();
        let mut head = self.history.head().next(round.term, position, loss);
        (head.attempt, head.trust) = (round.attempt, self.audits.trust(&self.history));
        head
    }

    /// Makes `head` the next commit. A new step wipes out the count of failures, except for those
    /// in micro-batches that the run has `yet_to_train`.
    pub(super) fn commit(&mut self, head: Head, yet_to_train: impl Fn(u64) -> bool) {
        if self.history.move_to(head) {
            self.shutdown.forget_failures(yet_to_train);
        }
        self.cluster.set_step(head.step);
    }

    /// Tells the user of the new head, which trained on `samples` of `epoch` with these sums.
    pub(super) fn announce_commit(&mut self, epoch: u64, samples: u64, measure: &Measure) {
        let (step, workers) = (self.history.step(), self.cluster.members.current_count());
        let (loss, count, metrics) = (measure.mean_loss(), measure.count, measure.mean_metrics());
        self.cluster.emit(Event::StepCommitted {
            step,
            epoch,
            loss,
            count,
            samples,
            workers,
            metrics,
        });
    }

    /// Takes what a workload says at `step`, and says whether the run must end there.
    pub(super) fn take_remarks(&mut self, step: u64, remarks: Remarks) -> bool {
        let Remarks { logs, evaluation, stop, .. } = remarks;
        let is_head = step == self.history.step();
        let is_new = (self.logged + 1..=self.history.step()).contains(&step);
        if is_new && !logs.is_empty() {
            self.logged = step;
            self.cluster.emit(Event::StepLogged { step, values: logs });
        }
        if is_new && !evaluation.is_empty() {
            self.logged = step;
            self.cluster.emit(Event::Evaluated { step, metrics: evaluation.clone() });
            if is_head {
                self.evaluations.take_from_workload(evaluation, &self.history);
            }
        }
        stop.filter(|_| is_head).map(|reason| self.history.end_here(reason)).is_some()
    }

    /// Why the run ends at its head, before its length.
    pub(super) fn early_end(&self) -> Option<String> {
        let wanted = self.history.end().map(str::to_owned);
        wanted.or_else(|| self.evaluations.out_of_patience(&self.history))
    }

    /// Gives the followers the `commit` of the head, whose step was `started` then, and notes what
    /// is due after it.
    pub(super) fn publish(
        &mut self,
        commit: Commit,
        started: Duration,
        contributed: impl Fn(WorkerId) -> bool,
    ) {
        let commit = Arc::new(commit);
        for member in self.cluster.members.iter_mut().filter(|member| member.follows()) {
            member.unsent_commit = Some(Arc::clone(&commit));
            let leased = contributed(member.id());
            member.updates += u64::from(leased);
            member.steps_unleased =
                if leased { 0 } else { member.steps_unleased.saturating_add(1) };
        }
        self.cluster.record_time("step", started);
        self.checks.after_commit(&self.history, self.cluster.now());
        self.audits.after_commit(&self.history, self.cluster.now());
        self.evaluations.after_commit(&self.history, self.cluster.now());
        self.saves.after_commit(&self.history, &self.cluster);
    }

    /// Sends the commits that no order has carried.
    pub(super) fn send_commits(&mut self) {
        self.cluster.send_heartbeats(|member| member.unsent_commit.is_some());
    }

    /// Stops relying on a worker's compute thread until it reports idle.
    pub(super) fn mark_late(&mut self, worker: WorkerId) {
        self.cluster.members[worker].set_late();
        transfers::abort_from(&mut self.cluster, worker);
        self.saves.relieve_late(&mut self.cluster, worker);
    }

    pub(super) fn start_save(&mut self, required: bool) {
        let writers = self.holders(Member::is_current).unwrap_or_else(|| {
            let has_units = !self.history.model().outline.units.is_empty();
            self.saves.writers(&self.cluster, self.equal_replicas, has_units)
        });
        // Where replicas differ, a check has covered only the part of the state that they share.
        let digest = self.checks.digest().filter(|_| self.equal_replicas);
        let metrics = self.evaluations.metrics();
        self.saves.start(&mut self.cluster, &self.history, writers, digest, metrics, required);
    }

    pub(super) fn review_save(&mut self, evaluating: bool) {
        let writers_differ = self.saves.review(&mut self.cluster, &self.history, evaluating);
        if writers_differ {
            self.checks.doubt();
        }
    }

    /// Keeps the workers busy with `evaluation`, and says whether it is over.
    pub(super) fn review_evaluation(&mut self, evaluation: &mut Evaluation) -> bool {
        evaluation.refusal().inspect(|cause| self.shutdown.refuse(cause));
        if self.must_wind_down() {
            return true;
        }
        if !evaluation.is_complete() {
            // The deadline is for the oldest block in hand, so it is set again after any change.
            loop {
                let (idle, late) = evaluation.plan(&self.cluster);
                late.into_iter().for_each(|worker| self.mark_late(worker));
                idle.iter().for_each(|&worker| _ = evaluation.assign(&mut self.cluster, worker));
                if idle.is_empty() {
                    return false;
                }
            }
        }
        let all = evaluation.metrics(&self.history);
        let (step, metrics) = (self.history.step(), verdicts::finite(&all));
        if !all.is_empty() {
            self.cluster.emit(Event::Evaluated { step, metrics: all.clone() });
            self.cluster.record_time("evaluate", evaluation.started);
        }
        if let Err(cause) = self.evaluations.conclude(all, &self.history, self.now()) {
            self.shutdown.refuse(&cause);
        }
        self.saves.note_evaluation(&self.history, metrics);
        true
    }

    /// Ends a run that has drained.
    pub(super) fn stop(&mut self) -> Dismissal {
        if let Some(cause) = self.shutdown.take_failure() {
            return self.fail(cause);
        }
        let checkpoint = self.saves.resumable();
        let step = self.history.step().max(checkpoint.unwrap_or(0));
        self.end(Event::RunStopped { step, checkpoint }, Ending::Drained)
    }

    /// Ends the run for `cause`, or for the earlier one that it was draining for.
    pub(super) fn fail(&mut self, cause: String) -> Dismissal {
        let cause = self.shutdown.take_failure().unwrap_or(cause);
        let ending = Ending::Failed(format!("the run failed: {cause}"));
        self.end(Event::RunFailed { cause }, ending)
    }

    pub(super) fn end(&mut self, event: Event, ending: Ending) -> Dismissal {
        self.saves.abort(&mut self.cluster, "the run has ended".into());
        self.cluster.emit(event);
        self.cluster.order_all(&Order::Dismiss(ending.clone()));
        Dismissal::new(ending, self.now())
    }
}
