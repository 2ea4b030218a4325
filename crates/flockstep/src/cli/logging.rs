//! Logs: to standard error as `RUST_LOG` says, in words or as JSON.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use clap::{Arg, ArgMatches};
use tracing::Level;
use tracing_subscriber::EnvFilter;

use super::arguments::{variable_of, with_variable};
use crate::{Error, ErrorKind};

const FORMAT: &str = "log-format";
/// wgpu logs errors while it only looks for drivers.
const DEFAULT_FILTER: &str = "warn,wgpu_hal=off";
/// The target of what is said whatever `RUST_LOG` is. No log has it.
const TARGET: &str = "flockstep";
const ERROR_LABEL: &str = "error: ";

/// A process has one logger, and so one format.
static IS_JSON: AtomicBool = AtomicBool::new(false);

pub(super) fn argument() -> Arg {
    let help = "How progress and logs are written; RUST_LOG says which logs [default: text]";
    with_variable(FORMAT, "FORMAT", help).value_parser(["text", "json"]).help_heading("Observing")
}

/// Starts the logger, unless the program has its own subscriber.
pub(super) fn start(arguments: &ArgMatches) {
    let format = arguments.try_get_one::<String>(FORMAT).ok().flatten();
    IS_JSON.store(format.is_some_and(|format| format == "json"), Ordering::Relaxed);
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

pub(super) fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// Gives a child the same format.
pub(crate) fn hand_down(child: &mut std::process::Command) {
    child.env(variable_of(FORMAT), if is_json() { "json" } else { "text" });
}

/// The line for something that is said whatever `RUST_LOG` is.
pub(super) fn line(level: Level, message: &str) -> String {
    if !is_json() {
        let label = match level {
            Level::ERROR => ERROR_LABEL,
            Level::WARN => "warning: ",
            _ => "",
        };
        return format!("{label}{message}\n");
    }
    let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let line = serde_json::json!({
        "timestamp": timestamp, "level": level.as_str(), "message": message, "target": TARGET,
    });
    format!("{line}\n")
}

pub(super) fn warn(warning: &str) {
    say(Level::WARN, warning);
}

/// Says why this process ends.
pub(super) fn end_with(error: &Error) {
    let level = if error.kind() == ErrorKind::Stopped { Level::INFO } else { Level::ERROR };
    say(level, &error.to_string());
}

/// The error that a child ended with, from the `tail` of its log, which starts with a newline.
pub(crate) fn last_error(tail: &str) -> Option<String> {
    let in_json = |line| {
        let line: serde_json::Value = serde_json::from_str(line).ok()?;
        let is_own = line["level"] == Level::ERROR.as_str() && line["target"] == TARGET;
        line["message"].as_str().filter(|_| is_own).map(String::from)
    };
    // Until it has read its flags, a child writes words in either format.
    let in_words = || Some(tail.rsplit_once(&format!("\n{ERROR_LABEL}"))?.1.into());
    tail.lines().rev().find_map(in_json).or_else(in_words)
}

/// In one write, so that no other comes between. A closed stream changes nothing.
fn say(level: Level, message: &str) {
    drop(io::stderr().write_all(line(level, message).as_bytes()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_childs_last_error_is_found_in_either_format_and_no_log_passes_for_it() {
        let own = r#"{"level":"ERROR","message":"two\nlines","target":"flockstep"}"#;
        let log = r#"{"level":"ERROR","message":"other","target":"flockstep::node"}"#;
        let printed = format!("\nerror: printed\n{own}\n{log}\n");
        assert_eq!(last_error(&printed).unwrap(), "two\nlines");
        assert_eq!(last_error("\nerror: one\nerror: two\nlines").unwrap(), "two\nlines");
        assert_eq!(last_error(&format!("\n{log}\n")), None);
    }
}
