//! The two supervision trees: a worker's, and a scheduler's.
//!
//! Neither knows whether the other is in this process, because each only gets a port to it.
//!
//! Invariants:
//! - A node is never half alive. When one of its actors ends unasked, all do, and the node's result
//!   names the actor and the cause.
//! - A node that was asked to drain ends within `--drain-timeout`.

mod scheduler;
mod supervisor;
#[cfg(test)]
mod tests;
mod worker;

use flockstep_core::{Event, Summary};
use serde::{Deserialize, Serialize};

pub(crate) use scheduler::{Office, Scheduler};
pub(crate) use worker::Worker;

use crate::Error;
use crate::error::{Cause, os};

/// What a scheduler's node tells whoever started it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Notice {
    Event(Event),
    /// Something for the user that is no event, such as a journal that cannot be written.
    Warning(String),
    /// The same, for something that is as it should be.
    Note(String),
    /// The dashboard is served.
    Dashboard {
        url: String,
        has_secret: bool,
    },
    /// The scheduler was asked to save and stop.
    Draining,
    /// The scheduler actor still answers.
    Alive,
}

/// The result of the run, if `event` is its last.
pub(crate) fn outcome(event: &Event) -> Option<Result<Summary, Error>> {
    match event {
        Event::RunFinished { summary, .. } => Some(Ok(summary.clone())),
        &Event::RunStopped { step, checkpoint } => {
            Some(Err(Cause::Stopped { step, checkpoint }.into()))
        }
        Event::RunFailed { cause } if cause.starts_with(Event::REFUSED) => {
            Some(Err(Cause::Refused(cause.clone()).into()))
        }
        Event::RunFailed { cause } => Some(Err(Cause::Failed(cause.clone()).into())),
        _ => None,
    }
}

/// The committed step at which `event` shows the run to be, if it shows that.
pub(crate) fn step_of(event: &Event) -> Option<u64> {
    match *event {
        Event::StepCommitted { step, .. } | Event::TrainingStarted { step, .. } => Some(step),
        _ => None,
    }
}

/// Runs `work` with all of its actors on this thread. They only pass messages, so one thread is
/// enough, and a message then wakes no other.
pub(crate) fn block_on(work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(os("start the async runtime"))?;
    let result = runtime.block_on(work);
    // A write that is stuck must not keep the process alive.
    runtime.shutdown_background();
    result
}
