//! A monitor and its dashboard, on journals that the tests write.

mod browser;
mod files;
mod metrics;
mod report;
mod server;

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use flockstep_core::message::admin::{MemberStatus, Request, Status};
use flockstep_core::message::comm::Peer;
use flockstep_core::{Event, Port, WorkerId};
use flockstep_observe::{Dashboard, Files, Monitor, Registry, Source};
use flockstep_security::Security;
use serde_json::{Value, json};
use tempfile::TempDir;

/// What a user may call a run, a device or a metric, and what a workload may fail with.
const MARKUP: &str = "</script><!--<img id=made src=x><b>bold</b>";

struct Run {
    folder: TempDir,
    journal: PathBuf,
    source: Source,
}

fn scheduler_started() -> Value {
    json!({"event": "scheduler_started", "address": "", "pid": 1, "term": 1})
}

fn joined(worker: u32) -> Value {
    json!({"event": "worker_joined", "worker": worker, "pid": 2, "rank": worker})
}

fn start(step: u64) -> Value {
    json!({"event": "training_started", "step": step, "total_steps": 400})
}

fn commit(step: u64, loss: f64) -> Value {
    json!({"event": "step_committed", "step": step, "epoch": 0, "loss": loss, "count": 8,
           "samples": 8, "workers": 2})
}

fn no_warnings() -> Port<String> {
    Port::new(|warning| panic!("{warning}"))
}

/// The data in a report.
fn data_in(html: &str) -> Value {
    let (_, rest) = html.split_once("id=\"data\">").unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

impl Run {
    /// 300 steps, in which a worker is lost and the run falls back from step 200 to step 100.
    fn new() -> Self {
        let mut events = vec![scheduler_started()];
        for worker in 0..2 {
            events.extend([
                joined(worker),
                json!({"event": "worker_probed", "worker": worker, "device": MARKUP,
                       "workload": MARKUP, "samples_per_second": 1.0}),
                json!({"event": "worker_ready", "worker": worker, "step": 0}),
            ]);
        }
        events.extend([start(0)].into_iter().chain((1..=200).map(|step| commit(step, 9.0))));
        events.push(json!({"event": "worker_left", "worker": 1, "reason": MARKUP}));
        events.extend([start(100)].into_iter().chain((101..=300).map(|step| commit(step, 0.25))));
        events.extend([
            json!({"event": "evaluated", "step": 300, "metrics": {"loss": 0.5, MARKUP: 0.75}}),
            json!({"event": "checkpoint_saved", "step": 300}),
        ]);
        Self::of(events)
    }

    /// These `events`, a second apart.
    fn of(events: impl IntoIterator<Item = Value>) -> Self {
        let line = |(index, mut event): (usize, Value)| {
            event["time"] = (1e9 + index as f64).into();
            format!("{event}\n")
        };
        let folder = TempDir::new().unwrap();
        let [journal, usage] = ["events.jsonl", "usage.json"].map(|name| folder.path().join(name));
        fs::write(&journal, String::from_iter(events.into_iter().enumerate().map(line))).unwrap();
        let describe = |event: &Event, _| match event {
            Event::WorkerLeft { worker, reason } => Some(format!("{worker} left: {reason}")),
            _ => None,
        };
        let source = Source::new(MARKUP.into(), journal.clone(), usage, describe);
        Self { folder, journal, source }
    }

    fn report(&self) -> String {
        flockstep_observe::report(&self.source, &no_warnings()).unwrap()
    }

    fn monitor(&self, files: Files, warnings: Port<String>) -> Monitor {
        Monitor::start(self.source.clone(), files, Registry::default(), warnings).unwrap()
    }

    /// Serves it on `ip`, and says where it is on loopback.
    fn serve(&self, ip: &str, security: &Security) -> ((Monitor, Dashboard), SocketAddr) {
        let scheduler = Port::new(|request| {
            let mut status = Status::default();
            status.state = "waiting for worker 0".into();
            let peer = Peer { id: WorkerId(0), address: ([127, 0, 0, 1], 7070).into() };
            status.workers.push(MemberStatus::new(peer, 0));
            status.workers[0].last_seen = Duration::from_secs(6);
            if let Request::Status(reply) = request {
                reply.send(status);
            }
        });
        let monitor = self.monitor(Files::default(), no_warnings());
        let listener = TcpListener::bind((ip, 0)).unwrap();
        let address = ([127, 0, 0, 1], listener.local_addr().unwrap().port()).into();
        let dashboard = Dashboard::start(listener, security, &monitor, scheduler).unwrap();
        ((monitor, dashboard), address)
    }
}
