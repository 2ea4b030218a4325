//! The workers' table.

use std::fs;

use flockstep_core::WorkerId;
use flockstep_observe::{Files, Monitor, Registry};
use metrics::{counter, with_local_recorder};
use serde_json::{Value, json};

use super::{assert_fits_a_phone, count, report_of};
use crate::{Run, joined, left, no_warnings, steps};

/// 256 workers, of which number 200 is slow, with these events after their tenth step.
fn crowd(more: impl IntoIterator<Item = Value>) -> Run {
    let device = "cuda (NVIDIA H100 80GB HBM3, torch 2.16.0+cu132)";
    let arrive = |worker| {
        [
            joined(worker),
            json!({"event": "worker_probed", "worker": worker, "device": device, "workload": "w",
                   "samples_per_second": 1.0}),
            json!({"event": "worker_ready", "worker": worker, "step": 0}),
        ]
    };
    let run = Run::of((0..256).flat_map(arrive).chain(steps(10)).chain(more));
    let spent = |worker: u32| {
        let compute = if worker == 200 { 4.0 } else { 1.0 };
        let spent = json!({"steps": 9, "micro_batches": 2, "data": 0, "compute": compute,
                           "communication": 1, "update": 1, "other": 0, "waiting": 4.0 - compute});
        (worker.to_string(), spent)
    };
    let queue = json!({"priority": "critical", "queued": 0, "running": 0, "tasks": 1,
                       "wait": 0.00123, "run": 0.0123});
    let usage =
        json!({"workers": serde_json::Map::from_iter((0..256).map(spent)), "queues": [queue]});
    fs::write(&run.source.usage, usage.to_string()).unwrap();
    run
}

#[test]
#[ignore = "needs chromium"]
fn of_256_workers_the_failed_and_the_slow_come_first() {
    let failed = json!({"event": "audit_failed", "step": 10, "workers": [255]});
    let mut page = report_of(&[&crowd((100..120).map(|id| left(id, "it died")).chain([failed]))]);
    let ids = page.texts("#workers td.name");
    assert_eq!(
        (&ids[..7], ids.len()),
        (&["255", "119", "118", "117", "116", "200", "0"].map(String::from)[..], 12)
    );
    page.shows("#tally", "1 suspect · 20 left · 1 slow · 234 ready");
    page.tap("#more");
    page.shows("#more", "Show the first 12");
    assert_eq!(count(&mut page, "#workers td.name"), 256);
}

#[test]
#[ignore = "needs chromium"]
fn the_exchange_shares_audits_and_memory_are_shown_and_a_phone_has_all_of_a_row() {
    let mut page = report_of(&[&crowd([
        json!({"event": "exchange_chosen", "step": 1, "form": "nccl", "reason": "all have GPUs"}),
        json!({"event": "memory_planned", "bytes": 1u64 << 32}),
        json!({"event": "memory_peaked", "worker": 200, "bytes": 1u64 << 33}),
        json!({"event": "shares_held", "step": 1, "copies": 2, "hosts": 2, "shares": [[0, 1024], [200, 3 << 20]]}),
        json!({"event": "audited", "step": 7, "worker": 200, "by": 3}),
        json!({"event": "unaudited", "reason": "kernels vary"}),
    ])]);
    for fact in [
        "Exchange nccl (all have GPUs)",
        "Optimizer shared out among 2 workers, in 2 copies",
        "Memory 8 GiB at the peak · at least 4 GiB a worker",
        "Audits none now: kernels vary · 1 good, the last of step 7",
    ] {
        page.shows("#setup", fact);
    }
    let row = "#workers [data-key='200'] td";
    let cells = page.texts(row);
    assert_eq!(cells[3..9], ["8 GiB", "3 MiB", "step 7, by 3", "2 s", "0.39%", "6 s"]);
    assert_fits_a_phone(&mut page);
    assert_eq!(page.texts(row), cells);
}

#[test]
#[ignore = "needs chromium"]
fn copies_that_are_lost_or_on_one_host_are_not_shown_as_safe() {
    let held = json!({"event": "shares_held", "step": 1, "copies": 2, "hosts": 1, "shares": [[0, 8], [1, 8]]});
    let mut events = vec![held.clone(), left(1, "killed"), left(2, "killed")];
    let mut page = report_of(&[&crowd(events.clone())]);
    page.shows("#setup", "take the run back to a checkpoint · 1 of the holders lost since");
    page.shows("#banner", "its copies have yet to be made again");

    events.push(held);
    assert!(!report_of(&[&crowd(events)]).texts("#banner").concat().contains("copies"));
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn a_new_workers_step_time_leaves_out_its_start() {
    let run = Run::of([joined(0)].into_iter().chain(steps(3)));
    let (own, worker) = (Registry::default(), Registry::default());
    let monitor = Monitor::start(run.source.clone(), Files::default(), own.clone(), no_warnings());
    let monitor = monitor.unwrap();
    // The run goes on while the worker takes 100 s to start. Then a step takes 2 s.
    for (uptime, updates) in [(0.0, 0), (50.0, 0), (100.0, 1), (102.0, 1), (104.0, 1)] {
        with_local_recorder(&own, || counter!("flockstep_scheduler_steps_total").increment(1));
        with_local_recorder(&worker, || {
            counter!("flockstep_device_updates_total").increment(updates)
        });
        let mut reading = serde_json::to_value(worker.take()).unwrap();
        reading["uptime"] = json!(uptime);
        monitor.inbox().send(WorkerId(0), serde_json::from_value(reading).unwrap());
    }
    monitor.finish().await;
    assert_eq!(report_of(&[&run]).texts("#workers td[data-label='A step']"), ["2 s"]);
}
