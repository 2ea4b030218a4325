//! The `digits` binary as a user runs it, with a process for each worker.

#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod gpu;
mod modes;

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

/// Only a run that hangs gets near this.
const PATIENCE: Duration = Duration::from_mins(3);
/// A warm-up that no test outlasts, so the rate changes at every step whatever the run's length.
const WARMING_UP: &str = "--set warmup=100000 --set lr=5";

/// A program of this package. `TEST_PROGRAMS` names their folder, on a machine that they were copied to.
fn program(name: &str) -> Command {
    let built = Path::new(env!("CARGO_BIN_EXE_digits")).with_file_name(name);
    let copied = std::env::var_os("TEST_PROGRAMS").map(|folder| Path::new(&folder).join(name));
    Command::new(copied.unwrap_or(built))
}

/// A process, which is killed if a test leaves it running.
struct Process(Child);

impl Process {
    fn start(arguments: &str, dir: &Path) -> Self {
        let mut command = program("digits");
        command.args(arguments.split_whitespace()).arg(dir).stdin(Stdio::null());
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    fn status(mut self) -> Option<i32> {
        until(|| self.0.try_wait().unwrap()).expect("the process should end").code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn until<T>(mut ready: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        match ready() {
            None => std::thread::sleep(Duration::from_millis(5)),
            found => return found,
        }
    }
    None
}

fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn devices(flags: &str) -> Value {
    let mut command = program("digits");
    serde_json::from_str(&output(
        command.args(["devices", "--json"]).args(flags.split_whitespace()),
    ))
    .unwrap()
}

/// A run directory.
struct Run(TempDir);

impl Run {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    fn start(&self, flags: &str) -> Process {
        Process::start(&format!("run {flags} --run-dir"), self.0.path())
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.0.path().join(file)).unwrap_or_default()
    }

    /// Trains to the end, and returns the summary.
    fn finish(&self, flags: &str) -> Value {
        assert_eq!(self.start(flags).status(), Some(0), "{flags}\n{}", self.read("events.jsonl"));
        // A replica that differs is healed, which would hide it from the digest.
        assert!(!self.read("events.jsonl").contains("replica_diverged"), "{flags}");
        serde_json::from_str(&self.read("summary.json")).unwrap()
    }

    /// What batch inference with the run's checkpoint reports.
    fn predict(&self, devices: &str) -> String {
        output(program("predict").arg(self.0.path()).arg(devices))
    }

    /// Waits for an event of `kind` that is `wanted`.
    fn event(&self, kind: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let found = until(|| {
            let events = self.read("events.jsonl");
            let mut events = events.lines().flat_map(serde_json::from_str::<Value>);
            events.find(|event| event["event"] == kind && wanted(event))
        });
        found.unwrap_or_else(|| panic!("no {kind} in\n{}", self.read("events.jsonl")))
    }

    /// Stops `launcher`, resumes on `workers`, and compares the end with an undisturbed run's.
    fn stop_and_resume(&self, launcher: Process, flags: &str, workers: u32) {
        signal(launcher.0.id().into(), Signal::TERM);
        assert_eq!(launcher.status(), Some(75));
        let saved = self.event("run_stopped", |_| true)["checkpoint"].as_u64().unwrap();
        let flags = format!("{WARMING_UP} {flags} --steps {}", saved + 5);
        let resumed = self.finish(&format!("{flags} --workers {workers}"));
        self.event("checkpoint_restored", |event| event["step"] == saved);
        assert_eq!(resumed["reproducible"], true);
        assert_eq!(resumed, Self::new().finish(&format!("{flags} --workers 1")));
    }
}

#[test]
fn the_defaults_reach_97_percent_on_held_out_digits() {
    let run = Run::new();
    let evaluation = &run.finish("--workers 2")["evaluation"];
    assert_eq!(evaluation["count"].as_f64(), Some(360.0));
    let accuracy = evaluation["accuracy"].as_f64().unwrap();
    assert!(accuracy >= 0.97, "{evaluation}");

    let report = run.predict("cpu,cpu");
    assert!(report.contains(&format!("{:.0} of 360 are right", accuracy * 360.0)), "{report}");
}

#[test]
fn devices_lists_the_cpu_and_measures_the_workload_on_it() {
    let cpu = &devices("--measure")["devices"][0];
    assert_eq!(cpu["device"], "cpu");
    assert!(cpu["memory"].as_u64() > Some(0) && cpu["samples_per_second"].as_f64() > Some(0.0));
}

#[test]
#[cfg(not(any(feature = "wgpu", feature = "cuda")))]
fn auto_takes_the_cpu_where_there_is_no_gpu() {
    let run = Run::new();
    run.finish("--device auto --steps 1");
    assert!(run.read("config.toml").contains("device = \"cpu\""));
}

#[test]
fn the_digest_depends_on_the_seed_and_not_on_the_workers_or_the_transport() {
    // An epoch has 23 steps, so this covers a short step and a new order.
    let summary = |flags: &str| Run::new().finish(&format!("--steps 25 {flags}"));
    let reference = summary("--workers 1");
    for transport in ["shm", "tcp"] {
        for workers in [2, 3, 5] {
            let flags =
                format!("--workers {workers} --min-workers {workers} --transport {transport}");
            assert_eq!(summary(&flags), reference, "{flags}");
        }
    }
    assert_ne!(summary("--workers 1 --seed 1")["digest"], reference["digest"]);
}

#[test]
fn a_stop_and_a_resume_on_other_workers_change_nothing() {
    let run = Run::new();
    let launcher = run.start(&format!("{WARMING_UP} --steps 100000 --workers 2"));
    run.event("step_committed", |event| event["step"] == 5);
    run.stop_and_resume(launcher, "", 3);
}

#[test]
fn a_join_and_a_kill_during_the_warm_up_change_nothing() {
    disturb("cpu", "");
}

fn disturb(device: &str, flags: &str) {
    let (run, flags) = (Run::new(), format!("--device {device} {flags}"));
    let launcher = run.start(&format!("{WARMING_UP} {flags} --steps 100000 --workers 2"));
    run.event("step_committed", |event| event["step"] == 3);
    let victim = run.event("worker_joined", |_| true);

    let joiner = Process::start(&format!("worker --device {device} --join"), run.0.path());
    let joined = run.event("worker_joined", |event| event["pid"] == joiner.0.id());
    run.event("worker_ready", |event| event["worker"] == joined["worker"]);
    run.event("step_committed", |event| event["workers"] == 3);

    signal(victim["pid"].as_u64().unwrap(), Signal::KILL);
    let left = run.event("worker_left", |event| event["worker"] == victim["worker"]);
    run.event("step_committed", |event| event["time"].as_f64() > left["time"].as_f64());
    run.stop_and_resume(launcher, &flags, 2);
}

#[test]
fn files_train_alike_however_they_were_saved_and_a_bad_one_is_refused() {
    let folder = tempdir().unwrap();
    let row = |n: usize| (0..64).map(|i| format!("{},", n * i % 17)).collect::<String>();
    let clean: String = (0..30).map(|n| format!("{}{}\n", row(n), n % 10)).collect();
    let header: String = (0..64).map(|i| format!("p{i},")).collect();
    let excel = format!("\u{feff}{header}digit\n{clean}\n").replace(',', ";").replace('\n', "\r\n");
    let flags = |name: &str, text: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        format!("--steps 2 --set train={0} --set test={0}", path.display())
    };
    let first = Run::new().finish(&flags("clean.csv", &clean));
    let second = Run::new().finish(&flags("excel.csv", &excel));
    assert_eq!(first["digest"], second["digest"]);
    assert_eq!(first["evaluation"]["count"].as_f64(), Some(30.0));
    let bad = flags("bad.csv", &format!("{clean}{}10\n", row(1)));
    assert_eq!(Run::new().start(&bad).status(), Some(2));
}
