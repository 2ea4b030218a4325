//! The parts that were written for Burn's `Learner`.

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Param;
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, FBetaScoreMetric, LossMetric};
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};
use flockstep::{Context, Event, Workload, WorkloadError};
use flockstep_burn::{Builder, Dataset, Loss, Model, burn};

use crate::support::{Job, assert_close, assert_says, context};

/// A score, which is also the guess, a label, and how many targets the sample stands for.
type Item = (f32, i32, u8);

#[derive(Clone, Debug)]
struct Batch {
    scores: Tensor<2>,
    labels: Tensor<1, Int>,
    targets: Vec<f32>,
}

struct Items;

impl Batcher<Item, Batch> for Items {
    fn batch(&self, items: Vec<Item>, device: &Device) -> Batch {
        let scores = Vec::from_iter(items.iter().map(|item| item.0));
        let labels = Vec::from_iter(items.iter().map(|item| item.1));
        Batch {
            scores: Tensor::<1>::from_data(scores.as_slice(), device).unsqueeze_dim(1),
            labels: Tensor::from_data(labels.as_slice(), device),
            targets: items.iter().map(|item| item.2.into()).collect(),
        }
    }
}

/// Its loss is half the squared distance from the scores, and it keeps its weight at most `limit`.
#[derive(Module, Debug)]
struct Centre {
    weight: Param<Tensor<1>>,
    limit: f32,
}

impl InferenceStep for Centre {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, Batch { scores, labels, targets }: Batch) -> ClassificationOutput {
        let errors = (scores.clone().flatten::<1>(0, 1) - self.weight.val()).square() / 2.0;
        let weighted = errors * Tensor::from_data(targets.as_slice(), &scores.device());
        ClassificationOutput::new(weighted.sum() / targets.iter().sum::<f32>(), scores, labels)
    }
}

impl TrainStep for Centre {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }

    fn optimize(
        self,
        by: &mut ModuleOptimizer,
        at: ModuleLearningRate,
        sum: GradientsParams,
    ) -> Self {
        let Self { weight, limit } = by.step(at, self, sum);
        Self { weight: weight.map(|weight| weight.clamp_max(limit).detach()), limit }
    }
}

fn data(items: &[Item]) -> Dataset<Item> {
    Dataset::from_burn(InMemDataset::new(items.into()), "items").in_order()
}

fn centre(context: &Context, items: &[Item], limit: f32) -> Builder<Centre, Item, Batch> {
    let build = |device: &Device| Centre { weight: Param::from_data([0.0], device), limit };
    Builder::from_steps(Model::init(context, build).unwrap(), data(items), Items)
        .optimizer(SgdConfig::new().init(), 1.0)
}

const EVEN: [Item; 5] = [(1.0, 0, 1), (2.0, 0, 1), (3.0, 1, 1), (4.0, 0, 1), (10.0, 1, 1)];

#[test]
fn a_step_is_one_large_batch_and_goes_through_the_models_own_optimize() {
    for (limit, expected) in [(100.0, 4.0), (2.5, 2.5)] {
        let mut job = Job::new(2, 1, [3, 2]);
        job.run(move |context: &Context| centre(context, &EVEN, limit).build());
        assert_close(&job.weight("weight"), &[expected]);
        assert_close(&[job.losses()[0] as f32], &[13.0]);
    }
}

#[test]
fn a_mean_over_targets_needs_their_count() {
    const RAGGED: [Item; 4] = [(1.0, 0, 1), (2.0, 0, 7), (5.0, 0, 1), (10.0, 0, 1)];
    let uncounted = |context: &Context| centre(context, &RAGGED, 100.0).build();
    assert_says(&Job::new(1, 1, [2, 2]).try_run(uncounted).unwrap_err(), "Builder::count");

    let mut job = Job::new(2, 1, [2, 2]);
    job.run(|context: &Context| {
        let count = |batch: &Batch| batch.targets.iter().sum::<f32>() as u64;
        centre(context, &RAGGED, 100.0).count(count).build()
    });
    assert_close(&job.weight("weight"), &[3.0]);
}

#[test]
fn a_validation_metric_is_that_of_the_whole_set() {
    // Three true positives, two false ones and one miss. The batches' own F1s average 0.44.
    const SCORED: [Item; 6] =
        [(0.9, 1, 1), (0.9, 1, 1), (0.9, 0, 1), (0.1, 1, 1), (0.9, 0, 1), (0.9, 1, 1)];
    let mut job = Job::new(3, 1, [3, 2]);
    let summary = job.run(|context: &Context| {
        centre(context, &EVEN, 100.0)
            .validation("scored", data(&SCORED))
            .metric_valid(FBetaScoreMetric::binary(1.0, 0.5))
            .metric_valid(LossMetric::new())
            .metric_train(AccuracyMetric::new())
            .build()
    });
    let (_, f1) = summary.evaluation.iter().find(|(name, _)| name.starts_with("fbeta")).unwrap();
    assert_close(&[*f1 as f32], &[100.0 * 6.0 / 9.0]);
    assert_eq!((summary.evaluation["count"], summary.evaluation.len()), (6.0, 3));
    // With one output, the guess is always class 0.
    let accuracy = job.events.iter().find_map(|event| match event {
        Event::StepCommitted { metrics, .. } => Some(metrics["accuracy"] as f32),
        _ => None,
    });
    assert_close(&[accuracy.unwrap()], &[60.0]);
}

#[test]
fn a_scheduler_is_stepped_once_a_step_across_a_resume() {
    let factory = |context: &Context| {
        let halving = ExponentialLrSchedulerConfig::new(0.5, 0.5).init().unwrap();
        centre(context, &EVEN, 100.0)
            .optimizer_with_scheduler(SgdConfig::new().init(), halving)
            .build()
    };
    assert!(!factory(&context()).unwrap().spec().takes_rate);
    let mut job = Job::new(1, 2, [3, 2]);
    job.run(factory);
    let mut job = job.then(2, 3);
    job.run(factory);
    assert_close(&job.weight("weight"), &[4.0 * (1.0 - 0.5 * 0.75 * 0.875)]);
}

#[test]
fn parts_that_do_not_go_together_are_refused() {
    let builder = || centre(&context(), &EVEN, 1.0);
    let refusal = |builder: Builder<_, _, _>| match builder.build().err() {
        Some(WorkloadError::Usage(refusal)) => refusal,
        other => panic!("{other:?}"),
    };
    let scheduled = builder().optimizer_with_scheduler(SgdConfig::new().init(), 0.1);
    assert_says(&refusal(scheduled.schedule(|_| 1.0)), "scheduler gives every rate");
    let own_loss = builder().eval_loss(|centre, _| Ok(Loss::mean(centre.weight.val())));
    assert_says(&refusal(own_loss.metric_valid(AccuracyMetric::new())), "with no eval_loss");
}
