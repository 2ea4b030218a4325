//! Shows a run: the dashboard, Prometheus metrics, TensorBoard files and traces.
//!
//! All of them come from two sources, and none is on the path of a step:
//!
//! - The run's `events.jsonl`, which is followed as it grows.
//! - What the actors record through `metrics`. Each process has a [`Registry`], and each worker
//!   sends a [`Reading`] of its own to the scheduler's [`Monitor`].
//!
//! The monitor writes the files, and a [`Dashboard`] serves what it knows. [`report()`] makes the same
//! page of runs on disk.

mod dashboard;
mod journal;
mod metrics;
mod monitor;
mod page;
mod report;
mod rewinds;
mod source;
mod tensorboard;
mod trace;
mod view;

pub use dashboard::{Audience, Dashboard};
pub use metrics::{Reading, Registry};
pub use monitor::{Files, Inbox, Monitor};
pub use report::report;
pub use source::{Holdings, Source, Stored};

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

/// Unix seconds, as in the journal.
fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// A file of this crate's own, unless it is missing or damaged.
fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    // To open a pipe would wait for ever.
    serde_json::from_slice(&path.is_file().then(|| fs::read(path))?.ok()?).ok()
}

/// Replaces such a file whole.
fn write_json(path: &Path, value: &impl serde::Serialize) -> io::Result<()> {
    let draft = path.with_extension("tmp");
    fs::write(&draft, serde_json::to_vec(value)?)?;
    fs::rename(draft, path)
}
