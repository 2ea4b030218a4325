//! What a scheduler tells whoever started it, and what its events say of the run.

use std::time::Duration;

use flockstep_core::{Event, Summary};
use serde::{Deserialize, Serialize};

use crate::{Cause, Error};

/// One message from a scheduler to its launcher or its user.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all are events")]
pub enum Notice {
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

impl Notice {
    /// The warning for a drain that took longer than `timeout`.
    pub fn overdue(timeout: Duration) -> Self {
        let timeout = humantime::format_duration(timeout);
        Self::Warning(format!("the run did not save and stop within {timeout} (--drain-timeout)"))
    }
}

/// The result of the run, if `event` is its last.
pub fn outcome(event: &Event) -> Option<Result<Summary, Error>> {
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
pub fn step_of(event: &Event) -> Option<u64> {
    match *event {
        Event::StepCommitted { step, .. } | Event::TrainingStarted { step, .. } => Some(step),
        _ => None,
    }
}
