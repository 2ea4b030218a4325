//! Hands a task's ready bytes to its links: as a loan, as a copy, or straight from their buffer.

use std::cmp::Reverse;
use std::time::Instant;

use super::{ActiveTask, CHUNK_BYTES, EAGER_BYTES, Party};
use crate::link::wire::{Frame, MAX_PAYLOAD_BYTES};
use crate::link::{Body, EAGER_WINDOW, Link, Links};
use crate::throttle::Throttle;

/// A smaller chunk's time says more of a link's latency than of its bandwidth.
const TIMED_BYTES: usize = 16 << 10;

impl ActiveTask {
    /// The outflow to serve next for `party`, and how many of its bytes are ready. Later stages go
    /// first, and then whichever is furthest behind, since its reader needs all of them.
    fn next_outflow(&self, party: &Party) -> Option<(usize, usize)> {
        if party.unsent == 0 || !self.admitted {
            return None;
        }
        let waiting = party.outflows.iter().filter_map(|&index| {
            let flow = &self.plan.outflows[index];
            let (sent, ready) =
                (self.sent[index], flow.value.format.bytes(self.ready(&flow.value)));
            (ready > sent).then_some((Reverse(flow.id.stage), sent, index, ready))
        });
        waiting.min().map(|(_, _, index, ready)| (index, ready))
    }

    /// Whether it has bytes that wait for nothing but a link or the bandwidth limit.
    pub(crate) fn can_send(&self) -> bool {
        let has_credit = |party: &Party| party.admitted || party.bytes_out <= EAGER_BYTES;
        self.parties.iter().any(|party| has_credit(party) && self.next_outflow(party).is_some())
    }

    /// Queues what each link has room for, and returns whether there was any. Large chunks go only
    /// if `turn` is given, and then one to each link that has had none in that turn.
    pub(crate) fn transmit(
        &mut self,
        links: &mut Links,
        throttle: &mut Throttle,
        turn: Option<u64>,
    ) -> bool {
        let mut any = false;
        for index in 0..self.parties.len() {
            let Some(link) = links.get_mut(&self.plan.peers[index].id) else { continue };
            while link.takes_data()
                && let Some((flow, ready)) = self.next_outflow(&self.parties[index])
                && let Some(limit) = throttle.allowance()
                && let Some(bytes) = self.send(index, flow, (ready, limit), link, turn)
            {
                throttle.spend(bytes);
                self.sent[flow] += bytes;
                self.parties[index].unsent -= bytes;
                any = true;
            }
            let party = &mut self.parties[index];
            if party.owes_done && party.unread == 0 {
                party.owes_done = false;
                link.send(&Frame::Done { tag: self.tag, nanos: party.reading.as_nanos() as u64 });
            }
        }
        any
    }

    /// Queues up to `limit` of the `ready` bytes of an outflow, and returns how many.
    fn send(
        &mut self,
        party: usize,
        flow: usize,
        (ready, limit): (usize, usize),
        link: &mut Link,
        turn: Option<u64>,
    ) -> Option<usize> {
        let (tag, stream) = (self.tag, self.plan.outflows[flow].id);
        let place = self.place(&self.plan.outflows[flow].value);
        let (party, slot) = (&mut self.parties[party], &self.plan.slots[place.slot]);
        let (start, bytes) = (place.offset + self.sent[flow], limit.min(ready - self.sent[flow]));

        if party.bytes_out <= EAGER_BYTES {
            if !party.opened {
                link.eager = Some(link.eager + bytes).filter(|&eager| eager <= EAGER_WINDOW)?;
                party.credit += bytes;
            }
            link.outbox.push(&Frame::Data { tag, stream, bytes }, &slot.bytes()[start..][..bytes]);
            return Some(bytes);
        }
        if !party.admitted {
            return None;
        }
        if let Some(segment) = slot.segment().filter(|_| link.stats.shared_memory) {
            link.share(segment);
            let (segment, ready) = (segment.id(), self.sent[flow] + bytes);
            link.send(&Frame::Lend { tag, stream, segment, offset: place.offset, ready });
            link.stats.bytes_sent += bytes as u64;
            party.lent += bytes;
            return Some(bytes);
        }
        link.turn = turn.filter(|&turn| turn != link.turn)?;
        // Each write costs both ends a system call, so what fits in one frame is not cut.
        let chunk =
            if party.bytes_out <= MAX_PAYLOAD_BYTES { MAX_PAYLOAD_BYTES } else { CHUNK_BYTES };
        let bytes = bytes.min(chunk).min(link.longest_chunk());
        let body = Body { tag, slot: place.slot, range: start..start + bytes };
        link.outbox.push_body(&Frame::Data { tag, stream, bytes }, body);
        if bytes >= TIMED_BYTES && link.gauge.mark(bytes, Instant::now()) {
            link.send(&Frame::Mark);
        }
        Some(bytes)
    }
}
