//! The runtime's [`Workload`], for a Burn module. Every call that reaches the device is watched for
//! the device's own failures.

use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use flockstep_core::job::JobBatch;
use flockstep_core::workload::{
    EvalBatch, Gradients, Hardware, Hooks, Means, Measure, MicroBatch, Outbox, Pass, Passed,
    Prefetch, Probe, Spec, Storage, Sum, Update,
};
use flockstep_core::{Buffer, Constants, Context, Snapshot, Tensors, Workload, WorkloadError};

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

    fn hardware(_: &Context) -> Result<Hardware, WorkloadError> {
        Ok(backend::hardware())
    }

    fn probe(&mut self, batch: &MicroBatch) -> Result<Option<Probe>, WorkloadError> {
        self.watch(|replica| replica.probe(batch)).map(Some)
    }

    fn gradients(&mut self) -> Option<&mut dyn Gradients> {
        Some(self)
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

impl<M: Module, I, B> Gradients for BurnWorkload<M, I, B> {
    fn prepare(&mut self, batches: &[MicroBatch]) -> Result<(), WorkloadError> {
        // If a micro-batch fails, the step that needs it will say why.
        drop(self.watch(|replica| replica.try_out(batches)));
        Ok(())
    }

    fn pass(&mut self, pass: &Pass, outbox: Option<Outbox<'_>>) -> Result<Passed, WorkloadError> {
        self.watch(|replica| replica.pass(pass, outbox))
    }

    fn unload(&mut self, _: Sum, outbox: Outbox<'_>) -> Result<Arc<Buffer>, WorkloadError> {
        self.watch(|replica| replica.unload(outbox))
    }

    fn step(&mut self, sum: Sum, means: Means, update: &Update) -> Result<bool, WorkloadError> {
        self.watch(|replica| replica.step(sum, means, update))
    }
}

impl<M: Module, I, B> Prefetch for BurnWorkload<M, I, B> {
    fn lookahead(&self) -> usize {
        if self.0.spec.train.shards.is_some() { LOOKAHEAD } else { 0 }
    }

    fn prefetch(&mut self, upcoming: &[MicroBatch]) -> Result<(), WorkloadError> {
        upcoming.iter().for_each(|batch| self.0.recipe.train.announce(batch));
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
