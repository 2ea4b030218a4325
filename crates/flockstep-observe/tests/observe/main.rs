//! A monitor and its dashboard, on journals that the tests write.

mod browser;
mod files;
mod metrics;
mod report;
mod server;

use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::admin::{MemberStatus, Request, Status};
use flockstep_core::message::comm::Peer;
use flockstep_core::{Event, Port, WorkerId};
use flockstep_observe::{Audience, Dashboard, Files, Holdings, Monitor, Registry, Source, Stored};
use flockstep_security::Security;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

/// What a user may call a run, a device or a metric, and what a workload may fail with.
const MARKUP: &str = "</script><!--<img id=made src=x><b>bold</b>";

struct Run {
    folder: TempDir,
    journal: PathBuf,
    source: Source,
    mock: Arc<Mock>,
}

/// What stands in for a run's store, its record and its scheduler.
#[derive(Debug, Default)]
struct Mock {
    /// Until a test sets them, the store cannot be read.
    checkpoints: Mutex<Option<Vec<Stored>>>,
    patches: Mutex<Option<Vec<u64>>>,
    /// Whether worker 0 is silent.
    waits: Mutex<bool>,
    /// What the scheduler says that it does, if not that.
    state: Mutex<Option<&'static str>>,
    /// Whether the scheduler gives no answer.
    is_stuck: Mutex<bool>,
}

impl Holdings for Mock {
    fn checkpoints(&self) -> Result<Vec<Stored>, String> {
        self.checkpoints.lock().clone().ok_or("no route".into())
    }

    fn patches(&self) -> Option<Vec<u64>> {
        self.patches.lock().clone()
    }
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

/// The start of training, and so many steps with a loss of 1.
fn steps(last: u64) -> impl Iterator<Item = Value> {
    [start(0)].into_iter().chain((1..=last).map(|step| commit(step, 1.0)))
}

fn left(worker: u32, reason: &str) -> Value {
    json!({"event": "worker_left", "worker": worker, "reason": reason})
}

fn saved(step: u64) -> Value {
    json!({"event": "checkpoint_saved", "step": step})
}

fn stopped(step: u64) -> Value {
    json!({"event": "run_stopped", "step": step, "checkpoint": step})
}

fn describe(event: &Event, _: bool) -> Option<String> {
    match event {
        Event::WorkerLeft { worker, reason } => Some(format!("{worker} left: {reason}")),
        Event::Evaluated { .. } => Some("evaluated".into()),
        Event::CheckpointFailed { cause, .. } => Some(cause.clone()),
        Event::Patched { .. } => Some("patched".into()),
        _ => None,
    }
}

fn no_warnings() -> Port<String> {
    Port::new(|warning| panic!("{warning}"))
}

/// The data in a report.
fn data_in(html: &str) -> Value {
    let (_, rest) = html.split_once("id=\"data\">").unwrap();
    serde_json::from_str::<Value>(rest.split_once("</script>").unwrap().0).unwrap()[0].take()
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
        events.push(left(1, MARKUP));
        events.extend([start(100)].into_iter().chain((101..=300).map(|step| commit(step, 0.25))));
        events.extend([
            json!({"event": "evaluated", "step": 300, "metrics": {"loss": 0.5, MARKUP: 0.75}}),
            saved(300),
        ]);
        Self::of(events)
    }

    /// These `events`, a second apart.
    fn of(events: impl IntoIterator<Item = Value>) -> Self {
        let (folder, mock) = (TempDir::new().unwrap(), Arc::<Mock>::default());
        let [journal, usage] = ["events.jsonl", "usage.json"].map(|name| folder.path().join(name));
        let (name, holdings) = (MARKUP.into(), mock.clone());
        let source = Source { name, journal: journal.clone(), usage, describe, holdings };
        let run = Self { folder, journal, source, mock };
        run.append(events);
        run
    }

    fn append(&self, events: impl IntoIterator<Item = Value>) {
        let earlier = fs::read_to_string(&self.journal).unwrap_or_default().lines().count();
        let line = |(index, mut event): (usize, Value)| {
            event["time"] = (1e9 + index as f64).into();
            format!("{event}\n")
        };
        let lines = String::from_iter((earlier..).zip(events).map(line));
        let journal = File::options().create(true).append(true).open(&self.journal);
        journal.unwrap().write_all(lines.as_bytes()).unwrap();
    }

    fn audience(&self) -> Audience {
        Audience::read(&self.folder.path().join("dashboard.json"))
    }

    fn report(&self) -> String {
        flockstep_observe::report(std::slice::from_ref(&self.source), &no_warnings()).unwrap()
    }

    fn monitor(&self, files: Files, warnings: Port<String>) -> Monitor {
        Monitor::start(self.source.clone(), files, Registry::default(), warnings).unwrap()
    }

    /// Serves it on `ip` and its last port, and says where it is on loopback.
    fn serve(&self, ip: &str, security: &Security) -> ((Monitor, Dashboard), SocketAddr) {
        let mock = Arc::clone(&self.mock);
        let scheduler = Port::new(move |request| {
            let (mut status, waits) = (Status::default(), *mock.waits.lock());
            let usual = if waits { "waiting for worker 0" } else { "training" };
            status.state = mock.state.lock().unwrap_or(usual).into();
            let peer = Peer { id: WorkerId(0), address: ([127, 0, 0, 1], 7070).into() };
            status.workers.push(MemberStatus::new(peer, 0));
            status.workers[0].last_seen = Duration::from_secs(if waits { 6 } else { 0 });
            if let Request::Status(reply) = request
                && !*mock.is_stuck.lock()
            {
                reply.send(status);
            }
        });
        let monitor = self.monitor(Files::default(), no_warnings());
        let listener = TcpListener::bind((ip, self.audience().port().unwrap_or(0))).unwrap();
        let address = ([127, 0, 0, 1], listener.local_addr().unwrap().port()).into();
        let dashboard =
            Dashboard::start(listener, security, &monitor, scheduler, self.audience()).unwrap();
        ((monitor, dashboard), address)
    }
}
