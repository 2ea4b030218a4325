//! What becomes of workers' readings.

use std::io::Write;
use std::process::{Command, Stdio};

use flockstep_core::WorkerId;
use flockstep_observe::{Files, Monitor, Registry};
use flockstep_security::Security;
use metrics::{counter, gauge, histogram, with_local_recorder};

use crate::server::{await_journal, await_words};
use crate::{Run, data_in, joined, no_warnings, scheduler_started};

/// `/metrics` of two workers whose names and values are awkward.
fn scraped() -> String {
    let (run, registry) = (Run::new(), Registry::default());
    with_local_recorder(&registry, || {
        counter!("1.total", "set" => "a\"\\\nb").increment(2);
        gauge!("ceiling").set(f64::INFINITY);
        [0.1, 0.25, 1e3].into_iter().for_each(|seconds| histogram!("own_seconds").record(seconds));
    });
    let ((monitor, _dashboard), address) = run.serve("127.0.0.1", &Security::default());
    (3..=4).for_each(|id| monitor.inbox().send(WorkerId(id), registry.take()));
    await_journal(address, "");
    await_words(address, "/metrics", "", "worker=\"4\"")
}

#[test]
fn workers_share_a_family_and_text_from_users_cannot_break_a_line() {
    let text = scraped();
    for expected in [
        "counter\n_1_total{worker=\"3\",set=\"a\\\"\\\\\\nb\"} 2\n_1_total{worker=\"4\",",
        "ceiling{worker=\"3\"} +Inf\n",
        "le=\"0.03\"} 0\nown_seconds_bucket{worker=\"3\",le=\"0.1\"} 1\n",
        "le=\"100\"} 2\nown_seconds_bucket{worker=\"4\",le=\"+Inf\"} 3\n",
        "own_seconds_sum{worker=\"4\"} 1000.35\nown_seconds_count{worker=\"4\"} 3\n",
        "\nflockstep_run_total_steps 400\n",
        "\nflockstep_run_workers 1\n",
    ] {
        assert!(text.contains(expected), "no {expected} in {text}");
    }
    assert_eq!(text.matches("# TYPE own_seconds").count(), 1);
}

#[test]
#[ignore = "needs promtool"]
fn prometheus_accepts_that_text() {
    let (text, mut promtool) = (scraped(), Command::new("promtool"));
    promtool.args(["check", "metrics"]).stdin(Stdio::piped());
    let mut promtool = promtool.spawn().expect("promtool is on the PATH");
    promtool.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success(), "{text}");
}

#[tokio::test]
async fn a_report_has_the_workers_of_every_scheduler() {
    let run = Run::of([scheduler_started(), joined(0), joined(1), scheduler_started(), joined(0)]);
    // The last scheduler measures nothing.
    for (workers, steps, micro_batches, wait) in [(2, 1, 4, 1.0), (1, 3, 24, 3.0), (1, 0, 0, 9.0)] {
        let (own, worker) = (Registry::default(), Registry::default());
        let monitor =
            Monitor::start(run.source.clone(), Files::default(), own.clone(), no_warnings());
        let monitor = monitor.unwrap();
        let hear = || (0..workers).for_each(|id| monitor.inbox().send(WorkerId(id), worker.take()));
        hear();
        // The first step has the worker's start in it, and does not count.
        for (steps, micro_batches, wait) in [(1, 99, 99.0), (steps, micro_batches, wait)] {
            let committed = || counter!("flockstep_scheduler_steps_total").increment(steps);
            with_local_recorder(&own, committed);
            with_local_recorder(&worker, || {
                counter!("flockstep_device_micro_batches_total").increment(micro_batches);
                let waits = histogram!("flockstep_comm_wait_seconds", "priority" => "high");
                waits.record_many(wait, steps as usize);
            });
            hear();
        }
        monitor.finish().await;
    }
    let data = data_in(&run.report());
    let (workers, high) = (&data["usage"]["workers"], &data["usage"]["queues"][1]);
    let work = |id: &str| ["steps", "micro_batches"].map(|key| workers[id][key].as_f64().unwrap());
    assert_eq!([work("0"), work("1")], [[4.0, 7.0], [1.0, 4.0]]);
    assert_eq!([&high["tasks"], &high["wait"]], [5.0, 2.2]);
    assert_eq!(data["workers"]["1"]["state"], "dismissed");
}
