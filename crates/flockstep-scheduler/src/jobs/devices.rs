//! What a scheduler that serves jobs keeps about each device, and how a device gets the model.

use std::time::Duration;

use flockstep_core::job::DeviceStatus;
use flockstep_core::message::admin::MemberStatus;
use flockstep_core::message::control::{Ending, Order, Registration};
use flockstep_core::workload::Probe;
use flockstep_core::{Event, Head, Round, SessionId, WorkerId};

use super::ledger::Stretch;
use super::speed::History;
use super::{Machine, Serial};
use crate::cluster::Member;

pub(super) type Device = Member<DeviceState>;

#[derive(Debug, Default)]
pub(super) struct DeviceState {
    pub(super) probe: Option<Probe>,
    pub(super) pending: Option<Pending>,
    /// A second batch, which waits on the device so that it works through the round trip.
    pub(super) next: Option<Pending>,
    pub(super) history: History,
    /// The job of its latest batch. Jobs take turns.
    pub(super) served: Serial,
}

/// The order that a device has yet to answer.
#[derive(Debug)]
pub(super) struct Pending {
    pub(super) round: Round,
    /// When it was sent, or when the batch that it waited behind was answered.
    pub(super) since: Duration,
    pub(super) waited: bool,
    pub(super) purpose: Purpose,
}

#[derive(Debug)]
pub(super) enum Purpose {
    Restore,
    /// An empty batch, which measures the round trip, and waits behind whatever the device has left
    /// from an earlier session.
    Greeting,
    Batch(Serial, Stretch),
}

impl Device {
    pub(super) fn awaits(&self, round: Round) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.round == round)
    }

    /// Whether it may be given items.
    pub(super) fn is_ready(&self) -> bool {
        let is_batch = |pending: &Pending| matches!(pending.purpose, Purpose::Batch(..));
        !self.leaving && self.pending.as_ref().is_none_or(is_batch)
    }

    pub(super) fn memory(&self) -> Option<u64> {
        self.probe.as_ref()?.memory
    }

    /// A device that reports no memory is taken to have enough.
    pub(super) fn holds(&self, needed: Option<u64>) -> bool {
        self.memory().zip(needed).is_none_or(|(memory, needed)| needed <= memory)
    }

    pub(super) fn status(&self) -> DeviceStatus {
        let History { round_trip, items, .. } = self.history;
        DeviceStatus::new(self.peer.id, self.pid, self.probe.clone(), round_trip, items)
    }

    pub(super) fn member_status(&self, step: u64, now: Duration) -> MemberStatus {
        let mut status = MemberStatus::new(self.peer, self.rank);
        (status.step, status.last_seen, status.active) = (step, now - self.heard, self.is_ready());
        status.queues.compute = self.pending.iter().chain(&self.next).count() as u32;
        status
    }
}

impl Machine {
    pub(super) fn register(&mut self, session: SessionId, registration: Registration) {
        let worker = registration.peer.id;
        if let Some(reason) = self.objection(&registration) {
            return self.cluster.refuse(session, worker, reason);
        }
        self.remove(worker, "it opened a new connection".into());
        let state = DeviceState { probe: registration.probe.clone(), ..DeviceState::default() };
        self.cluster.admit(session, &registration, state);
        self.cluster.announce(worker);
        self.cluster.order(worker, Order::Patches(self.patches.clone()));
        match self.is_the_model(registration.head) {
            true => self.greet(worker),
            false => self.ask(worker, Order::Restore, Purpose::Restore),
        }
    }

    /// Why this worker cannot be a member, if it cannot.
    fn objection(&self, new: &Registration) -> Option<String> {
        if let Some(reason) = self.cluster.why_foreign(new) {
            return Some(reason);
        }
        if new.round.term > self.cluster.term() {
            return Some(format!("it has had a scheduler of the later term {}", new.round.term));
        }
        if !self.restores && !self.is_the_model(new.head) {
            return Some("it has trained, and this cluster serves the model as it is built".into());
        }
        let differences = self.cluster.differences(new, &self.config.allow_change);
        (!differences.is_empty()).then(|| differences.join("; "))
    }

    fn is_the_model(&self, head: Option<Head>) -> bool {
        self.head.zip(head).is_some_and(|(ours, theirs)| ours.same_history(&theirs))
    }

    pub(super) fn restored(&mut self, worker: WorkerId, head: Head, skipped: Vec<String>) {
        self.cluster.members[worker].pending = None;
        if self.head.is_none() {
            if head.step == 0 {
                return self.refuse(worker, "its store has no checkpoint".into());
            }
            self.head = Some(head);
            self.cluster.emit(Event::CheckpointRestored { step: head.step, skipped });
        }
        match self.head.filter(|ours| !ours.same_history(&head)) {
            None => self.greet(worker),
            Some(ours) => {
                let reason = format!(
                    "it has loaded a checkpoint of step {}, and the cluster serves another, of \
                     step {}: serve an exported model while its run trains on",
                    head.step, ours.step
                );
                self.refuse(worker, reason);
            }
        }
    }

    fn greet(&mut self, worker: WorkerId) {
        self.ask(worker, Order::Process(Box::default()), Purpose::Greeting);
    }

    pub(super) fn ask(&mut self, worker: WorkerId, order: Order, purpose: Purpose) {
        let (round, since) = (self.cluster.order(worker, order).round, self.cluster.now());
        let device = &mut self.cluster.members[worker];
        let waited = device.pending.is_some();
        let place = if waited { &mut device.next } else { &mut device.pending };
        *place = Some(Pending { round, since, waited, purpose });
    }

    pub(super) fn refuse(&mut self, worker: WorkerId, reason: String) {
        self.cluster.order(worker, Order::Dismiss(Ending::Refused(reason.clone())));
        self.remove(worker, reason);
    }

    /// A device that was asked to stop finishes the batches in hand, and others take the rest.
    pub(super) fn leave(&mut self, worker: WorkerId) {
        let device = &mut self.cluster.members[worker];
        device.leaving = true;
        self.running.values_mut().for_each(|job| job.ledger.disown(worker));
        if !matches!(device.pending, Some(Pending { purpose: Purpose::Batch(..), .. })) {
            self.cluster.order(worker, Order::Dismiss(Ending::Drained));
            self.remove(worker, "it was asked to stop".into());
        }
    }

    /// Forgets a device, and takes back its items. If it lives, it may register again.
    pub(super) fn remove(&mut self, worker: WorkerId, reason: String) {
        let Some(device) = self.cluster.close(worker, reason.clone()) else { return };
        self.cluster.emit(Event::WorkerLeft { worker, reason: reason.clone() });
        self.last_loss = Some(format!("{worker}: {reason}"));
        self.running.values_mut().for_each(|job| job.ledger.disown(worker));
        // Either batch may be what ended it, as the first one's answer may have been lost with it.
        for pending in device.state.pending.into_iter().chain(device.state.next) {
            if let Purpose::Batch(serial, batch) = pending.purpose {
                self.retry(serial, batch, worker, reason.clone());
            }
        }
    }
}
