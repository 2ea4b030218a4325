//! One replica of a Burn module, with its optimizer and its data: its state, and all that only reads
//! it. [`training`](crate::training) has the steps.

use std::path::Path;

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use flockstep_core::job::JobBatch;
use flockstep_core::workload::{EvalBatch, Measure, Spec};
use flockstep_core::{Constants, Snapshot, Tensors, WorkloadError, derive_seed};

use crate::backend::{Sharing, threads};
use crate::error::{RunError, SetupError};
use crate::forward::Forward;
use crate::recipe::Recipe;
use crate::subtree::{Subtree, Total};
use crate::trial::Trial;
use crate::{Model, optimizer_state};

pub(crate) struct Replica<M, I, B> {
    pub(crate) spec: Spec,
    pub(crate) recipe: Recipe<M, I, B>,
    pub(crate) optimizer: ModuleOptimizer,
    pub(crate) subtree: Subtree,
    /// The last subtree's sum, if it was not exported.
    pub(crate) kept: Option<Total>,
    pub(crate) trial: Trial,
    pub(crate) sharing: Modes,
    /// Dropped last, as it gives the device's memory back.
    pub(crate) model: Model<M>,
}

/// A model with dropout draws random numbers in only one of its modes.
#[derive(Default)]
pub(crate) struct Modes {
    pub(crate) training: Sharing,
    pub(crate) evaluation: Sharing,
}

impl<M: Module, I, B> Replica<M, I, B> {
    pub(crate) fn new(
        spec: Spec,
        model: Model<M>,
        optimizer: ModuleOptimizer,
        recipe: Recipe<M, I, B>,
    ) -> Self {
        let (trial, subtree) = (Trial::new(&model.backend), Subtree::default());
        Self {
            spec,
            recipe,
            optimizer,
            subtree,
            kept: None,
            trial,
            sharing: Modes::default(),
            model,
        }
    }

    pub(crate) fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = optimizer_state::save(&self.optimizer, &self.model.inventory)?;
        snapshot.model = self.model.save(false)?;
        Ok(snapshot)
    }

    /// It checks the whole snapshot before it changes anything.
    pub(crate) fn load(&mut self, mut snapshot: Snapshot) -> Result<(), WorkloadError> {
        let values = self.model.parse(std::mem::take(&mut snapshot.model), false)?;
        let inventory = &self.model.inventory;
        self.optimizer = optimizer_state::load(self.optimizer.clone(), inventory, &snapshot)?;
        self.model.commit(values);
        Ok(())
    }

    /// With Burn's metrics, the runtime is told that a set has one sample, which stands for all.
    pub(crate) fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError> {
        let &EvalBatch { split, seed, .. } = batch;
        let mut gauges = self.recipe.eval_gauges.fresh();
        if gauges.is_empty() {
            return self.infer(split, seed, &batch.samples)?.report.measure_now();
        }
        let (_, data) = self.recipe.validation.get(split).ok_or(RunError::NoSplit(split))?;
        let (len, size) = (data.spec.len.unwrap_or(0), self.model.batch_size);
        let mut measure = Measure::default();
        for start in (0..len).step_by(size as usize) {
            let samples = Vec::from_iter(start..len.min(start + u64::from(size)));
            let forward = self.infer(split, derive_seed(seed, "batch", &[start]), &samples)?;
            forward.output.map_or(Ok(()), |output| gauges.see(&*output))?;
            measure.add(&forward.report.measure_now()?);
        }
        if measure.count > 0 {
            measure.metrics = gauges.sums(measure.weight)?;
        }
        Ok(measure)
    }

    fn infer(
        &mut self,
        split: usize,
        seed: u64,
        samples: &[u64],
    ) -> Result<Forward, WorkloadError> {
        let Self { model, recipe, sharing, trial, .. } = self;
        let (_, data) = recipe.validation.get(split).ok_or(RunError::NoSplit(split))?;
        let batcher = recipe.eval_batcher.as_ref().unwrap_or(&recipe.batcher);
        let criterion = recipe.eval_loss.as_ref().unwrap_or(recipe.plain_loss());
        let device = model.backend.plain.clone();
        let (forward, _) = model.run(seed, &sharing.evaluation, |module| {
            threads::run(trial.is_careful, || {
                let loaded = batcher(data.items(samples)?, &device);
                recipe.run(criterion, &module.valid(), loaded, samples.len())
            })
        })?;
        Ok(forward)
    }

    pub(crate) fn process(&mut self, batch: &JobBatch) -> Result<Vec<Vec<u8>>, WorkloadError> {
        let Self { model, recipe, .. } = self;
        let task = recipe.tasks.get(&batch.task).ok_or_else(|| SetupError::NoTask {
            name: batch.task.clone(),
            known: recipe.tasks.keys().cloned().collect(),
        })?;
        // Not `seeded`: the devices of a job share a process, and would take turns.
        let outputs = task(&model.active().valid(), batch, &model.backend.plain);
        model.rewind()?;
        outputs
    }

    pub(crate) fn constants(&mut self) -> Result<Constants, WorkloadError> {
        let mut constants = Constants::default();
        (constants.frozen, constants.aliases) = (self.model.save(true)?, self.model.aliases());
        Ok(constants)
    }

    pub(crate) fn load_frozen(&mut self, frozen: Tensors) -> Result<(), WorkloadError> {
        self.model.commit(self.model.parse(frozen, true).map_err(WorkloadError::usage)?);
        self.spec.frozen = self.model.frozen_digest();
        Ok(())
    }

    pub(crate) fn finish(&mut self, run_dir: &Path) -> Result<Option<String>, WorkloadError> {
        let Self { model, recipe, .. } = self;
        let Some(finish) = &recipe.finish else { return Ok(None) };
        let seed = derive_seed(model.seed, "finish", &[]);
        let note = model.backend.seeded(seed, || finish(&model.active().valid(), run_dir));
        model.rewind()?;
        note
    }
}
