//! A set of workers, and the operations among them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use flockstep_core::Buffer;
use flockstep_core::message::comm::{
    Collective, CommError, Operation, Pattern, Peer, Priority, ReduceOp, Tag,
};

use super::{Array, Call, Communicator, Element, Values};

const RECONNECT: Duration = Duration::from_millis(20);

/// Which count numbers a call. Each has a `term` of its own in the group's tags.
#[derive(Debug, Clone, Copy)]
pub(super) enum Series {
    /// The caller's id.
    Named(u64),
    Collective,
    Probe,
    /// Messages from one rank to another.
    Pair(usize, usize),
}

/// Some workers in a fixed order. Clones share its count of operations.
///
/// Operations match in the order in which each member starts them, and messages in order between
/// each sender and receiver. Give them an [`id`](Call::id) to start them in any order instead.
#[derive(Debug, Clone)]
pub struct Group(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    communicator: Communicator,
    channel: u32,
    members: Arc<[Peer]>,
    rank: usize,
    collectives: AtomicU64,
    probes: AtomicU64,
    /// The messages sent to and received from each rank.
    messages: Vec<[AtomicU64; 2]>,
}

impl Group {
    pub(super) fn new(
        communicator: Communicator,
        channel: u32,
        members: &[Peer],
    ) -> Result<Self, CommError> {
        let rank = (members.iter().position(|member| member.id == communicator.peer().id))
            .ok_or_else(|| communicator.invalid("it is not a member of the group".into()))?;
        Ok(Self(Arc::new(Inner {
            communicator,
            channel,
            members: members.into(),
            rank,
            collectives: AtomicU64::new(0),
            probes: AtomicU64::new(0),
            messages: members.iter().map(|_| Default::default()).collect(),
        })))
    }

    /// This worker's place among the members.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The members, in rank order.
    pub fn members(&self) -> &[Peer] {
        &self.0.members
    }

    /// The endpoint that the group uses.
    pub fn communicator(&self) -> &Communicator {
        &self.0.communicator
    }

    /// Blocks until every member can be reached, for programs whose processes start at different
    /// times. An operation does not wait for a member that is not listening: it fails.
    pub fn connect(&self, timeout: Duration) -> Result<(), CommError> {
        let start = Instant::now();
        loop {
            let operation = Operation::Probe { peers: Arc::clone(&self.0.members) };
            let probe = Call::new(self, Series::Probe, Ok(operation), drop);
            let left = timeout.saturating_sub(start.elapsed()).max(RECONNECT);
            match probe.priority(Priority::Critical).timeout(left).wait() {
                Err(CommError::Unreachable { .. }) if start.elapsed() + RECONNECT < timeout => {
                    std::thread::sleep(RECONNECT);
                }
                outcome => return outcome,
            }
        }
    }

    /// Combines the members' `values` element by element. All get the same bits.
    pub fn all_reduce<V: Values + ?Sized>(
        &self,
        values: &V,
        op: ReduceOp,
    ) -> Call<Array<V::Element>> {
        self.collective(Pattern::AllReduce(op), values)
    }

    /// Combines the members' `values`, and gives each rank one part of the result, in order. If the
    /// parts cannot be equal, the first ones have an element more.
    pub fn reduce_scatter<V: Values + ?Sized>(
        &self,
        values: &V,
        op: ReduceOp,
    ) -> Call<Array<V::Element>> {
        self.collective(Pattern::ReduceScatter(op), values)
    }

    /// Joins the members' `values`, which must be of one length, in rank order.
    pub fn all_gather<V: Values + ?Sized>(&self, values: &V) -> Call<Array<V::Element>> {
        self.collective(Pattern::AllGather, values)
    }

    /// Gives everyone the `values` of rank `root`. The others' give only the type and the length.
    pub fn broadcast<V: Values + ?Sized>(
        &self,
        root: usize,
        values: &V,
    ) -> Call<Array<V::Element>> {
        self.collective(Pattern::Broadcast { root: root.try_into().unwrap_or(u32::MAX) }, values)
    }

    /// Finishes once every member has started it.
    pub fn barrier(&self) -> Call<()> {
        let operation = describe::<u8>(Pattern::Barrier, Arc::clone(&self.0.members), 0, None);
        Call::new(self, Series::Collective, Ok(operation), drop)
    }

    /// Sends `values` to rank `to`. It finishes only once that rank has started its
    /// [`recv`](Self::recv), so two ranks that swap values must [`start`](Call::start) their sends.
    pub fn send<V: Values + ?Sized>(&self, to: usize, values: &V) -> Call<()> {
        let pair = self.pair(self.rank(), to);
        let operation = pair.and_then(|pair| self.giving(Pattern::Transfer, pair, values));
        Call::new(self, Series::Pair(self.rank(), to), operation, drop)
    }

    /// Receives `len` values from rank `from`.
    pub fn recv<T: Element>(&self, from: usize, len: usize) -> Call<Array<T>> {
        let pair = self.pair(from, self.rank());
        let operation = pair.map(|pair| describe::<T>(Pattern::Transfer, pair, len, None));
        Call::new(self, Series::Pair(from, self.rank()), operation, Array::from)
    }

    fn collective<V: Values + ?Sized>(
        &self,
        pattern: Pattern,
        values: &V,
    ) -> Call<Array<V::Element>> {
        let operation = self.giving(pattern, Arc::clone(&self.0.members), values);
        Call::new(self, Series::Collective, operation, Array::from)
    }

    fn giving<V: Values + ?Sized>(
        &self,
        pattern: Pattern,
        group: Arc<[Peer]>,
        values: &V,
    ) -> Result<Operation, CommError> {
        let communicator = self.communicator();
        let array = values.to_array(communicator.pool());
        let array = array.map_err(|error| communicator.out_of_memory(&error))?;
        Ok(describe::<V::Element>(pattern, group, array.len(), Some(array.into_buffer())))
    }

    fn pair(&self, from: usize, to: usize) -> Result<Arc<[Peer]>, CommError> {
        let members = self.members();
        let cause = match (members.get(from), members.get(to)) {
            _ if from == to => "a rank cannot send to itself".into(),
            (Some(&from), Some(&to)) => return Ok([from, to].into()),
            _ => format!("a group of {} has no rank {}", members.len(), from.max(to)),
        };
        Err(self.communicator().invalid(cause))
    }

    /// The tag of the next call of `series`, unless that names a pair that cannot be.
    pub(super) fn tag(&self, series: Series) -> Option<Tag> {
        let Inner { channel, rank, collectives, probes, messages, .. } = &*self.0;
        let next = |count: &AtomicU64| count.fetch_add(1, Ordering::Relaxed);
        let (term, sequence) = match series {
            Series::Named(id) => (0, id),
            Series::Collective => (1, next(collectives)),
            Series::Probe => (2, next(probes)),
            Series::Pair(from, to) if from == to || from.max(to) >= messages.len() => return None,
            Series::Pair(from, to) => {
                let count = if from == *rank { &messages[to][0] } else { &messages[from][1] };
                (3 + (from * messages.len() + to) as u64, next(count))
            }
        };
        Some(Tag { channel: *channel, term, sequence })
    }
}

fn describe<T: Element>(
    pattern: Pattern,
    group: Arc<[Peer]>,
    elements: usize,
    data: Option<Arc<Buffer>>,
) -> Operation {
    let mut collective = Collective::new(pattern, group, T::DTYPE, elements);
    collective.data = data;
    Operation::Collective(collective)
}
