//! Takes the parts that were written for Burn's `Learner`: its steps, its batcher and its metrics.

use std::any::Any;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use burn::data::dataloader::Progress;
use burn::data::dataloader::batcher::Batcher;
use burn::module::Module;
use burn::train::metric::{Adaptor, LossInput, LossMetric, Metric, MetricMetadata, Numeric};
use burn::train::{InferenceStep, ItemLazy, TrainStep};
use flockstep_core::WorkloadError;

use crate::error::RunError;
use crate::forward::{Backward, Forward, Report, Summand};
use crate::recipe::Recipe;
use crate::{Builder, Dataset, Model};

type Trained<M> = <M as TrainStep>::Output;
type Inferred<M> = <M as InferenceStep>::Output;

impl<M, I, B> Builder<M, I, B>
where
    M: Module + TrainStep<Input = B> + InferenceStep<Input = B>,
    Trained<M>: Adaptor<LossInput>,
    Inferred<M>: Adaptor<LossInput>,
{
    /// Trains a `model` that has Burn's `TrainStep`, and validates with its `InferenceStep`.
    ///
    /// The loss is taken to be a mean over the batch's samples, unless [`count`](Self::count) says
    /// otherwise.
    pub fn from_steps(
        model: Model<M>,
        train: impl Into<Dataset<I>>,
        batcher: impl Batcher<I, B> + 'static,
    ) -> Self {
        let mut recipe = Recipe::new(
            train.into(),
            Box::new(move |items, device| batcher.batch(items, device)),
            Box::new(|module: &M, batch, count| {
                let output = TrainStep::step(module, batch);
                forward(output.item, count, Backward::Done(output.grads))
            }),
        );
        recipe.inference = Some(Box::new(|module, batch, count| {
            forward(InferenceStep::step(module, batch), count, Backward::Nothing)
        }));
        recipe.optimize = |module, optimizer, rates, sums| module.optimize(optimizer, rates, sums);
        Self::of(model, recipe)
    }

    /// Says how many targets the steps' loss is a mean over, such as the tokens that are not padding.
    pub fn count(mut self, count: impl Fn(&B) -> u64 + 'static) -> Self {
        self.recipe.count = Some(Box::new(count));
        self
    }

    /// Reports one of Burn's metrics for each step, as the mean of its micro-batches' values. It
    /// reads each of them at once, so the host waits for a GPU after every micro-batch.
    pub fn metric_train<T: Metric + Numeric + 'static>(mut self, metric: T) -> Self
    where
        Trained<M>: Adaptor<T::Input>,
    {
        self.recipe.train_gauges.0.push(Adapted::<_, Trained<M>>::boxed(metric));
        self
    }

    /// Reports one of Burn's metrics for each validation set, over all of its samples. Burn cannot
    /// merge two metrics' states, so one worker then evaluates the whole set.
    pub fn metric_valid<T: Metric + Numeric + 'static>(mut self, metric: T) -> Self
    where
        Inferred<M>: Adaptor<T::Input>,
    {
        self.recipe.eval_gauges.0.push(Adapted::<_, Inferred<M>>::boxed(metric));
        self
    }
}

fn forward<O: ItemLazy + Adaptor<LossInput> + 'static>(
    output: O,
    count: u64,
    backward: Backward,
) -> Result<Forward, WorkloadError> {
    // It drops the output's graph, and does not wait for the device.
    let output = output.sync().map_err(WorkloadError::failed)?;
    let loss = Summand::Mean(Box::new(output.adapt()));
    let report = Report { count, is_counted: false, loss, metrics: BTreeMap::new() };
    Ok(match count {
        0 => Forward { report, backward: Backward::Nothing, output: None },
        _ => Forward { report, backward, output: Some(Box::new(output)) },
    })
}

pub(crate) fn read_loss(loss: &LossInput) -> Result<f64, WorkloadError> {
    let mut metric = LossMetric::new();
    metric.update(loss, &nowhere()).map_err(WorkloadError::failed)?;
    Ok(metric.final_value().current())
}

fn nowhere() -> MetricMetadata {
    MetricMetadata { progress: Progress::new(0, 0, None), iteration: None, lr: None }
}

/// The metrics of one kind of step.
#[derive(Default)]
pub(crate) struct Gauges(Vec<Box<dyn Gauge>>);

impl Gauges {
    /// Gauges of the same metrics that have seen nothing.
    pub(crate) fn fresh(&self) -> Self {
        // The run reports the loss itself, weighed by the counts.
        Self(self.0.iter().filter(|it| it.name() != "loss").map(|it| it.fresh()).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.fresh().0.is_empty()
    }

    /// Shows a step's `output` to the metrics.
    pub(crate) fn see(&mut self, output: &dyn Any) -> Result<(), WorkloadError> {
        self.0.iter_mut().try_for_each(|gauge| gauge.see(output))
    }

    /// The metrics over all that they have seen, as sums over `weight`.
    pub(crate) fn sums(self, weight: f64) -> Result<BTreeMap<String, f64>, WorkloadError> {
        self.0.into_iter().map(|mut gauge| Ok((gauge.name(), gauge.value()? * weight))).collect()
    }
}

/// One of Burn's metrics, whatever its type and that of the output it reads.
trait Gauge {
    fn name(&self) -> String;
    fn fresh(&self) -> Box<dyn Gauge>;
    fn see(&mut self, output: &dyn Any) -> Result<(), WorkloadError>;
    fn value(&mut self) -> Result<f64, WorkloadError>;
}

struct Adapted<T, O>(T, PhantomData<O>);

impl<T: Metric + Numeric + 'static, O: Adaptor<T::Input> + 'static> Adapted<T, O> {
    fn boxed(metric: T) -> Box<dyn Gauge> {
        Box::new(Self(metric, PhantomData))
    }
}

impl<T: Metric + Numeric + 'static, O: Adaptor<T::Input> + 'static> Gauge for Adapted<T, O> {
    fn name(&self) -> String {
        self.0.name().to_lowercase()
    }

    fn fresh(&self) -> Box<dyn Gauge> {
        let mut metric = self.0.clone();
        metric.clear();
        Self::boxed(metric)
    }

    fn see(&mut self, output: &dyn Any) -> Result<(), WorkloadError> {
        let output: &O = output.downcast_ref().ok_or(RunError::OtherOutput)?;
        self.0.update(&output.adapt(), &nowhere()).map(drop).map_err(WorkloadError::failed)
    }

    fn value(&mut self) -> Result<f64, WorkloadError> {
        self.0.compute().map_err(WorkloadError::failed)?;
        Ok(self.0.final_value().current())
    }
}
