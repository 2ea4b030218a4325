//! One run directory, and the processes that work on it.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use flockstep::{Event, Summary};
use tempfile::TempDir;

use super::{Director, Journal, Process, Signal, eventually, process};

/// A temporary folder with a run directory `run` in it. Arguments are given as one string, and
/// split at spaces.
pub struct Cluster {
    /// The run's events.
    pub journal: Journal,
    /// The calls of its workers.
    pub director: Director,
    /// The variables that each process gets from now on. It inherits none of Flockstep, AWS,
    /// etcd or Slurm.
    pub variables: Vec<(&'static str, String)>,
    /// The settings that every `run` and `scheduler` gets.
    pub(super) settings: String,
    toy: PathBuf,
    /// The command that starts the next process.
    wrapper: Vec<OsString>,
    directed: bool,
    started: usize,
    /// The folder's real path, which is how `/proc` spells it.
    home: PathBuf,
    _folder: TempDir,
}

impl Cluster {
    /// A cluster of the binary `toy`, with nothing started. `settings` must hold all that affects
    /// the result, because the reference is made from them.
    pub fn new(toy: impl Into<PathBuf>, settings: &str) -> Self {
        let folder = TempDir::with_prefix("flockstep-").unwrap();
        let home = folder.path().canonicalize().unwrap();
        Self {
            journal: Journal::new(home.join("run/events.jsonl")),
            director: Director::listen(home.join("director")),
            variables: Vec::new(),
            settings: settings.into(),
            toy: toy.into(),
            wrapper: Vec::new(),
            directed: true,
            started: 0,
            home,
            _folder: folder,
        }
    }

    /// Keeps the workers from calling the director, which costs them time.
    #[must_use]
    pub fn undirected(mut self) -> Self {
        self.directed = false;
        self
    }

    /// The folder that the processes work in.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// A file in the run directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.join("run").join(name)
    }

    /// Has the next process start as the last arguments of `command`, such as `mpirun -n 2`.
    pub fn through(&mut self, command: impl IntoIterator<Item = impl Into<OsString>>) -> &mut Self {
        self.wrapper.extend(command.into_iter().map(Into::into));
        self
    }

    /// Starts the toy with `arguments` and nothing else.
    pub fn start(&mut self, arguments: &str) -> Process {
        let toy = self.toy.clone();
        self.through([toy]).program(arguments)
    }

    /// Starts any program in the cluster's folder. `words` follow those given to
    /// [`through`](Self::through).
    pub fn program(&mut self, words: &str) -> Process {
        let words = std::mem::take(&mut self.through(words.split_whitespace()).wrapper);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&self.home);
        for (name, _) in std::env::vars_os() {
            let has = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
            if ["AWS_", "ETCDCTL_", "FLOCKSTEP_", "SBATCH_", "SLURM_"].into_iter().any(has) {
                command.env_remove(name);
            }
        }
        // Nothing may look for this host's own credentials.
        command
            .envs(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"].map(|it| (it, "/dev/null")));
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        command.envs(self.variables.clone());
        self.started += 1;
        Process::start(command, self.home.join(format!("output-{}.log", self.started)))
    }

    /// Starts `run` with the cluster's settings and `more`.
    pub fn run(&mut self, more: &str) -> Process {
        self.lead("run", more)
    }

    /// Starts a scheduler on `address`, and waits until it listens.
    #[track_caller]
    pub fn scheduler(&mut self, address: &str, more: &str) -> Process {
        let scheduler = self.lead(&format!("scheduler --listen {address}"), more);
        eventually("the scheduler", || {
            (self.journal.scheduler().1 == scheduler.pid()).then_some(())
        });
        scheduler
    }

    /// Starts a worker that joins the latest scheduler.
    #[track_caller]
    pub fn worker(&mut self, more: &str) -> Process {
        let (address, _) = self.journal.scheduler();
        self.start(&format!("worker --join {address} {more}"))
    }

    /// Starts `command` with the run directory, the cluster's settings and `more`.
    pub fn lead(&mut self, command: &str, more: &str) -> Process {
        // A director counts micro-batches, which an audit would repeat.
        let director = if self.directed { "--set director=director --audits false" } else { "" };
        self.start(&format!("{command} --run-dir run {director} {} {more}", self.settings))
    }

    /// Runs to the end, and returns `summary.json`.
    #[track_caller]
    pub fn finish(&mut self, more: &str) -> Summary {
        self.run(more).exits(0);
        self.summary()
    }

    /// The run's `summary.json`.
    #[track_caller]
    pub fn summary(&self) -> Summary {
        serde_json::from_slice(&fs::read(self.path("summary.json")).unwrap()).unwrap()
    }

    /// The live processes of this cluster, whoever started them.
    pub fn pids(&self) -> Vec<u32> {
        process::all_in(&self.home)
    }

    /// Signals one of this cluster's processes, which must be alive.
    #[track_caller]
    pub fn signal(&self, pid: u32, signal: Signal) {
        assert!(self.try_signal(pid, signal), "process {pid} is gone");
    }

    /// Signals one of this cluster's processes, and says whether it was alive.
    pub fn try_signal(&self, pid: u32, signal: Signal) -> bool {
        process::signal_in(&self.home, pid, signal)
    }

    /// Kills all of this cluster's processes as a power cut would: none sees another die.
    pub fn kill_all(&self) {
        // A launcher may start a process before it is stopped, so look again until none is left.
        eventually("the cluster's processes to die", || {
            let pids = self.pids();
            for signal in [Signal::STOP, Signal::KILL] {
                pids.iter().for_each(|&pid| _ = self.try_signal(pid, signal));
            }
            pids.is_empty().then_some(())
        });
    }

    fn print_evidence(&mut self) {
        let events = self.journal.events();
        let is_commit = |event: &Event| matches!(event, Event::StepCommitted { .. });
        let lines = events.chunk_by(|(_, a), (_, b)| is_commit(a) && is_commit(b));
        let lines: Vec<_> = lines.filter_map(<[_]>::last).collect();
        eprintln!("--- the last events, with one commit for each row of them");
        for (time, event) in &lines[lines.len().saturating_sub(60)..] {
            eprintln!("{:8.3} {event:?}", time - events[0].0);
        }
        let folders = [self.home.clone(), self.path("logs")];
        for file in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
            let text = fs::read_to_string(file.path()).unwrap_or_default();
            let lines: Vec<_> = text.lines().collect();
            if !lines.is_empty() {
                let tail = lines[lines.len().saturating_sub(12)..].join("\n");
                eprintln!("--- {}\n{tail}", file.file_name().display());
            }
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.kill_all();
        if std::thread::panicking() {
            self.print_evidence();
        }
    }
}
