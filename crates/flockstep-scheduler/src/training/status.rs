//! The run as its user sees it: what `status` shows, and whom a stalled run waits for.
//! `status.rs` in `flockstep-cli` prints it.

use flockstep_core::message::admin::{MemberStatus, Status};
use flockstep_core::{Event, WorkerId};

use super::Machine;
use super::phase::Phase;

/// The most workers that a message names one by one.
const WORKERS_NAMED: usize = 8;

impl Machine {
    pub(super) fn status(&self) -> Status {
        let (run, head, mut status) = (&self.run, self.run.history.head(), Status::default());
        status.state = self.state();
        (status.term, status.step) = (run.cluster.term(), head.step);
        (status.epoch, status.loss) = (head.position.epoch, head.loss);
        status.total_steps = run.history.first_outline().map(|_| self.strategy.total_steps(run));
        status.checkpoint = run.saves.latest().filter(|&step| step > 0);
        (status.save, status.patches) = (run.saves.status(), run.history.patches().clone());
        for member in run.cluster.members.iter() {
            let mut row = MemberStatus::new(member.peer, member.rank);
            (row.step, row.queues) = (member.progress.applied, member.progress.queues);
            (row.last_seen, row.active) = (run.now() - member.heard, member.is_current());
            row.updates = member.updates;
            status.workers.push(row);
        }
        self.strategy.describe(&mut status);
        status
    }

    fn state(&self) -> String {
        if let Some((who, why)) = self.stalled() {
            return format!("waiting for {who} {why}");
        }
        let state = match (&self.phase, &self.run.waiting_for) {
            (Phase::Boundary | Phase::Rendezvous(_), Some(reason)) => {
                return format!("waiting for {reason}");
            }
            (Phase::Rendezvous(_), None) => "starting",
            (Phase::Restoring(_) | Phase::RestoringShares(_), _) => "restoring",
            (Phase::Checking(_), _) => "checking replicas",
            (Phase::Auditing(_), _) => "auditing",
            (Phase::Evaluating(_), _) => "evaluating",
            (Phase::Training(_), _) => "training",
            (Phase::Boundary, None) if self.strategy.training_at_boundary().is_some() => "training",
            (Phase::Boundary, None) => "saving",
            (Phase::Finishing(_), _) => "finishing",
            (Phase::Ended(_) | Phase::Stopped, _) => "ended",
        };
        state.into()
    }

    pub(super) fn watch_for_stall(&mut self) {
        self.stall.observe(&self.run, &self.phase);
        if let Some((who, why)) = self.stalled().filter(|(_, why)| self.stall.is_news(why)) {
            self.run.cluster.emit(Event::Waiting { reason: format!("{who} {why}") });
        }
    }

    /// For whom and why the run waits, if it has for long.
    fn stalled(&self) -> Option<(String, String)> {
        let awaited = self.stall.is_stalled(&self.run, &self.phase).then(|| self.awaited())?;
        let (awaited, why) = awaited.filter(|(awaited, _)| !awaited.is_empty())?;
        // All wait for the gradient that one of them holds up, so the silent ones are named.
        let cluster = &self.run.cluster;
        let is_silent =
            |id: &WorkerId| cluster.members.get(*id).is_some_and(|it| cluster.is_quiet(it));
        Some(match Vec::from_iter(awaited.iter().copied().filter(is_silent)) {
            silent if silent.is_empty() => (name(&awaited), why),
            silent => (name(&silent), format!("(silent, see --heartbeat-timeout) {why}")),
        })
    }

    fn awaited(&self) -> Option<(Vec<WorkerId>, String)> {
        let (step, next) = (self.run.history.step(), self.run.history.step() + 1);
        Some(match &self.phase {
            Phase::Training(attempt) if self.run.history.head().is_open => {
                (attempt.unreduced(), format!("to exchange the weights of step {step}"))
            }
            Phase::Training(attempt) if attempt.is_whole() => {
                (self.run.audits.on_shift(), format!("to audit step {next}"))
            }
            Phase::Training(attempt) => match self.strategy.computing() {
                none if none.is_empty() => {
                    (attempt.unreduced(), format!("to exchange the update of step {next}"))
                }
                computing => (computing, format!("to compute step {next}")),
            },
            Phase::Checking(check) => (check.awaited(), format!("to digest step {step}")),
            Phase::Auditing(audit) => (audit.awaited(), format!("to audit step {next}")),
            Phase::Evaluating(evaluation) => {
                (evaluation.awaited(), format!("to evaluate step {step}"))
            }
            Phase::Restoring(order) => (vec![order.worker], "to load a checkpoint".into()),
            Phase::RestoringShares(restore) => (restore.awaited(), "to load a checkpoint".into()),
            Phase::Finishing(order) => (vec![order.worker], "to write the model".into()),
            Phase::Boundary if self.run.waiting_for.is_none() => {
                if let Some(all) = self.strategy.training_at_boundary().filter(|it| !it.is_empty())
                {
                    return Some((all, format!("to train a window for step {next}")));
                }
                let save = self.run.saves.status().filter(|_| self.run.saves.is_under_way())?;
                let writing = save.workers.iter().filter(|share| !share.done);
                let why = format!("to write the checkpoint of step {}", save.step);
                (writing.map(|share| share.worker).collect(), why)
            }
            Phase::Boundary | Phase::Rendezvous(_) | Phase::Ended(_) | Phase::Stopped => {
                return None;
            }
        })
    }
}

fn name(workers: &[WorkerId]) -> String {
    let ids = Vec::from_iter(workers.iter().take(WORKERS_NAMED).map(|id| id.0.to_string()));
    match workers.len() {
        1 => workers[0].to_string(),
        ..=WORKERS_NAMED => format!("workers {}", ids.join(", ")),
        all => format!("workers {} and {} more", ids.join(", "), all - WORKERS_NAMED),
    }
}
