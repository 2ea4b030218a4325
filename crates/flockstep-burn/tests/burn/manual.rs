//! The Rust that the manual quotes. `cargo xtask docs` holds its pages to these lines.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use burn::optim::SgdConfig;
use burn::prelude::*;
use flockstep::config::{self, MergePolicy, Mode};
use flockstep::jobs::{Assignment, Job, Setup};
use flockstep::{Config, Context, Factory, Workload, WorkloadError};
use flockstep_burn::data::{Csv, Pipeline};
use flockstep_burn::{Builder, Loss, burn, from_buffer, to_buffer};
use flockstep_comm::security::Credentials;
use flockstep_comm::{Array, Peer};
use flockstep_comm::{CommConfig, Communicator, Priority, ReduceOp, RunId, WorkerId};

use crate::support::{Job as Training, assert_says, column, floats, numbers, scalar};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// One weight that is its own loss, so that each step takes `rate` from it.
fn falling(context: &Context, rate: f64) -> Result<impl Workload + use<>, WorkloadError> {
    Builder::new(scalar(context)?, numbers(32), column, |weight, _| Ok(Loss::mean(weight.val())))
        .optimizer(SgdConfig::new().init(), rate)
        .task("predict", |weight, job, _| {
            Ok(job.items.clone().map(|_| floats(weight.val())[0].to_string().into()).collect())
        })
        .build()
}

fn workload(context: &Context) -> Result<impl Workload + use<>, WorkloadError> {
    falling(context, 1.0)
}

fn from_files(context: &Context, folder: &Path) -> Result<impl Workload + use<>, WorkloadError> {
    let rows = Pipeline::scan(folder, Csv::new())?;
    let train = rows.map(|row| Ok([row.number("x")?, row.number("y")?]));
    let batch = |points: Vec<[f64; 2]>, device: &Device| {
        column(points.iter().map(|[x, y]| (y / x) as f32).collect(), device)
    };
    Builder::new(scalar(context)?, train, batch, |weight, x| {
        Ok(Loss::mean(weight.val() + x.mean()))
    })
    .optimizer(SgdConfig::new().init(), 1.0)
    .build()
}

#[test]
fn data() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("points.csv"), "y,x\n2,1\n12,3\n").unwrap();
    let mut training = Training::new(1, 1, [1, 2]);
    training.run(move |context: &Context| from_files(context, folder.path()));
    assert_eq!(training.losses(), [3.0]);
}

fn settings(context: &Context) -> Result<(u32, f32, f32), WorkloadError> {
    let width = context.get("width", 128)?; // Cold.
    let decay = context.warm("decay", 0.1)?; // Built into the optimizer.
    let smoothing = context.hot("smoothing", 0.0, |value: &f32| {
        if (0.0..1.0).contains(value) { Ok(()) } else { Err("expected 0 to below 1".into()) }
    })?; // Call `smoothing.get()` in the loss.
    Ok((width, decay, smoothing.get()))
}

#[test]
fn declaring_settings() {
    let mut config = Config::default();
    assert_eq!(settings(&Context::new(&config)).unwrap(), (128, 0.1, 0.0));
    config.set.insert("smoothing".into(), 1.5.into());
    assert_says(&settings(&Context::new(&config)).unwrap_err(), "expected 0 to below 1");
}

#[test]
fn several_workloads() {
    let (pretrain, finetune) = (workload, |context: &Context| falling(context, 0.5));
    let factory = Factory::new("pretrain", pretrain).or(Factory::new("finetune", finetune));
    let mut training = Training::new(1, 2, [1, 1]);
    training.config.workload = Some("finetune".into());
    training.run(factory);
    assert_eq!(training.losses(), [0.0, -0.5]);
}

#[test]
fn a_merge_policy() {
    let factory = Factory::new("net", workload).with_merge(|deltas, merged| {
        let heaviest = deltas.iter().max_by_key(|delta| delta.contribution.weight);
        heaviest.inspect(|delta| merged.copy_from_slice(delta.values));
    });
    let mut training = Training::new(1, 3, [1, 1]);
    (training.config.mode, training.config.windows.merge) = (Mode::Local, MergePolicy::Custom);
    training.run(factory);
    let model = training.checkpoint().unwrap().model;
    assert_eq!(model.values().next().unwrap().to_f32().unwrap(), [-3.0]);
}

#[test]
fn a_job() -> Outcome {
    let mut training = Training::new(1, 2, [1, 1]);
    training.run(workload);
    let (run_dir, factory, mut answers) = (&training.config.run_dir, workload, BTreeMap::new());

    let cluster = Setup::from_run(run_dir, factory)?.start()?;
    cluster.submit(Job::new("first", 0..1000).task("predict").batch_size(64))?;
    for completed in cluster.wait("first", Duration::from_secs(60))? {
        answers.extend(completed.assignment.items.zip(completed.outputs));
    }
    assert_eq!(answers, (0..1000).map(|item| (item, b"-2".to_vec())).collect());
    Ok(())
}

#[test]
fn explicit_assignments() -> Outcome {
    let cluster =
        Setup::new(Config::default(), workload).devices([config::Device::Cpu; 2]).start()?;
    let devices = cluster.devices()?;
    let job = Job::new("second", 0..1000).task("predict").assignments([
        Assignment::new(devices[0].id, 0.75, 0..750).memory(1 << 30),
        Assignment::new(devices[1].id, 0.25, 750..1000).estimated_time(Duration::from_secs(5)),
    ]);
    cluster.submit(job)?;
    let completed = cluster.wait("second", Duration::from_secs(60))?;
    assert_eq!(Vec::from_iter(completed.iter().map(|it| it.outputs.len())), [750, 250]);
    Ok(())
}

fn collectives(rank: u32, keys: &Path, exchange: impl FnOnce(Peer) -> Vec<Peer>) -> Outcome {
    let (weights, loss, device) = (vec![rank as f32 + 1.0; 4], rank as f32, Device::flex());
    let tensor = Tensor::<2>::ones([2, 2], &device);

    let mut config = CommConfig::new(RunId(1), WorkerId(rank));
    config.security = Credentials::in_dir(keys).load()?; // Needed if `listen` is off loopback.
    let comm = Communicator::bind(config)?;
    let members = exchange(comm.peer());
    let world = comm.group(0, &members)?;
    world.connect(Duration::from_secs(60))?; // Waits for the other processes to listen.

    let weights = world.broadcast(0, &weights).priority(Priority::Low).start();
    let loss = world.all_reduce(&[loss], ReduceOp::Mean).wait()?; // Overtakes the broadcast.
    let weights = weights.wait()?;
    assert_eq!((&*weights, &*loss), (&[1.0; 4][..], &[0.5][..]));

    let (buffer, dtype) = to_buffer(tensor.clone(), comm.pool())?;
    let sum = world.all_reduce(&Array::<f32>::from(buffer), ReduceOp::Sum).wait()?;
    let sum: Tensor<2> = from_buffer(&sum.into_buffer(), dtype, tensor.dims(), &device)?;
    assert_eq!(floats(sum), [2.0; 4]);
    Ok(())
}

#[test]
fn two_ranks() -> Outcome {
    let keys = tempfile::tempdir()?;
    let keys = keys.path();
    Credentials::generate(keys, &[], 1)?;
    let ((to_first, from_second), (to_second, from_first)) = (mpsc::channel(), mpsc::channel());
    std::thread::scope(|scope| {
        let second = scope.spawn(move || {
            collectives(1, keys, move |own| {
                to_first.send(own).unwrap();
                vec![from_first.recv().unwrap(), own]
            })
        });
        collectives(0, keys, move |own| {
            to_second.send(own).unwrap();
            vec![own, from_second.recv().unwrap()]
        })?;
        second.join().unwrap()
    })
}
