//! A run, as it is found on disk and in its store.

use std::path::PathBuf;
use std::sync::Arc;

use flockstep_core::Event;

/// The words for an event that users are told of, given whether training has started.
pub(crate) type Describe = fn(&Event, bool) -> Option<String>;

/// The run that a [`Monitor`](crate::Monitor) follows, or that a [`report`](crate::report()) is of.
#[derive(Debug, Clone)]
pub struct Source {
    /// What the page calls it.
    pub name: String,
    /// Its `events.jsonl`.
    pub journal: PathBuf,
    /// Where a monitor keeps how the workers spent their time.
    pub usage: PathBuf,
    /// The words for each event that users are told of, given whether training has started.
    pub describe: Describe,
    /// What it has now.
    pub holdings: Arc<dyn Holdings>,
}

/// What a run has now, which its events do not tell: checkpoints are deleted and pinned with no
/// event, and a launch may drop patches. The methods may block.
pub trait Holdings: std::fmt::Debug + Send + Sync {
    /// The checkpoints in its store, abandoned ones too, or why that cannot be read.
    fn checkpoints(&self) -> Result<Vec<Stored>, String>;

    /// The step after which each recorded patch holds, if the record can be read.
    fn patches(&self) -> Option<Vec<u64>>;
}

/// A checkpoint in a run's store.
#[derive(Debug, Clone, Default)]
pub struct Stored {
    /// The step whose state it has.
    pub step: u64,
    /// Its id, if the run has gone back from that state.
    pub abandoned: Option<String>,
    /// Its size.
    pub bytes: u64,
    /// Whether `--keep-best` makes it the final model.
    pub best: bool,
    /// Whether it is kept however old it gets.
    pub pinned: bool,
    /// The name and the value of the metric that it is judged by.
    pub score: Option<(String, f64)>,
    /// What is wrong with it.
    pub damage: Option<String>,
}

/// A run's [`Holdings`] at one time.
#[derive(Debug)]
pub(crate) struct Inventory {
    /// It has the effects of all events up to this time.
    pub time: f64,
    pub checkpoints: Result<Vec<Stored>, String>,
    pub patches: Option<Vec<u64>>,
}

impl Inventory {
    pub(crate) fn take(holdings: &dyn Holdings, time: f64) -> Self {
        Self { time, checkpoints: holdings.checkpoints(), patches: holdings.patches() }
    }

    /// What stands in while the store has not answered.
    pub(crate) fn missing() -> Self {
        Self { time: 0.0, checkpoints: Err("it has not answered".into()), patches: None }
    }
}
