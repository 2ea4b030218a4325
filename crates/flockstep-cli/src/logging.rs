//! Logs: to standard error as `RUST_LOG` says, in words or as JSON.

use std::io::{self, IsTerminal, Write};

use clap::{Arg, ArgMatches};
use flockstep_launch::log_format::{FORMAT, is_json, line, set_json};
use flockstep_run::{Error, ErrorKind};
use tracing::Level;
use tracing_subscriber::EnvFilter;

use super::flag::with_variable;

/// wgpu logs errors while it only looks for drivers.
const DEFAULT_FILTER: &str = "warn,wgpu_hal=off";

pub(super) fn argument() -> Arg {
    let help = "How progress and logs are written; RUST_LOG says which logs [default: text]";
    with_variable(FORMAT, "FORMAT", help).value_parser(["text", "json"]).help_heading("Observing")
}

/// Starts the logger, unless the program has its own subscriber.
pub(super) fn start(arguments: &ArgMatches) {
    let format = arguments.try_get_one::<String>(FORMAT).ok().flatten();
    set_json(format.is_some_and(|format| format == "json"));
    let filter = std::env::var(EnvFilter::DEFAULT_ENV).ok().filter(|given| !given.is_empty());
    let logger = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter.as_deref().unwrap_or(DEFAULT_FILTER)))
        .with_ansi(
            io::stderr().is_terminal()
                && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty()),
        )
        .log_internal_errors(false)
        .with_writer(io::stderr);
    drop(if is_json() { logger.json().flatten_event(true).try_init() } else { logger.try_init() });
}

pub(super) fn warn(warning: &str) {
    say(Level::WARN, warning);
}

/// Says why this process ends.
pub(super) fn end_with(error: &Error) {
    let level = if error.kind() == ErrorKind::Stopped { Level::INFO } else { Level::ERROR };
    say(level, &error.to_string());
}

/// In one write, so that no other comes between. A closed stream changes nothing.
fn say(level: Level, message: &str) {
    drop(io::stderr().write_all(line(level, message).as_bytes()));
}
