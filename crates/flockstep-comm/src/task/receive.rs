//! What a task does with what its peers and its worker give it. Nothing from a peer is trusted.

use std::sync::Arc;
use std::time::Duration;

use flockstep_buffer::{BufferError, Mapping};
use flockstep_core::message::comm::CommError;
use flockstep_core::{Pool, WorkerId};

use super::ActiveTask;
use crate::CommConfig;
use crate::link::Link;
use crate::link::wire::{Offer, Violation};
use crate::plan::{BufferId, StreamId};

/// Why a task cannot go on.
#[derive(Debug)]
pub(crate) enum Fault {
    Task(CommError),
    Memory(String),
    /// The peer whose frame is being handled broke the protocol.
    Link(Violation),
    /// This peer closed its link while its memory was being read.
    HungUp(WorkerId),
}

impl From<BufferError> for Fault {
    fn from(error: BufferError) -> Self {
        Self::Memory(error.to_string())
    }
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Link(violation)
    }
}

impl ActiveTask {
    /// Takes the `Open` of `link`'s peer, which is one of the task's.
    pub(crate) fn accept(
        &mut self,
        link: &mut Link,
        offer: &Offer,
        config: &CommConfig,
    ) -> Result<(), Fault> {
        let (me, peer, theirs) = (config.id, link.stats.peer, &offer.signature);
        let index = (self.party_index(peer).filter(|&index| !self.parties[index].opened))
            .ok_or(Violation::Unexpected("a task's announcement twice"))?;
        if self.plan.signature.receives_from(peer) && theirs.receives_from(peer) {
            let (bytes, limit) = (theirs.elements, config.max_receive_bytes);
            if bytes > limit {
                let cause =
                    format!("{peer} sends {bytes} bytes, over its `max_receive_bytes` of {limit}");
                return Err(Fault::Task(CommError::Invalid { on: me, cause }));
            }
            self.plan.expect_bytes(peer, bytes);
            self.index_flows();
        }
        let mut theirs = *theirs;
        if theirs.receives_from(me) {
            theirs.elements = self.plan.signature.elements;
        }
        if let Some(error) = self.plan.signature.compare(me, &theirs, peer) {
            return Err(Fault::Task(error));
        }
        let party = &mut self.parties[index];
        if offer.streams != party.streams_in {
            return Err(Fault::Task(CommError::Mismatch {
                what: "plan (who holds which subtrees, or who shares a host)".into(),
                one: (me, format!("hash {:08x}", party.streams_in)),
                other: (peer, format!("hash {:08x}", offer.streams)),
            }));
        }
        party.opened = true;
        party.admitted = offer.admitted;
        link.eager -= std::mem::take(&mut party.credit);
        Ok(())
    }

    /// The party and the inflow that a frame names.
    fn inflow(&self, peer: WorkerId, id: StreamId) -> Result<(usize, usize), Violation> {
        let party = self.party_index(peer).filter(|&party| self.parties[party].opened);
        let find = |party: usize| {
            let mut flows = self.parties[party].inflows.iter();
            flows.find(|&&flow| self.plan.inflows[flow].id == id).map(|&flow| (party, flow))
        };
        party.and_then(find).ok_or(Violation::Unexpected("a stream that is not in the plan"))
    }

    /// Has `fill` write up to `bytes` more of a stream, and say how many it wrote.
    pub(crate) fn land(
        &mut self,
        (peer, id): (WorkerId, StreamId),
        bytes: usize,
        pool: &Pool,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Fault> {
        let (party, flow) = self.inflow(peer, id)?;
        let (inflow, arrival) = (&self.plan.inflows[flow], &mut self.arrivals[flow]);
        if arrival.loan.is_some() || bytes > inflow.bytes - arrival.bytes {
            return Err(Violation::Unexpected("more of a stream than there is").into());
        }
        let slot = &mut self.plan.slots[inflow.landing.slot];
        if matches!(slot, BufferId::Awaited(_)) {
            return Err(Violation::Unexpected("a sum of a subtree that was never sent").into());
        }
        let buffer = slot.writable(pool)?;
        let filled = fill(&mut buffer[inflow.landing.offset + arrival.bytes..][..bytes]);
        arrival.bytes += filled;
        if filled > 0 && arrival.bytes == inflow.bytes {
            self.parties[party].unread -= 1;
        }
        Ok(())
    }

    pub(crate) fn copy_in(
        &mut self,
        stream: (WorkerId, StreamId),
        bytes: &[u8],
        pool: &Pool,
    ) -> Result<(), Fault> {
        self.land(stream, bytes.len(), pool, |space| {
            space.copy_from_slice(bytes);
            bytes.len()
        })
    }

    /// Takes a `Lend`, and returns how many more bytes it makes ready.
    pub(crate) fn borrow(
        &mut self,
        (peer, id): (WorkerId, StreamId),
        (mapping, offset): (&Arc<Mapping>, usize),
        ready: usize,
    ) -> Result<usize, Violation> {
        let (_, flow) = self.inflow(peer, id)?;
        let (inflow, arrival) = (&self.plan.inflows[flow], &mut self.arrivals[flow]);
        let fits = offset.checked_add(inflow.bytes).is_some_and(|end| end <= mapping.size())
            && offset.is_multiple_of(inflow.format.alignment());
        let follows = (arrival.bytes + 1..=inflow.bytes).contains(&ready)
            && (arrival.loan.is_some() || arrival.bytes == 0);
        if !fits || !follows {
            return Err(Violation::Unexpected("a loan that does not fit its stream"));
        }
        arrival.loan = Some((Arc::clone(mapping), offset));
        Ok(ready - std::mem::replace(&mut arrival.bytes, ready))
    }

    /// Takes the `Done` of `link`'s peer, which spent `reading` on what it was lent.
    pub(crate) fn acknowledged(&mut self, link: &mut Link, reading: Duration) {
        let Some(party) = self.party(link.stats.peer).filter(|it| it.unsent == 0) else { return };
        if party.lent > 0 && !reading.is_zero() {
            link.gauge.record(party.lent, reading);
        }
        (party.awaits_done, party.lent) = (false, 0);
    }
}
