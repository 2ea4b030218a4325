//! The modes that train in windows, with workers that come, go and are late.

use flockstep::{Event, WorkerId};
use integration_tests::harness::{Cluster, Gate, Signal};
use integration_tests::toy::Verdict;
use integration_tests::{all, next};
use serde_json::{Value, json};

use crate::modes::{assert_close, merges, moved};
use crate::{ANY_PORT, assert_mentions, cluster, endless};

/// Checks that the history has each of the run's windows once, and returns their number.
#[track_caller]
fn assert_each_window_once(cluster: &mut Cluster) -> usize {
    let mut windows =
        Vec::from_iter(merges(cluster).into_iter().flatten().flat_map(|by| by.window));
    windows.sort_unstable();
    assert!(windows.iter().copied().eq(0..windows.len() as u64), "{windows:?}");
    assert_eq!(all!(cluster, Event::ReplicaDiverged { worker, .. } => worker), []);
    windows.len()
}

fn survives_a_kill_and_a_join_and_resumes(mode: &str) {
    let mut cluster =
        endless(&format!("--window 3 --checkpoint-every 7 --mode {mode}")).undirected();
    let run = cluster.run("--workers 3 --max-restarts 0");
    let victim = cluster.journal.ready(3)[0];
    cluster.journal.advance(3);
    cluster.signal(victim.pid, Signal::KILL);
    next!(cluster, Event::WorkerLeft { worker, .. } if worker == victim.id);
    let _process = cluster.worker("");
    let joiner = cluster.journal.ready(3)[2].id;
    next!(cluster, Event::Merged { receipts, .. } if receipts.iter().any(|by| by.worker == joiner && by.window.is_some()));
    run.signal(Signal::TERM);
    run.exits(75);
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);

    // An epoch has 50 micro-batches, so this is a whole number of windows.
    let head = cluster.checkpoint().head;
    let epochs = 3 * (head.windows.cursor() / 50 + 2);
    let steps = format!("--workers 2 --steps {}", 8 * epochs);
    let summary = cluster.finish(&format!("{steps} --set compute-ms=0"));
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [head.step]);
    assert_eq!(assert_each_window_once(&mut cluster) as u64, 50 * epochs / 3);
    let untrained = cluster.reference().evaluate();
    assert!(
        summary.evaluation["loss"] < untrained.loss / untrained.count as f64 / 4.0,
        "{summary:?}"
    );
}

#[test]
fn local_survives_a_kill_and_a_join_and_resumes() {
    survives_a_kill_and_a_join_and_resumes("local");
}

#[test]
fn diloco_survives_a_kill_and_a_join_and_resumes() {
    survives_a_kill_and_a_join_and_resumes("diloco --set momentum=0.0 --set lr=0.1");
}

#[test]
fn overlapped_diloco_survives_a_kill_and_a_join_and_resumes() {
    survives_a_kill_and_a_join_and_resumes(
        "diloco --set momentum=0.0 --set lr=0.1 --overlap --outer-momentum 0.5",
    );
}

#[test]
fn async_survives_a_kill_and_a_join_and_resumes() {
    survives_a_kill_and_a_join_and_resumes("async");
}

#[test]
fn gossip_survives_a_kill_and_a_join_and_resumes() {
    survives_a_kill_and_a_join_and_resumes("gossip");
}

#[test]
fn the_outer_momentum_reaches_a_joiner_and_outlasts_a_resume() {
    let mut cluster = endless("--mode diloco --window 2 --set lr=0.0 --set drift=1").undirected();
    let scheduler = cluster.scheduler(ANY_PORT, "");
    let first = cluster.worker("");
    cluster.journal.advance(5);
    let _joiner = cluster.worker("");
    cluster.journal.ready(2);
    drop(first);
    next!(cluster, Event::WorkerLeft { .. });
    cluster.journal.advance(3);
    scheduler.signal(Signal::TERM);
    scheduler.exits(75);
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);

    let run = cluster.run("--workers 1");
    cluster.journal.advance(3);
    run.signal(Signal::TERM);
    run.exits(75);

    // Every delta is 2. A momentum that started again would fall behind by over 40.
    let (mut distance, mut momentum) = (0.0, 0.0);
    for _ in 0..cluster.checkpoint().head.step {
        momentum = 0.9 * momentum + 2.0;
        distance += 0.7 * (0.9 * momentum + 2.0);
    }
    assert_close(moved(&cluster), distance);
}

/// Holds the worker that trains the run's first window.
fn hold_the_first_window(cluster: &Cluster) -> Gate {
    cluster.director.gate_once(|call| call.micro_batch() == Some((1, 0)))
}

fn held_worker(cluster: &mut Cluster, gate: &Gate) -> WorkerId {
    let pid = gate.reached().pid;
    cluster.journal.members().into_iter().find(|member| member.pid == pid).unwrap().id
}

#[test]
fn a_quorum_or_a_deadline_closes_a_round_and_the_late_window_is_leased_again() {
    for closer in ["--quorum 2 --round-timeout 1h", "--round-timeout 200ms"] {
        let mut cluster = cluster(&format!("--mode local --window 10 --steps 8 {closer}"));
        let gate = hold_the_first_window(&cluster);
        let run = cluster.run("--workers 3 --min-workers 3");
        let late = held_worker(&mut cluster, &gate);
        let first = next!(cluster, Event::Merged { receipts, .. } => receipts);
        assert!(first.len() == 2 && first.iter().all(|by| by.worker != late), "{first:?}");
        let dropped = next!(cluster, Event::UpdateDropped { worker, window, kind, .. } => (worker, window, kind));
        assert_eq!(dropped, (late, Some(0), "too_late".into()));
        next!(cluster, Event::Merged { receipts, .. } if receipts.iter().any(|by| by.window == Some(0)));
        gate.open();
        run.exits(0);
        assert_eq!(assert_each_window_once(&mut cluster), 5);
    }
}

#[test]
fn a_stale_update_is_dropped_and_status_counts_it() {
    let mut cluster = cluster("--mode async --staleness 2 --window 5 --steps 8");
    let gate = hold_the_first_window(&cluster);
    let later = cluster.director.gate(|call| call.computes(6));
    let run = cluster.run("--workers 2 --min-workers 2");
    let late = held_worker(&mut cluster, &gate);
    let dropped =
        next!(cluster, Event::UpdateDropped { step, worker, reason, .. } => (step, worker, reason));
    assert_eq!((dropped.0, dropped.1), (3, late));
    assert_mentions(&dropped.2, &["3 merges behind", "--staleness"]);

    // Step 6 starts with the eighth window.
    later.reached();
    let status: Value = serde_json::from_str(&cluster.start("status run --json").exits(0)).unwrap();
    assert_eq!(
        json!([status["active_workers"], status["aggregations"], status["dropped_updates"]]),
        json!([2, 7, {"too_stale": 1}])
    );
    assert_mentions(&cluster.start("status run").exits(0), &["2 active", "merges", "1 too_stale"]);
    drop((gate, later));
    run.exits(0);
    assert_eq!(assert_each_window_once(&mut cluster), 10);
}

#[test]
fn a_window_that_is_not_finite_is_leased_again_and_one_that_never_is_ends_the_run_or_is_skipped() {
    let settings = "--mode local --window 10 --steps 8 --workers 2";
    let mut once = cluster(settings);
    let mut armed = true;
    once.director
        .inject(Verdict::NanGradient, move |call| call.computes(3) && std::mem::take(&mut armed));
    once.finish("");
    assert_eq!(all!(once, Event::UpdateDropped { kind, .. } => kind), ["not_finite"]);
    assert_eq!(assert_each_window_once(&mut once), 5);

    let mut always = cluster(&format!("{settings} --set fault=nan-loss --set fault-step=3"));
    assert_mentions(&always.run("").exits(1), &["window 1", "NaN", "--on-non-finite"]);
    assert!(always.finish("--on-non-finite skip").evaluation.contains_key("loss"));
    assert_eq!(all!(always, Event::StepSkipped { .. } => ()).len(), 1);
}

#[test]
fn the_steps_before_a_windows_nan_are_undone() {
    // In `gossip` the worker's own model is the result. Each of the 50 steps moves it by 1.
    let mut cluster = cluster("--mode gossip --window 10 --steps 8 --workers 1 --set drift=1");
    let mut armed = true;
    cluster
        .director
        .inject(Verdict::NanGradient, move |call| call.computes(3) && std::mem::take(&mut armed));
    cluster.finish("");
    assert_eq!(all!(cluster, Event::UpdateDropped { kind, .. } => kind), ["not_finite"]);
    assert_close(moved(&cluster), 50.0);
}

#[test]
fn a_gossip_window_that_ends_after_its_lease_counts_once() {
    let settings = "--mode gossip --window 1 --steps 8 --set drift=1 --heartbeat-timeout 1s";
    let mut cluster = cluster(settings);
    let gate = cluster.director.gate_once(|call| call.computes(1));
    let run = cluster.run("--workers 1");
    let pid = gate.reached().pid;
    cluster.signal(pid, Signal::STOP);
    next!(cluster, Event::WorkerLeft { .. });
    gate.open();
    cluster.signal(pid, Signal::CONT);
    run.exits(0);
    assert_close(moved(&cluster), 50.0);
}

#[test]
fn a_patch_holds_from_a_merge_on_and_a_switch_is_refused() {
    let mut cluster = endless("--mode local --window 2").undirected();
    let _run = cluster.run("--workers 2");
    let before = next!(cluster, Event::Merged { receipts, .. } => receipts[0].norm);
    cluster.start("patch run lr=0.0 decay=0.5").exits(0);
    let patched = next!(cluster, Event::Patched { patch } => patch.step);
    let after = next!(cluster, Event::Merged { step, receipts, .. } if step > patched => receipts);
    assert!(before > 0.0 && after.iter().all(|by| by.norm == 0.0), "{before} {after:?}");
    assert_mentions(&cluster.start("patch run workload=brief").exits(2), &["--mode sync"]);
}
