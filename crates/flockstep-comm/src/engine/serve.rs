//! Shares a turn's work out among the tasks, in the policy's order.
//!
//! The concurrency limit cannot deadlock, because turns are taken as locks are in a fixed order. A
//! task takes a worker's turn only when every worker has submitted it and every one with a lesser
//! id has started it. So a task that holds a turn waits only for turns on greater ids.

use std::collections::BTreeSet;

use flockstep_core::WorkerId;
use flockstep_core::message::comm::Tag;
use rustix::event::epoll::EventFlags;

use super::{Engine, Token};
use crate::link::wire::Frame;
use crate::link::{Body, Outbox, Phase};
use crate::policy::{Path, Ticket};
use crate::task::CHUNK_BYTES;

/// More than the frames of a full queue of tasks take.
const MAX_OUTBOX_BYTES: usize = 64 << 20;

impl Engine {
    /// Returns whether any task moved.
    pub(super) fn serve(&mut self) -> bool {
        let mut busy = self.admit();
        self.throttle.refill(self.now);
        let mut budget = CHUNK_BYTES;
        for Ticket { tag, .. } in self.ordered(&self.awake) {
            busy |= self.advance(tag, &mut budget);
        }
        busy
    }

    fn ordered(&self, tags: &BTreeSet<Tag>) -> Vec<Ticket> {
        let mut tickets: Vec<_> = tags.iter().map(|tag| self.active_tasks[tag].ticket).collect();
        self.arbiter.order(&mut tickets, self.now, |tag| {
            let links =
                self.active_tasks[&tag].each_party().filter_map(|(peer, _)| self.links.get(&peer));
            Path::worst(links.map(|link| (link.gauge.bandwidth(), link.stats.latency)))
        });
        tickets
    }

    /// Starts what the concurrency limit has room for, and returns whether there was any.
    fn admit(&mut self) -> bool {
        let Some(limit) = self.config.concurrency_limit else { return false };
        let me = self.config.id;
        self.candidates.extend(self.awake.iter().filter(|tag| {
            let active = &self.active_tasks[tag];
            !active.admitted
                && active.each_party().all(|(id, it)| it.opened && (id > me || it.admitted))
        }));
        let mut any = false;
        while self.turns_held < limit.get()
            && let Some(&Ticket { tag, .. }) = self.ordered(&self.candidates).first()
            && let Some(active) = self.active_tasks.get_mut(&tag)
        {
            (active.admitted, active.holds_turn) = (true, true);
            self.arbiter.serve(&mut active.ticket, self.now);
            for (peer, _) in active.each_party() {
                if let Some(link) = self.links.get_mut(&peer) {
                    link.send(&Frame::Admit { tag });
                }
            }
            self.turns_held += 1;
            self.candidates.remove(&tag);
            self.awake.insert(tag);
            any = true;
        }
        any
    }

    /// Gives one task its share of the turn, and returns whether it moved.
    fn advance(&mut self, tag: Tag, budget: &mut usize) -> bool {
        let Some(active) = self.active_tasks.get_mut(&tag).filter(|active| active.admitted) else {
            self.awake.remove(&tag);
            return false;
        };
        if active.started.is_none() && active.parties.iter().all(|party| party.admitted) {
            active.started = Some(self.now);
            self.meter.started(active.ticket.priority);
        }
        // What is cheap to send goes before the arithmetic, so that peers work at the same time.
        let mut moved = active.transmit(&mut self.links, &mut self.throttle, None);
        if moved && active.can_compute() {
            self.flush_all();
        }

        let Some(active) = self.active_tasks.get_mut(&tag) else { return true };
        match active.compute(budget, &mut self.scratch, &self.links) {
            Ok(worked) => moved |= worked,
            Err(fault) => {
                self.on_fault(tag, self.config.id, fault);
                return true;
            }
        }
        moved |= active.transmit(&mut self.links, &mut self.throttle, Some(self.turns));
        if moved {
            self.arbiter.serve(&mut active.ticket, self.now);
        }
        if active.is_complete() {
            self.succeed(tag);
            return true;
        }
        if !active.can_compute() && !active.can_send() {
            self.awake.remove(&tag);
        }
        moved
    }

    /// Writes what every link has queued, and returns whether any bytes went.
    pub(super) fn flush_all(&mut self) -> bool {
        let (mut any, mut not_reading) = (false, Vec::<WorkerId>::new());
        for (&peer, link) in self.links.iter_mut().filter(|(_, link)| link.phase == Phase::Up) {
            let Some(connection) = &mut link.connection else { continue };
            if link.outbox.len() > MAX_OUTBOX_BYTES {
                not_reading.push(peer);
            }
            if !link.outbox.blocked {
                let resolve = |body: &Body| {
                    &self.active_tasks[&body.tag].plan.slots[body.slot].bytes()[body.range.clone()]
                };
                match link.outbox.flush(connection, resolve) {
                    Ok(bytes) => {
                        link.stats.bytes_sent += bytes as u64;
                        any |= bytes > 0;
                    }
                    Err(error) => {
                        tracing::debug!(%peer, %error, "a write failed");
                        (link.phase, link.outbox) = (Phase::Broken, Outbox::default());
                        connection.end_writing();
                    }
                }
            }
            if link.awaits_room != link.outbox.blocked {
                link.awaits_room = link.outbox.blocked;
                let room = if link.awaits_room { EventFlags::OUT } else { EventFlags::empty() };
                self.poller.change(connection, Token::Link(peer), EventFlags::IN | room);
            }
        }
        for peer in not_reading {
            self.close(peer, "it does not read what it is sent");
        }
        any
    }
}
