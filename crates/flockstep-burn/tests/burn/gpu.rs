//! Burn on wgpu: `cargo xtask test --gpu`. Any Vulkan driver will do, Mesa's software one too.

use burn::module::{Param, RunningState};
use burn::nn::{Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, AdamWState, Optimizer, SgdConfig};
use burn::prelude::*;
use flockstep::config::Interval;
use flockstep::workload::Slot;
use flockstep::{Config, Context, Event, Factory, Workload, WorkloadError};
use flockstep_burn::{Builder, Fuse, FusedAdamW, Loss, Model, burn};

use crate::support::{
    Job, Net, assert_close, assert_says, column, micro_batch, net, numbers, values,
};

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

#[test]
fn a_gpu_trains_as_the_cpu_does_alone_beside_it_and_after_it() {
    let mut cpu = job("cpu", 3);
    assert!(cpu.run(wide).reproducible);
    let mut resumed = job("cpu", 1);
    resumed.run(wide);
    resumed.config.device = "wgpu".parse().unwrap();

    for mut job in [job("wgpu", 3), job("wgpu,wgpu", 3), job("cpu,wgpu", 3), resumed.then(1, 3)] {
        assert!(!job.run(wide).reproducible);
        let (ours, reference) = (job.checkpoint().unwrap(), cpu.checkpoint().unwrap());
        assert_eq!(ours.model["mask"], reference.model["mask"]);
        assert_eq!(ours.model["unused.weight"], reference.model["unused.weight"]);
        for name in ["layers.0.weight", "layers.1.bias", "seen"] {
            assert_close(&values(&ours.model, name), &values(&reference.model, name));
        }
        assert_eq!(job.weight("tied"), job.weight("layers.0.weight"));
    }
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

#[test]
fn a_cpu_and_a_gpu_have_one_state_at_each_check_whichever_leads() {
    for (devices, follower) in [("cpu,cpu,wgpu", 2), ("cpu,wgpu,wgpu", 0)] {
        let mut job = job(devices, 4);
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

#[test]
fn running_out_of_memory_names_the_device_and_the_setting() {
    let greedy = |net: &Net, x: Tensor<2>| {
        let huge = Tensor::<2>::ones([1 << 20, 1 << 20], &x.device());
        net.loss(x + huge.narrow(0, 0, 1).narrow(1, 0, 1))
    };
    let builder =
        Builder::new(Model::init(&on("wgpu"), Net::new).unwrap(), numbers(8), column, greedy);
    let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
    let error = workload.compute(&micro_batch(1, &[1, 2]), Slot(0)).unwrap_err();
    assert!(matches!(error, WorkloadError::Failed(_)));
    assert_says(&error, "wgpu:0 (");
    assert_says(&error, "is out of memory: lower --micro-batch-size");
}

#[test]
fn a_lost_device_is_named_and_other_failures_are_left_as_they_are() {
    let fail_with = |text: &'static str| {
        let model = Model::init(&on("wgpu"), Net::new).unwrap();
        let builder =
            Builder::new(model, numbers(8), column, move |_, _| Err(WorkloadError::failed(text)));
        let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
        workload.compute(&micro_batch(1, &[1]), Slot(0)).unwrap_err()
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

#[test]
fn the_devices_are_listed_and_one_that_is_not_there_is_refused() {
    let hardware = Factory::from(wide).hardware(&Config::default()).unwrap();
    let first = hardware.accelerators.iter().find(|found| found.device.to_string() == "wgpu:0");
    let first = first.unwrap_or_else(|| panic!("{:?}", hardware.notes));
    assert!(!first.name.is_empty() && first.memory > Some(1 << 20), "{first:?}");
    let Err(WorkloadError::Usage(refusal)) = Model::init(&on("wgpu:99"), Net::new) else {
        panic!()
    };
    assert_says(&refusal, "--device wgpu:99: the last one here is wgpu:");
}
