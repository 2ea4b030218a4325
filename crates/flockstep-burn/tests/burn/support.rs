//! Tiny models, and two ways to train them: through the runtime, and by hand.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear, LinearConfig};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use flockstep::config::Length;
use flockstep::workload::{Means, Measure, MicroBatch, Pass, Passed, Summed, Touched, Update};
use flockstep::{Config, Context, Event, Factory, Run, Snapshot, Summary, Tensors};
use flockstep::{Workload, WorkloadError};
use flockstep_burn::{Builder, Dataset, Loss, Model, burn};
use tempfile::TempDir;

/// A network with everything that makes replicas differ: randomness, buffers and lazy parameters.
#[derive(Module, Debug)]
pub(crate) struct Net {
    pub(crate) input: Linear,
    pub(crate) norm: BatchNorm,
    pub(crate) dropout: Dropout,
    pub(crate) output: Linear,
}

impl Net {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            input: LinearConfig::new(1, 8).init(device),
            norm: BatchNormConfig::new(8).init(device),
            dropout: DropoutConfig::new(0.5).init(),
            output: LinearConfig::new(8, 1).init(device),
        }
    }

    pub(crate) fn loss(&self, x: Tensor<2>) -> Result<Loss, WorkloadError> {
        let hidden = self.dropout.forward(self.norm.forward(self.input.forward(x.clone())).tanh());
        Ok(Loss::mean((self.output.forward(hidden) - x.sin()).square().mean()))
    }
}

pub(crate) type Numbers<M> = Builder<M, f32, Tensor<2>>;

/// The samples 0, 1, 2 and so on.
pub(crate) fn numbers(len: u64) -> Dataset<f32> {
    Dataset::from_fn(len, "numbers", |index| Ok(index as f32))
}

pub(crate) fn column(numbers: Vec<f32>, device: &Device) -> Tensor<2> {
    Tensor::<1>::from_data(numbers.as_slice(), device).reshape([numbers.len(), 1])
}

pub(crate) fn floats<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter().collect()
}

/// A model that is one number.
pub(crate) fn scalar(context: &Context) -> Result<Model<Param<Tensor<1>>>, WorkloadError> {
    Model::init(context, |device| Param::from_data([0.0], device))
}

/// [`Net`] with AdamW, on 32 samples and 7 for validation.
pub(crate) fn net(context: &Context) -> Result<Numbers<Net>, WorkloadError> {
    let builder = Builder::new(Model::init(context, Net::new)?, numbers(32), column, Net::loss);
    Ok(builder.optimizer(AdamWConfig::new().init(), 0.01).validation("held-out", numbers(7)))
}

/// A run directory, and settings for it.
pub(crate) struct Job {
    pub(crate) config: Config,
    pub(crate) events: Vec<Event>,
    _dir: TempDir,
}

impl Job {
    /// `steps` of `micro_batches` times `size` samples, none of which starts without all `workers`.
    pub(crate) fn new(workers: u32, steps: u64, [micro_batches, size]: [u32; 2]) -> Self {
        let (mut config, dir) = (Config::default(), tempfile::tempdir().unwrap());
        config.run_dir = dir.path().join("run");
        (config.micro_batches, config.micro_batch_size) = (micro_batches, size);
        config.compute_timeout = Duration::from_mins(1);
        Self { config, events: Vec::new(), _dir: dir }.then(workers, steps)
    }

    /// The same run on other `workers`, up to `steps`.
    pub(crate) fn then(mut self, workers: u32, steps: u64) -> Self {
        (self.config.workers, self.config.min_workers) = (workers, workers);
        self.config.length = Length::Steps(steps);
        self
    }

    pub(crate) fn try_run(
        &mut self,
        factory: impl Into<Factory>,
    ) -> Result<Summary, flockstep::Error> {
        let events = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&events);
        let result = Run::new(self.config.clone(), factory)
            .on_event(move |event| seen.lock().unwrap().push(event.clone()))
            .finish();
        self.events.append(&mut events.lock().unwrap());
        let diverged = |event: &&Event| matches!(event, Event::ReplicaDiverged { .. });
        assert_eq!(self.events.iter().find(diverged), None);
        result
    }

    pub(crate) fn run(&mut self, factory: impl Into<Factory>) -> Summary {
        self.try_run(factory).unwrap_or_else(|error| panic!("{error}"))
    }

    /// The loss of each committed step that had one.
    pub(crate) fn losses(&self) -> Vec<f64> {
        let loss = |event: &Event| match event {
            Event::StepCommitted { loss, .. } => *loss,
            _ => None,
        };
        self.events.iter().filter_map(loss).collect()
    }

    /// The newest checkpoint, if there is one.
    pub(crate) fn checkpoint(&self) -> Option<Snapshot> {
        let store = flockstep_checkpoint::Store::open(&self.config).unwrap();
        store.restore().unwrap().map(|restored| restored.checkpoint.snapshot)
    }

    /// One tensor of `model.safetensors`.
    pub(crate) fn weight(&self, name: &str) -> Vec<f32> {
        let file = std::fs::read(self.config.run_dir.join("model.safetensors")).unwrap();
        let tensor = safetensors::SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap();
        tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }
}

/// A context with the default settings.
pub(crate) fn context() -> Context {
    Context::new(&Config::default())
}

pub(crate) fn micro_batch(step: u64, samples: &[u64]) -> MicroBatch {
    let mut batch = MicroBatch::default();
    (batch.step, batch.seed, batch.samples) = (step, step, samples.into());
    batch
}

/// The subtree of one micro-batch, whose sum stays on the device.
pub(crate) fn compute(
    workload: &mut impl Workload,
    batch: MicroBatch,
) -> Result<Summed, WorkloadError> {
    match workload.gradients().unwrap().pass(&Pass::only(batch), None)? {
        Passed::Summed(summed) => Ok(summed),
        other => panic!("{other:?}"),
    }
}

/// The sums as they are.
pub(crate) const UNDIVIDED: Means = Means { weight: 1.0, micro_batches: 1, clip_norm: None };

/// Makes a step of one micro-batch by hand, with the gradient of the summed loss.
pub(crate) fn step(workload: &mut impl Workload, step: u64) -> (Vec<Measure>, Touched) {
    step_at(workload, step, None).unwrap()
}

/// The same, with a patched `rate`.
pub(crate) fn step_at(
    workload: &mut impl Workload,
    step: u64,
    rate: Option<f64>,
) -> Result<(Vec<Measure>, Touched), WorkloadError> {
    let summed = compute(workload, micro_batch(step, &[1, 2, 4]))?;
    let mut update = Update::default();
    (update.step, update.touched, update.rate) = (step, summed.touched, rate);
    update.integer_buffers = summed.integer_buffers;
    assert!(workload.gradients().unwrap().step(summed.sum, UNDIVIDED, &update)?);
    Ok((summed.measures, update.touched))
}

pub(crate) fn values(tensors: &Tensors, name: &str) -> Vec<f32> {
    tensors
        .get(name)
        .unwrap_or_else(|| panic!("no {name} in {:?}", tensors.keys()))
        .to_f32()
        .unwrap()
}

#[track_caller]
pub(crate) fn assert_close(ours: &[f32], expected: &[f32]) {
    assert_within(1e-5, ours, expected);
}

#[track_caller]
pub(crate) fn assert_within(error: f32, ours: &[f32], expected: &[f32]) {
    let close = |(a, b): (&f32, &f32)| (a - b).abs() <= error * b.abs().max(1.0);
    let agree = ours.len() == expected.len() && ours.iter().zip(expected).all(close);
    assert!(agree, "{ours:?} is not {expected:?}");
}

#[track_caller]
pub(crate) fn assert_says(error: &impl ToString, words: &str) {
    assert!(error.to_string().contains(words), "{:?} does not say {words:?}", error.to_string());
}
