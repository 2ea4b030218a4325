//! What a Burn module, its optimizer and its data do for the runtime.
//!
//! # Invariants
//!
//! 1. Whatever runs the user's forward pass then rewinds the model's buffers, even if it failed.
//! 2. `apply` and `load` check their input before they change anything.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::{Tensor, TensorData};
use flockstep_core::job::JobBatch;
use flockstep_core::workload::{EvalBatch, Measure, MicroBatch, Outcome, Slot, Spec, Update};
use flockstep_core::{Buffer, Constants, Snapshot, Tensors, WorkloadError, derive_seed};

use crate::builder::Recipe;
use crate::error::{RunError, SetupError};
use crate::inventory::Role;
use crate::slots::{self, Entries, Slots};
use crate::{Model, integers, optimizer_state, weighting};

pub(crate) struct Replica<M, I, B> {
    pub(crate) spec: Spec,
    pub(crate) recipe: Recipe<M, I, B>,
    pub(crate) slots: Slots,
    buckets: Vec<Range<usize>>,
    optimizer: ModuleOptimizer,
    /// Dropped last, as it gives the device's memory back.
    pub(crate) model: Model<M>,
}

impl<M: Module, I, B> Replica<M, I, B> {
    pub(crate) fn new(
        spec: Spec,
        model: Model<M>,
        optimizer: ModuleOptimizer,
        recipe: Recipe<M, I, B>,
    ) -> Self {
        let buckets = spec.layout.buckets();
        Self { spec, model, optimizer, recipe, slots: Slots::default(), buckets }
    }

    /// Runs `batch` forward and backward, and puts the parameters' gradients in `entries`.
    fn differentiate(
        &self,
        batch: &MicroBatch,
        entries: &mut Entries,
    ) -> Result<Measure, WorkloadError> {
        let Self { model, recipe, .. } = self;
        let loss = model.backend.seeded(batch.seed, || {
            let asked = Instant::now();
            let items = recipe.train.items(&batch.samples)?;
            let loaded = (recipe.batcher)(items, &model.backend.training);
            metrics::histogram!("flockstep_device_data_seconds").record(asked.elapsed());
            (recipe.loss)(model, loaded)
        })?;
        let (measure, sum) = loss.summed(batch.samples.len())?;
        // A loss that depends on no parameter touches none, which the runtime reports.
        if let Some(sum) = sum.filter(Tensor::is_tracked) {
            // Burn's backward pass draws no random numbers, so it need not wait for a turn.
            let mut gradients = sum.backward();
            model.inventory.visit(&**model, |index, item, site| {
                if item.role == Role::Parameter {
                    entries[index] = site.take_gradient(&mut gradients);
                }
            });
        }
        Ok(measure)
    }

    pub(crate) fn compute(
        &mut self,
        batch: &MicroBatch,
        slot: Slot,
    ) -> Result<Outcome, WorkloadError> {
        let mut entries = vec![None; self.spec.layout.entries().len()];
        let measure = self.differentiate(batch, &mut entries);
        let changed = self.model.rewind()?;

        let touched = entries.iter().enumerate().filter(|(_, entry)| entry.is_some());
        let mut outcome = Outcome::new(measure?, touched.map(|(index, _)| index).collect());
        outcome.reproducible = self.model.backend.reproducible;
        if outcome.measure.count > 0 {
            let Model { inventory, backend, .. } = &self.model;
            for (index, _) in inventory.with_role(Role::FloatBuffer) {
                let value = changed.get(&index).inspect(|_| outcome.touched.insert(index));
                let value = value.unwrap_or_else(|| self.model.buffer(index));
                let flat = TensorData::new(value.iter::<f32>().collect(), [value.num_elements()]);
                entries[index] = Some(Tensor::from_data(flat, &backend.plain));
            }
            outcome.integer_buffers = integers::encode(inventory, &changed);
        }
        self.slots.put(slot, entries);
        Ok(outcome)
    }

    pub(crate) fn apply(&mut self, values: &Buffer, update: &Update) -> Result<(), WorkloadError> {
        let (values, layout) = (values.as_slice::<f32>(), &self.spec.layout);
        if values.len() != layout.elements() {
            let (found, expected) = (values.len(), layout.elements());
            return Err(RunError::UpdateSize { found, expected }.into());
        }
        let rates = self.recipe.rates.at(update.step, update.rate)?;
        let mut buffers = integers::decode(&self.model.inventory, &update.integer_buffers)?;

        let backend = self.model.backend.clone();
        let wanted = |index| index < layout.parameters().len() && update.touched.contains(index);
        let mut tensors = slots::import(values, (layout, &self.buckets), &backend, wanted);
        let mut gradients = GradientsParams::new();
        self.model.inventory.visit(&*self.model, |index, item, site| {
            let entry = layout.entries().get(index).filter(|_| update.touched.contains(index));
            let Some(values) = entry.map(|entry| &values[entry.range.clone()]) else { return };
            if let Some(tensor) = tensors[index].take() {
                site.give_gradient(tensor, &mut gradients);
            } else {
                let data = TensorData::new(values.to_vec(), item.shape.clone());
                buffers.insert(index, data.convert_dtype(item.dtype));
            }
        });
        // Burn leaves a parameter with no gradient alone, and its state too.
        backend.seeded(derive_seed(self.model.seed, "optimizer", &[update.step]), || {
            self.model.optimize(|module| self.optimizer.step(rates, module, gradients));
        });
        self.model.commit(buffers);
        Ok(())
    }

    pub(crate) fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = optimizer_state::save(&self.optimizer, &self.model.inventory)?;
        snapshot.model = self.model.save(false)?;
        Ok(snapshot)
    }

    pub(crate) fn load(&mut self, mut snapshot: Snapshot) -> Result<(), WorkloadError> {
        let values = self.model.parse(std::mem::take(&mut snapshot.model), false)?;
        let inventory = &self.model.inventory;
        self.optimizer = optimizer_state::load(self.optimizer.clone(), inventory, &snapshot)?;
        self.model.commit(values);
        Ok(())
    }

    pub(crate) fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError> {
        let Self { model, recipe, .. } = self;
        let (_, data) = recipe.validation.get(batch.split).ok_or(RunError::NoSplit(batch.split))?;
        let batcher = recipe.eval_batcher.as_ref().unwrap_or(&recipe.batcher);
        let criterion = recipe.eval_loss.as_ref().unwrap_or(&recipe.loss);
        let loss = model.backend.seeded(batch.seed, || {
            criterion(&model.valid(), batcher(data.items(&batch.samples)?, &model.backend.plain))
        });
        model.rewind()?;
        Ok(loss?.summed(batch.samples.len())?.0)
    }

    pub(crate) fn process(&mut self, batch: &JobBatch) -> Result<Vec<Vec<u8>>, WorkloadError> {
        let Self { model, recipe, .. } = self;
        let task = recipe.tasks.get(&batch.task).ok_or_else(|| SetupError::NoTask {
            name: batch.task.clone(),
            known: recipe.tasks.keys().cloned().collect(),
        })?;
        // Not `seeded`: the devices of a job share a process, and would take turns.
        let outputs = task(&model.valid(), batch, &model.backend.plain);
        model.rewind()?;
        outputs
    }

    /// Refuses a bare mean under which a step would not be one large batch.
    pub(crate) fn check_weighting(&mut self, batch: &MicroBatch) -> Result<(), WorkloadError> {
        let Self { model, recipe, .. } = self;
        if model.steps_are_whole {
            return Ok(());
        }
        // For evaluation, so that dropout and BatchNorm tie no sample to its company.
        let mean = |samples: &[u64]| {
            let loss = || {
                let loaded = (recipe.batcher)(recipe.train.items(samples)?, &model.backend.plain);
                (recipe.loss)(&model.valid(), loaded)
            };
            let caught = || catch_unwind(AssertUnwindSafe(loss));
            model.backend.seeded(batch.seed, caught).ok()?.ok()?.bare_mean()
        };
        let uneven = weighting::uneven(&batch.samples, mean);
        model.rewind()?;
        uneven.map_or(Ok(()), |([first, other], ratio)| {
            Err(WorkloadError::usage(format_args!(
                "the loss is a Loss::mean in which sample {first} weighs {ratio:.2} times as much as \
                 sample {other}, so micro-batches would be weighted wrongly: return \
                 Loss::mean_over(mean, count), with the count that the mean was divided by"
            )))
        })
    }

    /// The time and the loss of a micro-batch, from its second run, as the first fills caches and
    /// compiles kernels. If the two losses differ, the run is not reproducible.
    pub(crate) fn try_twice(
        &mut self,
        batch: &MicroBatch,
    ) -> Result<(Duration, f64), WorkloadError> {
        let mut run = || {
            let started = Instant::now();
            let loss = self.compute(batch, Slot(0))?.measure.loss;
            self.slots = Slots::default();
            self.model.backend.plain.sync().map_err(WorkloadError::failed)?;
            Ok::<_, WorkloadError>((started.elapsed(), loss))
        };
        let ((_, first), (time, loss)) = (run()?, run()?);
        self.model.backend.reproducible &= first.to_bits() == loss.to_bits();
        Ok((time, loss))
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
        let note = model.backend.seeded(seed, || finish(&model.valid(), run_dir));
        model.rewind()?;
        note
    }
}
