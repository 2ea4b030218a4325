//! Trains with Burn's `Learner`, into the folder that it is given.

use std::error::Error;
use std::path::PathBuf;

use burn::data::dataloader::DataLoaderBuilder;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{Learner, SupervisedTraining};
use guide::data::{self, DigitBatcher};
use guide::model::Classifier;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: learner FOLDER")?);
    std::fs::create_dir_all(&folder)?;
    let scheduler = ExponentialLrSchedulerConfig::new(5e-3, 0.995).init()?;
    let model = Classifier::new(&Device::flex().autodiff());
    let loader = || DataLoaderBuilder::new(DigitBatcher).batch_size(32).shuffle(0);
    let trained = SupervisedTraining::new(
        &folder,
        loader().build(data::train()),
        loader().build(data::test()),
    )
    .metrics((AccuracyMetric::new(), LossMetric::new()))
    .num_epochs(10)
    .launch(Learner::new(model, AdamConfig::new().init(), scheduler));
    if let Some(error) = trained.error {
        return Err(error.into());
    }
    let file = folder.join("model.safetensors");
    Ok(trained.model.save_into(&mut SafetensorsStore::from_file(file))?)
}
