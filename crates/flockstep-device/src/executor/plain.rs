//! [`Gradients`] for a workload that has none of its own. It computes one micro-batch at a time and
//! exports every subtree, and the rest of the arithmetic is done here, on the host.

use std::sync::Arc;

use flockstep_core::workload::{
    Built, Gradients, Means, Measure, Outbox, Outcome, Pass, Passed, Slot, Spec, Sum, Summed,
    Update,
};
use flockstep_core::{Buffer, Filler, Pool, Tally, Workload, WorkloadError};

use super::update::{all_finite, to_means};

/// The subtree in progress.
#[derive(Default)]
pub(super) struct Partial {
    /// For each slot of the passes, the workload's own that holds its sum, if anything counted.
    stack: Vec<Option<Slot>>,
    measures: Vec<Measure>,
    tally: Tally,
}

struct Plain<'a> {
    workload: &'a mut dyn Workload,
    spec: &'a Spec,
    partial: &'a mut Partial,
    pool: &'a Pool,
}

/// Does `work` with the workload's own gradients, or else with those of this module.
pub(super) fn with_gradients<T>(
    Built { workload, spec, .. }: &mut Built,
    partial: &mut Partial,
    pool: &Pool,
    work: impl FnOnce(&mut dyn Gradients) -> T,
) -> T {
    match workload.gradients() {
        Some(own) => work(own),
        None => work(&mut Plain { workload: workload.as_mut(), spec, partial, pool }),
    }
}

impl Gradients for Plain<'_> {
    fn pass(&mut self, pass: &Pass, outbox: Option<Outbox<'_>>) -> Result<Passed, WorkloadError> {
        if pass.is_first() {
            *self.partial = Partial::default();
        }
        let Partial { stack, measures, tally } = self.partial;
        let free = (0..stack.len()).map(Slot).find(|&slot| !stack.contains(&Some(slot)));
        let slot = free.unwrap_or(Slot(stack.len()));
        let outcome = self.workload.compute(&pass.batch, slot)?;
        stack.push((outcome.measure.count > 0).then_some(slot));
        measures.push(outcome.measure.clone());
        *tally = std::mem::take(tally).plus(Tally::of(outcome));
        for _ in 0..pass.merges + usize::from(pass.chained) {
            let (right, left) = (stack.pop().flatten(), stack.pop().flatten());
            left.zip(right).map_or(Ok(()), |(into, from)| self.workload.add(into, from))?;
            stack.push(left.or(right));
        }
        if !pass.last {
            return Ok(Passed::Partway);
        }

        let Partial { mut stack, measures, tally } = std::mem::take(self.partial);
        let Outcome { touched, integer_buffers, reproducible, .. } = tally.outcome;
        let sum = self.export(stack.pop().flatten(), outbox)?;
        Ok(Passed::Summed(Summed {
            measures,
            touched,
            integer_buffers,
            notes: String::new(),
            reproducible,
            finite: all_finite(sum.as_slice()),
            sum: Sum::Host(sum),
            peak_memory: None,
        }))
    }

    fn unload(&mut self, _: Sum, _: Outbox<'_>) -> Result<Arc<Buffer>, WorkloadError> {
        Err(never_kept())
    }

    fn step(&mut self, sum: Sum, means: Means, update: &Update) -> Result<bool, WorkloadError> {
        let Sum::Host(sum) = sum else { return Err(never_kept()) };
        let mut values = Arc::try_unwrap(sum).or_else(|shared| self.pool.copy_of(&shared[..]))?;
        if !to_means(values.as_mut_slice(), &self.spec.layout, means) {
            return Ok(false);
        }
        self.workload.apply(&values, update).map(|()| true)
    }
}

impl Plain<'_> {
    fn export(
        &mut self,
        slot: Option<Slot>,
        outbox: Option<Outbox<'_>>,
    ) -> Result<Arc<Buffer>, WorkloadError> {
        let (layout, pool) = (&self.spec.layout, self.pool);
        let Some(slot) = slot else {
            let mut zeros = pool.take(layout.elements() * size_of::<f32>())?;
            zeros.fill(0);
            return Ok(Arc::new(zeros));
        };
        if !self.spec.on_device {
            let sum = self.workload.export(slot, pool)?;
            return check_export(&sum, layout.elements()).map(|()| Arc::new(sum));
        }
        let mut filler = Filler::new(pool.take(layout.elements() * size_of::<f32>())?);
        for bucket in layout.buckets() {
            let end = layout.span(bucket.clone()).end;
            self.workload.export_part(slot, bucket, &mut filler)?;
            check_export(filler.filled(), end)?;
            outbox.inspect(|outbox| (outbox.announce)(filler.filled().clone()));
        }
        Ok(filler.finish())
    }
}

fn never_kept() -> WorkloadError {
    WorkloadError::failed("the sum is not on the device, as this workload exports every one")
}

fn check_export(exported: &[u8], elements: usize) -> Result<(), WorkloadError> {
    let (found, expected) = (exported.len(), elements * size_of::<f32>());
    if found == expected {
        return Ok(());
    }
    Err(WorkloadError::failed(format_args!(
        "the workload exported {found} bytes, but its layout has {expected}"
    )))
}
