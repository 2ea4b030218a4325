//! Whether a process writes words or JSON. A launcher gives its children the same format, and reads
//! their last error from their logs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use flockstep_run::settings::variable_of;
use tracing::Level;

/// The name of the flag.
pub const FORMAT: &str = "log-format";
/// The target of what is said whatever `RUST_LOG` is. No log has it.
const TARGET: &str = "flockstep";
const ERROR_LABEL: &str = "error: ";

/// A process has one logger, and so one format.
static IS_JSON: AtomicBool = AtomicBool::new(false);

pub fn set_json(is_json: bool) {
    IS_JSON.store(is_json, Ordering::Relaxed);
}

pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// Gives a child the same format.
pub(crate) fn hand_down(child: &mut std::process::Command) {
    child.env(variable_of(FORMAT), if is_json() { "json" } else { "text" });
}

/// The line for something that is said whatever `RUST_LOG` is.
pub fn line(level: Level, message: &str) -> String {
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
