//! Logs: to standard error as `RUST_LOG` says, in words or as JSON.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use clap::{Arg, ArgMatches};
use tracing::Level;
use tracing_subscriber::EnvFilter;

use super::arguments::{variable_of, with_variable};

const FORMAT: &str = "log-format";
/// wgpu logs errors while it only looks for drivers.
const DEFAULT_FILTER: &str = "warn,wgpu_hal=off";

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
        .with_ansi(io::stderr().is_terminal())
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
        return format!("{}{message}\n", if level == Level::WARN { "warning: " } else { "" });
    }
    let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let line = serde_json::json!({
        "timestamp": timestamp, "level": level.as_str(), "message": message, "target": "flockstep",
    });
    format!("{line}\n")
}
