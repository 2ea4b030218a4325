//! Events and figures in words.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use flockstep_core::config::Bytes;
use flockstep_core::patch::{Patch, Patches};
use flockstep_core::{BestStep, Event, Summary};

/// The line for an event that a user wants to see. Until `training` has started, the comings of
/// workers are routine.
pub fn describe(event: &Event, training: bool) -> Option<String> {
    Some(match event {
        // The line of the rewind, of the eviction or of the run's end says these.
        Event::StepLeftOut { .. } | Event::AuditUndecided { .. } => return None,
        Event::Patched { patch } if !changes_settings(patch) => return None,
        Event::CheckpointDropped { step } => {
            format!("the save of step {step} is given up, as the run goes back")
        }
        Event::SchedulerStarted { address, .. } => format!("the scheduler listens on {address}"),
        Event::WorkerJoined { worker, pid, .. } if training => {
            format!("{worker} joined (pid {pid})")
        }
        Event::MixedDevices { kinds } => format!(
            "the devices differ ({}), so the run is not reproducible; \
             their replicas are made equal at each check",
            kinds.join("; ")
        ),
        Event::WorkerRefused { worker, reason } => format!("{worker} was refused: {reason}"),
        Event::WorkerLeft { worker, reason } => format!("{worker} left: {reason}"),
        Event::CheckpointRestored { step: 0, skipped } if skipped.is_empty() => return None,
        Event::CheckpointRestored { step, skipped } => {
            let skipped: String = skipped.iter().map(|why| format!("\n  skipped: {why}")).collect();
            format!("resumed from the checkpoint of step {step}{skipped}")
        }
        Event::TrainingStarted { step, total_steps } if step < total_steps => {
            format!("training steps {} to {total_steps}", step + 1)
        }
        Event::SpareWorkers { spares, micro_batches } => format!(
            "a step has only {}, so the run has {}; raise --micro-batches to use every worker",
            counted((*micro_batches).into(), "micro-batch", "micro-batches"),
            counted((*spares).into(), "spare worker", "spare workers"),
        ),
        Event::ExchangeChosen { step, form, reason } => {
            format!("exchange from step {step}: {form} ({reason})")
        }
        Event::MemoryPlanned { bytes } if *bytes >= 1 << 30 => {
            format!("each worker needs at least {}, beside its activations", Bytes(*bytes))
        }
        Event::SharesHeld { copies, hosts, shares, .. } => format!(
            "the optimizer is shared out among {}, in {} and shares of up to {}{}",
            counted(shares.len() as u64, "worker", "workers"),
            counted((*copies).into(), "copy", "copies"),
            Bytes(shares.iter().map(|share| share.1).max().unwrap_or(0)),
            if *hosts < 2 { "; a lost host can take the run back to a checkpoint" } else { "" },
        ),
        Event::WentBack { step, reason } => {
            format!("going back from step {step} to a checkpoint: {reason}")
        }
        Event::Rewound { from, to, skip, kept } => {
            let mut text = format!("rewound from step {from} to step {to}");
            text.extend(skip.map(|(a, b)| format!(", without the data of steps {a} to {b}")));
            if !kept.is_empty() {
                text += &format!("; later checkpoints are kept as abandoned ({})", commas(kept));
            }
            text
        }
        Event::Waiting { reason } => format!("waiting: {reason}"),
        // The others are routine, and `status` counts them.
        Event::UpdateDropped { worker, kind, reason, .. } if kind == "not_finite" => {
            format!("an update of {worker} was dropped: {reason}")
        }
        Event::StepSkipped { step, reason } => format!("step {step} was skipped: {reason}"),
        Event::ReplicaDiverged { step, worker, majority } => {
            let doubt = if *majority { "" } else { ", with no majority to say which is right" };
            format!("{worker} differed at step {step} and is being healed{doubt}")
        }
        Event::AuditFailed { step, workers } => format!(
            "an audit of step {step} failed: {} got different numbers for the same micro-batches, \
             and the run looks for who is wrong",
            commas(workers)
        ),
        Event::DeviceEvicted { worker, device, sound_until, .. } => format!(
            "{worker} computes wrong numbers, so {device} is kept out; \
             its work is trusted up to step {sound_until}"
        ),
        Event::Unaudited { reason } => format!("the run has no audits now: {reason}"),
        Event::Patched { patch: recorded } => format!("patched {}", patch(recorded)),
        Event::WorkloadSwitched { step, workload } => format!("step {step} switched to {workload}"),
        Event::CheckpointSaved { step } => format!("saved the checkpoint of step {step}"),
        Event::CheckpointFailed { step, cause } => {
            format!("the checkpoint of step {step} failed: {cause}")
        }
        Event::StoreAway { cause, step, path } => format!(
            "the store cannot be reached ({cause}), so step {step} is kept in {path}; \
             a resume will move it to the store"
        ),
        Event::Evaluated { step, metrics } if metrics.values().any(|it| !it.is_finite()) => {
            format!("the evaluation of step {step} is not finite: {}", list(metrics))
        }
        Event::Evaluated { step, metrics } => format!("evaluated step {step}: {}", list(metrics)),
        // These are routine, or are shown by the progress bar or the run's result.
        Event::RevisionRecorded { .. }
        | Event::WorkerJoined { .. }
        | Event::WorkerProbed { .. }
        | Event::MemoryPeaked { .. }
        | Event::MemoryPlanned { .. }
        | Event::TransferStarted { .. }
        | Event::WorkerReady { .. }
        | Event::TrainingStarted { .. }
        | Event::LeaseTakenOver { .. }
        | Event::StepCommitted { .. }
        | Event::StepLogged { .. }
        | Event::Merged { .. }
        | Event::UpdateDropped { .. }
        | Event::Gossiped { .. }
        | Event::ReplicasChecked { .. }
        | Event::Audited { .. }
        | Event::CheckpointStarted { .. }
        | Event::ShareMoved { .. }
        | Event::RunFinished { .. }
        | Event::RunStopped { .. }
        | Event::RunFailed { .. } => return None,
    })
}

/// What a finished run leaves on the screen.
pub fn conclude(summary: &Summary, note: Option<&str>, run_dir: &Path, took: Duration) -> String {
    let steps = counted(summary.steps, "step", "steps");
    let mut text = format!("finished {steps} in {}", time(took));
    let best = |best: &BestStep| format!("step {}: {}", best.step, list(&best.evaluation));
    let rows = [
        ("ended early", summary.stopped_early.clone()),
        ("loss", summary.loss.map(number)),
        ("evaluation", Some(list(&summary.evaluation)).filter(|list| !list.is_empty())),
        ("best model", summary.best.as_ref().map(best)),
        ("digest", Some(summary.digest.to_string())),
        ("note", (!summary.reproducible).then(|| "another run may give other bits".into())),
        ("directory", Some(run_dir.display().to_string())),
    ];
    text.extend(
        rows.iter().filter_map(|(name, v)| Some(format!("\n  {name:<11} {}", v.as_ref()?))),
    );
    text.extend(note.map(|note| format!("\n\n{}", note.trim_end())));
    text
}

/// Whether a patch has a user's settings. The others record a rewind or an eviction.
pub fn changes_settings(patch: &Patch) -> bool {
    let alone = Patches::default().with(patch.clone());
    !alone.go_back() && alone.evicted().next().is_none()
}

pub fn patch(patch: &Patch) -> String {
    let alone = Patches::default().with(patch.clone());
    if let Some(device) = alone.evicted().next() {
        return format!("{device} is kept out, as it computes wrong numbers");
    }
    if alone.go_back() {
        let skips =
            alone.skipped().map(|it| format!(", without the data of steps {} to {}", it.0, it.1));
        return format!("went back to step {}{}", patch.step, String::from_iter(skips));
    }
    let pairs = patch.settings.iter().map(|(key, value)| format!("{key}={value} "));
    format!("{}after step {}", String::from_iter(pairs), patch.step)
}

pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// The lines of a table, each column as wide as its longest cell.
pub fn columns<const N: usize>(rows: &[[String; N]]) -> impl Iterator<Item = String> {
    let widest = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(|column| widest(column) + 2);
    rows.iter().map(move |row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}"));
        String::from_iter(cells).trim_end().into()
    })
}

fn commas(items: &[impl ToString]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(", ")
}

fn list(metrics: &BTreeMap<String, f64>) -> String {
    let entry = |(name, &value): (&String, &f64)| match name.rsplit('/').next() {
        Some("count") => format!("{name} {value}"),
        _ => format!("{name} {}", number(value)),
    };
    metrics.iter().map(entry).collect::<Vec<_>>().join(", ")
}

/// A loss or a metric, with at least two digits that count.
pub fn number(value: f64) -> String {
    if value == 0.0 || (1e-3..1e6).contains(&value.abs()) {
        format!("{value:.4}")
    } else {
        format!("{value:.3e}")
    }
}

/// A rate, in three or four digits.
pub fn rate(per_second: f64) -> String {
    match per_second {
        ..100.0 => format!("{per_second:.1}"),
        ..1e4 => format!("{per_second:.0}"),
        ..1e6 => format!("{:.1}k", per_second / 1e3),
        _ => format!("{:.2}M", per_second / 1e6),
    }
}

/// A time, in its two largest units.
pub fn time(time: Duration) -> String {
    match time.as_secs() {
        ..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d {:02}h", seconds / 86400, seconds / 3600 % 24),
    }
}
