//! The `report` command.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command, value_parser};
use flockstep_core::Port;
use flockstep_launch::watcher;
use flockstep_observe::Source;
use flockstep_run::run_dir::{Record, RunDirError, check_output};
use flockstep_run::{Error, os};

use super::{flag, logging, tool};

const FILE: &str = "report.html";
/// The page has a colour for each.
const MOST_RUNS: usize = 8;

pub(super) fn command() -> Command {
    let help = "The file to write [default: RUN/report.html, or for several runs ./report.html]";
    let runs = "A run directory, or up to 8 to draw in the same charts";
    Command::new("report").about("Write a run's dashboard as one HTML file").args(
        [
            Arg::new("RUN").required(true).num_args(1..=MOST_RUNS).help(runs),
            flag::option("output", "FILE", help).short('o'),
        ]
        .map(|arg| arg.value_parser(value_parser!(PathBuf))),
    )
}

pub(super) fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let run_dirs = Vec::from_iter(arguments.get_many::<PathBuf>("RUN").into_iter().flatten());
    let mut sources = run_dirs.iter().map(|dir| source(dir)).collect::<Result<Vec<_>, _>>()?;
    // Such as `a/run` and `b/run`.
    let is_shared = |name: &String| sources.iter().filter(|it| it.name == *name).count() > 1;
    if sources.iter().any(|source| is_shared(&source.name)) {
        sources.iter_mut().zip(&run_dirs).for_each(|(it, dir)| it.name = dir.display().to_string());
    }
    let warnings = Port::new(|warning: String| logging::warn(&warning));
    let html = flockstep_observe::report(&sources, &warnings).map_err(os("read the run"))?;
    let output = match (arguments.get_one::<PathBuf>("output"), &run_dirs[..]) {
        (Some(given), _) => given.clone(),
        (None, [run_dir]) => run_dir.join(FILE),
        (None, _) => FILE.into(),
    };
    check_output(&output)?;
    fs::write(&output, html).map_err(|error| {
        os("write the report")(io::Error::other(format!("{}: {error}", output.display())))
    })?;
    tool::print(format_args!("wrote {}", output.display()))
}

fn source(run_dir: &Path) -> Result<Source, RunDirError> {
    let source = watcher::source(run_dir);
    if !source.journal.exists() && Record::read(run_dir).is_ok_and(|record| record.is_none()) {
        return Err(RunDirError::NotARun { path: run_dir.into() });
    }
    Ok(source)
}
