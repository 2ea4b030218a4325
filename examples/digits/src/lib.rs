//! A small CNN on the UCI digits: `cargo run --release -p digits -- run --workers 2`.

mod data;
mod model;
mod predict;
#[cfg(test)]
mod tests;

use flockstep::{Context, Factory, Workload, WorkloadError};
use flockstep_burn::burn::{nn::loss::CrossEntropyLoss, optim::AdamWConfig, prelude::*};
use flockstep_burn::{Builder, Dataset, Fuse, Loss, Model, warmup_cosine};
use model::Net;
pub use predict::held_out;

type Batch = (Tensor<4>, Tensor<1, Int>);

/// The workload, with its default settings.
pub fn factory() -> Factory {
    let defaults = "epochs = 12\nmicro-batches = 8\nmicro-batch-size = 8";
    Factory::new("digits", workload).with_defaults(defaults)
}

fn workload(context: &Context) -> Result<impl Workload + use<>, WorkloadError> {
    let [train, held_out] = data::load(context)?;
    let train = Dataset::from_items(train)?;
    let schedule = warmup_cosine(context.get("warmup", 20)?, train.total_steps(context), 0.0);
    Builder::new(Model::init(context, Net::new)?, train, batch, loss)
        .optimizer(AdamWConfig::new().init_fused(), context.get("lr", 5e-3)?)
        .schedule(schedule)
        .validation("held-out", Dataset::from_items(held_out.clone())?)
        .task("predict", move |net, job, device| predict::run(net, &held_out, job, device))
        .build()
}

fn batch(digits: Vec<data::Digit>, device: &Device) -> Batch {
    let (images, labels): (Vec<_>, Vec<_>) = digits.into_iter().unzip();
    let images = TensorData::new(images.concat(), [labels.len(), 1, 8, 8]);
    (Tensor::from_data(images, device) / 16.0, Tensor::from_data(labels.as_slice(), device))
}

fn loss(net: &Net, (images, labels): Batch) -> Result<Loss, WorkloadError> {
    let logits = net.forward(images);
    let right = logits.clone().argmax(1).flatten(0, 1).equal(labels.clone()).float();
    let mean = CrossEntropyLoss::new(None, &logits.device()).forward(logits, labels);
    Ok(Loss::mean(mean).with_metric_terms("accuracy", right))
}
