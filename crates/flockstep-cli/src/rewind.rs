//! The `rewind` command.

use std::path::Path;

use clap::{ArgMatches, Command, value_parser};
use flockstep_checkpoint::Store;
use flockstep_core::config::{Length, Mode};
use flockstep_core::rewind::{Rewind, SetAside, Steps};
use flockstep_core::{Event, Round};
use flockstep_rpc::Question;
use flockstep_run::run_dir::{Guard, Journal, Lock, Record, RunDirError};
use flockstep_run::{Cause, Error, step_of, stored_config};

use super::flag::option;
use super::tool::{self, Run};

const ABOUT: &str = "\
The run goes on from its newest checkpoint of no later than that step, or else from its start. Later
checkpoints are set aside, and none is deleted. A run that is stopped goes on at its next launch.";

pub(super) fn command() -> Command {
    let to = option("to", "STEP", "The last step that stands").value_parser(value_parser!(u64));
    let skip = option("skip", "FIRST..LAST", "Later steps that are to train on nothing");
    let command =
        Command::new("rewind").about("Take a live or a stopped run back").after_help(ABOUT);
    command
        .args(tool::run_arguments("10m"))
        .args([to.required(true), skip.value_parser(value_parser!(Steps))])
}

pub(super) async fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let to = arguments.get_one("to").copied().unwrap_or_default();
    let (run, rewind) =
        (Run::named(arguments)?, Rewind { to, skip: arguments.get_one("skip").copied() });
    run.with_store(false, move |store| check_is_own(&store, to)).await?;
    let idle = run.dir().filter(|dir| !Lock::is_held(dir));
    let (SetAside { kept, latest }, when) = match idle {
        Some(dir) => {
            let (_lock, dir) = (Lock::take(dir)?, dir.to_owned());
            (run.with_store(false, move |store| stopped(&dir, &store, rewind)).await?, "will go")
        }
        None => {
            let done: Result<_, String> = run.remote()?.ask(&Question::Rewind(rewind)).await?;
            (done.map_err(Cause::Refused)?, "goes")
        }
    };
    let from = latest.map_or("its start".into(), |step| format!("the checkpoint of step {step}"));
    tool::print(format_args!("rewound to step {to}: the run {when} on from {from}"))?;
    let record = run.dir().map(Record::read).transpose()?.flatten();
    let skipped = record.map_or(Vec::from_iter(rewind.skip), |it| it.patches.skipped().collect());
    for steps in skipped.into_iter().filter(|steps| steps.1 > to) {
        tool::print(format_args!("it leaves out the data of steps {steps}"))?;
    }
    if run.dir().is_some_and(|dir| dir.join("summary.json").exists()) {
        tool::print("its model and summary.json are the old ones, until it finishes again")?;
    }
    if kept.is_empty() {
        return Ok(());
    }
    let kept = Vec::from_iter(kept.iter().map(u64::to_string)).join(", ");
    tool::print(format_args!(
        "set aside the checkpoints of steps {kept}: `checkpoint list` shows them as abandoned, and `checkpoint unpin` frees them"
    ))
}

fn check_is_own(store: &Store, to: u64) -> Result<(), Error> {
    match store.tenants().map_err(RunDirError::from)?.last().filter(|own| to < own.from) {
        Some(own) => Err(Cause::Refused(format!(
            "the steps up to {} are those of the run that had the store before",
            own.from
        ))
        .into()),
        None => Ok(()),
    }
}

/// The caller has the directory's lock.
fn stopped(dir: &Path, store: &Store, rewind: Rewind) -> Result<SetAside, Error> {
    let mut record = Record::read(dir)?.ok_or_else(|| RunDirError::NotARun { path: dir.into() })?;
    let config = stored_config(dir)?;
    if config.mode != Mode::Sync {
        return Err(Cause::Refused("only a run under --mode sync can be rewound".into()).into());
    }
    store.take_rescued().map_err(RunDirError::from)?;
    let saved = store.latest_step().map_err(RunDirError::from)?;
    let from = Journal::latest(dir, |event| step_of(&event)).max(saved).unwrap_or(0);
    let total = |event| {
        if let Event::TrainingStarted { total_steps, .. } = event {
            Some(total_steps)
        } else {
            None
        }
    };
    let given = if let Length::Steps(steps) = config.length { Some(steps) } else { None };
    rewind
        .check(from, given.or_else(|| Journal::latest(dir, total)).unwrap_or(u64::MAX))
        .map_err(Cause::Refused)?;
    // A term of its own comes after every commit, and after the record that etcd may have.
    record.term += 1;
    let patch = rewind.patch(Round { term: record.term, ..Round::default() });
    record.patches = record.patches.with(patch.clone());
    record.write(dir, &Guard::new(dir))?;
    let done = store.set_aside(&record.patches).map_err(RunDirError::from)?;

    let (Rewind { to, skip }, mut journal) = (rewind, Journal::open(dir)?);
    let rewound =
        Event::Rewound { from, to, skip: skip.map(|it| (it.0, it.1)), kept: done.kept.clone() };
    let stopped = Event::RunStopped { step: to, checkpoint: done.latest };
    [Event::Patched { patch }, rewound, stopped]
        .iter()
        .try_for_each(|event| journal.append(event))?;
    Ok(done)
}
