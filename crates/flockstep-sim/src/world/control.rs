//! A model of the control plane: sessions that deliver in order, late, twice, or not at all.

use std::time::Duration;

use flockstep_core::message::control::{Command, DeviceMsg, Report};
use flockstep_core::{SessionId, WorkerId};
use flockstep_device::machine as device;
use flockstep_scheduler::machine::Input;

use super::{Happening, ToScheduler, ToWorker, World};

#[derive(Debug)]
pub(super) struct Session {
    pub(super) worker: WorkerId,
    pub(super) term: u64,
    /// Whether new messages get through.
    intact: bool,
    open_at_scheduler: bool,
    /// The latest arrival in each direction, which the next may not overtake.
    arrivals: [Duration; 2],
}

#[derive(Clone, Copy)]
enum Direction {
    Up,
    Down,
}

fn disconnected(session: SessionId, cause: String) -> ToWorker {
    ToWorker::Input(device::Input::Message(DeviceMsg::Disconnected { session, cause }))
}

impl World<'_> {
    pub(super) fn sessions_where(&self, wanted: impl Fn(&Session) -> bool) -> Vec<SessionId> {
        self.sessions
            .iter()
            .filter(|(_, session)| session.intact && wanted(session))
            .map(|(&id, _)| id)
            .collect()
    }

    /// A worker reaches any scheduler that exists, an out-of-date one too.
    pub(super) fn connect(&mut self, worker: WorkerId, session: SessionId) {
        match self.random.choice(self.schedulers.keys()) {
            Some(&term) => {
                self.sessions.insert(
                    session,
                    Session {
                        worker,
                        term,
                        intact: true,
                        open_at_scheduler: true,
                        arrivals: [self.now; 2],
                    },
                );
            }
            None => self.after(
                self.scenario.latency,
                Happening::Worker(worker, disconnected(session, "refused".into())),
            ),
        }
    }

    /// When a message that is sent now arrives. A partition holds messages back, as TCP does.
    fn arrival(
        &mut self,
        session: SessionId,
        direction: Direction,
    ) -> Option<(Duration, WorkerId, u64)> {
        let delay = self.jitter(self.scenario.latency);
        let session = self.sessions.get_mut(&session).filter(|session| session.intact)?;
        let healed =
            self.workers.get(&session.worker).map_or(self.now, |worker| worker.isolated_until);
        let arrival = &mut session.arrivals[direction as usize];
        *arrival = (*arrival).max(self.now.max(healed) + delay);
        Some((*arrival, session.worker, session.term))
    }

    /// When a message that arrives at `time` arrives again, if it does.
    fn echo(&mut self, time: Duration) -> Option<Duration> {
        let delay =
            (self.scenario.pace + self.scenario.latency).mul_f64(20.0 * self.random.f64().powi(3));
        (self.random.f64() < self.scenario.duplicates).then_some(time + delay)
    }

    pub(super) fn send_report(&mut self, session: SessionId, report: Report) {
        let Some((time, _, term)) = self.arrival(session, Direction::Up) else { return };
        for time in [time].into_iter().chain(self.echo(time)) {
            self.at(
                time,
                Happening::Scheduler(
                    term,
                    ToScheduler::Input(Input::Report(session, report.clone())),
                ),
            );
        }
    }

    pub(super) fn send_command(&mut self, session: SessionId, command: Box<Command>) {
        let Some((time, worker, _)) = self.arrival(session, Direction::Down) else { return };
        for time in [time].into_iter().chain(self.echo(time)) {
            let message = DeviceMsg::Command { session, command: command.clone() };
            self.at(
                time,
                Happening::Worker(worker, ToWorker::Input(device::Input::Message(message))),
            );
        }
    }

    pub(super) fn hang_up_on_scheduler(&mut self, session: SessionId) {
        if let Some((time, _, term)) = self.arrival(session, Direction::Up) {
            self.at(time, Happening::Scheduler(term, ToScheduler::Input(Input::Closed(session))));
        }
    }

    pub(super) fn hang_up_on_worker(&mut self, session: SessionId, cause: String) {
        self.close_at_scheduler(session);
        if let Some((time, worker, _)) = self.arrival(session, Direction::Down) {
            self.at(time, Happening::Worker(worker, disconnected(session, cause)));
        }
    }

    /// Loses some of what is in flight, and tells each end. The scheduler is not always told.
    pub(super) fn break_session(&mut self, session: SessionId) {
        // What waits for a frozen process has arrived already, so the cut comes after it.
        let workers = self.workers.values().map(|worker| worker.frozen_until);
        let thaw = workers.chain(self.schedulers.values().map(|s| s.frozen_until)).max();
        let cut = self.now.max(thaw.unwrap_or_default())
            + self.scenario.latency.mul_f64(self.random.f64());
        self.queue.retain(|&(time, _), happening| match happening {
            Happening::Scheduler(_, ToScheduler::Input(Input::Report(its, _)))
            | Happening::Worker(
                _,
                ToWorker::Input(device::Input::Message(DeviceMsg::Command {
                    session: its, ..
                })),
            ) => *its != session || time < cut,
            _ => true,
        });
        if let Some((time, worker, _)) = self.arrival(session, Direction::Down) {
            self.at(time, Happening::Worker(worker, disconnected(session, "reset".into())));
        }
        if self.random.u8(..5) > 0 {
            self.hang_up_on_scheduler(session);
        }
        self.sessions.entry(session).and_modify(|session| session.intact = false);
    }

    pub(super) fn scheduler_listens(&self, session: SessionId) -> bool {
        self.sessions.get(&session).is_some_and(|session| session.open_at_scheduler)
    }

    /// Says whether the session was open there.
    pub(super) fn close_at_scheduler(&mut self, session: SessionId) -> bool {
        self.sessions
            .get_mut(&session)
            .is_some_and(|session| std::mem::take(&mut session.open_at_scheduler))
    }
}
