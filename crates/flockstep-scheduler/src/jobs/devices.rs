//! Devices coming and going.

use std::time::Duration;

use flockstep_core::job::DeviceStatus;
use flockstep_core::message::admin::MemberStatus;
use flockstep_core::message::comm::Peer;
use flockstep_core::message::control::{Ending, Order, Registration};
use flockstep_core::workload::Probe;
use flockstep_core::{Event, Head, Round, SessionId, WorkerId};

use super::ledger::Stretch;
use super::speed::History;
use super::{Action, Machine, Serial};
use crate::entry;

#[derive(Debug)]
pub(super) struct Device {
    pub(super) session: SessionId,
    peer: Peer,
    pid: u32,
    rank: u32,
    pub(super) probe: Option<Probe>,
    pub(super) heard: Duration,
    pub(super) leaving: bool,
    pub(super) errand: Option<Errand>,
    /// A second batch, which waits on the device so that it works through the round trip.
    pub(super) next: Option<Errand>,
    pub(super) history: History,
    /// The job of its latest batch. Jobs take turns.
    pub(super) served: Serial,
}

/// The order that a device has yet to answer.
#[derive(Debug)]
pub(super) struct Errand {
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
        self.errand.as_ref().is_some_and(|errand| errand.round == round)
    }

    /// Whether it may be given items.
    pub(super) fn is_ready(&self) -> bool {
        let is_batch = |errand: &Errand| matches!(errand.purpose, Purpose::Batch(..));
        !self.leaving && self.errand.as_ref().is_none_or(is_batch)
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
        status.queues.compute = self.errand.iter().chain(&self.next).count() as u32;
        status
    }
}

impl Machine {
    pub(super) fn register(&mut self, session: SessionId, registration: Registration) {
        let worker = registration.peer.id;
        if let Some(reason) = self.objection(&registration) {
            self.emit(Event::WorkerRefused { worker, reason: reason.clone() });
            self.send(session, Order::Dismiss(Ending::Refused(reason)));
            return self.actions.push(Action::Close(session, "the worker was turned away".into()));
        }
        self.remove(worker, "it opened a new connection".into());

        let Registration { peer, pid, probe, revision, head, .. } = registration;
        let rank = self.joins;
        (self.revision, self.joins) = (Some(revision), rank.saturating_add(1));
        let device = Device {
            session,
            peer,
            pid,
            rank,
            probe,
            heard: self.now,
            leaving: false,
            errand: None,
            next: None,
            history: History::default(),
            served: 0,
        };
        self.devices.insert(worker, device);
        self.sessions.insert(session, worker);
        self.emit(Event::WorkerJoined { worker, pid, rank });
        self.order(worker, Order::Patches(self.patches.clone()));
        match self.is_the_model(head) {
            true => self.greet(worker),
            false => self.ask(worker, Order::Restore, Purpose::Restore),
        }
    }

    /// One model: why this worker cannot be a member, if it cannot.
    fn objection(&self, new: &Registration) -> Option<String> {
        let namesake = self.devices.get(&new.peer.id).map(|old| (old.peer, old.pid));
        if let Some(reason) = entry::stranger(new, self.run, namesake) {
            return Some(reason);
        }
        if new.round.term > self.round.term {
            return Some(format!("it has had a scheduler of the later term {}", new.round.term));
        }
        if !self.restores && !self.is_the_model(new.head) {
            return Some("it has trained, and this cluster serves the model as it is built".into());
        }
        let allowed = if self.joins == 0 { &self.config.allow_change[..] } else { &[] };
        let differences = entry::differences(new, self.revision.as_ref(), allowed);
        (!differences.is_empty()).then(|| differences.join("; "))
    }

    fn is_the_model(&self, head: Option<Head>) -> bool {
        self.head.zip(head).is_some_and(|(ours, theirs)| ours.same_history(&theirs))
    }

    pub(super) fn restored(&mut self, worker: WorkerId, head: Head, skipped: Vec<String>) {
        self.devices.entry(worker).and_modify(|device| device.errand = None);
        if self.head.is_none() {
            if head.step == 0 {
                return self.refuse(worker, "its store has no checkpoint".into());
            }
            self.head = Some(head);
            self.emit(Event::CheckpointRestored { step: head.step, skipped });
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
        let round = self.order(worker, order);
        let Some(device) = self.devices.get_mut(&worker) else { return };
        let waited = device.errand.is_some();
        let place = if waited { &mut device.next } else { &mut device.errand };
        *place = Some(Errand { round, since: self.now, waited, purpose });
    }

    pub(super) fn refuse(&mut self, worker: WorkerId, reason: String) {
        self.order(worker, Order::Dismiss(Ending::Refused(reason.clone())));
        self.remove(worker, reason);
    }

    /// A device that was asked to stop finishes the batches in hand, and others take the rest.
    pub(super) fn leave(&mut self, worker: WorkerId) {
        let Some(device) = self.devices.get_mut(&worker) else { return };
        device.leaving = true;
        self.running.values_mut().for_each(|job| job.ledger.disown(worker));
        if !matches!(device.errand, Some(Errand { purpose: Purpose::Batch(..), .. })) {
            self.order(worker, Order::Dismiss(Ending::Drained));
            self.remove(worker, "it was asked to stop".into());
        }
    }

    /// Forgets a device, and takes back its items. If it lives, it may register again.
    pub(super) fn remove(&mut self, worker: WorkerId, reason: String) {
        let Some(device) = self.devices.remove(&worker) else { return };
        self.sessions.remove(&device.session);
        self.emit(Event::WorkerLeft { worker, reason: reason.clone() });
        self.actions.push(Action::Close(device.session, reason.clone()));
        self.last_loss = Some(format!("{worker}: {reason}"));
        self.running.values_mut().for_each(|job| job.ledger.disown(worker));
        // Either batch may be what ended it, as the first one's answer may have been lost with it.
        for errand in device.errand.into_iter().chain(device.next) {
            if let Purpose::Batch(serial, batch) = errand.purpose {
                self.retry(serial, batch, worker, reason.clone());
            }
        }
    }

    pub(super) fn evict_silent(&mut self) {
        let timeout = self.config.heartbeat_timeout;
        for worker in self.workers(|device| self.now - device.heard > timeout) {
            self.remove(worker, entry::silence(timeout));
        }
    }
}
