//! A plan in progress.
//!
//! Invariants:
//! - Data goes to a peer only once both have started the task, except that a little may go ahead
//!   within the link's [`EAGER_WINDOW`](crate::link::EAGER_WINDOW). A peer therefore never has to
//!   leave bytes in a socket, and tasks cannot block each other whatever their order.
//! - A task succeeds only when every peer has announced the same signature, and has said `Done`
//!   if it was sent more than [`EAGER_BYTES`].

mod compute;
mod receive;
mod residual;
mod send;
mod subtree;

use std::sync::Arc;
use std::time::{Duration, Instant};

use flockstep_buffer::{BufferError, Mapping, Segment};
use flockstep_core::message::comm::{CommError, Tag};
use flockstep_core::{Buffer, Pool, WorkerId};

pub(crate) use compute::Scratch;
pub(crate) use receive::Fault;

use crate::plan::{BufferId, Place, Plan, Source, Value};
use crate::policy::Ticket;

/// About what is sent or computed before the engine looks for something more urgent.
pub(crate) const CHUNK_BYTES: usize = 512 << 10;
/// If a peer is sent no more than this in all, it is copied to the socket and not acknowledged.
const EAGER_BYTES: usize = 32 << 10;

pub(crate) type Answer = Result<Arc<Buffer>, CommError>;

/// The dealings of a task with one peer.
#[derive(Debug, Default)]
pub(crate) struct Party {
    /// Its `Open` has come.
    pub(crate) opened: bool,
    /// It has started the task, or has answered the probe.
    pub(crate) admitted: bool,
    /// It has failed the task or lost its link, and is to be told nothing more.
    pub(crate) gone: bool,
    /// The ping whose answer a probe waits for.
    pub(crate) ping: u64,
    /// What the task has taken of the link's eager window.
    pub(crate) credit: usize,
    /// The fingerprints of the streams to it and from it.
    pub(crate) streams_out: u32,
    streams_in: u32,
    outflows: Vec<usize>,
    inflows: Vec<usize>,
    bytes_out: usize,
    unsent: usize,
    /// The bytes that it was lent, and may still be reading.
    pub(crate) lent: usize,
    /// The time spent reading what it lent.
    reading: Duration,
    /// The inflows that have not all come, or are still being read in place.
    unread: usize,
    awaits_done: bool,
    owes_done: bool,
}

impl Party {
    /// Whether the task cannot finish without this peer.
    pub(crate) fn is_needed(&self) -> bool {
        !self.admitted || self.unsent > 0 || self.unread > 0 || self.awaits_done
    }
}

/// How much of an inflow has come.
#[derive(Debug, Default, Clone)]
struct Arrival {
    bytes: usize,
    /// The peer's segment and the offset in it, if the stream is read in place.
    loan: Option<(Arc<Mapping>, usize)>,
}

#[derive(Debug)]
pub(crate) struct ActiveTask {
    pub(crate) tag: Tag,
    pub(crate) plan: Plan,
    pub(crate) ticket: Ticket,
    /// One for each of the plan's peers.
    pub(crate) parties: Vec<Party>,
    /// It may send and compute.
    pub(crate) admitted: bool,
    /// It counts against the concurrency limit.
    pub(crate) holds_turn: bool,
    /// When every worker had started it.
    pub(crate) started: Option<Instant>,
    pub(crate) timeout: Option<Duration>,
    /// The elements that each step has finished.
    computed: Vec<usize>,
    /// The bytes that each outflow has sent.
    sent: Vec<usize>,
    arrivals: Vec<Arrival>,
}

impl ActiveTask {
    pub(crate) fn new(tag: Tag, plan: Plan, ticket: Ticket, timeout: Option<Duration>) -> Self {
        let mut active = Self {
            tag,
            parties: plan.peers.iter().map(|_| Party::default()).collect(),
            plan,
            ticket,
            admitted: false,
            holds_turn: false,
            started: None,
            timeout,
            computed: Vec::new(),
            sent: Vec::new(),
            arrivals: Vec::new(),
        };
        active.index_flows();
        active
    }

    /// Shares the plan's streams out among the parties.
    fn index_flows(&mut self) {
        let Plan { peers, steps, inflows, outflows, .. } = &self.plan;
        self.computed = vec![0; steps.len()];
        self.sent = vec![0; outflows.len()];
        self.arrivals = vec![Arrival::default(); inflows.len()];
        let index = |id| peers.partition_point(|peer| peer.id < id);
        for (number, flow) in outflows.iter().enumerate() {
            let (party, bytes) = (&mut self.parties[index(flow.to)], flow.value.bytes());
            party.outflows.push(number);
            party.streams_out = party.streams_out.wrapping_add(flow.id.fingerprint(bytes));
            party.bytes_out += bytes;
            party.unsent += bytes;
            party.awaits_done = party.bytes_out > EAGER_BYTES;
        }
        for (number, flow) in inflows.iter().enumerate() {
            let party = &mut self.parties[index(flow.from)];
            party.inflows.push(number);
            party.streams_in = party.streams_in.wrapping_add(flow.id.fingerprint(flow.bytes));
            party.unread += 1;
        }
        for party in &mut self.parties {
            let bytes: usize = party.inflows.iter().map(|&number| inflows[number].bytes).sum();
            party.owes_done = bytes > EAGER_BYTES;
            self.ticket.bytes += party.bytes_out.max(bytes);
        }
    }

    pub(crate) fn party(&mut self, peer: WorkerId) -> Option<&mut Party> {
        self.party_index(peer).map(|index| &mut self.parties[index])
    }

    /// Whether frames of `peer` under this task's tag are meant for it.
    pub(crate) fn hears(&self, peer: WorkerId) -> bool {
        !self.plan.is_probe() && self.party_index(peer).is_some()
    }

    fn party_index(&self, peer: WorkerId) -> Option<usize> {
        self.plan.peers.binary_search_by_key(&peer, |peer| peer.id).ok()
    }

    /// Each peer's id with its party.
    pub(crate) fn each_party(&self) -> impl Iterator<Item = (WorkerId, &Party)> {
        self.plan.peers.iter().map(|peer| peer.id).zip(&self.parties)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.ticket.created.checked_add(self.timeout?)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.admitted
            && !self.parties.iter().any(Party::is_needed)
            && self.plan.steps.iter().zip(&self.computed).all(|(step, &done)| done == step.elements)
            && !self
                .plan
                .slots
                .iter()
                .any(|slot| matches!(slot, BufferId::Awaited(_) | BufferId::Partial(..)))
    }

    /// The answer of a complete task. Every other buffer is released.
    pub(crate) fn into_answer(mut self) -> Arc<Buffer> {
        match self.plan.answer.map(|slot| self.plan.slots.swap_remove(slot)) {
            Some(BufferId::Given(buffer)) => buffer,
            Some(BufferId::Owned(buffer)) => Arc::new(buffer),
            _ => Arc::default(),
        }
    }

    /// How many of a value's elements are ready: whole blocks, or all of them.
    fn ready(&self, value: &Value) -> usize {
        match value.source {
            Source::Input(place) => match &self.plan.slots[place.slot] {
                BufferId::Awaited(_) => 0,
                BufferId::Partial(_, start) => match start.len().saturating_sub(place.offset) {
                    bytes if bytes >= value.bytes() => value.elements,
                    bytes => value.format.whole_blocks(bytes),
                },
                _ => value.elements,
            },
            Source::Step(step) => self.computed[step],
            Source::Inflow(flow) => match self.arrivals[flow].bytes {
                bytes if bytes == value.bytes() => value.elements,
                bytes => value.format.whole_blocks(bytes),
            },
        }
    }

    /// Where a value is, unless it is lent.
    fn place(&self, value: &Value) -> Place {
        match value.source {
            Source::Input(place) => place,
            Source::Step(step) => self.plan.steps[step].result,
            Source::Inflow(flow) => self.plan.inflows[flow].landing,
        }
    }
}

impl BufferId {
    fn segment(&self) -> Option<&Arc<Segment>> {
        match self {
            Self::Given(buffer) => buffer.segment(),
            Self::Owned(buffer) => buffer.segment(),
            Self::Partial(_, start) => start.segment(),
            Self::Awaited(_) | Self::Planned(_) => None,
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Given(buffer) => buffer,
            Self::Owned(buffer) => buffer,
            Self::Partial(_, start) => start,
            Self::Awaited(_) | Self::Planned(_) => &[],
        }
    }

    /// The buffer of a slot that the task writes.
    fn writable(&mut self, pool: &Pool) -> Result<&mut Buffer, BufferError> {
        if let Self::Planned(bytes) = *self {
            *self = Self::Owned(pool.take(bytes)?);
        }
        match self {
            Self::Owned(buffer) => Ok(buffer),
            _ => unreachable!("no plan writes to its inputs"),
        }
    }
}
