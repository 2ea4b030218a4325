//! A step: the micro-batches' passes, their sum, and the optimizer. All of it stays on the device.
//!
//! # Invariants
//!
//! 1. A step checks its input before it changes anything.
//! 2. A lone worker reads no gradient, and waits for its device only after its last micro-batch.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::TensorData;
use flockstep_core::workload::{Means, MicroBatch, Outbox, Pass, Passed, Sum, Update};
use flockstep_core::{Buffer, WorkloadError, derive_seed};

use crate::backend::threads;
use crate::error::RunError;
use crate::forward::{Backward, Figure, Forward};
use crate::integers;
use crate::inventory::Role;
use crate::readings::Readings;
use crate::replica::Replica;
use crate::slots;
use crate::subtree::{Subtree, Total, Yield};

impl<M: Module, I, B> Replica<M, I, B> {
    pub(crate) fn pass(
        &mut self,
        pass: &Pass,
        outbox: Option<Outbox<'_>>,
    ) -> Result<Passed, WorkloadError> {
        if pass.is_first() {
            (self.subtree, self.kept) = (Subtree::default(), None);
        }
        self.recheck(&pass.batch)?;
        let new = self.differentiate(&pass.batch, self.trial.is_careful)?;
        let Self { spec, model, subtree, .. } = self;
        subtree.push(pass, new, &model.inventory);
        if !pass.last {
            return Ok(Passed::Partway);
        }
        let stock = (&spec.layout, &model.inventory);
        let (mut summed, kept) =
            std::mem::take(subtree).conclude(stock, model.buffers(), outbox)?;
        (summed.reproducible, self.kept) = (self.trial.repeats, kept);
        Ok(Passed::Summed(summed))
    }

    /// Runs `batch` forward, on one thread if `alone`, and backward.
    pub(crate) fn differentiate(
        &mut self,
        batch: &MicroBatch,
        alone: bool,
    ) -> Result<Yield, WorkloadError> {
        let Self { spec, model, recipe, sharing, .. } = self;
        let device = model.backend.training.clone();
        // Samples are read before the turn, so that the devices of one process read at once.
        let asked = Instant::now();
        let (read, reading) =
            (Cell::new(Some(recipe.train.items(&batch.samples)?)), asked.elapsed());
        let (forward, mut buffers) = model.run(batch.seed, &sharing.training, |module| {
            threads::run(alone, || {
                let asked = Instant::now();
                let items = read.take().map_or_else(|| recipe.train.items(&batch.samples), Ok)?;
                let loaded = (recipe.batcher)(items, &device);
                metrics::histogram!("flockstep_device_data_seconds")
                    .record(reading + asked.elapsed());
                recipe.run(&recipe.loss, module, loaded, batch.samples.len())
            })
        })?;
        let Forward { mut report, backward, output } = forward;
        if let Some(output) = output {
            let mut gauges = recipe.train_gauges.fresh();
            gauges.see(&*output)?;
            let sums = gauges.sums(report.count as f64)?.into_iter();
            report.metrics.extend(sums.map(|(name, sum)| (name, Figure::Known(sum))));
        }
        let mut gradients = vec![None; spec.layout.entries().len()];
        let (mut of_sum, mut of_mean) = (None, None);
        match backward {
            Backward::Nothing => buffers.clear(),
            // Burn's backward pass draws no random numbers, so it needs no turn. A loss that
            // depends on no parameter touches none, which the runtime reports.
            Backward::From(sum) => of_sum = sum.is_tracked().then(|| sum.backward()),
            Backward::Done(given) => of_mean = Some(given),
        }
        model.inventory.visit(model.active(), |index, item, site| {
            if item.role == Role::Parameter {
                gradients[index] = match (&mut of_sum, &mut of_mean) {
                    (Some(all), _) => site.take_gradient(all),
                    (_, Some(all)) => site.take_given(all).map(|mean| mean * report.count as f32),
                    _ => None,
                };
            }
        });
        Ok(Yield { report, gradients, buffers })
    }

    pub(crate) fn unload(&mut self, outbox: Outbox<'_>) -> Result<Arc<Buffer>, WorkloadError> {
        let kept = self.kept.take().ok_or(RunError::NoSum)?;
        slots::export(kept.entries, &self.spec.layout, outbox)
    }

    pub(crate) fn step(
        &mut self,
        sum: Sum,
        means: Means,
        update: &Update,
    ) -> Result<bool, WorkloadError> {
        let mut total = match (sum, self.kept.take()) {
            (Sum::Host(values), _) => self.import(values.as_slice(), update)?,
            (Sum::Kept, Some(kept)) => kept,
            _ => return Err(RunError::NoSum.into()),
        };
        if !total.is_finite() {
            return Ok(false);
        }
        let Self { spec, model, recipe, optimizer, .. } = self;
        let rates = recipe.rates.at(update.step, update.rate)?;
        let mut buffers = integers::decode(&model.inventory, &update.integer_buffers)?;

        // PyTorch's `clip_grad_norm_` has the same small term.
        let clip = |limit| f64::from(limit) / (total.squares.sqrt() / means.weight + 1e-6);
        let scale = (means.clip_norm.map_or(1.0, clip).min(1.0) / means.weight) as f32;
        let first_buffer = spec.layout.elements() - spec.layout.buffer_elements();
        let mut gradients = GradientsParams::new();
        model.inventory.visit(&**model, |index, item, site| match item.role {
            _ if !update.touched.contains(index) => {}
            Role::Parameter => {
                if let Some(sum) = total.entries[index].take() {
                    site.give_gradient(sum * scale, &mut gradients);
                }
            }
            Role::FloatBuffer => {
                let range = &spec.layout.entries()[index].range;
                let sums = total.buffers.iter().skip(range.start - first_buffer).take(range.len());
                let values = sums.map(|sum| sum / means.micro_batches as f32).collect();
                let data = TensorData::new(values, item.shape.clone());
                buffers.insert(index, data.convert_dtype(item.dtype));
            }
            Role::IntegerBuffer | Role::Frozen => {}
        });

        // Burn's own clipping, and optimizers such as Muon, add up whole tensors.
        let largest = spec.layout.parameters().iter().map(|entry| entry.range.len()).max();
        let alone = model.backend.has_helpers() && largest >= Some(threads::UNORDERED_FROM);
        let seed = derive_seed(model.seed, "optimizer", &[update.step]);
        // Burn leaves a parameter with no gradient alone, and its state too.
        let step = |module| (recipe.optimize)(module, optimizer, rates, gradients);
        model.backend.clone().seeded(seed, || threads::run(alone, || model.update(step, buffers)));
        Ok(true)
    }

    fn import(&self, values: &[f32], update: &Update) -> Result<Total, RunError> {
        let layout = &self.spec.layout;
        if values.len() != layout.elements() {
            return Err(RunError::UpdateSize { found: values.len(), expected: layout.elements() });
        }
        let entries = slots::import(values, layout, &self.model.backend, &update.touched);
        let mut readings = Readings::default();
        let squares = slots::squares(&entries, layout).map(|tensor| readings.ask(tensor));
        let answers = readings.read()?;
        Ok(Total {
            entries,
            squares: squares.map_or(0.0, |asked| answers.number(asked)),
            buffers: values[layout.elements() - layout.buffer_elements()..].to_vec(),
        })
    }
}
