//! The `replay` command: one step of a run again, micro-batch by micro-batch.

mod history;

use std::path::PathBuf;
use std::thread;

use clap::{Arg, ArgMatches, Command, value_parser};
use flockstep_checkpoint::Store;
use flockstep_core::config::{Mode, Placement, Shard};
use flockstep_core::workload::Selection;
use flockstep_core::{Config, Factory};
use flockstep_device::{Inspected, Replay, STACK_BYTES};
use flockstep_run::run_dir::{Record, RunDirError};
use flockstep_run::{Cause, Error, os, stored_config};
use history::History;

use super::flag::option;
use super::tool::print;

const ABOUT: &str = "\
It starts from the newest checkpoint before that step, on one device, and writes nothing. Run it
where the run was launched, so that its paths lead to the same files.

Exit status: 0 the step matches the history, 1 it does not or it failed, 2 bad usage.";

pub(super) fn command() -> Command {
    let run =
        Arg::new("RUN").required(true).help("A run directory").value_parser(value_parser!(PathBuf));
    let step = option("step", "STEP", "The step to compute again").required(true);
    let device = option("device", "DEVICE", "The device to use [default: the run's first]");
    let about = "Compute one step again, and show each micro-batch";
    Command::new("replay").about(about).after_help(ABOUT).args([
        run,
        step.value_parser(value_parser!(u64).range(1..)),
        device.value_parser(value_parser!(Placement)),
    ])
}

pub(super) fn run(factory: &Factory, arguments: &ArgMatches) -> Result<(), Error> {
    let dir = arguments.get_one::<PathBuf>("RUN").cloned().unwrap_or_default();
    let record = Record::read(&dir)?.ok_or_else(|| RunDirError::NotARun { path: dir.clone() })?;
    let mut config = stored_config(&dir)?;
    if config.mode != Mode::Sync {
        return Err(Cause::Refused("only a run under --mode sync repeats its steps".into()).into());
    }
    config.shard = Shard::None;
    config.edition = record.revisions.last().map_or(config.edition, |it| it.edition());
    arguments.get_one("device").into_iter().for_each(|device| config.device.clone_from(device));
    let step = arguments.get_one("step").copied().unwrap_or(1);
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES);
        let thread = thread.spawn_scoped(scope, || replay(config, factory.clone(), record, step));
        let panicked = |_| Err(Cause::Failed("the workload panicked".into()).into());
        thread.map_err(os("start a thread"))?.join().unwrap_or_else(panicked)
    })
}

fn replay(config: Config, factory: Factory, record: Record, step: u64) -> Result<(), Error> {
    let store = Store::open(&config).map_err(RunDirError::from)?;
    let history = History::read(&config.run_dir, &store)?;
    // The step after the last may be the one at which the run failed.
    if step > history.reached + 1 {
        let reached = history.reached;
        return Err(Cause::Refused(format!(
            "--step is {step}, but the run is only at step {reached}"
        ))
        .into());
    }
    let allowed = config.changes_at_launch();
    let mut replay = Replay::new(config, factory, record.patches)?;
    if let Some(recorded) = record.revisions.last() {
        let differences = recorded.differences(replay.revision(), &allowed);
        if let Some(difference) = differences.first() {
            return Err(
                Cause::Refused(format!("the workload is not the run's: {difference}")).into()
            );
        }
        if let Some(files) = recorded.edited(replay.revision()) {
            print(format_args!("the code has changed since the run: {files}"))?;
        }
    }
    let restored =
        store.restore_part(&Selection::default(), step - 1).map_err(RunDirError::from)?;
    let from =
        restored.as_ref().map(|it| format!("the checkpoint of step {}", it.checkpoint.head.step));
    print(format_args!("replaying step {step} from {}", from.as_deref().unwrap_or("the start")))?;
    restored.map_or(Ok(()), |restored| replay.restore(restored))?;

    // A loss says nothing of its own step's gradient, so it goes on to the next digest.
    let end = history.digests.range(step..).next().map_or(step, |(&at, _)| at);
    let (mut agreed, mut verdict) = (replay.head().step, Ok(()));
    for at in agreed + 1..=end {
        if at == step {
            list(&mut replay)?;
        }
        let loss = replay.step(&history.evaluations)?;
        if verdict.is_ok() {
            verdict = history.compare(at, loss, &mut replay)?;
            agreed = if verdict.is_ok() && history.digests.contains_key(&at) { at } else { agreed };
        }
        if verdict.is_err() && at >= step {
            break;
        }
    }
    match verdict {
        Err(difference) => Err(Cause::Failed(format!(
            "the replay differs from the history: {difference}. Their states last agreed at step {agreed}"
        ))
        .into()),
        Ok(()) if agreed >= step => print(format_args!("step {step} matches the history, up to the digest of step {end}")),
        Ok(()) if history.losses.contains_key(&step) => {
            print(format_args!("the loss of step {step} matches the history, which has no digest after it"))
        }
        Ok(()) => print(format_args!("the history lacks step {step}, and matches up to there")),
    }
}

fn list(replay: &mut Replay) -> Result<(), Error> {
    let micro_batches = replay.inspect()?;
    if micro_batches.is_empty() {
        return print("the step trains on nothing");
    }
    print("micro-batch    count          loss  gradient norm  samples")?;
    for (index, (Inspected { samples, count, loss, gradient_norm }, error)) in
        micro_batches.into_iter().enumerate()
    {
        let samples = Vec::from_iter(samples.iter().map(u64::to_string)).join(" ");
        print(format_args!(
            "{index:>11} {count:>8} {loss:>13.6e} {gradient_norm:>14.6e}  {samples}"
        ))?;
        error.map_or(Ok(()), |error| print(format_args!("            it failed: {error}")))?;
    }
    Ok(())
}
