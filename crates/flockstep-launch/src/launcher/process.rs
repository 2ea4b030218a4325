//! One child process: this same program, with its output in a log.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use flockstep_run::ErrorKind;
use flockstep_run::run_dir::LOGS;
use rustix::process::{Pid, Signal};

use crate::log_format::{self, last_error};
use crate::restarts::Exit;
use crate::site::Access;

/// The hidden flag that gives a child its launcher's process id.
pub const LAUNCHED_BY: &str = "launched-by";
/// How much of a log's end is searched for the cause of a failure.
const TAIL_BYTES: u64 = 16 << 10;
const TAIL_LINES: usize = 10;

/// A child. Dropping it kills and reaps it.
#[derive(Debug)]
pub(super) struct Process {
    child: Child,
    log: PathBuf,
    /// Where this process's part of the log starts.
    log_start: u64,
}

impl Process {
    /// Runs `command`, with its output added to the log called `name`.
    pub(super) fn spawn(
        run_dir: &Path,
        name: &str,
        mut command: Command,
        prepare: impl FnOnce(&mut Command) -> &mut Command,
    ) -> io::Result<Self> {
        let log = run_dir.join(LOGS).join(format!("{name}.log"));
        let output = fs::create_dir_all(run_dir.join(LOGS))
            .and_then(|()| File::options().append(true).create(true).open(&log))
            .map_err(|error| io::Error::other(format!("{}: {error}", log.display())))?;
        let log_start = output.metadata()?.len();
        command.stdout(output.try_clone()?).stderr(output);
        Ok(Self { child: prepare(&mut command).spawn()?, log, log_start })
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn take_stdout(&mut self) -> Option<ChildStdout> {
        self.child.stdout.take()
    }

    /// Sends `signal`, unless the process was reaped and its id may be another's.
    pub(super) fn signal(&mut self, signal: Signal) {
        if let Ok(None) = self.child.try_wait() {
            rustix::process::kill_process(Pid::from_child(&self.child), signal).ok();
        }
    }

    /// How it ended, if it has.
    pub(super) fn exit(&mut self) -> Option<Exit> {
        let status = self.child.try_wait().ok()??;
        Some(match status.signal() {
            _ if was_stopped(status) => Exit::Drained,
            Some(_) => Exit::Killed(self.cause(status)),
            None if was_refused(status) => Exit::Refused(self.cause(status)),
            None => Exit::Failed(self.cause(status)),
        })
    }

    /// Ends it if it has not ended, and says how it did.
    pub(super) fn kill(&mut self) -> String {
        self.signal(Signal::KILL);
        self.child.wait().map_or_else(|error| error.to_string(), |status| self.cause(status))
    }

    /// The process's own last error, or else its status and the end of its log.
    fn cause(&self, status: ExitStatus) -> String {
        let tail = format!("\n{}", self.tail().unwrap_or_default());
        let log = self.log.display();
        if let (Some(error), Some(1..=2)) = (last_error(&tail), status.code()) {
            return format!("{} (see {log})", error.trim_end());
        }
        let lines: Vec<_> = tail.lines().filter(|line| !line.trim().is_empty()).collect();
        match lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n    ") {
            end if end.is_empty() => format!("it ended with {status}"),
            end => format!("it ended with {status}, and {log} ends:\n    {end}"),
        }
    }

    fn tail(&self) -> io::Result<String> {
        let mut log = File::open(&self.log)?;
        let start = log.metadata()?.len().saturating_sub(TAIL_BYTES).max(self.log_start);
        log.seek(SeekFrom::Start(start))?;
        let mut bytes = Vec::new();
        log.take(TAIL_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        drop(self.child.wait());
    }
}

/// This program's `subcommand`, as a child that dies with this process and has its `access`.
pub(super) fn command(subcommand: &str, access: &Access) -> Command {
    // This link still leads to the running program after a rebuild has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(std::env::args_os().next().unwrap_or_default()).stdin(Stdio::null());
    command.arg(subcommand).arg(format!("--{LAUNCHED_BY}={}", std::process::id()));
    command.env_remove(super::SETTINGS_VARIABLE);
    access.hand_down(&mut command);
    log_format::hand_down(&mut command);
    command
}

/// Whether a child ended because of its settings.
pub(super) fn was_refused(status: ExitStatus) -> bool {
    status.code() == Some(ErrorKind::Usage.exit_status().into())
}

/// Whether a child ended because it was asked to. Before it has a handler, it dies of the signal.
pub(super) fn was_stopped(status: ExitStatus) -> bool {
    let asked =
        [Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1].map(|signal| Some(signal.as_raw()));
    status.code() == Some(ErrorKind::Stopped.exit_status().into())
        || asked.contains(&status.signal())
}

/// Makes this process die with its `launcher`, however that ends.
pub fn die_with(launcher: i32) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // The launcher may have died before that took effect.
    if rustix::process::getppid() != Pid::from_raw(launcher) {
        return Err(io::Error::other("it has ended"));
    }
    // `ps` and `top` would call the process `exe`, after the link that it was started from.
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = program.file_name().unwrap_or_default().as_encoded_bytes();
    Ok(rustix::thread::set_name(&std::ffi::CString::new(name)?)?)
}
