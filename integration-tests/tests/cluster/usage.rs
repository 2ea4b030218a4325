//! A mistake gets one clear message and exit status 2, and changes nothing.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use flockstep::Event;
use integration_tests::all;
use integration_tests::harness::Cluster;

use crate::{ANY_PORT, assert_mentions, cluster};

/// Arguments, and what the message about them must mention.
type Mistake = (&'static str, &'static [&'static str]);

const ALWAYS_WRONG: &[Mistake] = &[
    ("--workers 0", &["workers", "0"]),
    ("--workers many", &["--workers", "many"]),
    ("--wrokers 2", &["--wrokers"]),
    ("--steps 0", &["steps", "0"]),
    ("--steps 5 --epochs 1", &["steps", "epochs"]),
    ("--micro-batches 0", &["micro-batches", "0"]),
    ("--workers 2 --min-workers 0", &["min-workers"]),
    ("--heartbeat-timeout 10", &["--heartbeat-timeout"]),
    ("--checkpoint-every often", &["--checkpoint-every", "often"]),
    ("--device tpu", &["--device", "tpu"]),
    ("--mode chaotic", &["--mode", "chaotic"]),
    ("--set sise=3", &["sise", "size"]),
    ("--set size", &["--set", "size"]),
    ("--set size=large", &["size", "large"]),
    ("--set samples=0", &["empty"]),
    ("--set data=missing.txt", &["missing.txt"]),
    ("--config missing.toml", &["missing.toml"]),
    ("--config unknown-key.toml", &["unknown-key.toml", "wrokers"]),
    ("--config malformed.toml", &["malformed.toml"]),
];

const WRONG_FOR_THIS_RUN: &[Mistake] = &[
    ("--seed 1", &["seed", "--allow-change"]),
    ("--micro-batches 8", &["micro-batches", "8", "7"]),
    ("--micro-batch-size 3", &["micro-batch-size"]),
    ("--threads 2", &["threads"]),
    ("--set lr=0.5", &["lr", "0.5"]),
    ("--set size=17", &["size", "model"]),
    ("--set samples=99", &["train-data"]),
];

/// Every file and folder under `path`, with its bytes.
fn contents(path: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let children = fs::read_dir(path).into_iter().flatten();
    let mut all: BTreeMap<_, _> =
        children.flat_map(|child| contents(&child.unwrap().path())).collect();
    all.extend(path.exists().then(|| (path.into(), fs::read(path).ok())));
    all
}

#[track_caller]
fn assert_refused(cluster: &mut Cluster, command: &str, mistakes: &[Mistake]) {
    fs::write(cluster.home().join("unknown-key.toml"), "wrokers = 2").unwrap();
    fs::write(cluster.home().join("malformed.toml"), "workers = = 2").unwrap();
    let before = contents(&cluster.path(""));
    for (arguments, words) in mistakes {
        let output = cluster.start(&format!("{command} --run-dir run {arguments}")).exits(2);
        assert_mentions(&output, words);
        assert_eq!(output.lines().filter(|l| l.starts_with("error")).count(), 1, "{output}");
        assert!(contents(&cluster.path("")) == before, "{arguments} changed the run directory");
    }
}

#[test]
fn a_wrong_flag_key_or_value_creates_nothing() {
    let mut cluster = cluster("");
    assert_refused(&mut cluster, "run", ALWAYS_WRONG);
    assert!(!cluster.path("").exists());
}

#[test]
fn a_wrong_flag_or_other_settings_leave_an_earlier_run_as_it_was() {
    let mut cluster = cluster("");
    cluster.finish("--workers 1");
    assert_refused(&mut cluster, "run", ALWAYS_WRONG);
    assert_refused(&mut cluster, "run", WRONG_FOR_THIS_RUN);
    assert_refused(
        &mut cluster,
        &format!("scheduler --listen {ANY_PORT}"),
        &WRONG_FOR_THIS_RUN[..4],
    );
}

#[test]
fn a_run_directory_in_use_is_refused_and_its_run_is_unharmed() {
    let mut cluster = cluster("");
    let gate = cluster.director.gate(|call| call.computes(1));
    let run = cluster.run("--workers 1");
    gate.reached();
    for command in ["run", &format!("scheduler --listen {ANY_PORT}")] {
        assert_refused(&mut cluster, command, &[("", &["in use"])]);
    }
    gate.open();
    run.exits(0);
    cluster.assert_equals_reference();
}

#[test]
fn a_folder_with_somebody_elses_files_is_not_overwritten() {
    let mut cluster = cluster("");
    fs::create_dir(cluster.path("")).unwrap();
    fs::write(cluster.path("model.safetensors"), "a year's work").unwrap();
    assert_refused(&mut cluster, "run", &[("", &["model.safetensors"])]);
}

#[test]
fn a_port_that_is_taken_is_named() {
    let taken = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let command = format!("scheduler --listen {}", taken.local_addr().unwrap());
    assert_refused(&mut cluster(""), &command, &[("", &["--listen", "127.0.0.2"])]);
}

#[test]
fn an_allowed_change_is_recorded_and_takes_effect() {
    let mut cluster = cluster("");
    cluster.finish("--workers 1");
    let changed = cluster.finish("--workers 2 --steps 30 --set lr=0.01 --allow-change lr");
    assert_eq!(all!(cluster, Event::RevisionRecorded { .. } => ()).len(), 2);
    assert_ne!(changed.digest, cluster.reference().train_to(30).digest());
    assert_eq!(cluster.finish("--steps 30 --set lr=0.01"), changed);
}

#[test]
fn a_precision_that_the_workload_would_ignore_is_refused() {
    let refusal = cluster("").run("--precision bf16").exits(2);
    assert_mentions(&refusal, &["--precision bf16", "does not read"]);
}
