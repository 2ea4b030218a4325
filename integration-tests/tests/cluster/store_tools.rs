//! The `checkpoint` tools, `--store`, and a worker that shares no disk with the scheduler.

use std::fs;

use flockstep::Event;
use flockstep_checkpoint::read_weights;
use integration_tests::harness::{Cluster, Signal};
use integration_tests::{all, next};
use serde_json::{Value, json};

use crate::checkpoints::{flip_a_bit, last_chunk};
use crate::{ANY_PORT, assert_mentions, cluster};

#[track_caller]
pub(crate) fn tool(cluster: &mut Cluster, arguments: &str, status: i32) -> String {
    cluster.start(&format!("checkpoint {arguments}")).exits(status)
}

#[track_caller]
pub(crate) fn listed(cluster: &mut Cluster, run: &str) -> Vec<Value> {
    let lines = tool(cluster, &format!("list {run} --json"), 0);
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each artifact, as its kind and step.
#[track_caller]
pub(crate) fn kept(cluster: &mut Cluster, run: &str) -> Vec<String> {
    let name =
        |artifact: &Value| format!("{} {}", artifact["kind"].as_str().unwrap(), artifact["step"]);
    listed(cluster, run).iter().map(name).collect()
}

#[track_caller]
pub(crate) fn assert_is_model_of(cluster: &Cluster, file: &str, step: u64) {
    let model = cluster.reference().train_to(step).snapshot().model;
    assert_eq!(read_weights(cluster.home().join(file)), Ok(model));
}

#[test]
fn the_tools_list_verify_and_export_a_finished_run() {
    let mut cluster = cluster("--checkpoint-every 5 --min-workers 2");
    let summary = cluster.finish("--workers 2");
    assert_eq!(kept(&mut cluster, "run/checkpoints"), ["full 10", "full 15", "full 20"]);
    let last = listed(&mut cluster, "run").pop().unwrap();
    assert_eq!(
        json!([last["id"], last["epoch"], last["digest"], last["state"], last["bytes"]]),
        json!(["step-0000000020", 2, summary.digest, "complete", 2 * 19 * 4])
    );
    assert_eq!(last["workers"].as_array().unwrap().len(), 2);
    assert_mentions(&tool(&mut cluster, "verify run", 0), &["step-0000000015", "intact"]);
    tool(&mut cluster, "export run", 0);
    let read = |name| fs::read(cluster.home().join(name)).unwrap();
    assert_eq!(read("model-20.safetensors"), read("run/model.safetensors"));

    flip_a_bit(&cluster.path(&last_chunk(&cluster.path(""), 15)));
    assert_mentions(
        &tool(&mut cluster, "verify run", 1),
        &[
            "step-0000000015: tensor",
            "does not match its hash",
            "found damage in step-0000000015\n",
        ],
    );
    tool(&mut cluster, "verify run --step 10", 0);
    for (arguments, status, cause) in [
        ("export run --step 5", 2, "has no step-0000000005"),
        ("export run --step last", 2, "expected a step"),
        ("export run --output run", 1, "not a regular file"),
        ("derive run serve --step 15", 1, "step-0000000015 is damaged"),
        ("derive run delta", 2, "--base"),
        ("gc run/checkpoints", 2, "name the run directory"),
        ("list gs://bucket", 2, "s3://BUCKET/PREFIX"),
        ("list nowhere", 2, "nowhere"),
    ] {
        assert_mentions(&tool(&mut cluster, arguments, status), &[cause]);
    }
}

#[test]
fn what_is_pinned_or_derived_in_a_live_run_outlasts_its_checkpoints_until_it_is_unpinned() {
    let mut cluster = cluster("--steps 30 --checkpoint-every 5 --keep-checkpoints 2");
    let gate = cluster.director.gate(|call| call.computes(12));
    let run = cluster.run("--workers 2");
    next!(cluster, Event::CheckpointSaved { step: 10 });
    let (address, _) = cluster.journal.scheduler();
    tool(&mut cluster, "derive run delta --base 5", 0);
    tool(&mut cluster, &format!("derive {address} serve"), 0);
    tool(&mut cluster, "pin run", 0);
    assert_mentions(&tool(&mut cluster, "gc run", 0), &["deleted 0 artifacts and 0 unused files"]);
    tool(&mut cluster, &format!("export {address} --step 5 -o live"), 0);
    assert_is_model_of(&cluster, "live", 5);
    gate.open();
    run.exits(0);

    let all = listed(&mut cluster, "run");
    assert_eq!([&all[3]["base_head"], &all[3]["head"]], [&all[0]["head"], &all[1]["head"]]);
    tool(&mut cluster, "unpin run --step 10", 0);
    assert_mentions(&tool(&mut cluster, "gc run", 0), &["deleted 1 artifact and"]);
    assert_eq!(kept(&mut cluster, "run"), ["full 5", "serve 10", "delta 10", "full 25", "full 30"]);
    for artifact in ["10", "delta-10-from-5"] {
        tool(&mut cluster, &format!("export run --step {artifact}"), 0);
        assert_is_model_of(&cluster, "model-10.safetensors", 10);
    }
    tool(&mut cluster, "unpin run --step delta-10-from-5", 0);
    tool(&mut cluster, "gc run", 0);
    assert_eq!(kept(&mut cluster, "run"), ["serve 10", "full 25", "full 30"]);
}

#[test]
fn the_best_evaluated_checkpoint_is_kept_beside_the_last() {
    let mut cluster = cluster("--eval-every 4 --keep-checkpoints 1 --keep-best max:loss");
    cluster.finish("--workers 2");
    let losses = all!(cluster, Event::Evaluated { step, metrics, .. } => (step, metrics["loss"]));
    let (step, loss) = losses.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_eq!(kept(&mut cluster, "run"), [format!("full {step}"), "full 20".into()]);
    assert_eq!(listed(&mut cluster, "run")[0]["metrics"]["loss"], loss);
}

#[test]
fn workers_that_share_no_disk_save_restore_and_export_through_the_scheduler() {
    let mut cluster = cluster("--checkpoint-every 5");
    let gate = cluster.director.gate(|call| call.computes(7));
    let scheduler = cluster.scheduler(ANY_PORT, "");
    let first = cluster.worker("--run-dir apart");
    next!(cluster, Event::CheckpointSaved { step: 5 });
    first.signal(Signal::KILL);
    next!(cluster, Event::WorkerLeft { .. });
    gate.open();

    let second = cluster.worker("--run-dir apart");
    next!(cluster, Event::CheckpointRestored { step: 5, .. });
    assert_mentions(&second.exits(0), &["without access to its run directory"]);
    scheduler.exits(0);
    assert_eq!(cluster.assert_equals_reference(), 20);
    assert_is_model_of(&cluster, "run/model.safetensors", 20);
    assert!(!cluster.home().join("apart").exists());
}
