//! What the page and the terminal say of real audits, rewinds and skipped steps.

use flockstep::Event;
use integration_tests::harness::Cluster;
use integration_tests::next;
use serde_json::Value;

use crate::{assert_mentions, cluster};

const ENDLESS: &str = "--steps 1000000 --set compute-ms=1 --checkpoint-every 10 --audits true";

/// The data that the run's report draws.
fn report(cluster: &mut Cluster) -> Value {
    cluster.start("report run").exits(0);
    let html = std::fs::read_to_string(cluster.path("report.html")).unwrap();
    let (_, rest) = html.split_once("id=\"data\">").unwrap();
    serde_json::from_str::<Value>(rest.split_once("</script>").unwrap().0).unwrap()[0].take()
}

fn checkpoints<'a>(data: &'a Value, state: &str) -> Vec<&'a Value> {
    data["checkpoints"].as_array().unwrap().iter().filter(|it| it["state"] == state).collect()
}

#[test]
fn an_eviction_that_undoes_nothing_puts_no_checkpoint_in_doubt() {
    let mut cluster = cluster(ENDLESS);
    let run = cluster.run("--workers 2 --min-workers 2");
    cluster.journal.advance(3);
    cluster.worker("--set stale=0.01").exits(2);
    next!(cluster, Event::DeviceEvicted { .. });
    cluster.journal.advance(2);
    let step = cluster.stop_and_verify(run);
    assert_eq!(checkpoints(&report(&mut cluster), "saved")[0]["step"], step);
}

#[test]
fn an_audit_with_no_verdict_leaves_no_checkpoint_to_take() {
    let mut cluster = cluster(ENDLESS);
    let run = cluster.run("--workers 1 --join-timeout 6s");
    next!(cluster, Event::CheckpointSaved { .. });
    let _stale = cluster.worker("--set stale=0.01");
    assert_mentions(&run.exits(2), &["`rewind --to 0`"]);
    let data = report(&mut cluster);
    assert!(checkpoints(&data, "saved").is_empty() && !checkpoints(&data, "doubted").is_empty());
}

#[test]
fn steps_that_are_not_finite_have_no_loss_and_are_faults() {
    let mut cluster = cluster("--steps 20 --set lr=1e6 --on-non-finite skip");
    cluster.run("--workers 1").wait();
    let data = report(&mut cluster);
    assert_eq!(data["loss"]["latest"], "NaN");
    assert!(data["trained_at"].as_f64() < data["faults"][0]["time"].as_f64(), "{data}");
}

#[test]
fn a_rewind_is_no_fault_and_no_throughput_and_its_checkpoints_are_those_of_the_store() {
    let mut cluster = cluster("--steps 60 --checkpoint-every 20");
    cluster.finish("--workers 1");
    cluster.start("rewind run --to 25 --skip 26..55").exits(0);
    let status = cluster.start("status run").exits(0);
    assert_mentions(&status, &["went back to step 25, without the data of steps 26 to 55"]);
    let output = cluster.run("--workers 1").exits(0);
    assert_mentions(&output, &["leaves out the data of steps 26 to 55"]);
    assert!(!output.contains("skipped") && !output.contains("patch"), "{output}");

    let data = report(&mut cluster);
    assert_eq!(data["fault_count"], 0);
    assert!(!data.to_string().contains("went-back"));
    let points = data["throughput"]["points"].as_array().unwrap();
    let steps = Vec::from_iter(points.iter().map(|point| point[0].as_u64().unwrap()));
    assert!(steps.contains(&56) && !steps.iter().any(|it| (26..=55).contains(it)), "{steps:?}");
    let abandoned = checkpoints(&data, "abandoned");
    assert_eq!(Vec::from_iter(abandoned.iter().map(|it| &it["step"])), [60, 40]);
    assert!(abandoned.iter().all(|it| it["pinned"] == true && it["bytes"].as_u64() > Some(0)));

    let id = abandoned[0]["id"].as_str().unwrap();
    cluster.start(&format!("checkpoint unpin run --step {id}")).exits(0);
    let data = report(&mut cluster);
    assert!(
        checkpoints(&data, "abandoned").iter().all(|it| it["id"] != id || it["pinned"] == false)
    );
}
