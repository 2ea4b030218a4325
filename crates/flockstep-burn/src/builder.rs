//! Puts a workload together from what a Burn user already has.

use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Module, ParamGroup};
use burn::optim::ModuleOptimizer;
use burn::tensor::Device;
use flockstep_core::WorkloadError;
use flockstep_core::job::JobBatch;
use flockstep_core::workload::{Spec, Split};

use crate::error::SetupError;
use crate::rates::Replay;
use crate::recipe::{Recipe, criterion};
use crate::replica::Replica;
use crate::{BurnWorkload, Dataset, Loss, Model};

/// Builds the workload of a module `M`, whose samples `I` are made into batches `B`.
///
/// The functions given to it may be run twice for a batch, or their result thrown away, so they
/// keep no state. They draw any randomness from Burn, which is seeded for each batch.
#[must_use]
pub struct Builder<M, I, B> {
    model: Model<M>,
    pub(crate) recipe: Recipe<M, I, B>,
    optimizer: Option<ModuleOptimizer>,
    clip_norm: Option<f32>,
}

impl<M: Module, I, B> Builder<M, I, B> {
    /// Trains `model` on `train`. The `batcher` puts samples on the device that it is given, and
    /// `loss` runs the model on them.
    pub fn new(
        model: Model<M>,
        train: impl Into<Dataset<I>>,
        batcher: impl Fn(Vec<I>, &Device) -> B + 'static,
        loss: impl Fn(&M, B) -> Result<Loss, WorkloadError> + 'static,
    ) -> Self {
        Self::of(model, Recipe::new(train.into(), Box::new(batcher), criterion(loss)))
    }

    pub(crate) fn of(model: Model<M>, recipe: Recipe<M, I, B>) -> Self {
        Self { model, recipe, optimizer: None, clip_norm: None }
    }

    /// Sets the optimizer, with any parameter groups, and its base learning rate. It is required.
    pub fn optimizer(mut self, optimizer: impl Into<ModuleOptimizer>, learning_rate: f64) -> Self {
        self.optimizer = Some(optimizer.into());
        (self.recipe.rates.base, self.recipe.rates.scheduler) = (learning_rate, None);
        self
    }

    /// As [`optimizer`](Self::optimizer), with one of Burn's schedulers in place of the rate. It is
    /// stepped once for each step of the run, and must depend on nothing else.
    pub fn optimizer_with_scheduler(
        mut self,
        optimizer: impl Into<ModuleOptimizer>,
        scheduler: impl Into<ModuleLrScheduler>,
    ) -> Self {
        self.optimizer = Some(optimizer.into());
        self.recipe.rates.scheduler = Some(Replay::new(scheduler.into()));
        self
    }

    /// Multiplies the learning rate by `schedule(completed steps)`, such as
    /// [`warmup_cosine`](crate::warmup_cosine).
    pub fn schedule(mut self, schedule: impl Fn(u64) -> f64 + 'static) -> Self {
        self.recipe.rates.schedule = Some(Box::new(schedule));
        self
    }

    /// Trains `group` at `ratio` times the learning rate. Where groups overlap, the last one holds.
    pub fn group_rate(mut self, group: ParamGroup, ratio: f64) -> Self {
        self.recipe.rates.groups.push((group, ratio));
        self
    }

    /// Limits the L2 norm of each step's whole gradient. Burn's own clipping, which is set on the
    /// optimizer, limits each tensor by itself.
    pub fn clip_norm(mut self, limit: f32) -> Self {
        self.clip_norm = Some(limit);
        self
    }

    /// Adds a validation set. The first one's results have plain names, such as `loss`, and those
    /// of the others are `NAME/loss`.
    pub fn validation(mut self, name: impl Into<String>, data: impl Into<Dataset<I>>) -> Self {
        self.recipe.validation.push((name.into(), data.into()));
        self
    }

    /// Makes validation batches with another batcher, such as one that does not augment.
    pub fn eval_batcher(mut self, batcher: impl Fn(Vec<I>, &Device) -> B + 'static) -> Self {
        self.recipe.eval_batcher = Some(Box::new(batcher));
        self
    }

    /// Measures validation batches with another loss.
    pub fn eval_loss(
        mut self,
        loss: impl Fn(&M, B) -> Result<Loss, WorkloadError> + 'static,
    ) -> Self {
        self.recipe.eval_loss = Some(criterion(loss));
        self
    }

    /// Runs `finish(model, run_dir)` on one worker at the end, with the model in evaluation mode.
    /// It may write files, and return text to show the user.
    pub fn finish(
        mut self,
        finish: impl Fn(&M, &Path) -> Result<Option<String>, WorkloadError> + 'static,
    ) -> Self {
        self.recipe.finish = Some(Box::new(finish));
        self
    }

    /// Lets [jobs](flockstep_core::job) that name the task `name` run `work(model, batch, device)`,
    /// with the model in evaluation mode. It returns an output for each of the batch's items.
    ///
    /// Devices run their tasks at the same time, so Burn's one generator is not seeded for them.
    pub fn task(
        mut self,
        name: impl Into<String>,
        work: impl Fn(&M, &JobBatch, &Device) -> Result<Vec<Vec<u8>>, WorkloadError> + 'static,
    ) -> Self {
        self.recipe.tasks.insert(name.into(), Box::new(work));
        self
    }

    /// Checks the description, and makes the workload.
    pub fn build(self) -> Result<BurnWorkload<M, I, B>, WorkloadError> {
        let Self { model, recipe, optimizer, clip_norm } = self;
        let optimizer = optimizer.ok_or(SetupError::NoOptimizer)?;
        recipe.rates.check(&model.inventory)?;
        let (train_metrics, eval_metrics) =
            (!recipe.train_gauges.is_empty(), !recipe.eval_gauges.is_empty());
        if (train_metrics || eval_metrics) && recipe.inference.is_none()
            || eval_metrics && recipe.eval_loss.is_some()
        {
            return Err(SetupError::NoOutputs.into());
        }

        let mut spec = Spec::new(model.inventory.layout(), recipe.train.spec.clone());
        (spec.clip_norm, spec.takes_rate) = (clip_norm, recipe.rates.scheduler.is_none());
        spec.on_device = model.backend.is_gpu();
        spec.frozen = model.frozen_digest();
        for (name, data) in &recipe.validation {
            let bad =
                |problem| Err(SetupError::BadValidation { name: name.clone(), problem }.into());
            match data.spec.len {
                None => return bad("is endless"),
                Some(0) => return bad("is empty"),
                Some(_) if spec.validation.iter().any(|split| split.name == *name) => {
                    return bad("is given twice");
                }
                Some(_) if eval_metrics => spec.validation.push(Split::new(name, 1)),
                Some(len) => spec.validation.push(Split::new(name, len)),
            }
        }
        Ok(BurnWorkload::new(Replica::new(spec, model, optimizer, recipe)))
    }
}
