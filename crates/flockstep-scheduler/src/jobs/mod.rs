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

use devices::{Device, DeviceState};
use flockstep_core::job::{JobError, Limits};
use flockstep_core::message::control::{Answer, Ending, Order, Report};
use flockstep_core::patch::Patches;
use flockstep_core::{Config, Head, SessionId, WorkerId};
use requests::{Ended, Running};

use crate::cluster::Cluster;
use crate::io::{Action, Input, Start};

/// Counts submissions, as a job's id may be used again.
type Serial = u64;

/// The state machine of a scheduler that serves jobs.
#[derive(Debug)]
pub(crate) struct Machine {
    config: Config,
    limits: Limits,
    cluster: Cluster<DeviceState>,
    stopped: bool,

    patches: Patches,
    /// Whether the devices load a checkpoint.
    restores: bool,
    /// What the devices hold, once the first is known to.
    head: Option<Head>,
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
            cluster: Cluster::new(config, &start, now),
            stopped: false,
            patches: start.patches,
            restores: start.checkpoint.is_some(),
            head: start.checkpoint.is_none().then_some(Head::START),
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
        self.cluster.set_clock(now);
        let is_routine = matches!(input, Input::Report(_, Report::Heartbeat(_)));
        match input {
            Input::Report(session, report) => self.report(session, report),
            Input::Closed(session) => {
                if let Some(worker) = self.cluster.members.of_session(session) {
                    self.remove(worker, "its connection closed".into());
                }
            }
            Input::Request(request) => self.serve(request),
            Input::Drain => self.stop(),
            Input::Tick => self.tick(),
            Input::Committed(..) | Input::SetAside(..) => {}
        }
        if !is_routine {
            self.dispatch();
        }
        self.cluster.take_actions()
    }

    /// The clock reading by which the machine wants an [`Input::Tick`].
    pub(crate) fn deadline(&self) -> Duration {
        self.cluster.wake_by(self.running.values().filter_map(Running::deadline).min())
    }

    fn report(&mut self, session: SessionId, report: Report) {
        let Some(worker) = self.cluster.hear(session) else {
            if let Report::Register(registration) = report {
                self.register(session, *registration);
            }
            return;
        };
        match report {
            Report::Answer { round, answer } if self.cluster.members[worker].awaits(round) => {
                match answer {
                    Answer::Restored { head, skipped } => self.restored(worker, *head, skipped),
                    Answer::RestoreFailed { cause } => self.refuse(worker, cause),
                    Answer::Processed(processed) => self.processed(worker, processed),
                    other => {
                        self.refuse(worker, format!("it answered {other:?}, as if it trained"))
                    }
                }
            }
            Report::Leaving | Report::Unable { .. } => self.leave(worker),
            Report::Failed { cause }
            | Report::Refused { cause }
            | Report::ComputeFailed { cause, .. } => self.remove(worker, cause),
            Report::Answer { .. }
            | Report::Register(_)
            | Report::Heartbeat(_)
            | Report::Remarks { .. }
            | Report::MemoryPeaked(_) => {}
        }
    }

    fn tick(&mut self) {
        self.end_waits();
        if self.cluster.heartbeat_is_due() {
            for (worker, reason) in self.cluster.silent() {
                self.remove(worker, reason);
            }
            self.fail_stranded();
            self.ended.retain(|_, ended| self.cluster.now() - ended.at <= self.limits.keep);
            self.cluster.send_heartbeats(|_| true);
        }
    }

    fn stop(&mut self) {
        for serial in Vec::from_iter(self.running.keys().copied()) {
            self.end(serial, Some(JobError::Stopped));
        }
        self.cluster.order_all(&Order::Dismiss(Ending::Finished));
        self.cluster.act(Action::Stop);
        self.stopped = true;
    }

    /// The `wanted` devices, in the order of their ids.
    fn workers(&self, wanted: impl Fn(&Device) -> bool) -> Vec<WorkerId> {
        self.cluster.members.by_id().filter(|device| wanted(device)).map(Device::id).collect()
    }
}
