//! Jobs other than training, on devices in this process and in others.

use std::collections::BTreeSet;
use std::time::Duration;

use flockstep::config::{Device, Mode};
use flockstep::jobs::{self, Completed, Job, JobError, Setup, Strategy};
use flockstep::{Config, Secret, Security, WorkerId};
use integration_tests::harness::{Cluster, Process, Signal};
use integration_tests::{items, toy};

use crate::assert_mentions;

const PATIENCE: Duration = Duration::from_secs(30);

/// A folder for a run, and for the processes that join.
fn home() -> Cluster {
    Cluster::new(env!("CARGO_BIN_EXE_items"), "")
}

fn config(home: &Cluster) -> Config {
    let mut config = flockstep::default_config(&items::factory()).unwrap();
    config.run_dir = home.path("");
    config
}

fn join(home: &mut Cluster, cluster: &jobs::Cluster, settings: &str) -> Process {
    home.start(&format!("worker --join {} {settings}", cluster.address().unwrap()))
}

fn equal() -> Job {
    Job::new("job", 0..120).batch_size(10).strategy(Strategy::Equal)
}

/// Runs `job`, and checks that a model with `weight` made each of its outputs, once and in order.
#[track_caller]
fn run(cluster: &jobs::Cluster, job: Job, weight: f32) -> Vec<Completed> {
    cluster.submit(job.clone()).unwrap();
    let results = cluster.wait(&job.id, PATIENCE).unwrap();
    let outputs = Vec::from_iter(results.iter().flat_map(|result| result.outputs.clone()));
    assert_eq!(outputs, Vec::from_iter(job.items.map(|item| items::output(weight, item))));
    results
}

#[test]
fn each_item_is_returned_once_when_a_device_is_killed_mid_job() {
    let mut home = home();
    let setup = Setup::new(config(&home), items::factory()).listen("127.0.0.1:0");
    let cluster = setup.start().unwrap();
    let (doomed, survivor) =
        (join(&mut home, &cluster, "--set killed-at=3"), join(&mut home, &cluster, ""));
    let devices = cluster.wait_for_devices(3, PATIENCE).unwrap();
    let dead = devices.iter().find(|device| device.pid == doomed.pid()).unwrap().id;

    let results = run(&cluster, equal(), 0.0);
    assert_eq!(doomed.wait().code, None);
    let Completed { assignment, parts, .. } =
        results.iter().find(|result| result.assignment.device == dead).unwrap();
    let start = assignment.items.start;
    // Its first batch was answered before it got a second, whose answer may have died with it.
    assert_eq!(parts[0].device, dead);
    assert!([start..start + 10, start..start + 20].contains(&parts[0].items), "{parts:?}");
    assert!(parts.len() > 1 && parts[1..].iter().all(|part| part.device != dead), "{parts:?}");
    assert_eq!(cluster.devices().unwrap().len(), 2);
    cluster.shutdown();
    survivor.exits(0);
}

#[test]
fn a_frozen_device_loses_its_range_and_joins_again_when_it_thaws() {
    let mut home = home();
    let setup = Setup::new(config(&home), items::factory()).listen("127.0.0.1:0");
    let setup = setup.configure(|config| config.heartbeat_timeout = Duration::from_secs(1));
    let cluster = setup.start().unwrap();
    let frozen = join(&mut home, &cluster, "");
    cluster.wait_for_devices(2, PATIENCE).unwrap();
    frozen.signal(Signal::STOP);
    run(&cluster, equal(), 0.0);
    frozen.signal(Signal::CONT);
    cluster.wait_for_devices(2, PATIENCE).unwrap();
    run(&cluster, Job::new("job", 500..600), 0.0);
}

#[test]
fn devices_here_and_elsewhere_get_a_runs_checkpoint_or_its_model_file() {
    for mode in [Mode::Sync, Mode::Local] {
        let mut home = home();
        let from_run = |home: &Cluster| Setup::from_run(home.path(""), items::factory());
        assert_mentions(&from_run(&home).unwrap_err().to_string(), &["is not a run directory"]);
        let mut config = config(&home);
        config.mode = mode;
        flockstep::run(config, items::factory()).unwrap();
        let model = home.path("model.safetensors");
        let trained = flockstep_checkpoint::read_weights(&model).unwrap()["weight"].to_f32();
        let weight = trained.unwrap()[0];
        assert!(weight > 0.0);

        for setup in [from_run(&home).unwrap(), from_run(&home).unwrap().weights(model)] {
            let cluster = setup.listen("127.0.0.1:0").start().unwrap();
            let _worker = join(&mut home, &cluster, "");
            cluster.wait_for_devices(2, PATIENCE).unwrap();
            assert_eq!(run(&cluster, equal(), weight).len(), 2);
            let address = cluster.address().unwrap();
            assert_mentions(&home.start(&format!("status {address}")).exits(0), &["serving jobs"]);
            let collected = home.start(&format!("checkpoint gc {address}")).wait();
            assert_mentions(&collected.output, &["only reads the store"]);
        }
    }
}

#[test]
fn only_a_worker_with_the_secret_joins() {
    const SECRET: &str = "a-secret-for-these-jobs";
    let mut home = home();
    std::fs::write(home.home().join("secret"), SECRET).unwrap();
    let setup = Setup::new(config(&home), items::factory()).devices([]).listen("127.0.0.1:0");
    let cluster =
        setup.security(Security::with_secret(Secret::new(SECRET).unwrap())).start().unwrap();
    assert_mentions(&join(&mut home, &cluster, "").exits(2), &["secret"]);
    let _worker = join(&mut home, &cluster, "--secret-file secret");
    assert_eq!(cluster.wait_for_devices(1, PATIENCE).unwrap().len(), 1);
    run(&cluster, equal(), 0.0);
}

#[test]
fn a_device_that_panics_is_replaced_for_as_long_as_it_gets_work_done() {
    let home = home();
    let start = |batch: i64| {
        let mut config = config(&home);
        config.set.insert("panics-at".into(), batch.into());
        Setup::new(config, items::factory()).start().unwrap()
    };
    let parts = run(&start(3), equal(), 0.0).remove(0).parts;
    let devices = BTreeSet::from_iter(parts.iter().map(|part| part.device));
    assert!(devices.into_iter().eq((0..6).map(WorkerId)), "{parts:?}");

    let cluster = start(1);
    cluster.submit(equal()).unwrap();
    let error = cluster.wait("job", PATIENCE).unwrap_err().to_string();
    assert_mentions(&error, &["items 0..10 (tries: 3), last on worker 2", "a scripted panic"]);
}

#[test]
fn a_workloads_errors_fail_the_job_and_spare_its_devices() {
    let setup = Setup::new(config(&home()), items::factory()).devices([Device::Cpu; 2]);
    let cluster = setup.start().unwrap();
    for (task, words) in
        [("fail", "a scripted failure"), ("short", "made 9 outputs"), ("large", "batch_size")]
    {
        cluster.submit(equal().task(task)).unwrap();
        assert_mentions(&cluster.wait("job", PATIENCE).unwrap_err().to_string(), &[words]);
    }
    let results = run(&cluster, equal(), 0.0);
    assert!(results.iter().map(|result| result.assignment.device).eq([0, 1].map(WorkerId)));

    let toy = Setup::new(flockstep::default_config(&toy::factory()).unwrap(), toy::factory());
    let toy = toy.start().unwrap();
    toy.submit(equal()).unwrap();
    assert_mentions(&toy.wait("job", PATIENCE).unwrap_err().to_string(), &["Workload::process"]);
}

#[test]
fn a_wait_times_out_and_a_cancel_frees_the_job() {
    let mut config = config(&home());
    config.set.insert("item-us".into(), 1000.into());
    let cluster = Setup::new(config, items::factory()).start().unwrap();
    cluster.submit(Job::new("job", 0..10_000_000)).unwrap();
    let brief = Duration::from_millis(1);
    assert!(matches!(cluster.wait("job", brief), Err(JobError::Timeout { .. })));
    assert!(matches!(cluster.wait_for_devices(2, brief), Err(JobError::TooFewDevices { .. })));
    cluster.cancel("job").unwrap();
    run(&cluster, Job::new("job", 7..9), 0.0);
}

#[test]
fn a_cluster_that_cannot_start_says_why() {
    let home = home();
    let setup = || Setup::new(config(&home), items::factory());
    for (setup, words) in [
        (setup().devices([]), "no device"),
        (setup().weights(home.path("missing.safetensors")), "missing.safetensors"),
        (setup().configure(|config| drop(config.set.insert("typo".into(), 1.into()))), "typo"),
        (setup().listen("nowhere"), "nowhere"),
    ] {
        let error = setup.start().unwrap_err();
        assert!(error.is_usage(), "{error}");
        assert_mentions(&error.to_string(), &[words]);
    }
    assert!(!home.path("").exists());
}
