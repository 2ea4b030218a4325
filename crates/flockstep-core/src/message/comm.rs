//! What a device, or any other program, asks of the communication actor.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::config::Compression;
use crate::tree::Node;
use crate::{Buffer, DType, Port, WorkerId};

/// The communication actor's mailbox.
#[derive(Debug)]
pub enum CommMsg {
    /// Starts a task. Every worker that takes part submits one under the same tag, in any order.
    Submit {
        /// The task.
        task: Task,
        /// Gets exactly one answer. A success means that no peer still reads the task's buffers.
        reply: Port<Result<Arc<Buffer>, CommError>>,
    },
    /// Supplies one of this worker's subtrees to a submitted [`Operation::TreeReduce`]. The buffer
    /// is only read, unless the reduction is [in place](Reduction::in_place). It is dropped if that
    /// task has ended.
    Contribute {
        /// The task.
        tag: Tag,
        /// The subtree.
        node: Node,
        /// Its sum, as `f32` values.
        data: Arc<Buffer>,
    },
    /// Supplies the start of a subtree that is still leaving its device, so that it can travel
    /// meanwhile. Longer prefixes may follow, and a `Contribute` of the same buffer must. So an
    /// actor may ignore this.
    ContributePart {
        /// The task.
        tag: Tag,
        /// The subtree.
        node: Node,
        /// The first values of its sum.
        data: crate::Prefix,
    },
    /// Ends a task with [`CommError::Cancelled`], here and on its peers, if it has not ended.
    Cancel {
        /// The task.
        tag: Tag,
    },
    /// Cancels every task on the same channel with a lesser tag, and drops whatever peers have
    /// sent or will send for one.
    Retire {
        /// The least tag that is still of use.
        below: Tag,
    },
    /// Asks for the statistics.
    Stats(Port<CommStats>),
}

/// Matches a task with its counterparts on other workers. No two tasks of a worker share one.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Tag {
    /// Separates unrelated series of tasks.
    pub channel: u32,
    /// Separates the series of one scheduler from that of the next.
    pub term: u64,
    /// The place in the series.
    pub sequence: u64,
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.channel, self.term, self.sequence)
    }
}

/// How urgent a task is.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum Priority {
    /// Bulk transfers, such as the state for a joiner.
    Low,
    /// The default.
    #[default]
    Normal,
    /// What a step waits for, such as gradients.
    High,
    /// Small and urgent, such as a probe.
    Critical,
}

/// A worker, and where its communication actor listens. Links open on demand.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Peer {
    /// The worker.
    pub id: WorkerId,
    /// Its address.
    pub address: SocketAddr,
}

/// One worker's part in one operation.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Task {
    /// The task's id.
    pub tag: Tag,
    /// What to do.
    pub operation: Operation,
    /// How urgent it is.
    pub priority: Priority,
    /// How its `f32` values may be encoded.
    pub compression: Compression,
    /// How many elements at the end are never compressed, such as running variances.
    pub exact_tail: usize,
    /// How long it may take. With `None`, it lasts for as long as its peers answer heartbeats.
    pub timeout: Option<Duration>,
    /// How long it should take, for the policies that ask. With `None`, its size decides.
    pub estimate: Option<Duration>,
    /// When it was made. Its timeout and its wait count from here.
    pub created: Instant,
}

impl Task {
    /// A task with no compression and no timeout.
    pub fn new(tag: Tag, operation: Operation, priority: Priority) -> Self {
        Self {
            tag,
            operation,
            priority,
            compression: Compression::None,
            exact_tail: 0,
            timeout: None,
            estimate: None,
            created: Instant::now(),
        }
    }
}

/// What a task does. Its answer is an empty buffer unless the variant says otherwise.
#[derive(Debug, Clone)]
pub enum Operation {
    /// Sums subtrees in the order of the [`tree`](crate::tree), and answers with the root.
    TreeReduce(Reduction),
    /// Sends bytes to one peer.
    Send {
        /// The receiver.
        to: Peer,
        /// The bytes.
        data: Arc<Buffer>,
    },
    /// Answers with the bytes that one peer sends, however many they are.
    Receive {
        /// The sender.
        from: Peer,
    },
    /// Succeeds if every one of `peers` answers. They submit nothing.
    Probe {
        /// The peers to reach.
        peers: Arc<[Peer]>,
    },
    /// An operation on typed values in a group.
    Collective(Collective),
}

/// One worker's part in an operation of a group. All members must agree on all but `data`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Collective {
    /// What the group does.
    pub pattern: Pattern,
    /// The members in rank order, this worker among them.
    pub group: Arc<[Peer]>,
    /// The type of the elements.
    pub dtype: DType,
    /// The elements that a member puts in.
    pub elements: usize,
    /// Those elements, which are only read. A member that only receives needs none.
    pub data: Option<Arc<Buffer>>,
}

impl Collective {
    /// The part of a member that puts in no `data`.
    pub fn new(pattern: Pattern, group: Arc<[Peer]>, dtype: DType, elements: usize) -> Self {
        Self { pattern, group, dtype, elements, data: None }
    }
}

/// What a group does, and what each member is answered with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pattern {
    /// The members' values, combined element by element.
    AllReduce(ReduceOp),
    /// One part of that combination. The parts go in rank order; if they cannot be equal, the
    /// first ones have an element more.
    ReduceScatter(ReduceOp),
    /// The members' values, one after another in rank order.
    AllGather,
    /// The values of one member.
    Broadcast {
        /// That member's rank.
        root: u32,
    },
    /// In a group of two, the values of the first.
    Transfer,
    /// Nothing, once every member has submitted it.
    Barrier,
}

/// How elements are combined. Integer sums wrap, and a NaN makes any result NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The sum divided by the number of members. Integers round toward zero.
    Mean,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

/// One worker's part of the plan for a step's reduction.
///
/// The values are cut into one slice for each owner. Every worker sends each owner its slice of
/// each subtree that it holds. The owner finishes the tree, and sends the result to every member.
/// Members that share a host do that together: see [`Reduction::neighbours`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reduction {
    /// The `f32` values in each subtree.
    pub elements: usize,
    /// The leaves of the tree.
    pub leaves: u32,
    /// The subtrees that this worker will [contribute](CommMsg::Contribute), in any order and at
    /// any time. It may have none.
    pub nodes: Vec<Node>,
    /// The owners of the slices, in order.
    pub owners: Arc<[Peer]>,
    /// The whole plan, which only an owner is told.
    pub roster: Option<Arc<Roster>>,
    /// The members on this worker's host and their subtrees, if it has several and there are other
    /// hosts. They add up what they can before they send it to another host, and get what it sends
    /// only once.
    pub neighbours: Option<Arc<Roster>>,
    /// Whether the result may be written over a subtree that nobody else holds. That saves a
    /// gradient's memory. Subtrees must then be contributed whole.
    pub in_place: bool,
}

impl Reduction {
    /// The part of a worker that holds no subtree and owns no slice.
    pub fn new(elements: usize, leaves: u32, owners: Arc<[Peer]>) -> Self {
        let (nodes, roster, neighbours) = (Vec::new(), None, None);
        Self { elements, leaves, nodes, owners, roster, neighbours, in_place: false }
    }
}

/// Who contributes to a reduction, and who gets its result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Roster {
    /// Everyone who gets the result, the owners included.
    pub members: Vec<Peer>,
    /// A disjoint cover of the tree from left to right, with the member that holds each subtree.
    pub cover: Vec<(Node, WorkerId)>,
    /// Whether the members are told their [neighbours](Reduction::neighbours).
    pub has_neighbours: bool,
}

impl Roster {
    /// A roster whose members each deal with the owners by themselves.
    pub fn new(members: Vec<Peer>, cover: Vec<(Node, WorkerId)>) -> Self {
        Self { members, cover, has_neighbours: false }
    }

    /// The part of it that is on each host. Members share a host if they share an IP address.
    pub fn by_host(&self) -> BTreeMap<IpAddr, Self> {
        let (mut hosts, mut homes) = (BTreeMap::new(), BTreeMap::new());
        for &member in &self.members {
            let host = hosts.entry(member.address.ip());
            host.or_insert_with(|| Self::new(Vec::new(), Vec::new())).members.push(member);
            homes.insert(member.id, member.address.ip());
        }
        for &(node, holder) in &self.cover {
            let host = homes.get(&holder).and_then(|home| hosts.get_mut(home));
            host.into_iter().for_each(|host| host.cover.push((node, holder)));
        }
        hosts
    }
}

/// Why a task failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message covers its fields")]
pub enum CommError {
    #[error("{from} cannot reach {peer}: {cause}")]
    Unreachable { from: WorkerId, peer: WorkerId, cause: String },
    #[error("{by} cancelled the task")]
    Cancelled { by: WorkerId },
    #[error("the task passed its timeout of {after:?} on {on}")]
    TimedOut { on: WorkerId, after: Duration },
    #[error("workers disagree on the {what}: {} has {}, but {} has {}", .one.0, .one.1, .other.0, .other.1)]
    Mismatch { what: String, one: (WorkerId, String), other: (WorkerId, String) },
    #[error("{on} was given a task that cannot run: {cause}")]
    Invalid { on: WorkerId, cause: String },
    #[error("{on} has {limit} unfinished tasks; wait for one, or raise `queue_limit`")]
    QueueFull { on: WorkerId, limit: usize },
    #[error("{on} is out of memory: {cause}")]
    OutOfMemory { on: WorkerId, cause: String },
    #[error("communication on {on} has stopped")]
    Stopped { on: WorkerId },
}

/// What one endpoint has done since it started.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CommStats {
    /// Tasks that succeeded.
    pub done: u64,
    /// Tasks that failed, timed out or were cancelled.
    pub failed: u64,
    /// Tasks that wait for a peer to submit its part, or for their turn to start.
    pub queued: usize,
    /// The most tasks that were queued at once.
    pub peak_queued: usize,
    /// Tasks that have started on all their workers.
    pub running: usize,
    /// The most tasks that were running at once.
    pub peak_running: usize,
    /// The time that ended tasks spent queued.
    pub time_waiting: Duration,
    /// The time that ended tasks spent running.
    pub time_running: Duration,
    /// The bytes sent, headers and bytes that peers read in place included.
    pub bytes_sent: u64,
    /// The bytes received, counted alike.
    pub bytes_received: u64,
    /// The bytes that tasks which succeeded would have sent besides, without compression.
    pub bytes_saved: u64,
    /// Tasks that peers have announced and this worker has not submitted.
    pub unmatched: usize,
    /// The links that are open now.
    pub links: Vec<LinkStats>,
}

/// What has passed over one link.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkStats {
    /// The other end.
    pub peer: WorkerId,
    /// Whether tensors cross in shared memory, rather than over TCP.
    pub shared_memory: bool,
    /// The bytes sent.
    pub bytes_sent: u64,
    /// The bytes received.
    pub bytes_received: u64,
    /// The bytes a second at which recent large chunks reached the peer, or were read by it in
    /// place. The time in which the link had nothing to carry does not count.
    pub bandwidth: Option<f64>,
    /// The round trip of recent pings: at the handshake, in probes and in heartbeats.
    pub latency: Option<Duration>,
}

impl LinkStats {
    /// A link that has carried nothing.
    pub fn new(peer: WorkerId) -> Self {
        Self {
            peer,
            shared_memory: false,
            bytes_sent: 0,
            bytes_received: 0,
            bandwidth: None,
            latency: None,
        }
    }
}
