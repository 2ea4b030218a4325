//! How tasks begin and end.

use std::sync::Arc;

use flockstep_core::WorkerId;
use flockstep_core::message::comm::{CommError, Priority, Tag, Task};

use super::{Engine, Reply};
use crate::link::wire::{Frame, Offer};
use crate::link::{Announced, Link};
use crate::plan::Plan;
use crate::policy::Ticket;
use crate::task::{ActiveTask, Fault};

impl Engine {
    fn cancelled(&self) -> CommError {
        CommError::Cancelled { by: self.config.id }
    }

    pub(super) fn submit(&mut self, task: Task, reply: Reply) {
        let Task { tag, priority, estimate, created, timeout, .. } = task;
        let me = self.config.id;
        let plan = if self.active_tasks.contains_key(&tag) {
            Err(CommError::Invalid { on: me, cause: format!("another task has the tag {tag}") })
        } else if let Some(error) = self.ended(tag) {
            Err(error)
        } else {
            Plan::new(task, me, self.config.compress_above)
                .map_err(|cause| CommError::Invalid { on: me, cause })
                .inspect_err(|error| self.bury(tag, error))
        };
        let plan = match plan {
            Ok(plan) => plan,
            Err(error) => {
                self.meter.count(false);
                return self.answers.push_back((reply, Err(error)));
            }
        };

        self.submissions += 1;
        let number = self.submissions;
        let ticket = Ticket { tag, number, priority, estimate, bytes: 0, created, served: created };
        let mut active = Box::new(ActiveTask::new(tag, plan, ticket, timeout));
        active.admitted = self.config.concurrency_limit.is_none()
            || priority == Priority::Critical
            || !active.plan.takes_a_turn();
        let early = self.announce(&mut active);
        self.deadlines.extend(active.deadline().map(|at| (at, tag)));
        self.active_tasks.insert(tag, active);
        self.replies.insert(tag, reply);
        self.awake.insert(tag);
        self.meter.submitted(priority);
        for (peer, early) in early {
            let outcome = early.map_err(Fault::Task).and_then(|it| self.replay(tag, peer, it));
            if let Err(fault) = outcome {
                self.on_fault(tag, peer, fault);
            }
        }
    }

    /// Tells each peer of the `active` task, and returns what they have sent for it so far.
    fn announce(
        &mut self,
        active: &mut ActiveTask,
    ) -> Vec<(WorkerId, Result<Announced, CommError>)> {
        let mut arrived = Vec::new();
        for (peer, party) in active.plan.peers.iter().zip(&mut active.parties) {
            let new = || Link::new(peer.id, Some(peer.address), self.now);
            let link = self.links.entry(peer.id).or_insert_with(new);
            link.unshare_freed();
            if active.plan.is_probe() {
                party.ping = link.send_ping(self.now);
                continue;
            }
            let early = link.early.take(active.tag);
            party.gone = matches!(early, Some(Err(_)));
            if !party.gone {
                let (signature, streams) = (active.plan.signature, party.streams_out);
                let offer = Offer { signature, streams, admitted: active.admitted };
                link.send(&Frame::Open { tag: active.tag, offer });
            }
            arrived.extend(early.map(|early| (peer.id, early)));
        }
        if !active.plan.is_probe() && self.links.len() > active.parties.len() {
            for (&peer, link) in self.links.iter_mut().filter(|(id, _)| !active.hears(**id)) {
                if let Some(Ok(_)) = link.early.take(active.tag) {
                    let error = Box::new(uninvited(self.config.id, peer));
                    link.send(&Frame::Abort { tag: active.tag, error });
                }
            }
        }
        arrived
    }

    fn replay(&mut self, tag: Tag, peer: WorkerId, early: Announced) -> Result<(), Fault> {
        if let (Some(active), Some(link)) =
            (self.active_tasks.get_mut(&tag), self.links.get_mut(&peer))
        {
            active.accept(link, &early.offer, &self.config)?;
            for (stream, bytes) in early.data {
                active.copy_in((peer, stream), &bytes, &self.scratch.pool)?;
            }
        }
        Ok(())
    }

    /// Why the task `tag` can no longer run here, if that is known.
    pub(super) fn ended(&self, tag: Tag) -> Option<CommError> {
        if self.floors.get(&tag.channel).is_some_and(|&floor| tag < floor) {
            return Some(self.cancelled());
        }
        self.failures.get(tag).cloned()
    }

    /// Records a failure, and tells the peers that have announced the task without being heard.
    fn bury(&mut self, tag: Tag, error: &CommError) {
        self.failures.insert(tag, error);
        for link in self.links.values_mut() {
            if let Some(Ok(_)) = link.early.take(tag) {
                link.send(&Frame::Abort { tag, error: Box::new(error.clone()) });
            }
        }
    }

    /// Handles a fault of the task `tag`, met in dealing with `peer`.
    pub(super) fn on_fault(&mut self, tag: Tag, peer: WorkerId, fault: Fault) {
        match fault {
            Fault::Task(error) => self.fail(tag, error),
            Fault::Memory(cause) => {
                self.fail(tag, CommError::OutOfMemory { on: self.config.id, cause });
            }
            Fault::Link(violation) => self.close(peer, &violation.to_string()),
            Fault::HungUp(peer) => self.close(peer, "it closed the connection"),
        }
    }

    fn remove(&mut self, tag: Tag, succeeded: bool) -> Option<(Box<ActiveTask>, Reply)> {
        let (active, reply) = self.active_tasks.remove(&tag).zip(self.replies.remove(&tag))?;
        self.awake.remove(&tag);
        self.candidates.remove(&tag);
        self.turns_held -= usize::from(active.holds_turn);
        if let Some(at) = active.deadline() {
            self.deadlines.remove(&(at, tag));
        }
        if self.active_tasks.is_empty() {
            self.arbiter.rest();
        }
        self.meter.ended(active.ticket.priority, active.ticket.created, active.started, succeeded);
        for link in self.links.values_mut() {
            link.outbox
                .detach(tag, |body| &active.plan.slots[body.slot].bytes()[body.range.clone()]);
        }
        Some((active, reply))
    }

    pub(super) fn succeed(&mut self, tag: Tag) {
        if let Some((active, reply)) = self.remove(tag, true) {
            self.meter.saved(active.plan.bytes_saved());
            for (peer, _) in active.each_party().filter(|_| !active.plan.is_probe()) {
                if let Some(link) = self.links.get_mut(&peer) {
                    link.outbox.owed = !link.outbox.is_empty();
                }
            }
            self.answers.push_back((reply, Ok(active.into_answer())));
            // What was sent may have gone with the task, and the next task may be far off.
            self.links.values_mut().for_each(Link::unshare_freed);
        }
    }

    /// Ends the task `tag` here and on its peers, if it has not ended.
    pub(super) fn fail(&mut self, tag: Tag, error: CommError) {
        let Some((mut active, reply)) = self.remove(tag, false) else { return };
        tracing::debug!(%tag, %error, "a task failed");
        if !active.plan.is_probe() {
            let slots = Arc::new(std::mem::take(&mut active.plan.slots));
            for (peer, party) in active.each_party().filter(|(_, party)| !party.gone) {
                let Some(link) = self.links.get_mut(&peer) else { continue };
                link.eager -= party.credit;
                link.send(&Frame::Abort { tag, error: Box::new(error.clone()) });
                if party.lent > 0 {
                    link.pinned.insert(tag, Arc::clone(&slots));
                }
            }
            self.bury(tag, &error);
        }
        self.answers.push_back((reply, Err(error)));
    }

    /// A task that was never submitted is cancelled too, so that its peers do not wait for it.
    pub(super) fn cancel(&mut self, tag: Tag) {
        if self.active_tasks.contains_key(&tag) {
            self.fail(tag, self.cancelled());
        } else {
            self.abandon(tag, &self.cancelled());
        }
    }

    /// Fails a task that will never be submitted, unless another has had its tag.
    pub(super) fn abandon(&mut self, tag: Tag, error: &CommError) {
        if !self.active_tasks.contains_key(&tag) && self.ended(tag).is_none() {
            self.bury(tag, error);
        }
    }

    pub(super) fn retire(&mut self, below: Tag) {
        let floor = self.floors.entry(below.channel).or_insert(below);
        *floor = below.max(*floor);
        let (tags, error) =
            (Tag { channel: below.channel, ..Tag::default() }..below, self.cancelled());
        while let Some((&tag, _)) = self.active_tasks.range(tags.clone()).next() {
            self.fail(tag, error.clone());
        }
        self.failures.retire(tags.clone());
        for link in self.links.values_mut() {
            for tag in link.early.retire(tags.clone()) {
                link.send(&Frame::Abort { tag, error: Box::new(error.clone()) });
            }
        }
    }
}

/// The error for a `peer` that announces a task in which `me` has no part for it.
pub(super) fn uninvited(me: WorkerId, peer: WorkerId) -> CommError {
    CommError::Mismatch {
        what: "group".into(),
        one: (me, format!("one without {peer}")),
        other: (peer, format!("one with {me}")),
    }
}
