//! The model's own [`Gradients`], for the scenarios in which it keeps its sums as a GPU does.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use flockstep_core::workload::{Gradients, Means, Outbox, Pass, Passed, Slot, Sum, Summed, Update};
use flockstep_core::{Buffer, Filler, Pool, Workload, WorkloadError};

use crate::workload::{BUFFER, EXHAUSTED, Model};

impl Gradients for Model {
    fn pass(&mut self, pass: &Pass, outbox: Option<Outbox<'_>>) -> Result<Passed, WorkloadError> {
        if pass.is_first() {
            (self.measures, self.is_kept) = (Vec::new(), false);
        }
        if self.sabotage.exhaust.swap(false, Ordering::Relaxed) {
            return Err(WorkloadError::OutOfMemory(EXHAUSTED.into()));
        }
        let top = pass.slot.0 + usize::from(pass.chained);
        let outcome = self.compute(&pass.batch, Slot(top))?;
        self.measures.push(outcome.measure);
        for slot in (pass.slot.0 - pass.merges..top).rev() {
            self.add(Slot(slot), Slot(slot + 1))?;
        }
        if !pass.last {
            return Ok(Passed::Partway);
        }
        self.is_kept = true;
        if self.sabotage.spoil.swap(false, Ordering::Relaxed) {
            self.slots[0][0] += 1.0;
            outbox.map(|outbox| self.unload(outbox)).transpose()?;
            return Ok(Passed::Again);
        }
        Ok(Passed::Summed(Summed {
            measures: std::mem::take(&mut self.measures),
            touched: outcome.touched,
            integer_buffers: Vec::new(),
            notes: String::new(),
            reproducible: true,
            finite: self.slots[0].iter().all(|value| value.is_finite()),
            sum: outbox.map(|it| self.unload(it)).transpose()?.map_or(Sum::Kept, Sum::Host),
            peak_memory: None,
        }))
    }

    fn unload(&mut self, outbox: Outbox<'_>) -> Result<Arc<Buffer>, WorkloadError> {
        assert!(std::mem::take(&mut self.is_kept), "no sum is on the device");
        let mut filler = Filler::new(outbox.pool.take(size_of_val(&self.slots[0]))?);
        for bucket in self.slots[0].chunks(BUFFER) {
            assert!(filler.append(bucket));
            (outbox.announce)(filler.filled().clone());
        }
        Ok(filler.finish())
    }

    fn step(&mut self, sum: Sum, means: Means, update: &Update) -> Result<bool, WorkloadError> {
        let mut values = match sum {
            Sum::Host(sum) => sum.as_slice().to_vec(),
            Sum::Kept if std::mem::take(&mut self.is_kept) => self.slots[0].to_vec(),
            Sum::Kept => panic!("no sum is on the device"),
        };
        let norm = values[..BUFFER].iter().map(|value| value * value).sum::<f32>().sqrt();
        let scale = (means.clip_norm.unwrap_or(f32::MAX) / norm).min(1.0 / means.weight as f32);
        values[..BUFFER].iter_mut().for_each(|value| *value *= scale);
        values[BUFFER] /= means.micro_batches as f32;
        self.apply(&Pool::new().copy_of(&values)?, update).map(|()| true)
    }
}
