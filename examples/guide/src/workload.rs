//! All that takes the place of Burn's `Learner`.

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::optim::AdamConfig;
use burn::train::metric::AccuracyMetric;
use flockstep::{Context, Factory, Workload, WorkloadError};
use flockstep_burn::{Builder, Dataset, Model};
use guide::data::{self, DigitBatcher};
use guide::model::Classifier;

pub(crate) fn factory() -> Factory {
    let defaults = "epochs = 10\nmicro-batches = 4\nmicro-batch-size = 8";
    Factory::new("guide", workload).with_defaults(defaults)
}

fn workload(context: &Context) -> Result<impl Workload + use<>, WorkloadError> {
    let scheduler = ExponentialLrSchedulerConfig::new(5e-3, 0.995).init();
    let model = Model::init(context, Classifier::new)?;
    Builder::from_steps(model, Dataset::from_burn(data::train(), "UCI digits"), DigitBatcher)
        .validation("test", Dataset::from_burn(data::test(), "UCI digits"))
        .metric_train(AccuracyMetric::new())
        .metric_valid(AccuracyMetric::new())
        .optimizer_with_scheduler(
            AdamConfig::new().init(),
            scheduler.map_err(WorkloadError::usage)?,
        )
        .build()
}
