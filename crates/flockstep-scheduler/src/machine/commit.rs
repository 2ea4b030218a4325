//! Making a reduced step part of the history.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::{Compression, NonFinite};
use flockstep_core::message::control::Commit;
use flockstep_core::tree::TreeSum;
use flockstep_core::workload::Measure;
use flockstep_core::{Event, Tally, WorkerId};

use super::Machine;
use super::step::Attempt;

/// The samples that a message lists before it says how many more there are.
const SAMPLES_NAMED: usize = 32;

impl Machine {
    /// All hold the gradient of `attempt`. Commits it, unless it must end the run.
    pub(super) fn commit(&mut self, mut attempt: Attempt) {
        let step = self.head.step + 1;
        let tally = match self.judge(&mut attempt) {
            Ok(tally) => tally,
            Err(cause) => return self.fail(cause),
        };
        let (at, batching) = (self.position(), self.model().batching);
        let nothing = Measure::default();
        let measure = tally.as_ref().map_or(&nothing, |tally| &tally.outcome.measure);
        let loss = mean_loss(measure);
        self.set_head(self.head.next(self.round.term, batching.after(at), loss));
        self.head.reproducible &= self.config.compression == Compression::None
            && !self.is_mixed()
            && tally.as_ref().is_none_or(|tally| tally.outcome.reproducible);
        self.emit(Event::StepCommitted {
            step,
            epoch: at.epoch,
            loss,
            count: measure.count,
            samples: batching.samples(at),
            workers: self.current_count(),
            metrics: means(measure),
        });

        let leased = |id| attempt.leases.get(&id).is_some_and(|lease| !lease.nodes.is_empty());
        let mut commit = Commit::new(self.head);
        (commit.attempt, commit.tally) = (Some(attempt.round), tally);
        self.publish(commit, attempt.started, leased);
    }

    /// Gives the followers the commit of the new head, whose step was `started` then.
    pub(super) fn publish(
        &mut self,
        commit: Commit,
        started: Duration,
        contributed: impl Fn(WorkerId) -> bool,
    ) {
        let commit = Arc::new(commit);
        for member in self.members.iter_mut().filter(|member| member.follows()) {
            member.unsent_commit = Some(Arc::clone(&commit));
            let leased = contributed(member.id());
            member.updates += u64::from(leased);
            member.steps_unleased =
                if leased { 0 } else { member.steps_unleased.saturating_add(1) };
        }
        if self.head.step > self.furthest {
            self.furthest = self.head.step;
            // Other windows are merged beside one that fails wherever it goes.
            let failures = std::mem::take(&mut self.failures).into_iter();
            self.failures =
                failures.filter(|at| at.is_some_and(|at| self.is_unmerged(at))).collect();
        }
        self.usual_step = Some(self.now - started);
        self.record_phase("step", started);
        self.schedule_duties();
    }

    /// The step's totals; or `None` if it is to change nothing; or why the run cannot go on.
    fn judge(&mut self, attempt: &mut Attempt) -> Result<Option<Tally>, String> {
        let step = self.head.step + 1;
        let cover = attempt.cover();
        let mut sum = TreeSum::new(attempt.leaves.count());
        for (node, worker) in &cover {
            let tally =
                attempt.leases.get_mut(worker).and_then(|lease| lease.nodes.get_mut(node)?.take());
            sum.push(
                *node,
                tally
                    .ok_or(format!("{worker} reduced step {step} but did not compute its lease"))?,
                Tally::plus,
            );
        }
        let tally =
            sum.finish().ok_or_else(|| format!("the leases of step {step} do not cover it"))?;

        if let Some(culprit) = &tally.culprit {
            let index = culprit.micro_batch;
            let holder = cover.iter().find(|(node, _)| index < attempt.leaves.under(*node).end);
            let worker = holder.map_or("a worker".into(), |(_, worker)| worker.to_string());
            let named = &culprit.samples[..culprit.samples.len().min(SAMPLES_NAMED)];
            let more = match culprit.samples.len() - named.len() {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            let reason = format!(
                "micro-batch {index} of step {step} gave NaN or infinity on {worker}, with samples {named:?}{more}"
            );
            if self.config.on_non_finite != NonFinite::Skip {
                return Err(format!("{reason} (--on-non-finite skip would skip such a step)"));
            }
            self.emit(Event::StepSkipped { step, reason });
            return Ok(None);
        }
        if tally.micro_batches == 0 {
            return Ok(None);
        }
        let parameters = self.model().outline.parameters;
        if !tally.outcome.touched.any_below(parameters) {
            return Err(format!(
                "no parameter got a gradient in step {step}: is the loss detached from the model?"
            ));
        }
        Ok(Some(tally))
    }
}

/// The mean loss, if it is finite.
pub(super) fn mean_loss(measure: &Measure) -> Option<f64> {
    Some(measure.loss / measure.weight).filter(|loss| loss.is_finite())
}

/// The workload's metrics as means. JSON has no NaN, so those that are not finite are left out.
pub(super) fn means(measure: &Measure) -> BTreeMap<String, f64> {
    let means = measure.metrics.iter().map(|(name, sum)| (name.clone(), sum / measure.weight));
    means.filter(|(_, mean)| mean.is_finite()).collect()
}
