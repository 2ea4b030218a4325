//! Says for whom and why, when the run stands still in a phase that should move.
//!
//! It looks only at heartbeats and decides nothing, so it costs a step nothing.

use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use flockstep_core::{Event, WorkerId};

use super::{Machine, Phase};

/// A stall is at least this long, or half of `--heartbeat-timeout` if that is less.
const LEAST_STALL: Duration = Duration::from_secs(5);
/// It is also at least as long as this many of the step before.
const STEPS_OF_PATIENCE: u32 = 3;
/// A worker that has missed this many heartbeats is called silent.
const MISSED_BEATS: u32 = 2;
const WORKERS_NAMED: usize = 8;

/// Where the heartbeats have found the run, and since when.
#[derive(Debug, Default)]
pub(super) struct Stall {
    step: u64,
    step_since: Duration,
    last_step: Duration,
    phase: Option<Discriminant<Phase>>,
    since: Duration,
    /// Why the run was last said to wait here.
    told: Option<String>,
}

impl Machine {
    pub(super) fn watch_for_stall(&mut self) {
        let (stall, phase) = (&mut self.stall, Some(discriminant(&self.phase)));
        if (stall.step, stall.phase) != (self.head.step, phase) {
            (stall.phase, stall.since, stall.told) = (phase, self.now, None);
        }
        if stall.step != self.head.step {
            let took = self.now - std::mem::replace(&mut stall.step_since, self.now);
            let steps = self.head.step.abs_diff(std::mem::replace(&mut stall.step, self.head.step));
            stall.last_step = took.div_f64(steps as f64);
        }
        if let Some((who, why)) = self.stalled()
            && self.stall.told.replace(why.clone()).as_ref() != Some(&why)
        {
            self.emit(Event::Waiting { reason: format!("{who} {why}") });
        }
    }

    /// For whom and why the run waits, if it has for long.
    pub(super) fn stalled(&self) -> Option<(String, String)> {
        let Stall { step, phase, since, last_step, .. } = self.stall;
        let least = LEAST_STALL.min(self.config.heartbeat_timeout / 2);
        if (step, phase) != (self.head.step, Some(discriminant(&self.phase)))
            || self.now - since < least.max(last_step.saturating_mul(STEPS_OF_PATIENCE))
        {
            return None;
        }
        let (awaited, why) = self.awaited().filter(|(awaited, _)| !awaited.is_empty())?;
        // All wait for the gradient that one of them holds up.
        let limit = self.config.heartbeat_interval() * MISSED_BEATS;
        let is_silent = |id: &&WorkerId| {
            self.members.get(**id).is_some_and(|member| self.now - member.heard > limit)
        };
        Some(match Vec::from_iter(awaited.iter().filter(is_silent).copied()) {
            silent if silent.is_empty() => (name(&awaited), why),
            silent => (name(&silent), format!("(silent, see --heartbeat-timeout) {why}")),
        })
    }

    fn awaited(&self) -> Option<(Vec<WorkerId>, String)> {
        let (step, next) = (self.head.step, self.head.step + 1);
        Some(match &self.phase {
            Phase::Stepping(attempt) => {
                let computing = attempt.leases.iter().filter(|(_, lease)| lease.outstanding() > 0);
                match Vec::from_iter(computing.map(|(&worker, _)| worker)) {
                    none if none.is_empty() => (
                        attempt.unreduced.iter().copied().collect(),
                        format!("to exchange the update of step {next}"),
                    ),
                    computing => (computing, format!("to compute step {next}")),
                }
            }
            Phase::Checking(check) => {
                (check.awaited.iter().copied().collect(), format!("to digest step {step}"))
            }
            Phase::Evaluating(evaluation) => {
                (evaluation.assigned.keys().copied().collect(), format!("to evaluate step {step}"))
            }
            Phase::Restoring(errand) => (vec![errand.worker], "to load a checkpoint".into()),
            Phase::Finishing(errand) => (vec![errand.worker], "to write the model".into()),
            Phase::Boundary if self.waiting_for.is_none() => {
                let training = self.windows.leases.values().filter(|it| it.report.is_none());
                let mut training = Vec::from_iter(training.map(|tenure| tenure.worker));
                training.sort_unstable();
                training.dedup();
                if !training.is_empty() {
                    return Some((training, format!("to train a window for step {next}")));
                }
                let save =
                    self.saves.status(String::new()).filter(|_| self.saves.is_under_way())?;
                let writing = save.workers.iter().filter(|share| !share.done);
                let why = format!("to write the checkpoint of step {}", save.step);
                (writing.map(|share| share.worker).collect(), why)
            }
            _ => return None,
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
