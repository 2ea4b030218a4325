//! The state of the device's session with the scheduler.

use std::time::Duration;

use flockstep_core::SessionId;

pub(super) const FIRST_RETRY: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Session {
    pub(super) state: State,
    pub(super) next_session: SessionId,
    /// When a scheduler was last heard, or the first try began.
    pub(super) heard: Duration,
    pub(super) retry_delay: Duration,
    /// When the worker was asked to stop.
    pub(super) leaving: Option<Duration>,
    /// The members that the latest scheduler had.
    pub(super) members: u32,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum State {
    /// The workload is not built yet.
    Unready,
    Closed {
        retry_at: Duration,
    },
    Open {
        session: SessionId,
        opened: Duration,
        beat_at: Duration,
    },
}

impl Session {
    pub(super) fn new(first_session: SessionId) -> Self {
        Self {
            state: State::Unready,
            next_session: first_session,
            heard: Duration::ZERO,
            retry_delay: FIRST_RETRY,
            leaving: None,
            members: 0,
        }
    }

    pub(super) fn id(&self) -> Option<SessionId> {
        match self.state {
            State::Open { session, .. } => Some(session),
            _ => None,
        }
    }
}
