//! Whether a run trained, as its directory tells.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// The loss of the last steps must be under this share of that of the first.
const FALL: f64 = 0.25;
/// The steps at each end whose losses are averaged.
const END: usize = 10;

#[derive(Deserialize)]
struct Summary {
    steps: u64,
    digest: String,
}

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event {
    StepCommitted {
        step: u64,
        loss: f64,
    },
    #[serde(other)]
    Other,
}

/// Requires `run` to have committed each of its `steps` once, to have learnt, and to hold a model.
pub(super) fn check(run: &Path, steps: u64) -> Result<String> {
    let read = |name| fs::read(run.join(name)).with_context(|| format!("the run left no {name}"));
    let summary: Summary =
        serde_json::from_slice(&read("summary.json")?).context("cannot parse summary.json")?;
    ensure!(summary.steps == steps, "summary.json has {} steps, not {steps}", summary.steps);
    ensure!(!read("model.safetensors")?.is_empty(), "model.safetensors is empty");

    let (mut committed, mut losses) = (Vec::new(), Vec::new());
    for event in serde_json::Deserializer::from_slice(&read("events.jsonl")?).into_iter() {
        if let Event::StepCommitted { step, loss } = event.context("cannot parse events.jsonl")? {
            committed.push(step);
            losses.push(loss);
        }
    }
    ensure!(committed.into_iter().eq(1..=steps), "steps 1 to {steps} were not committed once each");
    let ends = losses.first_chunk::<END>().zip(losses.last_chunk::<END>());
    let (first, last) = ends.with_context(|| format!("a run needs {END} steps to be judged"))?;
    let [first, last] = [first, last].map(|losses| losses.iter().sum::<f64>() / END as f64);
    ensure!(last < FALL * first, "the loss went from {first} to {last}, not under {FALL} of it");
    Ok(format!("{steps} steps, loss {first:.4} to {last:.4}, digest {:.16}", summary.digest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(steps: impl Iterator<Item = u32>, loss: fn(f64) -> f64) -> Result<String> {
        let run = tempfile::tempdir()?;
        let commit = |step| {
            format!(r#"{{"event":"step_committed","step":{step},"loss":{}}}"#, loss(step as f64))
        };
        let events = steps.map(commit).chain([r#"{"event":"run_finished"}"#.into()]);
        fs::write(run.path().join("events.jsonl"), Vec::from_iter(events).join("\n"))?;
        fs::write(run.path().join("summary.json"), r#"{"steps":50,"digest":"ab"}"#)?;
        fs::write(run.path().join("model.safetensors"), "weights")?;
        check(run.path(), 50)
    }

    #[test]
    fn only_a_whole_run_whose_loss_falls_passes() {
        judge(1..=50, f64::recip).unwrap();
        let refusal = |result: Result<_>| result.unwrap_err().to_string();
        assert!(refusal(judge(1..=50, |_| 1.0)).contains("the loss went from 1 to 1"));
        assert!(refusal(judge(2..=50, f64::recip)).contains("not committed once each"));
    }
}
