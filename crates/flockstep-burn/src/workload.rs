//! The runtime's [`Workload`], for a Burn module. Every call that reaches the device is watched for
//! the device's own failures.

use std::ops::Range;
use std::path::Path;

use burn::module::Module;
use flockstep_core::job::JobBatch;
use flockstep_core::workload::{
    EvalBatch, Hardware, Hooks, Measure, MicroBatch, Outcome, Prefetch, Probe, Slot, Spec, Storage,
    Update,
};
use flockstep_core::{
    Buffer, Constants, Context, Filler, Pool, Snapshot, Tensors, Workload, WorkloadError,
};

use crate::backend;
use crate::replica::Replica;

/// The micro-batches whose shards are fetched ahead.
const LOOKAHEAD: usize = 8;

/// One replica of a Burn module with its optimizer and its data, as a [`Builder`](crate::Builder)
/// makes it.
pub struct BurnWorkload<M, I, B>(Replica<M, I, B>);

impl<M: Module, I, B> BurnWorkload<M, I, B> {
    pub(crate) fn new(replica: Replica<M, I, B>) -> Self {
        Self(replica)
    }

    fn watch<T>(
        &mut self,
        work: impl FnOnce(&mut Replica<M, I, B>) -> Result<T, WorkloadError>,
    ) -> Result<T, WorkloadError> {
        self.0.model.backend.clone().watch(|| work(&mut self.0))
    }
}

impl<M: Module, I, B> Workload for BurnWorkload<M, I, B> {
    fn spec(&self) -> Spec {
        self.0.spec.clone()
    }

    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        self.watch(|replica| replica.compute(batch, slot))
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        self.watch(|replica| Ok(replica.slots.add(into, from)?))
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        self.watch(|replica| replica.slots.export(slot, &replica.spec.layout, pool))
    }

    fn export_part(
        &mut self,
        slot: Slot,
        entries: Range<usize>,
        into: &mut Filler,
    ) -> Result<(), WorkloadError> {
        self.watch(|Replica { slots, spec, model, .. }| {
            slots.export_part(slot, entries, (&spec.layout, &model.backend.plain), into)
        })
    }

    fn apply(&mut self, values: &Buffer, update: &Update) -> Result<(), WorkloadError> {
        self.watch(|replica| replica.apply(values, update))
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        self.watch(Replica::snapshot)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        self.watch(|replica| replica.load(snapshot))
    }

    fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError> {
        self.watch(|replica| replica.evaluate(batch))
    }

    fn process(&mut self, batch: &JobBatch) -> Result<Vec<Vec<u8>>, WorkloadError> {
        self.watch(|replica| replica.process(batch))
    }

    fn hardware(context: &Context) -> Result<Hardware, WorkloadError> {
        // Burn promises no repeatable bits on a GPU, so a run takes none unless it is told to.
        Ok(if context.has_placement() { backend::hardware() } else { Hardware::default() })
    }

    fn probe(&mut self, batch: &MicroBatch) -> Result<Option<Probe>, WorkloadError> {
        // If the micro-batch fails, the step that needs it will say why.
        let Ok((time, loss)) = self.watch(|replica| replica.try_twice(batch)) else {
            return Ok(Some(self.0.model.backend.probe(None)));
        };
        self.watch(|replica| replica.check_weighting(batch))?;
        let mut probe = self.0.model.backend.probe(Some(time));
        if self.0.model.backend.reproducible {
            // So a worker that runs another build, or reads other data, is of another kind.
            probe.kind = format!("{}, first loss {loss}", probe.kind);
        }
        Ok(Some(probe))
    }

    fn prefetcher(&mut self) -> Option<&mut dyn Prefetch> {
        Some(self)
    }

    fn storage(&mut self) -> Option<&mut dyn Storage> {
        Some(self)
    }

    fn hooks(&mut self) -> Option<&mut dyn Hooks> {
        Some(self)
    }
}

impl<M: Module, I, B> Prefetch for BurnWorkload<M, I, B> {
    fn lookahead(&self) -> usize {
        if self.0.spec.train.shards.is_some() { LOOKAHEAD } else { 0 }
    }

    fn prefetch(&mut self, upcoming: &[MicroBatch]) -> Result<(), WorkloadError> {
        upcoming.iter().for_each(|batch| self.0.recipe.train.prefetch(&batch.samples));
        Ok(())
    }
}

impl<M: Module, I, B> Storage for BurnWorkload<M, I, B> {
    fn constants(&mut self) -> Result<Constants, WorkloadError> {
        self.watch(Replica::constants)
    }

    fn load_frozen(&mut self, frozen: Tensors) -> Result<(), WorkloadError> {
        self.watch(|replica| replica.load_frozen(frozen))
    }

    fn weights(&mut self) -> Result<Tensors, WorkloadError> {
        self.watch(|replica| Ok(replica.model.weights()?))
    }
}

impl<M: Module, I, B> Hooks for BurnWorkload<M, I, B> {
    fn finish(&mut self, run_dir: &Path) -> Result<Option<String>, WorkloadError> {
        self.watch(|replica| replica.finish(run_dir))
    }
}
