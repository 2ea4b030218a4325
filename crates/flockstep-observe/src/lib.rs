//! Shows a run: the dashboard, Prometheus metrics, TensorBoard files and traces.
//!
//! All of them come from two sources, and none is on the path of a step:
//!
//! - The run's `events.jsonl`, which is followed as it grows.
//! - What the actors record through `metrics`. Each process has a [`Registry`], and each worker
//!   sends a [`Reading`] of its own to the scheduler's [`Monitor`].
//!
//! The monitor writes the files, and a [`Dashboard`] serves what it knows. [`report()`] makes the same
//! page from a run directory alone.

mod dashboard;
mod journal;
mod metrics;
mod monitor;
mod page;
mod report;
mod source;
mod tensorboard;
mod trace;
mod view;

pub use dashboard::Dashboard;
pub use metrics::{Reading, Registry};
pub use monitor::{Files, Inbox, Monitor};
pub use report::report;
pub use source::Source;

use std::time::{SystemTime, UNIX_EPOCH};

/// Unix seconds, as in the journal.
fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
