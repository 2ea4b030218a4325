//! The decisions of a scheduler that serves jobs and does not train: `input, now -> actions`.
//!
//! `plan` turns a job into assignments, `ledger` keeps what is left of each, and `dispatch` hands
//! that out a batch at a time.
//!
//! # Invariants
//!
//! - **Each item is in one place**: a device's queue, the orphans, a batch that one device has in
//!   hand, or the outputs. A batch is given back only as its device is forgotten or answers, so no
//!   item is returned twice.
//! - **Fenced.** An answer counts only if it names the round that is awaited from that device, and
//!   only for the submission that it was ordered for, whatever job has that id by then.
//! - **One model.** All devices have one revision, and have loaded the same checkpoint.
//! - **Every request is answered once**, and every job ends: each batch has bounded tries, and
//!   items that no device can take wait for `join_timeout` at most.

mod devices;
mod dispatch;
mod failures;
mod ledger;
mod plan;
mod requests;
mod speed;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use devices::Device;
use flockstep_core::job::{JobError, Limits};
use flockstep_core::message::control::{Answer, Ending, Order, Report};
use flockstep_core::patch::Patches;
use flockstep_core::time::AwakeTime;
use flockstep_core::{Config, Event, Head, Port, Revision, Round, RunId, SessionId, WorkerId};
use requests::{Ended, Running};

use crate::machine::{Action, Input, Start};

/// Counts submissions, as a job's id may be used again.
type Serial = u64;

/// The state machine of a scheduler that serves jobs.
#[derive(Debug)]
pub(crate) struct Machine {
    config: Config,
    limits: Limits,
    run: RunId,
    clock: AwakeTime,
    now: Duration,
    actions: Vec<Action>,
    /// The latest round given out.
    round: Round,
    next_beat: Duration,
    stopped: bool,

    revision: Option<Revision>,
    patches: Patches,
    restores: bool,
    /// What the devices hold, once the first is known to.
    head: Option<Head>,
    devices: BTreeMap<WorkerId, Device>,
    sessions: BTreeMap<SessionId, WorkerId>,
    joins: u32,
    /// Why the latest device left.
    last_loss: Option<String>,

    submissions: Serial,
    running: BTreeMap<Serial, Running>,
    ended: BTreeMap<String, Ended>,
}

impl Machine {
    /// A scheduler with no devices. They load the newest checkpoint, if `start` says there is one.
    pub(crate) fn new(config: &Config, start: Start, limits: Limits, now: Duration) -> Self {
        Self {
            config: config.clone(),
            limits,
            run: start.run,
            clock: AwakeTime::new(now, config.heartbeat_interval()),
            now: Duration::ZERO,
            actions: Vec::new(),
            round: Round { term: start.term, attempt: 0, step: 0 },
            next_beat: Duration::ZERO,
            stopped: false,
            revision: start.revision,
            patches: start.patches,
            restores: start.checkpoint.is_some(),
            head: start.checkpoint.is_none().then_some(Head::START),
            devices: BTreeMap::new(),
            sessions: BTreeMap::new(),
            joins: 0,
            last_loss: None,
            submissions: 0,
            running: BTreeMap::new(),
            ended: BTreeMap::new(),
        }
    }

    /// Takes one input at the clock reading `now`, and returns what to do.
    pub(crate) fn handle(&mut self, input: Input, now: Duration) -> Vec<Action> {
        if self.stopped {
            return Vec::new();
        }
        self.now = self.clock.advance(now);
        let is_routine = matches!(input, Input::Report(_, Report::Heartbeat(_)));
        match input {
            Input::Report(session, report) => self.report(session, report),
            Input::Closed(session) => {
                if let Some(&worker) = self.sessions.get(&session) {
                    self.remove(worker, "its connection closed".into());
                }
            }
            Input::Request(request) => self.serve(request),
            Input::Drain => self.stop(),
            Input::Tick => self.tick(),
            Input::Committed(..) => {}
        }
        if !is_routine {
            self.dispatch();
        }
        std::mem::take(&mut self.actions)
    }

    /// The clock reading by which the machine wants an [`Input::Tick`].
    pub(crate) fn deadline(&self) -> Duration {
        let waits = self.running.values().filter_map(Running::deadline);
        self.clock.reading_at(waits.fold(self.next_beat, Duration::min))
    }

    fn report(&mut self, session: SessionId, report: Report) {
        let Some(&worker) = self.sessions.get(&session) else {
            if let Report::Register(registration) = report {
                self.register(session, *registration);
            }
            return;
        };
        let Some(device) = self.devices.get_mut(&worker) else { return };
        device.heard = self.now;
        match report {
            // Fenced.
            Report::Answer { round, answer } if device.awaits(round) => match answer {
                Answer::Restored { head, skipped } => self.restored(worker, head, skipped),
                Answer::RestoreFailed { cause } => self.refuse(worker, cause),
                Answer::Processed(processed) => self.processed(worker, processed),
                _ => {}
            },
            Report::Leaving => self.leave(worker),
            Report::Failed { cause }
            | Report::Refused { cause }
            | Report::ComputeFailed { cause, .. } => self.remove(worker, cause),
            _ => {}
        }
    }

    fn tick(&mut self) {
        self.end_waits();
        if self.now < self.next_beat {
            return;
        }
        self.next_beat = self.now + self.config.heartbeat_interval();
        self.evict_silent();
        self.fail_stranded();
        self.ended.retain(|_, ended| self.now - ended.at <= self.limits.keep);
        for worker in self.workers(|_| true) {
            self.order(worker, Order::Heartbeat { members: self.devices.len() as u32 });
        }
    }

    fn stop(&mut self) {
        for serial in Vec::from_iter(self.running.keys().copied()) {
            self.end(serial, Some(JobError::Stopped));
        }
        for worker in self.workers(|_| true) {
            self.order(worker, Order::Dismiss(Ending::Finished));
        }
        self.devices.clear();
        self.stopped = true;
        self.actions.push(Action::Stop);
    }

    fn workers(&self, such: impl Fn(&Device) -> bool) -> Vec<WorkerId> {
        self.devices.iter().filter(|(_, device)| such(device)).map(|(&id, _)| id).collect()
    }

    fn order(&mut self, worker: WorkerId, order: Order) -> Round {
        self.send(self.devices[&worker].session, order)
    }

    fn send(&mut self, session: SessionId, order: Order) -> Round {
        self.round.attempt += 1;
        self.actions.push(Action::order(session, self.round, order));
        self.round
    }

    fn reply<T: Send + 'static>(&mut self, port: Port<T>, answer: T) {
        self.actions.push(Action::reply(port, answer));
    }

    fn emit(&mut self, event: Event) {
        self.actions.push(Action::Emit(event));
    }
}
