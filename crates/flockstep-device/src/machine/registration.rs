//! Registering with the scheduler, sending heartbeats, and coming back after a session is lost.

use std::time::Duration;

use flockstep_core::SessionId;
use flockstep_core::message::control::{Ending, Registration, Report};

use super::session::{FIRST_RETRY, State};
use super::{Action, Identity, Machine};
use crate::executor::Description;

/// Well under the time for which a new scheduler waits for survivors.
const LONGEST_RETRY: Duration = Duration::from_millis(200);
/// How long a worker that must stop looks for a scheduler that would save its state.
const LAST_CHANCE: Duration = Duration::from_secs(2);

impl Machine {
    pub(super) fn join(&mut self) {
        self.worker.session.heard = self.worker.now;
        self.register();
    }

    fn register(&mut self) {
        let Some(Description { outline, revision, probe, .. }) = self.worker.built.clone() else {
            return;
        };
        let session = self.worker.session.next_session;
        self.worker.session.next_session = SessionId(session.0.wrapping_add(1));
        let beat_at = self.worker.now + self.worker.config.heartbeat_interval();
        self.worker.session.state = State::Open { session, opened: self.worker.now, beat_at };
        self.worker.actions.push(Action::Connect(session));
        let Identity { run, peer, pid, has_run_dir, has_tls, .. } = self.worker.identity;
        let mut registration = Registration::new(run, peer, pid, outline, revision);
        let (device, place) = (self.worker.config.device.of_worker(0), &self.worker.identity.place);
        let serial = probe.as_ref().and_then(|probe| probe.serial.as_ref());
        registration.device = format!("{} on {place}", serial.unwrap_or(&device.to_string()));
        (registration.has_run_dir, registration.probe) = (has_run_dir, probe);
        registration.has_tls = has_tls;
        registration.held = self.worker.config.is_sharded().then(|| self.worker.held.clone());
        (registration.round, registration.head) = (self.round, self.worker.head);
        (registration.progress, registration.members) =
            (self.progress(), self.worker.session.members);
        self.worker.report(Report::Register(Box::new(registration)));
        if self.worker.session.leaving.is_some() {
            self.worker.report(Report::Leaving);
        }
        self.report_inability();
    }

    /// Notes a command on `session`, and says whether that is the open one.
    pub(super) fn hear(&mut self, session: SessionId) -> bool {
        let open = self.worker.session.id() == Some(session);
        if open {
            self.worker.session.heard = self.worker.now;
            self.worker.session.retry_delay = FIRST_RETRY;
        }
        open
    }

    pub(super) fn report_progress(&mut self) {
        if let State::Open { beat_at, .. } = &mut self.worker.session.state {
            *beat_at = self.worker.now + self.worker.config.heartbeat_interval();
        }
        self.worker.report(Report::Heartbeat(self.progress()));
    }

    pub(super) fn close_session(&mut self) {
        self.worker.actions.extend(self.worker.session.id().map(Action::Disconnect));
        self.worker.session.state =
            State::Closed { retry_at: self.worker.now + self.worker.session.retry_delay };
        self.worker.session.retry_delay = (2 * self.worker.session.retry_delay).min(LONGEST_RETRY);
    }

    pub(super) fn lose(&mut self, session: SessionId, cause: String) -> Result<(), Ending> {
        if self.worker.session.id() != Some(session) {
            return Ok(());
        }
        tracing::debug!(%cause, "lost the scheduler");
        self.close_session();
        self.drop_orders();
        self.leave_if_alone()?;
        if self.worker.now - self.worker.session.heard > self.worker.config.join_timeout {
            let waited = self.worker.config.join_timeout;
            return Err(Ending::Failed(format!(
                "no scheduler answered for {waited:?} (--join-timeout): {cause}"
            )));
        }
        Ok(())
    }

    pub(super) fn leave(&mut self) -> Result<(), Ending> {
        self.worker.session.leaving.get_or_insert(self.worker.now);
        self.worker.report(Report::Leaving);
        self.leave_if_alone()
    }

    /// With no scheduler, a worker that must stop does so, unless it may hold unsaved steps and
    /// the scheduler may only be restarting.
    fn leave_if_alone(&self) -> Result<(), Ending> {
        let (Some(asked), None) = (self.worker.session.leaving, self.worker.session.id()) else {
            return Ok(());
        };
        let has_trained = self.worker.head.is_some_and(|head| head.step > 0);
        let hopeful =
            has_trained && self.worker.now - asked.max(self.worker.session.heard) < LAST_CHANCE;
        if hopeful { Ok(()) } else { Err(Ending::Drained) }
    }

    pub(super) fn tend_session(&mut self) -> Result<(), Ending> {
        match self.worker.session.state {
            State::Closed { retry_at } if self.worker.now >= retry_at => self.register(),
            State::Open { session, opened, .. }
                if self.worker.now - self.worker.session.heard.max(opened)
                    > self.worker.config.heartbeat_timeout =>
            {
                self.lose(session, "the scheduler is silent".into())?;
            }
            State::Open { beat_at, .. } if self.worker.now >= beat_at => self.report_progress(),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn session_deadline(&self) -> Duration {
        let latest = self.worker.now + self.worker.config.heartbeat_interval();
        match self.worker.session.state {
            State::Unready => latest,
            State::Closed { retry_at: at } | State::Open { beat_at: at, .. } => at.min(latest),
        }
    }
}
