//! The user's data and functions.

use std::collections::BTreeMap;
use std::path::Path;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::Device;
use flockstep_core::WorkloadError;
use flockstep_core::job::JobBatch;

use crate::forward::Forward;
use crate::rates::Rates;
use crate::steps::Gauges;
use crate::{Dataset, Loss};

type Batcher<I, B> = Box<dyn Fn(Vec<I>, &Device) -> B>;
/// Runs the model on a batch, whose count is the one given unless its loss has its own.
pub(crate) type Criterion<M, B> = Box<dyn Fn(&M, B, u64) -> Result<Forward, WorkloadError>>;
type Count<B> = Box<dyn Fn(&B) -> u64>;
type Finish<M> = Box<dyn Fn(&M, &Path) -> Result<Option<String>, WorkloadError>>;
type Task<M> = Box<dyn Fn(&M, &JobBatch, &Device) -> Result<Vec<Vec<u8>>, WorkloadError>>;

pub(crate) struct Recipe<M, I, B> {
    pub(crate) train: Dataset<I>,
    pub(crate) validation: Vec<(String, Dataset<I>)>,
    pub(crate) batcher: Batcher<I, B>,
    pub(crate) eval_batcher: Option<Batcher<I, B>>,
    pub(crate) loss: Criterion<M, B>,
    /// Takes the place of a `loss` that makes its own backward pass, where there is no autodiff.
    pub(crate) inference: Option<Criterion<M, B>>,
    pub(crate) eval_loss: Option<Criterion<M, B>>,
    pub(crate) count: Option<Count<B>>,
    pub(crate) train_gauges: Gauges,
    pub(crate) eval_gauges: Gauges,
    pub(crate) optimize: fn(M, &mut ModuleOptimizer, ModuleLearningRate, GradientsParams) -> M,
    pub(crate) rates: Rates,
    pub(crate) finish: Option<Finish<M>>,
    pub(crate) tasks: BTreeMap<String, Task<M>>,
}

impl<M: Module, I, B> Recipe<M, I, B> {
    pub(crate) fn new(train: Dataset<I>, batcher: Batcher<I, B>, loss: Criterion<M, B>) -> Self {
        Self {
            train,
            validation: Vec::new(),
            batcher,
            eval_batcher: None,
            loss,
            inference: None,
            eval_loss: None,
            count: None,
            train_gauges: Gauges::default(),
            eval_gauges: Gauges::default(),
            optimize: |module, optimizer, rates, sums| optimizer.step(rates, module, sums),
            rates: Rates::default(),
            finish: None,
            tasks: BTreeMap::new(),
        }
    }

    /// The training loss, for a module in evaluation mode.
    pub(crate) fn plain_loss(&self) -> &Criterion<M, B> {
        self.inference.as_ref().unwrap_or(&self.loss)
    }

    /// Runs `criterion` on a `batch` of so many `samples`.
    pub(crate) fn run(
        &self,
        criterion: &Criterion<M, B>,
        module: &M,
        batch: B,
        samples: usize,
    ) -> Result<Forward, WorkloadError> {
        let count = self.count.as_ref().map(|count| count(&batch));
        let mut forward = criterion(module, batch, count.unwrap_or(samples as u64))?;
        forward.report.is_counted |= count.is_some();
        Ok(forward)
    }
}

pub(crate) fn criterion<M, B>(
    loss: impl Fn(&M, B) -> Result<Loss, WorkloadError> + 'static,
) -> Criterion<M, B> {
    Box::new(move |module, batch, count| Ok(loss(module, batch)?.into_forward(count)?))
}
