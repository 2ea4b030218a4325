//! Adds up the micro-batches of one subtree, in the tree's order, in the workload's slots.

use std::ops::Range;
use std::sync::Arc;

use flockstep_core::tree::{Node, TreeSum};
use flockstep_core::workload::{MicroBatch, Slot, Spec};
use flockstep_core::{Buffer, Culprit, Filler, Pool, Tally, Workload, WorkloadError};

use super::update::all_finite;
use super::{Landed, Subtree};

/// What computing any part of one step needs.
pub(super) struct Step<'a> {
    pub(super) workload: &'a mut dyn Workload,
    pub(super) spec: &'a Spec,
    pub(super) pool: &'a Pool,
    pub(super) batch: &'a dyn Fn(u32) -> MicroBatch,
    pub(super) leaves: u32,
}

/// The sum of some micro-batches. It has no slot if none of them counts.
struct Partial {
    slot: Option<Slot>,
    tally: Tally,
}

/// A complete sum on its way from the device.
struct Leaving {
    slot: Slot,
    tally: Tally,
    filler: Filler,
    buckets: std::vec::IntoIter<Range<usize>>,
}

/// The subtree in progress.
pub(super) struct SubtreeSum {
    partials: TreeSum<Partial>,
    leaving: Option<Leaving>,
    /// One bit for each slot in use.
    used: u64,
}

impl Default for SubtreeSum {
    fn default() -> Self {
        Self { partials: TreeSum::new(0), leaving: None, used: 0 }
    }
}

impl SubtreeSum {
    /// Computes and adds micro-batch `index`. After the last one of `node` it returns the subtree,
    /// unless that has yet to [`land`](Self::land).
    pub(super) fn compute(
        &mut self,
        step: &mut Step<'_>,
        node: Node,
        index: u32,
    ) -> Result<Option<Subtree>, WorkloadError> {
        if index == node.start {
            *self = Self { partials: TreeSum::new(step.leaves), ..Self::default() };
        }
        let leaf = step.compute(index, Slot(self.used.trailing_ones() as usize))?;
        self.used |= leaf.slot.map_or(0, |slot| 1 << slot.0);
        self.partials.try_push(Node::leaf(index), leaf, |left, right| {
            if let (Some(into), Some(from)) = (left.slot, right.slot) {
                step.workload.add(into, from)?;
                self.used &= !(1 << from.0);
            }
            Ok::<_, WorkloadError>(Partial {
                slot: left.slot.or(right.slot),
                tally: left.tally.plus(right.tally),
            })
        })?;

        if index + 1 < node.end {
            return Ok(None);
        }
        let Partial { slot, tally } = self.partials.take(node).ok_or_else(lost)?;
        match slot.filter(|_| step.spec.on_device) {
            Some(slot) => self.leaving = Some(step.leave(slot, tally)?),
            None => return step.export(slot).and_then(|sum| step.seal(node, tally, sum)).map(Some),
        }
        Ok(None)
    }

    /// Brings the next bucket of the sum of `node` from the device.
    pub(super) fn land(
        &mut self,
        step: &mut Step<'_>,
        node: Node,
    ) -> Result<Landed, WorkloadError> {
        let mut leaving = self.leaving.take().ok_or_else(lost)?;
        if step.transfer(&mut leaving)? {
            return Ok(Landed::Part(self.leaving.insert(leaving).filler.filled().clone()));
        }
        step.seal(node, leaving.tally, leaving.filler.finish()).map(Landed::Whole)
    }
}

fn lost() -> WorkloadError {
    WorkloadError::failed("the sums of a subtree's first micro-batches are lost")
}

impl Step<'_> {
    /// The subtree of a step that has one micro-batch.
    pub(super) fn alone(&mut self) -> Result<Subtree, WorkloadError> {
        let Partial { slot, tally } = self.compute(0, Slot(0))?;
        self.export(slot).and_then(|sum| self.seal(Node::leaf(0), tally, sum))
    }

    fn compute(&mut self, index: u32, slot: Slot) -> Result<Partial, WorkloadError> {
        let batch = (self.batch)(index);
        let mut tally = Tally::of(self.workload.compute(&batch, slot)?);
        if !tally.outcome.measure.loss.is_finite() {
            tally.culprit = Some(Culprit::new(index, batch.samples));
        }
        Ok(Partial { slot: (tally.micro_batches > 0).then_some(slot), tally })
    }

    fn export(&mut self, slot: Option<Slot>) -> Result<Arc<Buffer>, WorkloadError> {
        let bytes = self.spec.layout.elements() * size_of::<f32>();
        let Some(slot) = slot else {
            let mut zeros = self.pool.take(bytes)?;
            zeros.fill(0);
            return Ok(Arc::new(zeros));
        };
        if self.spec.on_device {
            let mut leaving = self.leave(slot, Tally::default())?;
            while self.transfer(&mut leaving)? {}
            return Ok(leaving.filler.finish());
        }
        let sum = self.workload.export(slot, self.pool)?;
        check_export(sum.len(), bytes).map(|()| Arc::new(sum))
    }

    fn leave(&self, slot: Slot, tally: Tally) -> Result<Leaving, WorkloadError> {
        let filler = Filler::new(self.pool.take(self.spec.layout.elements() * size_of::<f32>())?);
        Ok(Leaving { slot, tally, filler, buckets: self.spec.layout.buckets().into_iter() })
    }

    /// Has the workload export one bucket, and says whether there is another.
    fn transfer(&mut self, leaving: &mut Leaving) -> Result<bool, WorkloadError> {
        let Some(bucket) = leaving.buckets.next() else { return Ok(false) };
        let end = self.spec.layout.span(bucket.clone()).end;
        self.workload.export_part(leaving.slot, bucket, &mut leaving.filler)?;
        check_export(leaving.filler.filled().len(), end * size_of::<f32>())?;
        Ok(leaving.buckets.len() > 0)
    }

    fn seal(
        &mut self,
        node: Node,
        mut tally: Tally,
        sum: Arc<Buffer>,
    ) -> Result<Subtree, WorkloadError> {
        if tally.culprit.is_none() && !all_finite(sum.as_slice()) {
            tally.culprit = Some(self.find_culprit(node)?);
        }
        Ok(Subtree { node, tally, sum })
    }

    /// Finds the micro-batch that spoiled the sum of `node`, by computing each again. Only sums are
    /// checked as a rule, so that a healthy step pays for one pass. If no single micro-batch is at
    /// fault, the sum overflowed, and the last one is named.
    fn find_culprit(&mut self, node: Node) -> Result<Culprit, WorkloadError> {
        let mut index = node.start;
        while index + 1 < node.end {
            let leaf = self.compute(index, Slot(0))?;
            if !all_finite(self.export(leaf.slot)?.as_slice()) {
                break;
            }
            index += 1;
        }
        Ok(Culprit::new(index, (self.batch)(index).samples))
    }
}

fn check_export(found: usize, expected: usize) -> Result<(), WorkloadError> {
    if found == expected {
        return Ok(());
    }
    Err(WorkloadError::failed(format_args!(
        "the workload exported {found} bytes, but its layout has {expected}"
    )))
}
