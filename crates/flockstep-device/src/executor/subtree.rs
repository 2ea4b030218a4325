//! Tells a workload which micro-batches of a subtree to add to which, and tallies the result.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use flockstep_core::tree::{Leaves, Node, TreeSum};
use flockstep_core::workload::{
    DeviceSum, Gradients, Measure, MicroBatch, Outbox, Outcome, Pass, Passed, Slot, Summed, Touched,
};
use flockstep_core::{Culprit, Tally, WorkloadError};

use super::{Computed, Subtree};

/// One micro-batch of a lease.
#[derive(Debug, Clone)]
pub struct LeasedMicroBatch {
    pub(crate) leaves: Leaves,
    /// The whole lease, as a hint of what comes next.
    pub(crate) lease: Arc<[Node]>,
    /// The subtree that it belongs to, whose micro-batches come in order.
    pub(crate) node: Node,
    pub(crate) index: u32,
    /// Whether the subtree is needed in host memory.
    pub(crate) exports: bool,
    /// Where a group needs it.
    pub(crate) target: Option<DeviceSum>,
    pub(crate) interrupt: Arc<AtomicBool>,
}

/// What computing any part of one step needs.
pub(super) struct Passes<'a> {
    pub(super) gradients: &'a mut dyn Gradients,
    pub(super) batch: &'a dyn Fn(u32) -> MicroBatch,
    pub(super) outbox: Outbox<'a>,
}

impl Passes<'_> {
    pub(super) fn compute(&mut self, leased: &LeasedMicroBatch) -> Result<Computed, WorkloadError> {
        let &LeasedMicroBatch { leaves, node, index, exports, .. } = leased;
        let mut pass = pass(leaves, node, index, (self.batch)(index));
        (pass.target, pass.interrupt) = (leased.target.clone(), Arc::clone(&leased.interrupt));
        Ok(match (self.gradients.pass(&pass, exports.then_some(self.outbox))?, pass.last) {
            (Passed::Partway, false) => Computed::Partway,
            (Passed::Summed(summed), true) => Computed::Whole(self.seal(leaves, node, summed)?),
            (Passed::Again, _) => Computed::Again,
            _ => return Err(out_of_turn()),
        })
    }

    /// The subtree of a step that has one micro-batch.
    pub(super) fn alone(&mut self) -> Result<Subtree, WorkloadError> {
        let summed = self.by_itself(0)?;
        self.seal(Leaves { micro_batches: 1, chain: 1 }, Node::leaf(0), summed)
    }

    fn by_itself(&mut self, index: u32) -> Result<Summed, WorkloadError> {
        let pass = Pass::only((self.batch)(index));
        let passed = match self.gradients.pass(&pass, None)? {
            Passed::Again => self.gradients.pass(&pass, None)?,
            passed => passed,
        };
        if let Passed::Summed(summed) = passed { Ok(summed) } else { Err(out_of_turn()) }
    }

    fn seal(
        &mut self,
        leaves: Leaves,
        node: Node,
        summed: Summed,
    ) -> Result<Subtree, WorkloadError> {
        let Summed {
            measures,
            touched,
            integer_buffers,
            notes,
            reproducible,
            finite,
            sum,
            peak_memory,
        } = summed;
        let indices = leaves.under(node);
        if measures.len() != indices.len() {
            return Err(out_of_turn());
        }
        let is_spoiled = |measure: &Measure| measure.count > 0 && !measure.loss.is_finite();
        let culprit = match indices.clone().zip(&measures).find(|(_, it)| is_spoiled(it)) {
            None if !finite => Some(self.find_culprit(indices)?),
            found => found.map(|(index, _)| index),
        };
        let mut tally = tally(leaves, node, &measures);
        if tally.micro_batches > 0 {
            let outcome = &mut tally.outcome;
            (outcome.touched, outcome.integer_buffers) = (touched, integer_buffers);
            outcome.reproducible = reproducible;
        }
        tally.notes = notes;
        tally.culprit = culprit.map(|index| Culprit::new(index, (self.batch)(index).samples));
        Ok(Subtree { node, tally, sum, peak_memory })
    }

    /// Finds the micro-batch that spoiled a sum, by computing each again. Only sums are checked as a
    /// rule, so that a healthy step pays for one pass. If no single micro-batch is at fault, the sum
    /// overflowed, and the last one is named.
    ///
    /// A sum that was kept on the device is then another, which is harmless: it is never applied.
    fn find_culprit(&mut self, indices: std::ops::Range<u32>) -> Result<u32, WorkloadError> {
        let mut index = indices.start;
        while index + 1 < indices.end && self.by_itself(index)?.finite {
            index += 1;
        }
        Ok(index)
    }
}

fn out_of_turn() -> WorkloadError {
    WorkloadError::failed("the workload's answer does not fit the passes that it was given")
}

/// The place of micro-batch `index` in the sum of `node`.
///
/// The leaves before its own have left a slot for each 1 in their number's binary digits. A leaf
/// that ends carries like a 1 added to that number, and the last leaf carries through all.
fn pass(leaves: Leaves, node: Node, index: u32, batch: MicroBatch) -> Pass {
    let before = index / leaves.chain - node.start;
    let last = index + 1 == leaves.under(node).end;
    let merges = match (last, (index + 1).is_multiple_of(leaves.chain)) {
        (true, _) => before.count_ones(),
        (false, true) => before.trailing_ones(),
        (false, false) => 0,
    };
    let mut pass = Pass::only(batch);
    (pass.slot, pass.chained) =
        (Slot(before.count_ones() as usize), !index.is_multiple_of(leaves.chain));
    (pass.merges, pass.last) = (merges as usize, last);
    pass
}

/// The `measures` of the micro-batches under `node`, added in the order of their gradients.
fn tally(leaves: Leaves, node: Node, measures: &[Measure]) -> Tally {
    let of = |measure: &Measure| Tally::of(Outcome::new(measure.clone(), Touched::default()));
    let mut sum = TreeSum::new(leaves.count());
    for (leaf, chain) in (node.start..).zip(measures.chunks(leaves.chain as usize)) {
        let chained = chain.iter().map(of).fold(Tally::default(), Tally::plus);
        sum.push(Node::leaf(leaf), chained, Tally::plus);
    }
    sum.take(node).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use flockstep_core::tree::cover;

    use super::*;

    fn by_passes(leaves: Leaves, node: Node) -> String {
        let mut stack = Vec::new();
        for index in leaves.under(node) {
            let pass = pass(leaves, node, index, MicroBatch::default());
            assert_eq!(pass.slot.0 + usize::from(pass.chained), stack.len());
            stack.push(index.to_string());
            for _ in 0..pass.merges + usize::from(pass.chained) {
                let (right, left) = (stack.pop().unwrap(), stack.pop().unwrap());
                stack.push(format!("({left}+{right})"));
            }
        }
        stack.join(" and ")
    }

    fn by_definition(leaves: Leaves, node: Node) -> String {
        let parts = match node.children() {
            Some(children) => children.map(|child| by_definition(leaves, child)).into(),
            None => Vec::from_iter(leaves.under(node).map(|index| index.to_string())),
        };
        parts.into_iter().reduce(|left, right| format!("({left}+{right})")).unwrap()
    }

    #[test]
    fn the_passes_of_any_subtree_add_in_the_order_of_the_tree() {
        let seven = Leaves { micro_batches: 7, chain: 3 };
        assert_eq!(by_passes(seven, Node { start: 0, end: 3 }), "((((0+1)+2)+((3+4)+5))+6)");
        for (micro_batches, chain) in (1..40).flat_map(|all| (1..5).map(move |n| (all, n))) {
            let leaves = Leaves { micro_batches, chain };
            let count = leaves.count();
            for node in (0..count).flat_map(|start| cover(start..count, count)) {
                assert_eq!(by_passes(leaves, node), by_definition(leaves, node));
            }
        }
    }
}
