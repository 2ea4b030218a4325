//! Everything that this worker keeps for one peer. It all goes when the connection does.
//!
//! Invariants:
//! - Two workers have at most one link, and frames wait in its outbox until it is [`Phase::Up`].
//! - A buffer that was lent stays as it is until the peer says `Done` or the socket is shut down.
//!   So what a reader took from a segment is right if the socket is still open afterwards.

mod early;
mod gauge;
mod outbox;
mod socket;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flockstep_buffer::{Mapping, Segment};
use flockstep_core::WorkerId;
use flockstep_core::message::comm::{LinkStats, Tag};

pub(crate) use early::{Announced, EAGER_WINDOW, MAX_TASKS};
pub(crate) use outbox::{Body, Outbox};
pub(crate) use socket::{Connection, Listener};
use wire::{Frame, Violation};

use crate::plan::{BufferId, StreamId};

/// Above what a process can have, with room for some that it has freed and not yet said so.
const MAX_MAPPINGS: usize = 1024;
/// The weight of the latest sample in a running mean.
const SMOOTHING: f64 = 0.25;
/// On a slow link, a chunk is cut to what takes this long, but to no less than the size.
const SLOW_CHUNK: (Duration, usize) = (Duration::from_millis(10), 64 << 10);

pub(crate) type Links = BTreeMap<WorkerId, Link>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// To be dialled at this time, unless the peer dials first.
    Waiting(Instant),
    /// Until the handshake is over.
    Connecting,
    /// `Hello` is sent.
    Greeted,
    Up,
    /// A write has failed. What the peer sent before is still to be read.
    Broken,
}

#[derive(Debug)]
pub(crate) struct Link {
    /// First, so that it is shut down before `pinned` is released.
    pub(crate) connection: Option<Connection>,
    pub(crate) phase: Phase,
    /// Where to dial, if this end wanted the link.
    pub(crate) address: Option<SocketAddr>,
    /// How often the peer has hung up during the handshake.
    pub(crate) rebuffs: u32,
    pub(crate) outbox: Outbox,
    /// Whether the poller reports when the socket has room.
    pub(crate) awaits_room: bool,
    pub(crate) early: early::Early,
    /// Whose bytes the latest `Data` frame has.
    pub(crate) reading: Option<(Tag, StreamId)>,
    /// The bytes that count against [`EAGER_WINDOW`].
    pub(crate) eager: usize,
    /// The buffers of failed tasks, which the peer may still be reading.
    pub(crate) pinned: BTreeMap<Tag, Arc<Vec<BufferId>>>,
    /// The ticks for which the peer has been needed and silent.
    pub(crate) silence: u32,
    /// The latest ping, and when it was sent if it is being timed.
    pub(crate) ping: (u64, Option<Instant>),
    /// The latest turn in which it was given a large chunk.
    pub(crate) turn: u64,
    /// Its `bandwidth` is left to `gauge`.
    pub(crate) stats: LinkStats,
    pub(crate) gauge: gauge::Gauge,
    shared: BTreeMap<u64, Weak<Segment>>,
    mapped: BTreeMap<u64, Arc<Mapping>>,
}

impl Link {
    pub(crate) fn new(peer: WorkerId, address: Option<SocketAddr>, now: Instant) -> Self {
        Self {
            connection: None,
            phase: Phase::Waiting(now),
            address,
            rebuffs: 0,
            outbox: Outbox::default(),
            awaits_room: false,
            early: early::Early::default(),
            reading: None,
            eager: 0,
            pinned: BTreeMap::new(),
            silence: 0,
            ping: (0, None),
            turn: 0,
            stats: LinkStats::new(peer),
            gauge: gauge::Gauge::default(),
            shared: BTreeMap::new(),
            mapped: BTreeMap::new(),
        }
    }

    pub(crate) fn send(&mut self, frame: &Frame) {
        if self.phase != Phase::Broken {
            self.outbox.push(frame, &[]);
        }
    }

    pub(crate) fn takes_data(&self) -> bool {
        self.phase == Phase::Up && !self.outbox.is_full()
    }

    /// The most bytes that an urgent task should have to wait behind.
    pub(crate) fn longest_chunk(&self) -> usize {
        let (time, least) = SLOW_CHUNK;
        self.gauge
            .bandwidth()
            .map_or(usize::MAX, |rate| least.max((rate * time.as_secs_f64()) as usize))
    }

    /// Whether it waits on the peer for a reason of its own.
    pub(crate) fn is_unsettled(&self) -> bool {
        self.phase != Phase::Up || !self.outbox.is_empty() || !self.pinned.is_empty()
    }

    /// Asks for a `Pong`, and returns the number that it will have.
    pub(crate) fn send_ping(&mut self, now: Instant) -> u64 {
        self.ping = (self.ping.0 + 1, (self.phase == Phase::Up).then_some(now));
        self.send(&Frame::Ping(self.ping.0));
        self.ping.0
    }

    pub(crate) fn record_pong(&mut self, number: u64, now: Instant) {
        if let Some(sent) = self.ping.1.take_if(|_| number == self.ping.0) {
            let (sample, mean) = (now - sent, self.stats.latency.unwrap_or(now - sent));
            self.stats.latency = Some(mean.mul_f64(1.0 - SMOOTHING) + sample.mul_f64(SMOOTHING));
        }
    }

    pub(crate) fn snapshot(&self) -> LinkStats {
        let mut stats = self.stats.clone();
        stats.bandwidth = self.gauge.bandwidth();
        stats
    }

    /// Has the peer map `segment`, unless it has already.
    pub(crate) fn share(&mut self, segment: &Arc<Segment>) {
        if !self.shared.contains_key(&segment.id()) {
            self.unshare_freed();
            self.shared.insert(segment.id(), Arc::downgrade(segment));
            self.outbox.push_segment(segment);
        }
    }

    /// Has the peer unmap the segments that are gone here, whose memory it would keep alive.
    pub(crate) fn unshare_freed(&mut self) {
        for (segment, _) in self.shared.extract_if(.., |_, weak| weak.strong_count() == 0) {
            self.outbox.push(&Frame::Unmap { segment }, &[]);
        }
    }

    /// Maps the segment whose descriptor came with a `Map` frame.
    pub(crate) fn map(&mut self, segment: u64) -> Result<(), String> {
        let file = (self.connection.as_mut().and_then(|it| it.descriptors.pop_front()))
            .ok_or("a segment's descriptor did not arrive; `ulimit -n` may be too low")?;
        if self.mapped.len() >= MAX_MAPPINGS {
            return Err(Violation::Unexpected("more segments than a process has").to_string());
        }
        let mapping = Mapping::open(file).map_err(|error| format!("cannot map it: {error}"))?;
        self.mapped.insert(segment, Arc::new(mapping));
        Ok(())
    }

    pub(crate) fn unmap(&mut self, segment: u64) {
        self.mapped.remove(&segment);
    }

    pub(crate) fn mapping(&self, segment: u64) -> Result<&Arc<Mapping>, Violation> {
        self.mapped.get(&segment).ok_or(Violation::Unexpected("a loan of an unknown segment"))
    }
}
