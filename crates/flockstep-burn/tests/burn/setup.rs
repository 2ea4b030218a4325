//! Building a workload: its first weights, its device, and what is refused.

use burn::module::{Param, ParamGroup};
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use flockstep::jobs::JobBatch;
use flockstep::workload::Storage;
use flockstep::{Config, Context, Event, Workload, WorkloadError};
use flockstep_burn::{Builder, Dataset, Model, burn};

use crate::support::{
    Job, Net, assert_says, column, compute, context, floats, micro_batch, net, numbers, step,
};

/// Burn's `Config` derive works through the re-export too.
#[derive(burn::config::Config, Debug)]
struct Width {
    #[config(default = 4)]
    units: usize,
}

#[derive(Module, Debug)]
struct Forwards {
    a: Linear,
    b: Linear,
    eager: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
struct Backwards {
    extra: Linear,
    b: Linear,
    a: Linear,
}

fn linear(device: &Device) -> Linear {
    LinearConfig::new(2, Width::new().units).init(device)
}

fn with(change: impl FnOnce(&mut Config)) -> Context {
    let mut config = Config::default();
    change(&mut config);
    Context::new(&config)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, WorkloadError>, words: &str) {
    let Err(WorkloadError::Usage(message)) = result else { panic!("no usage error: {words}") };
    assert_says(&message, words);
}

#[test]
fn first_weights_depend_on_the_seed_and_the_path_alone() {
    let forwards = |seed| {
        let model = Model::init(&with(|config| config.seed = seed), |device| {
            let eager = Param::from_tensor(Tensor::random([4], Distribution::Default, device));
            Forwards { a: linear(device), b: linear(device), eager }
        });
        let model = model.unwrap();
        [floats(model.a.weight.val()), floats(model.b.weight.val()), floats(model.eager.val())]
    };
    let backwards = Model::init(&context(), |device| Backwards {
        extra: linear(device),
        b: linear(device),
        a: linear(device),
    });
    let (backwards, first) = (backwards.unwrap(), forwards(0));
    assert_eq!(first[..2], [floats(backwards.a.weight.val()), floats(backwards.b.weight.val())]);
    assert_eq!(first, forwards(0));
    assert_ne!(first[0], first[1]);
    assert!(first.iter().zip(forwards(1)).all(|(first, other)| *first != other));
}

#[test]
fn devices_that_share_a_process_do_not_share_random_numbers() {
    let train = || {
        let mut workload = net(&context()).unwrap().build().unwrap();
        (1..=100).for_each(|number| drop(step(&mut workload, number)));
        workload.snapshot().unwrap().digest()
    };
    let alone = train();
    for thread in [(); 4].map(|()| std::thread::spawn(train)) {
        assert_eq!(thread.join().unwrap(), alone);
    }
}

#[test]
fn kernels_get_the_threads_that_were_asked_for() {
    for threads in [1, 3] {
        let check = move || {
            Model::init(&with(|config| config.threads = threads), Net::new).unwrap();
            assert_eq!(rayon::current_num_threads(), threads as usize);
            assert_refused(Model::init(&with(|config| config.threads = 2), Net::new), "--threads");
        };
        std::thread::spawn(check).join().unwrap();
    }
}

#[test]
fn the_cpu_refuses_bf16() {
    let context = with(|config| config.precision = flockstep::config::Precision::Bf16);
    assert_refused(Model::init(&context, Net::new), "no bf16 arithmetic on cpu");
}

#[test]
fn a_model_may_be_built_while_another_is() {
    let inner = |_: &Device| Ok(Model::init(&context(), linear)?.clone());
    assert_eq!(Model::<Linear>::try_init(&context(), inner).unwrap().num_params(), 12);
}

#[test]
#[cfg(not(feature = "gpu"))]
fn a_backend_that_is_not_compiled_in_is_refused_with_its_feature() {
    let notes = flockstep::Factory::from(|context: &Context| net(context)?.build())
        .hardware(&Config::default())
        .unwrap()
        .notes;
    for (device, feature) in [("wgpu", "feature `wgpu`"), ("cuda:1", "feature `cuda`")] {
        let context = with(|config| config.device = device.parse().unwrap());
        assert_refused(Model::init(&context, Net::new), &format!("--device {device}: this build"));
        assert_refused(Model::init(&context, Net::new), feature);
        assert_says(&notes.join("\n"), feature);
    }
}

#[test]
fn a_probe_measures_the_device_and_changes_nothing() {
    let mut workload = net(&context()).unwrap().build().unwrap();
    let before = workload.digest().unwrap();
    let batch = micro_batch(1, &[1, 2, 4]);
    workload.gradients().unwrap().prepare(std::slice::from_ref(&batch)).unwrap();
    let probe = workload.probe(&batch).unwrap().unwrap();
    assert!(probe.micro_batch_time > Some(Default::default()) && probe.memory > Some(1 << 20));
    assert_says(&probe.kind, "Burn flex");
    assert_eq!(workload.digest().unwrap(), before);
}

#[test]
fn a_probe_tells_other_code_apart_and_marks_a_batcher_that_keeps_state() {
    let probed = |shift: fn(f32) -> f32| {
        let calls = std::cell::Cell::new(0.0);
        let batcher = move |items: Vec<f32>, device: &Device| {
            let shift = shift(calls.replace(calls.get() + 1.0));
            column(items.iter().map(|item| item + shift).collect(), device)
        };
        let model = Model::init(&context(), Net::new).unwrap();
        let builder = Builder::new(model, numbers(32), batcher, Net::loss);
        let mut workload = builder.optimizer(SgdConfig::new().init(), 0.1).build().unwrap();
        let batch = micro_batch(1, &[1, 2, 4]);
        workload.gradients().unwrap().prepare(std::slice::from_ref(&batch)).unwrap();
        let kind = workload.probe(&batch).unwrap().unwrap().kind;
        (kind, compute(&mut workload, batch).unwrap().reproducible)
    };
    let (plain, other) = (probed(|_| 0.0), probed(|_| 1.0));
    assert_eq!(plain, probed(|_| 0.0));
    assert!(plain.1 && other.1 && plain.0 != other.0);
    assert!(!probed(|calls| calls).1);
}

#[test]
fn a_task_gets_the_model_for_inference_and_an_unknown_one_is_refused() {
    let task = |net: &Net, batch: &JobBatch, _: &Device| {
        Ok(batch
            .items
            .clone()
            .map(|item| format!("{item} {}", net.dropout.training.val()).into())
            .collect())
    };
    let mut workload = net(&context()).unwrap().task("mode", task).build().unwrap();
    let mut batch = JobBatch::default();
    (batch.task, batch.items) = ("mode".into(), 3..5);
    assert_eq!(workload.process(&batch).unwrap(), [b"3 disabled", b"4 disabled"]);
    batch.task = "mdoe".into();
    assert_refused(
        workload.process(&batch),
        r#"no task "mdoe"; Builder::task has given it ["mode"]"#,
    );
}

#[test]
fn a_module_that_would_train_wrongly_is_refused() {
    let false_tie = |device: &Device| {
        let weight = linear(device).weight;
        (weight.clone(), weight.map(|weight| weight.transpose()))
    };
    assert_refused(Model::init(&context(), false_tie), "0 and 1 have one ParamId");
    let half = |device: &Device| Param::from_tensor(Tensor::<1>::ones([1], (device, DType::F16)));
    assert_refused(Model::init(&context(), |device| [half(device)]), "0 is trainable and f16");
    assert!(Model::init(&context(), |device| (linear(device), half(device).no_grad())).is_ok());
    assert_refused(Model::init(&context(), |_| linear(&Device::flex())), "without autodiff");
}

#[test]
fn a_description_that_cannot_work_is_refused() {
    let builder = || net(&context()).unwrap();
    let bare =
        Builder::new(Model::init(&context(), Net::new).unwrap(), numbers(4), column, Net::loss);
    assert_refused(bare.build(), "no optimizer");
    assert_refused(builder().optimizer(SgdConfig::new().init(), -1.0).build(), "rate is -1");
    let typo = ParamGroup::from_path("inptu.weight");
    assert_refused(builder().group_rate(typo, 0.5).build(), "they are input.weight, input.bias");
    assert_refused(builder().validation("held-out", numbers(1)).build(), "given twice");
    assert_refused(builder().validation("none", numbers(0)).build(), "\"none\" is empty");
    let endless = Dataset::endless("", |_| Ok(0.0));
    assert_refused(builder().validation("all", endless).build(), "is endless");
}

#[test]
fn the_finish_hook_gets_the_trained_model_for_inference() {
    let mut job = Job::new(2, 2, [2, 2]);
    job.run(|context: &Context| {
        let finish = |net: &Net, run_dir: &std::path::Path| {
            std::fs::write(run_dir.join("dropout"), net.dropout.training.val().to_string())?;
            Ok(Some(format!("{:?}", floats(net.output.weight.val()))))
        };
        net(context)?.finish(finish).build()
    });
    let Some(Event::RunFinished { note, .. }) = job.events.last() else { panic!("unfinished") };
    assert_eq!(*note, Some(format!("{:?}", job.weight("output.weight"))));
    assert_eq!(std::fs::read_to_string(job.config.run_dir.join("dropout")).unwrap(), "disabled");
}

#[test]
fn bf16_refuses_a_rotary_table_that_it_would_compute_itself() {
    let context = with(|config| config.precision = flockstep::config::Precision::Bf16);
    let encoding = |device: &Device| burn::nn::RotaryEncodingConfig::new(300, 4).init(device);
    let plain = Model::init(&context, |device| (linear(device), encoding(device)));
    assert_refused(plain, "flockstep_burn::rotary");
    let exact = |device: &Device| (linear(device), flockstep_burn::rotary(device, encoding));
    assert_refused(Model::init(&context, exact), "no bf16 arithmetic on cpu");
}

#[test]
fn a_batcher_that_begins_to_keep_state_late_marks_the_run() {
    let repeats = |from: f32| {
        let factory = move |context: &Context| {
            let calls = std::cell::Cell::new(0.0);
            let batcher = move |items: Vec<f32>, device: &Device| {
                let shift = calls.replace(calls.get() + 1.0) * f32::from(items[0] > from);
                column(items.iter().map(|item| item + shift).collect(), device)
            };
            Builder::new(
                Model::init(context, Net::new)?,
                numbers(64).in_order(),
                batcher,
                Net::loss,
            )
            .optimizer(SgdConfig::new().init(), 0.01)
            .build()
        };
        Job::new(1, 20, [1, 2]).run(factory).reproducible
    };
    assert!(repeats(64.0) && !repeats(20.0));
}
