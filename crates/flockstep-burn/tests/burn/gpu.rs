//! Burn on each GPU backend that is compiled in. `cargo xtask test --gpu` takes wgpu, for which any
//! Vulkan driver will do, Mesa's software one too.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Param, RunningState};
use burn::nn::{Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, AdamWState, Optimizer, SgdConfig};
use burn::prelude::*;
use flockstep::config::{Exchange, Interval};
use flockstep::{Config, Context, Event, Factory, Workload, WorkloadError};
use flockstep_burn::{Builder, Fuse, FusedAdamW, Loss, Model, burn};

use crate::support::{
    Job, Net, assert_says, assert_within, column, compute, micro_batch, net, numbers, values,
};

macro_rules! on_each_backend {
    ($($test:ident),*) => {
        #[cfg(feature = "wgpu")]
        mod wgpu { $(#[test] fn $test() { super::$test("wgpu") })* }
        #[cfg(feature = "cuda")]
        mod cuda { $(#[test] fn $test() { super::$test("cuda") })* }
    };
}

on_each_backend!(
    a_gpu_trains_as_the_cpu_does_alone_beside_it_and_after_it,
    sums_of_whole_tensors_repeat_their_bits_on_any_workers,
    a_cpu_and_a_gpu_have_one_state_at_each_check_whichever_leads,
    running_out_of_memory_names_the_device_and_the_setting,
    a_lost_device_is_named_and_other_failures_are_left_as_they_are,
    the_devices_are_listed_and_one_that_is_not_there_is_refused
);

fn on(device: &str) -> Context {
    let mut config = Config::default();
    config.device = device.parse().unwrap();
    Context::new(&config)
}

/// A gradient of several buckets, a tie, a parameter that is never used, and tensors of each role.
#[derive(Module, Debug)]
struct Wide {
    layers: [Linear; 2],
    tied: Param<Tensor<2>>,
    unused: Linear,
    frozen: Param<Tensor<1>>,
    mask: Param<Tensor<1, Bool>>,
    seen: RunningState<Tensor<1>>,
    constant: Tensor<1, Bool>,
}

fn wide(context: &Context) -> Result<impl Workload + use<>, WorkloadError> {
    let model = Model::init(context, |device| {
        let layers = [(); 2].map(|()| LinearConfig::new(513, 513).init(device));
        Wide {
            tied: layers[0].weight.clone(),
            layers,
            unused: LinearConfig::new(3, 3).init(device),
            frozen: Param::from_tensor(Tensor::random([513], Default::default(), device)).no_grad(),
            mask: Param::initialized(
                Default::default(),
                Tensor::arange(0..513, device).lower_scalar(400),
            ),
            constant: Tensor::arange(0..513, device).lower_scalar(9),
            seen: RunningState::new(Tensor::zeros([1], device)),
        }
    })?;
    let sgd = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
    Builder::new(model, numbers(8), column, |wide, x| {
        wide.seen.update(wide.seen.value_sync() + x.clone().mean().detach());
        let x = x * wide
            .frozen
            .val()
            .mask_fill(wide.mask.val(), 0.0)
            .mask_fill(wide.constant.clone(), 0.1)
            .unsqueeze();
        let x = wide.layers.iter().fold(x, |x, layer| layer.forward(x).tanh());
        Ok(Loss::mean((x.matmul(wide.tied.val()) - 1.0).square().mean()))
    })
    .optimizer(sgd.init_fused(), 0.1)
    .build()
}

fn job(devices: &str, steps: u64) -> Job {
    let mut job = Job::new(devices.split(',').count() as u32, steps, [3, 2]);
    job.config.device = devices.parse().unwrap();
    job.config.compute_timeout = Config::default().compute_timeout;
    job
}

fn a_gpu_trains_as_the_cpu_does_alone_beside_it_and_after_it(gpu: &str) {
    let mut cpu = job("cpu", 3);
    assert!(cpu.run(wide).reproducible);
    let mut resumed = job("cpu", 1);
    resumed.run(wide);
    resumed.config.device = gpu.parse().unwrap();

    let fresh = [gpu, &format!("{gpu},{gpu}"), &format!("cpu,{gpu}")].map(|on| job(on, 3));
    for (index, mut job) in fresh.into_iter().chain([resumed.then(1, 3)]).enumerate() {
        let summary = job.run(wide);
        assert!(index == 3 || summary.reproducible == (index < 2), "run {index}");
        let (ours, reference) = (job.checkpoint().unwrap(), cpu.checkpoint().unwrap());
        assert_eq!(ours.model["mask"], reference.model["mask"]);
        assert_eq!(ours.model["unused.weight"], reference.model["unused.weight"]);
        for name in ["layers.0.weight", "layers.1.bias", "seen"] {
            // CUDA multiplies matrices in TF32.
            assert_within(2e-3, &values(&ours.model, name), &values(&reference.model, name));
        }
        assert_eq!(job.weight("tied"), job.weight("layers.0.weight"));
    }
}

fn sums_of_whole_tensors_repeat_their_bits_on_any_workers(gpu: &str) {
    let factory = |context: &Context| {
        let model = Model::init(context, |device| LinearConfig::new(256, 256).init(device))?;
        let loss = |linear: &Linear, x: Tensor<2>| {
            let noise = Tensor::<2>::random([256, 256], Default::default(), &x.device());
            // Its backward pass scatters many values to each place.
            let places = (noise.clone() * 4.0).int();
            let picked = linear.forward(noise).gather(1, places);
            Ok(Loss::mean_over(picked.square().sum().sqrt(), 2))
        };
        let clipping = Some(GradientClippingConfig::Norm(0.01));
        Builder::new(model, numbers(64), column, loss)
            .optimizer(SgdConfig::new().with_gradient_clipping(clipping).init(), 1.0)
            .clip_norm(1.0)
            .build()
    };
    let alone = job(gpu, 10).run(factory);
    assert!(alone.reproducible);
    let mut exported = job(gpu, 10);
    exported.config.exchange = Exchange::Host;
    assert_eq!(exported.run(factory), alone);
    assert_eq!(job(&[gpu; 3].join(","), 10).run(factory), alone);
}

/// AdamW that rounds another way on a GPU, as real ones do. Mesa's software driver does not.
#[derive(Clone)]
struct Rounding(FusedAdamW);

impl Optimizer for Rounding {
    type State<const D: usize> = AdamWState<D>;

    fn step<const D: usize>(
        &self,
        rate: f64,
        tensor: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<AdamWState<D>>,
    ) -> (Tensor<D>, Option<AdamWState<D>>) {
        let factor = if tensor.device() == Device::flex() { 1.0 } else { 1.0 + f32::EPSILON };
        self.0.step(rate, tensor * factor, gradient, state)
    }

    fn to_device<const D: usize>(state: AdamWState<D>, device: &Device) -> AdamWState<D> {
        FusedAdamW::to_device(state, device)
    }
}

fn a_cpu_and_a_gpu_have_one_state_at_each_check_whichever_leads(gpu: &str) {
    for (devices, follower) in [(format!("cpu,cpu,{gpu}"), 2), (format!("cpu,{gpu},{gpu}"), 0)] {
        let mut job = job(&devices, 4);
        job.config.check_every = Some(Interval::Steps(2));
        let optimizer = || Rounding(AdamWConfig::new().build_fused());
        let summary =
            job.run(move |context: &Context| net(context)?.optimizer(optimizer(), 0.01).build());

        let (mut loads, mut checks) = (Vec::new(), Vec::new());
        for event in &job.events {
            match *event {
                Event::TransferStarted { worker, step: step @ 1.., .. } => {
                    loads.push((step, worker.0))
                }
                Event::ReplicasChecked { step: step @ 1.., workers, .. } => {
                    checks.push((step, workers))
                }
                _ => {}
            }
        }
        assert_eq!(loads, [(2, follower), (4, follower)]);
        assert_eq!(checks, [(2, 2), (2, 3), (4, 2), (4, 3)]);
        assert_eq!(job.checkpoint().unwrap().digest(), summary.digest);
    }
}

fn running_out_of_memory_names_the_device_and_the_setting(gpu: &str) {
    let greedy = |net: &Net, x: Tensor<2>| {
        let huge = Tensor::<2>::ones([1 << 20, 1 << 20], &x.device());
        net.loss(x + huge.narrow(0, 0, 1).narrow(1, 0, 1))
    };
    let builder =
        Builder::new(Model::init(&on(gpu), Net::new).unwrap(), numbers(8), column, greedy);
    let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
    let error = compute(&mut workload, micro_batch(1, &[1, 2])).unwrap_err();
    assert!(matches!(error, WorkloadError::Failed(_)));
    assert_says(&error, &format!("{gpu}:0 ("));
    assert_says(&error, "is out of memory: lower --micro-batch-size");
}

fn a_lost_device_is_named_and_other_failures_are_left_as_they_are(gpu: &str) {
    let fail_with = |text: &'static str| {
        let model = Model::init(&on(gpu), Net::new).unwrap();
        let builder =
            Builder::new(model, numbers(8), column, move |_, _| Err(WorkloadError::failed(text)));
        let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
        compute(&mut workload, micro_batch(1, &[1])).unwrap_err()
    };
    let poisoned = burn::tensor::ExecutionError::DevicePoisoned { reason: "a fault".into() };
    for text in [poisoned.to_string(), format!("{poisoned:?}")] {
        let WorkloadError::DeviceLost(cause) = fail_with(text.leak()) else { panic!("not lost") };
        assert_says(&cause, "is lost, and this process cannot use it");
    }
    assert_eq!(fail_with("a bad label"), WorkloadError::failed("a bad label"));
}

#[test]
fn a_cpu_worker_does_not_load_its_optimizer_through_a_gpu() {
    assert_eq!(Device::default(), Device::flex());
}

fn the_devices_are_listed_and_one_that_is_not_there_is_refused(gpu: &str) {
    let hardware = Factory::from(wide).hardware(&Config::default()).unwrap();
    let first =
        hardware.accelerators.iter().find(|found| found.device.to_string() == format!("{gpu}:0"));
    let first = first.unwrap_or_else(|| panic!("{:?}", hardware.notes));
    assert!(!first.name.is_empty() && first.memory > Some(1 << 20), "{first:?}");
    let Err(WorkloadError::Usage(refusal)) = Model::init(&on(&format!("{gpu}:99")), Net::new)
    else {
        panic!()
    };
    assert_says(&refusal, &format!("--device {gpu}:99: the last one here is {gpu}:"));
}
