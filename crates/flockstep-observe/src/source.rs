//! A run, as it is found on disk.

use std::path::PathBuf;

use flockstep_core::Event;

/// The words for an event that users are told of, given whether training has started.
pub(crate) type Describe = fn(&Event, bool) -> Option<String>;

/// The run that a [`Monitor`](crate::Monitor) follows, or that a [`report`](crate::report()) is of.
#[derive(Debug, Clone)]
pub struct Source {
    pub(crate) name: String,
    pub(crate) journal: PathBuf,
    pub(crate) usage: PathBuf,
    pub(crate) describe: Describe,
}

impl Source {
    /// The run that the page calls `name`, whose `events.jsonl` is `journal`.
    ///
    /// In `usage`, a monitor keeps how the workers spent their time. `describe` has the words for
    /// each event that users are told of, given whether training has started.
    pub fn new(name: String, journal: PathBuf, usage: PathBuf, describe: Describe) -> Self {
        Self { name, journal, usage, describe }
    }
}
