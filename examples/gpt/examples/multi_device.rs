//! The training step of `gpt` on Burn's own `Learner` with two CPU devices, which `cargo xtask bench
//! burn` measures two workers against. It takes `main` or `sharded`, which is where the optimizer
//! runs, a text file, and the sequences for each device.

mod step_log;

use std::error::Error;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::prelude::*;
use burn::train::{ExecutionStrategy, InferenceStep, Learner, MultiDeviceOptim};
use burn::train::{SupervisedTraining, TrainOutput, TrainStep};
use flockstep_burn::burn;
use gpt::model::{Gpt, Size, batch, optimizer};
use gpt::text::Text;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// One epoch outlasts the benchmark.
const WINDOWS: usize = 100_000;

#[derive(Module, Debug)]
struct Trained {
    gpt: Gpt,
}

impl TrainStep for Trained {
    type Input = Tensor<2, Int>;
    type Output = ();

    fn step(&self, windows: Self::Input) -> TrainOutput<()> {
        TrainOutput::new(self, self.gpt.loss(windows).backward(), ())
    }

    fn optimize(
        self,
        by: &mut ModuleOptimizer,
        at: ModuleLearningRate,
        sum: GradientsParams,
    ) -> Self {
        step_log::note();
        by.step(at, self, sum)
    }

    fn optimize_multi(
        self,
        by: &mut ModuleOptimizer,
        at: ModuleLearningRate,
        sums: MultiGradientsParams,
    ) -> Self {
        step_log::note();
        by.step_multi(at, self, sums)
    }
}

impl InferenceStep for Trained {
    type Input = Tensor<2, Int>;
    type Output = ();

    fn step(&self, _: Self::Input) {}
}

struct Windows;

impl Batcher<Vec<i32>, Tensor<2, Int>> for Windows {
    fn batch(&self, windows: Vec<Vec<i32>>, device: &Device) -> Tensor<2, Int> {
        batch(windows, device)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, place, path, sequences] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: multi_device main|sharded TEXT SEQUENCES".into());
    };
    let place = match place.as_str() {
        "sharded" => MultiDeviceOptim::OptimSharded,
        _ => MultiDeviceOptim::OptimMainDevice,
    };
    let (text, size, sequences) = (Text::read(path.as_ref())?, Size::default(), sequences.parse()?);
    let loader = |count| {
        let windows = text.tokens.chunks_exact(size.context + 1).map(<[_]>::to_vec).cycle();
        let windows = InMemDataset::new(windows.take(count).collect());
        DataLoaderBuilder::new(Windows).batch_size(sequences).build(windows)
    };
    let device = Device::flex().autodiff();
    let model = Trained { gpt: Gpt::new(size, text.alphabet.len(), &device) };
    let result = SupervisedTraining::new(".", loader(WINDOWS), loader(1))
        .with_training_strategy(ExecutionStrategy::multi(vec![device; 2], place).into())
        .launch(Learner::new(model, optimizer(), 1e-4));
    result.error.map_or(Ok(()), |error| Err(error.into()))
}
