//! One process that the harness started.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{self, Pid, Signal};

use super::eventually;

/// The variable that holds the harness's process id.
const HARNESS: &str = "TOY_HARNESS";

/// Has the kernel kill this process if the harness that started it dies without cleaning up. The
/// launcher's children are not covered, as ending them is the launcher's job.
pub fn die_with_harness() {
    let parent = std::os::unix::process::parent_id().to_string();
    if std::env::var(HARNESS).is_ok_and(|harness| harness == parent) {
        process::set_parent_process_death_signal(Some(Signal::KILL)).expect("SIGKILL is valid");
    }
}

/// A child that leads a process group of its own. It is killed and reaped when dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    output: PathBuf,
}

/// How a process ended.
#[derive(Debug)]
pub struct Exit {
    /// Its exit status, unless a signal ended it.
    pub code: Option<i32>,
    /// What it wrote to both streams.
    pub output: String,
}

impl Process {
    pub(super) fn start(mut command: Command, output: PathBuf) -> Self {
        let file = File::create(&output).unwrap();
        command.env(HARNESS, std::process::id().to_string()).process_group(0);
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { child: command.spawn().expect("the toy binary is built"), output }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Signals this process alone.
    pub fn signal(&self, signal: Signal) {
        process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Signals its whole group, as a terminal or a batch system does.
    pub fn signal_group(&self, signal: Signal) {
        process::kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    /// What it has written so far.
    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    /// Waits until it has written `words`.
    #[track_caller]
    pub fn says(&self, words: &str) {
        let said = || self.output().contains(words).then_some(());
        eventually(&format!("process {} to say {words:?}", self.pid()), said);
    }

    /// How it ended, if it has: by its exit status, or as a shell numbers a signal.
    pub fn status(&mut self) -> Option<i32> {
        let status = self.child.try_wait().unwrap()?;
        status.code().or(status.signal().map(|signal| 128 + signal))
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(mut self) -> Exit {
        let what = format!("process {} to exit", self.pid());
        let status = eventually(&what, || self.child.try_wait().unwrap());
        Exit { code: status.code(), output: self.output() }
    }

    /// Waits for its end with status `code`, and returns what it wrote.
    #[track_caller]
    pub fn exits(self, code: i32) -> String {
        let exit = self.wait();
        assert_eq!(exit.code, Some(code), "the process wrote:\n{}", exit.output);
        exit.output
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Whether `pid` is alive and works in `home`, as all of a cluster's processes do and no others.
fn works_in(pid: u32, home: &Path) -> bool {
    fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(home))
}

pub(super) fn all_in(home: &Path) -> Vec<u32> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names
        .filter_map(|name| name.to_str()?.parse().ok())
        .filter(|&pid| works_in(pid, home))
        .collect()
}

/// Signals `pid` if it works in `home`, and says whether it did.
pub(super) fn signal_in(home: &Path, pid: u32, signal: Signal) -> bool {
    let target = Pid::from_raw(pid as i32).filter(|_| works_in(pid, home));
    target.is_some_and(|target| process::kill_process(target, signal).is_ok())
}
