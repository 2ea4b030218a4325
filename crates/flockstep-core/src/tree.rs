//! The one fixed order in which a step's micro-batches are added.
//!
//! Floating-point addition is not associative, so the same bits need the same brackets. The tree
//! over `n` leaves splits at the largest power of two below `n`, and so on down. It depends
//! on `n` alone: whoever computes which [`Node`]s, a [`TreeSum`] of them gives the same root.
//!
//! A leaf is one micro-batch, or under `--accumulate` a chain of them: see [`Leaves`].

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How the micro-batches of one step make the leaves of its tree.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Leaves {
    /// The micro-batches in the step.
    pub micro_batches: u32,
    /// The micro-batches in each leaf but perhaps the last. They are added from left to right.
    pub chain: u32,
}

impl Leaves {
    /// How many there are.
    pub fn count(self) -> u32 {
        self.micro_batches.div_ceil(self.chain)
    }

    /// The micro-batches under `node`.
    pub fn under(self, node: Node) -> Range<u32> {
        node.start * self.chain..self.micro_batches.min(node.end * self.chain)
    }
}

/// A complete subtree: the leaves `start..end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Node {
    /// The first leaf.
    pub start: u32,
    /// One past the last leaf.
    pub end: u32,
}

impl Node {
    /// The node of one leaf.
    pub fn leaf(index: u32) -> Self {
        Self { start: index, end: index + 1 }
    }

    /// The number of leaves under this node.
    pub fn size(self) -> u32 {
        self.end - self.start
    }

    /// The two nodes under this one, unless it is a leaf.
    pub fn children(self) -> Option<[Self; 2]> {
        let split = self.start + (1 << self.size().checked_sub(1)?.checked_ilog2()?);
        Some([Self { end: split, ..self }, Self { start: split, ..self }])
    }

    /// The parent of `self` and `right`, if they are siblings in the tree over `leaves`.
    fn join(self, right: Self, leaves: u32) -> Option<Self> {
        let size = self.size();
        let is_left_child = size.is_power_of_two() && (self.start / size).is_multiple_of(2);
        let is_right_child = right.size() == size || (right.size() < size && right.end == leaves);
        (self.end == right.start && is_left_child && is_right_child)
            .then_some(Self { start: self.start, end: right.end })
    }
}

/// The fewest nodes of the tree over `leaves` that hold exactly `range`, from left to right.
pub fn cover(range: Range<u32>, leaves: u32) -> impl Iterator<Item = Node> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let room = range.end.checked_sub(start).filter(|&room| room > 0)?;
        let aligned = 1_u32.checked_shl(start.trailing_zeros()).unwrap_or(u32::MAX);
        // The tree's right edge is the one place where a node's size need not be a power of two.
        let size = aligned.min(if range.end == leaves { room } else { 1 << room.ilog2() });
        start += size;
        Some(Node { start: start - size, end: start })
    })
}

/// Adds nodes, given from left to right, in the tree's order. It holds O(log n) values.
#[derive(Debug)]
pub struct TreeSum<T> {
    leaves: u32,
    stack: Vec<(Node, T)>,
}

impl<T> TreeSum<T> {
    /// An empty sum in the tree over so many `leaves`.
    pub fn new(leaves: u32) -> Self {
        Self { leaves, stack: Vec::new() }
    }

    /// Takes the next node, and calls `add(left, right)` for each pair of siblings now complete.
    pub fn push(&mut self, mut node: Node, mut value: T, mut add: impl FnMut(T, T) -> T) {
        let leaves = self.leaves;
        while let Some((left, sum)) =
            self.stack.pop_if(|(left, _)| left.join(node, leaves).is_some())
        {
            node.start = left.start;
            value = add(sum, value);
        }
        self.stack.push((node, value));
    }

    /// Removes and returns the sum of `node`, if the latest push completed it.
    pub fn take(&mut self, node: Node) -> Option<T> {
        self.stack.pop_if(|(top, _)| *top == node).map(|(_, value)| value)
    }

    /// The nodes that are complete so far, from left to right, each with its sum.
    pub fn complete(&self) -> &[(Node, T)] {
        &self.stack
    }

    /// The sum of the whole tree, if every leaf was pushed.
    pub fn finish(mut self) -> Option<T> {
        self.take(Node { start: 0, end: self.leaves })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tree by its definition, as brackets.
    fn brackets(node: Node) -> String {
        if node.size() == 1 {
            return node.start.to_string();
        }
        let split = node.start + (1 << (node.size() - 1).ilog2());
        let (left, right) = (Node { end: split, ..node }, Node { start: split, ..node });
        format!("({}+{})", brackets(left), brackets(right))
    }

    #[test]
    fn seven_micro_batches_have_these_brackets() {
        assert_eq!(brackets(Node { start: 0, end: 7 }), "(((0+1)+(2+3))+((4+5)+6))");
    }

    #[test]
    fn every_split_into_three_leases_gives_the_same_brackets() {
        let add = |left, right| format!("({left}+{right})");
        for leaves in 1..=24 {
            for (a, b) in (0..=leaves).flat_map(|b| (0..=b).map(move |a| (a, b))) {
                let mut whole = TreeSum::new(leaves);
                for node in [0..a, a..b, b..leaves].into_iter().flat_map(|r| cover(r, leaves)) {
                    let mut part = TreeSum::new(leaves);
                    for index in node.start..node.end {
                        part.push(Node::leaf(index), index.to_string(), add);
                    }
                    whole.push(node, part.take(node).unwrap(), add);
                }
                assert_eq!(whole.finish().unwrap(), brackets(Node { start: 0, end: leaves }));
            }
        }
    }

    #[test]
    fn a_cover_is_as_small_as_can_be() {
        let ends = |range, leaves| cover(range, leaves).map(|node| node.end).collect::<Vec<_>>();
        assert_eq!(ends(0..21, 21), [21]);
        assert_eq!(ends(3..21, 21), [4, 8, 16, 21]);
        assert_eq!(ends(0..7, 21), [4, 6, 7]);
        assert_eq!(ends(5..5, 21), [0; 0]);
    }

    #[test]
    fn a_sum_with_a_gap_has_no_root() {
        let mut sum = TreeSum::new(3);
        sum.push(Node::leaf(0), 1, |a, b| a + b);
        sum.push(Node::leaf(2), 1, |a, b| a + b);
        assert_eq!(sum.finish(), None);
    }
}
