//! The model's own [`Gradients`], for the scenarios in which it keeps its sums as a GPU does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use flockstep_core::message::group::{GroupMsg, News};
use flockstep_core::workload::{
    DeviceSum, Gradients, Means, Outbox, Pass, Passed, Slot, Sum, Summed, Update,
};
use flockstep_core::{Buffer, Filler, Pool, Port, Round, Workload, WorkloadError};
use parking_lot::Mutex;

use crate::workload::{BUFFER, EXHAUSTED, Model};

/// The sums on a worker's device that a group can reach. Clones share them.
#[derive(Debug, Clone, Default)]
pub(crate) struct Memory(Arc<Mutex<Contents>>);

#[derive(Debug, Default)]
struct Contents {
    sums: BTreeMap<String, Vec<f32>>,
    /// Whether the model has left a subtree here, and whether a new model has replaced it.
    written: bool,
    wiped: bool,
}

impl Memory {
    pub(crate) fn read(&self, sum: &DeviceSum) -> Option<Vec<f32>> {
        self.0.lock().sums.get(sum.name()).cloned()
    }

    pub(crate) fn write(&self, sum: &DeviceSum, values: Vec<f32>) {
        self.0.lock().sums.insert(sum.name().into(), values);
    }

    pub(crate) fn take_written(&self) -> bool {
        std::mem::take(&mut self.0.lock().written)
    }

    pub(crate) fn take_wiped(&self) -> bool {
        std::mem::take(&mut self.0.lock().wiped)
    }
}

impl Model {
    fn values_of(&mut self, sum: Sum) -> Vec<f32> {
        let values = match sum {
            Sum::Host(sum) => Some(sum.as_slice().to_vec()),
            Sum::Kept => std::mem::take(&mut self.is_kept).then(|| self.slots[0].to_vec()),
            Sum::Device(sum) => self.memory.read(&sum),
        };
        values.expect("the sum is on the device")
    }

    /// Takes the subtree in slot 0 to where it is wanted.
    fn deliver(&mut self, pass: &Pass, outbox: Option<Outbox<'_>>) -> Result<Sum, WorkloadError> {
        self.is_kept = true;
        Ok(match (&pass.target, outbox) {
            (Some(target), _) => {
                let values = self.values_of(Sum::Kept);
                self.memory.write(target, values);
                self.memory.0.lock().written = true;
                Sum::Device(target.clone())
            }
            (None, Some(outbox)) => Sum::Host(self.unload(Sum::Kept, outbox)?),
            (None, None) => Sum::Kept,
        })
    }
}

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
        if self.sabotage.spoil.swap(false, Ordering::Relaxed) {
            self.slots[0][0] += 1.0;
            self.deliver(pass, outbox)?;
            return Ok(Passed::Again);
        }
        Ok(Passed::Summed(Summed {
            measures: std::mem::take(&mut self.measures),
            touched: outcome.touched,
            integer_buffers: Vec::new(),
            notes: String::new(),
            reproducible: true,
            finite: self.slots[0].iter().all(|value| value.is_finite()),
            sum: self.deliver(pass, outbox)?,
            peak_memory: None,
        }))
    }

    fn unload(&mut self, sum: Sum, outbox: Outbox<'_>) -> Result<Arc<Buffer>, WorkloadError> {
        let mut filler = Filler::new(outbox.pool.take(size_of_val(&self.slots[0]))?);
        for bucket in self.values_of(sum).chunks(BUFFER) {
            assert!(filler.append(bucket));
            (outbox.announce)(filler.filled().clone());
        }
        Ok(filler.finish())
    }

    fn step(&mut self, sum: Sum, means: Means, update: &Update) -> Result<bool, WorkloadError> {
        let mut values = self.values_of(sum);
        let norm = values[..BUFFER].iter().map(|value| value * value).sum::<f32>().sqrt();
        let scale = (means.clip_norm.unwrap_or(f32::MAX) / norm).min(1.0 / means.weight as f32);
        values[..BUFFER].iter_mut().for_each(|value| *value *= scale);
        values[BUFFER] /= means.micro_batches as f32;
        self.apply(&Pool::new().copy_of(&values)?, update).map(|()| true)
    }

    /// The world plays the group's side.
    fn open_groups(
        &mut self,
        _: Port<(Round, News)>,
    ) -> Result<Option<Port<GroupMsg>>, WorkloadError> {
        *self.memory.0.lock() = Contents { wiped: true, ..Contents::default() };
        Ok(None)
    }
}
