//! The device's session with the scheduler: registering, heartbeats, and coming back.

use std::time::Duration;

use flockstep_core::SessionId;
use flockstep_core::message::control::{Ending, Registration, Report};

use super::{Action, Identity, Machine};
use crate::executor::Description;

const FIRST_RETRY: Duration = Duration::from_millis(10);
/// Well under the time for which a new scheduler waits for survivors.
const LONGEST_RETRY: Duration = Duration::from_millis(200);
/// How long a worker that must stop looks for a scheduler that would save its state.
const LAST_CHANCE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Link {
    state: State,
    next_session: SessionId,
    /// When a scheduler was last heard, or the first try began.
    heard: Duration,
    retry_delay: Duration,
    /// When the worker was asked to stop.
    leaving: Option<Duration>,
    /// The members that the latest scheduler had.
    pub(super) members: u32,
}

#[derive(Debug, Clone, Copy)]
enum State {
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

impl Link {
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

    fn session(&self) -> Option<SessionId> {
        match self.state {
            State::Open { session, .. } => Some(session),
            _ => None,
        }
    }
}

impl Machine {
    pub(super) fn join(&mut self) {
        self.link.heard = self.now;
        self.register();
    }

    fn register(&mut self) {
        let Some(Description { outline, revision, probe, .. }) = self.built.clone() else { return };
        let session = self.link.next_session;
        self.link.next_session = SessionId(session.0.wrapping_add(1));
        let beat_at = self.now + self.config.heartbeat_interval();
        self.link.state = State::Open { session, opened: self.now, beat_at };
        self.actions.push(Action::Connect(session));
        let Identity { run, peer, pid, has_run_dir, .. } = self.identity;
        let mut registration = Registration::new(run, peer, pid, outline, revision);
        (registration.has_run_dir, registration.probe) = (has_run_dir, probe);
        (registration.round, registration.head) = (self.round, self.head);
        (registration.progress, registration.members) = (self.progress(), self.link.members);
        self.report(Report::Register(Box::new(registration)));
        if self.link.leaving.is_some() {
            self.report(Report::Leaving);
        }
        self.report_inability();
    }

    /// Notes a command on `session`, and says whether that is the open one.
    pub(super) fn hear(&mut self, session: SessionId) -> bool {
        let open = self.link.session() == Some(session);
        if open {
            self.link.heard = self.now;
            self.link.retry_delay = FIRST_RETRY;
        }
        open
    }

    /// A report with no session is dropped: the next registration says all that matters.
    pub(super) fn report(&mut self, report: Report) {
        self.actions.extend(self.link.session().map(|session| Action::Report(session, report)));
    }

    pub(super) fn report_progress(&mut self) {
        if let State::Open { beat_at, .. } = &mut self.link.state {
            *beat_at = self.now + self.config.heartbeat_interval();
        }
        self.report(Report::Heartbeat(self.progress()));
    }

    pub(super) fn close_session(&mut self) {
        self.actions.extend(self.link.session().map(Action::Disconnect));
        self.link.state = State::Closed { retry_at: self.now + self.link.retry_delay };
        self.link.retry_delay = (2 * self.link.retry_delay).min(LONGEST_RETRY);
    }

    pub(super) fn lose(&mut self, session: SessionId, cause: String) -> Result<(), Ending> {
        if self.link.session() != Some(session) {
            return Ok(());
        }
        tracing::debug!(%cause, "lost the scheduler");
        self.close_session();
        self.drop_orders();
        self.leave_if_alone()?;
        if self.now - self.link.heard > self.config.join_timeout {
            let waited = self.config.join_timeout;
            return Err(Ending::Failed(format!(
                "no scheduler answered for {waited:?} (--join-timeout): {cause}"
            )));
        }
        Ok(())
    }

    pub(super) fn leave(&mut self) -> Result<(), Ending> {
        self.link.leaving.get_or_insert(self.now);
        self.report(Report::Leaving);
        self.leave_if_alone()
    }

    /// With no scheduler, a worker that must stop does so, unless it may hold unsaved steps and
    /// the scheduler may only be restarting.
    fn leave_if_alone(&self) -> Result<(), Ending> {
        let (Some(asked), None) = (self.link.leaving, self.link.session()) else { return Ok(()) };
        let has_trained = self.head.is_some_and(|head| head.step > 0);
        let hopeful = has_trained && self.now - asked.max(self.link.heard) < LAST_CHANCE;
        if hopeful { Ok(()) } else { Err(Ending::Drained) }
    }

    pub(super) fn tend_link(&mut self) -> Result<(), Ending> {
        match self.link.state {
            State::Closed { retry_at } if self.now >= retry_at => self.register(),
            State::Open { session, opened, .. }
                if self.now - self.link.heard.max(opened) > self.config.heartbeat_timeout =>
            {
                self.lose(session, "the scheduler is silent".into())?;
            }
            State::Open { beat_at, .. } if self.now >= beat_at => self.report_progress(),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn link_deadline(&self) -> Duration {
        let latest = self.now + self.config.heartbeat_interval();
        match self.link.state {
            State::Unready => latest,
            State::Closed { retry_at: at } | State::Open { beat_at: at, .. } => at.min(latest),
        }
    }
}
