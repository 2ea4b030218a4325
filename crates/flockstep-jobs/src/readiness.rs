//! What a cluster's threads tell its callers of the devices, so that none has to poll.

use std::collections::BTreeSet;
use std::time::Duration;

use flockstep_core::job::JobError;
use flockstep_core::{Event, WorkerId};
use flockstep_run::Cause;
use parking_lot::{Condvar, Mutex};

#[derive(Debug, Default)]
pub(super) struct Readiness {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    ready: BTreeSet<WorkerId>,
    /// Whether all of this process's first devices have been ready at once.
    started: bool,
    /// Why one of them never was.
    failure: Option<Cause>,
    closed: bool,
}

impl Readiness {
    pub(super) fn observe(&self, event: Event) {
        match event {
            Event::WorkerReady { worker, .. } => drop(self.state.lock().ready.insert(worker)),
            Event::WorkerLeft { worker, .. } => drop(self.state.lock().ready.remove(&worker)),
            Event::WorkerRefused { worker, reason } => {
                tracing::warn!("{worker} is refused: {reason}")
            }
            Event::CheckpointRestored { step, skipped } if !skipped.is_empty() => {
                tracing::warn!("jobs use the checkpoint of step {step}: {}", skipped.join("; "))
            }
            _ => {}
        }
        self.changed.notify_all();
    }

    /// Fails the start for `cause`, or gives it back if the cluster has started.
    pub(super) fn fail_start(&self, cause: Cause) -> Option<Cause> {
        let mut state = self.state.lock();
        if state.started {
            return Some(cause);
        }
        state.failure.get_or_insert(cause);
        self.changed.notify_all();
        None
    }

    /// The scheduler has stopped.
    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_all();
    }

    /// Waits until the workers `0..count` are ready, or one of them has failed.
    pub(super) fn await_start(&self, count: u32) -> Result<(), Cause> {
        let is_pending = |state: &mut State| {
            let ready = state.ready.range(..WorkerId(count)).count();
            ready < count as usize && state.failure.is_none() && !state.closed
        };
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, is_pending);
        let stopped = state.closed.then(|| Cause::Failed("the scheduler has stopped".into()));
        let failure = state.failure.take().or(stopped);
        state.started = failure.is_none();
        failure.map_or(Ok(()), Err)
    }

    pub(super) fn await_devices(&self, wanted: usize, timeout: Duration) -> Result<(), JobError> {
        let is_pending = |state: &mut State| state.ready.len() < wanted && !state.closed;
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, is_pending, timeout);
        match state.ready.len() {
            _ if state.closed => Err(JobError::Stopped),
            ready if ready < wanted => Err(JobError::TooFewDevices { ready, wanted, timeout }),
            _ => Ok(()),
        }
    }
}
