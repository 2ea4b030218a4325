//! Adds up a step's losses and counts in the order of its gradients, and judges the result.

use flockstep_core::config::NonFinite;
use flockstep_core::tree::TreeSum;
use flockstep_core::{Event, Tally};

use super::{Leases, Run};

/// The most samples that a message lists before it says how many more there are.
const SAMPLES_NAMED: usize = 32;

/// The step's totals, or `None` if it is to change nothing. An error says why the run cannot go on.
pub(super) fn of_step(run: &mut Run, leases: &mut Leases) -> Result<Option<Tally>, String> {
    let (step, cover, leaves) = (run.history.step() + 1, leases.cover(), leases.leaves());
    let mut sum = TreeSum::new(leaves.count());
    for &(node, worker) in &cover {
        let missing = || format!("{worker} reduced step {step} but did not compute its lease");
        sum.push(node, leases.take_tally(worker, node).ok_or_else(missing)?, Tally::plus);
    }
    let tally = sum.finish().ok_or_else(|| format!("the leases of step {step} do not cover it"))?;

    if let Some(culprit) = &tally.culprit {
        let index = culprit.micro_batch;
        let holder = cover.iter().find(|(node, _)| index < leaves.under(*node).end);
        let worker = holder.map_or("a worker".into(), |(_, worker)| worker.to_string());
        let named = &culprit.samples[..culprit.samples.len().min(SAMPLES_NAMED)];
        let more = match culprit.samples.len() - named.len() {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        let reason = format!(
            "micro-batch {index} of step {step} gave NaN or infinity on {worker}, with samples {named:?}{more}"
        );
        if run.config().on_non_finite != NonFinite::Skip {
            return Err(format!("{reason} (--on-non-finite skip would skip such a step)"));
        }
        run.cluster.emit(Event::StepSkipped { step, reason });
        return Ok(None);
    }
    if tally.micro_batches == 0 {
        return Ok(None);
    }
    if !tally.outcome.touched.any_below(run.history.model().outline.parameters) {
        return Err(format!(
            "no parameter got a gradient in step {step}: is the loss detached from the model?"
        ));
    }
    Ok(Some(tally))
}
