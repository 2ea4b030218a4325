//! The `report` command.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command, value_parser};
use flockstep_core::Port;
use flockstep_launch::watcher;
use flockstep_run::run_dir::{EVENTS, Record, RunDirError, check_output};
use flockstep_run::{Error, os};

use super::{flag, logging, tool};

pub(super) fn command() -> Command {
    let help = "The file to write [default: RUN/report.html]";
    Command::new("report").about("Write a run's dashboard as one HTML file").args(
        [
            Arg::new("RUN").required(true).help("A run directory"),
            flag::option("output", "FILE", help).short('o'),
        ]
        .map(|arg| arg.value_parser(value_parser!(PathBuf))),
    )
}

pub(super) fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let path = |name| arguments.get_one::<PathBuf>(name).cloned();
    let run_dir = path("RUN").unwrap_or_default();
    let (journal, output) = (run_dir.join(EVENTS), path("output"));
    if !journal.exists() && Record::read(&run_dir).is_ok_and(|record| record.is_none()) {
        return Err(RunDirError::NotARun { path: run_dir }.into());
    }
    let failed = |action, path: &Path, error| {
        os(action)(io::Error::other(format!("{}: {error}", path.display())))
    };
    let warnings = Port::new(|warning: String| logging::warn(&warning));
    let html = flockstep_observe::report(&watcher::source(&run_dir), &warnings)
        .map_err(|error| failed("read the run", &journal, error))?;
    let output = output.unwrap_or_else(|| run_dir.join("report.html"));
    check_output(&output)?;
    fs::write(&output, html).map_err(|error| failed("write the report", &output, error))?;
    tool::print(format_args!("wrote {}", output.display()))
}
