//! Turns an operation into this worker's dataflow: what to send, to receive and to compute.
//!
//! A plan is a pure function of the task, so the engine knows nothing of any one operation.
//!
//! Invariants:
//! - An [`Outflow`] has an [`Inflow`] of the same [`StreamId`] and size in its peer's plan.
//! - An inflow feeds exactly one [`Step`], and an outflow never comes straight from an inflow.
//! - A step reads only earlier steps, and never another part of the slot that it writes.

mod collective;
mod signature;
mod tree;

use std::ops::Range;
use std::sync::Arc;

use flockstep_core::message::comm::{Operation, Peer, ReduceOp, Task};
use flockstep_core::tree::{Node, TreeSum};
use flockstep_core::{Buffer, DType, Prefix, WorkerId};
use serde::{Deserialize, Serialize};

use crate::kernel::{BLOCK, Format};
use signature::Kind;
pub(crate) use signature::Signature;

/// Names a stream among those of one task from one worker to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StreamId {
    /// Later stages are sent first, while their bytes are still in the cache.
    pub(crate) stage: u8,
    pub(crate) part: u32,
    pub(crate) node: u32,
}

impl StreamId {
    fn new(stage: u8, part: usize) -> Self {
        Self { stage, part: part as u32, node: 0 }
    }
}

/// One of a task's buffers.
#[derive(Debug)]
pub(crate) enum BufferId {
    /// A subtree that is still to be contributed.
    Awaited(Node),
    /// A subtree of which only the start is here.
    Partial(Node, Prefix),
    /// The user's, only read.
    Given(Arc<Buffer>),
    /// This many bytes, taken from the pool at the first write.
    Planned(usize),
    Owned(Buffer),
}

/// A byte in a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) slot: usize,
    pub(crate) offset: usize,
}

/// Where a value comes from. Each becomes ready from its first element to its last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Input(Place),
    Step(usize),
    Inflow(usize),
}

/// A run of elements.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Value {
    pub(crate) source: Source,
    pub(crate) format: Format,
    pub(crate) elements: usize,
}

impl Value {
    pub(crate) fn bytes(&self) -> usize {
        self.format.bytes(self.elements)
    }
}

/// A copy, a conversion or a reduction.
#[derive(Debug)]
pub(crate) struct Step {
    /// Each with its [`merges`](crate::kernel::Operand::merges).
    pub(crate) operands: Vec<(Value, u8)>,
    pub(crate) divisor: u32,
    pub(crate) result: Place,
    pub(crate) format: Format,
    pub(crate) elements: usize,
    /// Where in the channel's residual the rounding errors are kept, if they are.
    pub(crate) feedback: Option<usize>,
}

impl Step {
    /// Puts `value` at `result`, in `format`.
    fn copy(value: Value, result: Place, format: Format) -> Self {
        let (operands, elements) = (vec![(value, 0)], value.elements);
        Self { operands, divisor: 1, result, format, elements, feedback: None }
    }
}

#[derive(Debug)]
pub(crate) struct Inflow {
    pub(crate) from: WorkerId,
    pub(crate) id: StreamId,
    pub(crate) format: Format,
    pub(crate) bytes: usize,
    /// Where bytes from a socket go: if possible, where their step puts its result.
    pub(crate) landing: Place,
}

#[derive(Debug)]
pub(crate) struct Outflow {
    pub(crate) to: WorkerId,
    pub(crate) id: StreamId,
    pub(crate) value: Value,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) signature: Signature,
    /// The other workers that take part, in order of id.
    pub(crate) peers: Vec<Peer>,
    pub(crate) op: ReduceOp,
    pub(crate) slots: Vec<BufferId>,
    pub(crate) steps: Vec<Step>,
    pub(crate) inflows: Vec<Inflow>,
    pub(crate) outflows: Vec<Outflow>,
    /// The slot to answer with. If that is a subtree's, and there are steps, they write over it.
    pub(crate) answer: Option<usize>,
}

impl Plan {
    /// The plan of worker `me`, or what is wrong with `task`.
    pub(crate) fn new(task: Task, me: WorkerId, compress_above: usize) -> Result<Self, String> {
        let mut plan = Self {
            signature: Signature::of(&task, me, compress_above)?,
            peers: Vec::new(),
            op: ReduceOp::Sum,
            slots: Vec::new(),
            steps: Vec::new(),
            inflows: Vec::new(),
            outflows: Vec::new(),
            answer: None,
        };
        match task.operation {
            Operation::TreeReduce(reduction) => tree::plan(&mut plan, &reduction, me)?,
            Operation::Collective(collective) => collective::plan(&mut plan, collective, me)?,
            Operation::Send { to: peer, .. } | Operation::Receive { from: peer }
                if peer.id == me =>
            {
                return Err("a worker cannot send to itself".into());
            }
            Operation::Send { to, data } => {
                let bytes = 0..data.len();
                let slot = plan.slot(BufferId::Given(data));
                plan.send(to.id, StreamId::new(0, 0), plan.input(slot, &bytes));
                plan.peers.push(to);
            }
            Operation::Receive { from } => plan.peers.push(from),
            Operation::Probe { peers } => plan.peers.extend(&*peers),
        }
        plan.peers.retain(|peer| peer.id != me);
        plan.peers.sort_unstable_by_key(|peer| peer.id);
        plan.peers.dedup_by_key(|peer| peer.id);
        Ok(plan)
    }

    /// Completes the plan of a `Receive`, once its sender has said how much it sends.
    pub(crate) fn expect_bytes(&mut self, from: WorkerId, bytes: usize) {
        self.signature.elements = bytes;
        let output = self.output(bytes);
        if bytes > 0 {
            let value = self.receive(from, StreamId::new(0, 0), Format::Plain(DType::U8), bytes);
            self.store(value, output);
        }
    }

    pub(crate) fn is_probe(&self) -> bool {
        self.signature.kind == Kind::Probe
    }

    /// Whether the concurrency limit applies. A reduction waits on its worker for contributions,
    /// and its members do not all hear of each other, so it could not hold a turn safely.
    pub(crate) fn takes_a_turn(&self) -> bool {
        !matches!(self.signature.kind, Kind::Probe | Kind::TreeReduce { .. })
    }

    /// How many more bytes it would send without compression.
    pub(crate) fn bytes_saved(&self) -> usize {
        let saved = |flow: &Outflow| {
            self.plain().bytes(flow.value.elements).saturating_sub(flow.value.bytes())
        };
        self.outflows.iter().map(saved).sum()
    }

    /// The format of the user's elements.
    fn plain(&self) -> Format {
        Format::Plain(self.signature.dtype)
    }

    /// The format in which they travel.
    fn wire(&self) -> Format {
        self.signature.compression.map_or(self.plain(), Format::compressed)
    }

    /// Cuts the elements into `stripes` that each have a part for each of `owners`, and gives the
    /// last owner the exact tail too.
    fn parts(&self, owners: usize, stripes: usize) -> Vec<Part> {
        let Signature { elements, exact_tail, .. } = self.signature;
        let body = elements - exact_tail;
        let count = owners * stripes;
        let edge = |index| body.min(split(body.div_ceil(BLOCK), count, index).start * BLOCK);
        let slices = (0..count).map(|at| (at % owners, edge(at)..edge(at + 1), self.wire()));
        (slices.chain([(owners - 1, body..elements, self.plain())]).enumerate())
            .map(|(index, (owner, range, wire))| Part { index, owner, range, wire })
            .filter(|part| !part.range.is_empty())
            .collect()
    }

    fn slot(&mut self, slot: BufferId) -> usize {
        self.slots.push(slot);
        self.slots.len() - 1
    }

    fn scratch(&mut self, bytes: usize) -> Place {
        Place { slot: self.slot(BufferId::Planned(bytes)), offset: 0 }
    }

    /// Makes the buffer to answer with.
    fn output(&mut self, elements: usize) -> Place {
        let place = self.scratch(self.plain().bytes(elements));
        self.answer = Some(place.slot);
        place
    }

    /// The place of element `index` of `slot`.
    fn at(&self, slot: usize, index: usize) -> Place {
        Place { slot, offset: self.plain().bytes(index) }
    }

    fn input(&self, slot: usize, range: &Range<usize>) -> Value {
        let source = Source::Input(self.at(slot, range.start));
        Value { source, format: self.plain(), elements: range.len() }
    }

    fn send(&mut self, to: WorkerId, id: StreamId, value: Value) {
        if value.elements > 0 {
            self.outflows.push(Outflow { to, id, value });
        }
    }

    fn receive(&mut self, from: WorkerId, id: StreamId, format: Format, elements: usize) -> Value {
        let bytes = format.bytes(elements);
        let landing = self.scratch(bytes);
        self.inflows.push(Inflow { from, id, format, bytes, landing });
        Value { source: Source::Inflow(self.inflows.len() - 1), format, elements }
    }

    fn push(&mut self, step: Step) -> Value {
        let alike = step.operands.iter().find_map(|(value, _)| match value.source {
            Source::Inflow(index) if value.format == step.format => Some(index),
            _ => None,
        });
        // A step that works in place still has its own operand there.
        let in_place = step.operands.iter().any(|(it, _)| it.source == Source::Input(step.result));
        if let Some(index) = alike.filter(|_| !in_place) {
            self.inflows[index].landing = step.result;
        }
        let value = Value {
            source: Source::Step(self.steps.len()),
            format: step.format,
            elements: step.elements,
        };
        self.steps.push(step);
        value
    }

    /// Puts `value` at `result` as plain elements, unless it is there already.
    fn store(&mut self, value: Value, result: Place) -> Value {
        if matches!(value.source, Source::Step(step) if self.steps[step].result == result) {
            return value;
        }
        self.push(Step::copy(value, result, self.plain()))
    }

    /// Combines `operands` into the wire format of `part`. The result goes to `home` if that is
    /// given and the format is plain, and else to a buffer of its own.
    fn fold(
        &mut self,
        operands: Vec<(Value, u8)>,
        divisor: u32,
        part: &Part,
        home: Option<Place>,
    ) -> Value {
        let (format, elements) = (part.wire, part.range.len());
        let home = home.filter(|_| format == self.plain());
        let result = home.unwrap_or_else(|| self.scratch(format.bytes(elements)));
        let feedback =
            (format == Format::Int8 && self.signature.kind.adds()).then_some(part.range.start);
        self.push(Step { operands, divisor, result, format, elements, feedback })
    }

    /// `value` in the wire format of `part`.
    fn encode(&mut self, value: Value, part: &Part) -> Value {
        if value.format == part.wire { value } else { self.fold(vec![(value, 0)], 1, part, None) }
    }
}

/// Elements that one worker finishes and hands out.
#[derive(Debug, Clone)]
struct Part {
    index: usize,
    owner: usize,
    range: Range<usize>,
    wire: Format,
}

/// Part `index` of `total` things cut into `parts`, of which the first take what is left over.
fn split(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}

/// The subtree that `nodes` cover in order, if they do, and the merges after each that give its sum.
fn merges(nodes: impl Iterator<Item = Node>, leaves: u32) -> Option<(Node, Vec<u8>)> {
    let mut sum = TreeSum::new(leaves);
    let mut merges = Vec::new();
    for node in nodes {
        if node.start >= node.end {
            return None;
        }
        let mut count = 0;
        sum.push(node, (), |(), ()| count += 1);
        merges.push(count);
    }
    let &[(root, ())] = sum.complete() else { return None };
    Some((root, merges))
}
