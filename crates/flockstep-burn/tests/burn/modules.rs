//! What modules hold: tied and frozen parameters, buffers and randomness.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use burn::module::{Devices, Lora, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::nn::{BatchNormConfig, DropoutConfig, Linear, LinearConfig, LinearLayout};
use burn::optim::SgdConfig;
use burn::prelude::*;
use flockstep::workload::{EvalBatch, Storage};
use flockstep::{Context, Event, Workload, WorkloadError};
use flockstep_burn::{Builder, Dataset, Loss, Model, burn};

use crate::support::{Job, Net, assert_close, assert_says, column, context, floats};
use crate::support::{compute, micro_batch, net, numbers, scalar, step, values};

#[derive(Module, Debug)]
struct Tied {
    embedding: Param<Tensor<1>>,
    head: Param<Tensor<1>>,
}

fn tied(context: &Context) -> Result<impl Workload + use<>, WorkloadError> {
    let model = Model::init(context, |device| {
        let embedding = Param::from_data([1.0], device);
        Tied { head: embedding.clone(), embedding }
    })?;
    let loss = |tied: &Tied, _| Ok(Loss::mean(tied.embedding.val() * tied.head.val()));
    Builder::new(model, numbers(8), column, loss).optimizer(SgdConfig::new().init(), 0.25).build()
}

#[test]
fn tied_parameters_are_updated_once_a_step_and_stay_tied_after_a_resume() {
    assert_eq!(tied(&context()).unwrap().spec().layout.entries().len(), 1);
    // The loss is the weight's square, so each step halves the weight.
    let mut job = Job::new(2, 1, [2, 2]);
    job.run(tied);
    let mut job = job.then(3, 3);
    job.run(tied);
    assert_eq!(job.losses(), [1.0, 0.25, 0.0625]);
    assert_eq!([job.weight("embedding"), job.weight("head")], [[0.125], [0.125]]);
    assert_eq!(Vec::from_iter(job.checkpoint().unwrap().model.into_keys()), ["embedding"]);
}

#[test]
fn every_micro_batch_starts_from_the_committed_statistics() {
    let mut job = Job::new(2, 2, [2, 2]);
    job.run(|context: &Context| {
        let norm = Model::init(context, |device| BatchNormConfig::new(1).init(device))?;
        let data = Dataset::from_items([-1.0, 1.0, 998.0, 1002.0])?.in_order();
        Builder::new(norm, data, column, |norm, x| Ok(Loss::mean(norm.forward(x).square().mean())))
            .optimizer(SgdConfig::new().init(), 0.1)
            .build()
    });
    // The micro-batches' means average 500 and their variances 2.5, with a momentum of 0.1.
    assert_close(&job.weight("running_mean"), &[0.9 * 50.0 + 50.0]);
    assert_close(&job.weight("running_var"), &[0.9 * (0.9 + 0.25) + 0.25]);
}

#[test]
fn batch_norm_evaluates_alike_on_any_workers_and_from_the_checkpoint() {
    let factory = |context: &Context| {
        let far_apart = || Dataset::from_fn(16, "", |i| Ok((i / 4 * 100 + i) as f32)).in_order();
        Builder::new(Model::init(context, Net::new)?, far_apart(), column, Net::loss)
            .optimizer(SgdConfig::new().init(), 0.01)
            .validation("all", far_apart())
            .build()
    };
    let mut job = Job::new(3, 5, [4, 4]);
    let summary = job.run(factory);
    assert_eq!(summary, Job::new(1, 5, [4, 4]).run(factory));

    let mut restored = factory(&context()).unwrap();
    restored.load(job.checkpoint().unwrap()).unwrap();
    let mut all = EvalBatch::default();
    all.samples = (0..16).collect();
    let loss = restored.evaluate(&all).unwrap().loss / 16.0;
    assert_close(&[loss as f32], &[summary.evaluation["loss"] as f32]);
}

#[test]
fn dropout_gives_the_same_bits_across_a_resume_on_other_workers() {
    let factory = |context: &Context| net(context)?.build();
    let reference = Job::new(1, 10, [4, 2]).run(factory);
    let mut job = Job::new(2, 5, [4, 2]);
    assert_ne!(job.run(factory).digest, reference.digest);
    assert_eq!(job.then(3, 10).run(factory), reference);
}

#[test]
fn every_micro_batch_of_every_step_has_its_own_dropout_mask() {
    let mut job = Job::new(2, 3, [4, 1]);
    job.run(|context: &Context| {
        Builder::new(scalar(context)?, numbers(4), column, |weight, x| {
            let mask = DropoutConfig::new(0.5).init().forward(Tensor::<1>::ones([64], &x.device()));
            Ok(Loss::mean(weight.val()).with_metric(format!("{:?}", floats(mask)), 1.0))
        })
        .optimizer(SgdConfig::new().init(), 0.1)
        .build()
    });
    let masks = job.events.into_iter().flat_map(|event| match event {
        Event::StepCommitted { metrics, .. } => metrics.into_keys().collect(),
        _ => Vec::new(),
    });
    assert_eq!(masks.collect::<BTreeSet<_>>().len(), 12);
}

#[test]
fn computing_changes_nothing_even_when_it_fails() {
    let loss = |net: &Net, x: Tensor<2>| match (x.dims()[0], net.loss(x)) {
        (2, _) => Err(WorkloadError::failed("after the forward pass")),
        (_, loss) => loss,
    };
    let builder =
        Builder::new(Model::init(&context(), Net::new).unwrap(), numbers(9), column, loss);
    let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
    let before = workload.snapshot().unwrap();
    let mut measures =
        |samples| compute(&mut workload, micro_batch(1, samples)).map(|it| it.measures);
    let first = measures(&[1, 2, 8]).unwrap();
    assert_says(&measures(&[3, 4]).unwrap_err(), "after the forward pass");
    assert_eq!(measures(&[1, 2, 8]).unwrap(), first);
    assert_eq!(workload.snapshot().unwrap(), before);
}

#[test]
fn frozen_parameters_are_hashed_and_exported_but_never_trained_or_saved() {
    let build = |scale: f32| {
        let model = Model::init(&context(), |device| {
            let mut net = Net::new(device);
            net.input = net.input.freeze();
            net.input.weight = net.input.weight.map(|weight| weight.ones_like() * scale);
            Net { norm: net.norm.freeze(), ..net }
        });
        let builder = Builder::new(model.unwrap(), numbers(8), column, Net::loss);
        builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap()
    };
    let mut workload = build(1.0);
    assert_eq!(workload.spec().frozen.unwrap(), build(1.0).spec().frozen.unwrap());
    assert_ne!(workload.spec().frozen, build(2.0).spec().frozen);
    assert_eq!(Vec::from_iter(step(&mut workload, 1).1.iter()), [0, 1]);
    let saved = Vec::from_iter(workload.snapshot().unwrap().model.into_keys());
    assert_eq!(saved, ["norm.running_mean", "norm.running_var", "output.bias", "output.weight"]);
    assert_eq!(values(&workload.weights().unwrap(), "input.weight"), [1.0; 8]);
}

#[test]
fn lora_trains_only_its_adapters() {
    let model = Model::init(&context(), |device| Net::new(device).apply_lora(Lora::new(1, 1.0)));
    let builder = Builder::new(model.unwrap(), numbers(8), column, Net::loss);
    let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
    let before = workload.weights().unwrap();
    step(&mut workload, 1);
    step(&mut workload, 2);
    let after = workload.weights().unwrap();
    let changed =
        |part| before.iter().any(|(name, old)| name.ends_with(part) && after[name] != *old);
    assert!(changed("lora.a") && changed("lora.b") && !changed("weight"), "{:?}", after.keys());
}

#[test]
fn a_transposed_layout_resumes_exactly_and_exports_as_burn_saves_it() {
    let build = || {
        let config = LinearConfig::new(1, 3).with_layout(LinearLayout::Col);
        let model = Model::init(&context(), |device| config.init(device)).unwrap();
        let loss = |linear: &Linear, x| Ok(Loss::mean(linear.forward(x).square().mean()));
        let builder = Builder::new(model, numbers(8), column, loss);
        builder.optimizer(SgdConfig::new().init(), 0.01).build().unwrap()
    };
    let (mut original, mut loaded) = (build(), build());
    step(&mut original, 1);
    loaded.load(original.snapshot().unwrap()).unwrap();
    assert_eq!(step(&mut loaded, 2), step(&mut original, 2));
    assert_eq!(loaded.weights().unwrap()["weight"].shape, [3, 1]);
}

/// An integer buffer that a forward pass adds to. Burn ships no such module.
#[derive(Clone, Debug)]
struct Counter(ParamId, Arc<Mutex<Tensor<1, Int>>>);

impl Counter {
    fn param(&self) -> Param<Tensor<1, Int>> {
        Param::initialized(self.0, self.1.lock().unwrap().clone())
    }
}

impl Module for Counter {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.visit_int(&self.param());
    }
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self(self.0, Arc::new(Mutex::new(mapper.map_int(self.param()).val())))
    }
    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }
    fn fork(self, _: &Device) -> Self {
        self
    }
    fn to_device(self, _: &Device) -> Self {
        self
    }
    fn train(self) -> Self {
        self
    }
    fn valid(&self) -> Self {
        self.clone()
    }
    fn materialize(self) -> Self {
        self
    }
}

#[test]
fn integer_buffers_follow_the_first_micro_batch() {
    let factory = |context: &Context| {
        let model = Model::init(context, |device| {
            let counter = Counter(ParamId::new(), Arc::new(Mutex::new(Tensor::zeros([1], device))));
            let mask =
                Param::initialized(ParamId::new(), Tensor::<1, Bool>::from_data([true], device));
            (Param::<Tensor<1>>::from_data([0.0], device), counter, mask)
        })?;
        Builder::new(model, numbers(9).in_order(), column, |(weight, counter, _), x| {
            let mut total = counter.1.lock().unwrap();
            *total = total.clone() + floats(x)[0] as i32;
            Ok(Loss::mean(weight.val()))
        })
        .optimizer(SgdConfig::new().init(), 0.1)
        .validation("also counts", numbers(4))
        .build()
    };
    let mut job = Job::new(3, 2, [3, 1]);
    job.run(factory);
    let mut job = job.then(2, 3);
    job.run(factory);
    let model = job.checkpoint().unwrap().model;
    // The steps start at samples 0, 3 and 6.
    assert_eq!((&*model["1"].bytes, &*model["2"].bytes), (&9_i32.to_le_bytes()[..], &[1][..]));
}

#[test]
fn a_model_that_first_draws_late_in_a_run_is_still_seeded() {
    let factory = |context: &Context| {
        Builder::new(scalar(context)?, numbers(80).in_order(), column, |weight, x| {
            let is_late = floats(x.clone())[0] > 60.0;
            let target = if is_late { x.random_like(Default::default()) } else { x };
            Ok(Loss::mean((target - weight.val().unsqueeze()).square().mean()))
        })
        .optimizer(SgdConfig::new().init(), 0.1)
        .build()
    };
    assert_eq!(Job::new(3, 20, [4, 1]).run(factory), Job::new(1, 20, [4, 1]).run(factory));
}
