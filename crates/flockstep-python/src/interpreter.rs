//! A supervised Python process.
//!
//! Invariants:
//! - Every request ends: in an answer, in the process's exit status, or at the compute timeout.
//! - The process leads a group of its own, so signals for the worker's group do not reach it, and
//!   dropping it ends whatever it has started. It also dies with the thread that started it.
//!   Under `--debug` it stays in the terminal's group.
//! - It is reaped only after its group has been killed, so the group's id is never another's.

use std::collections::BTreeMap;
use std::env;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use flockstep_buffer::Segment;
use flockstep_core::config::SECRET_VARIABLE;
use flockstep_core::{Buffer, Context};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::{Channel, TICK, Waiting};
use crate::data::Server;
use crate::error::BridgeError;
use crate::lending::{Lender, Term};
use crate::protocol::{Answer, Envelope, Request};

const BOOT: &str = include_str!("boot.py");
/// The package's files, by path.
const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));
/// How long a process that has closed its channel gets to exit with a status of its own.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub(crate) struct Interpreter {
    channel: Channel,
    process: Process,
    lender: Lender,
    _data: Server,
    timeout: Duration,
    /// How long it may go on working once it is dropped.
    pub(crate) grace: Duration,
    /// While this is set, it is asked to leave the micro-batch in hand.
    pub(crate) interrupt: Option<Arc<AtomicBool>>,
}

impl Interpreter {
    pub(crate) fn start(context: &Context) -> Result<Self, BridgeError> {
        let (exe, origin) = find(context);
        let (channel, theirs) = Channel::pair()?;
        let mut command = Command::new(&exe);
        // The boot script takes the channel away from standard input.
        command.args(["-u", "-c", BOOT]).stdin(OwnedFd::from(theirs));
        // Only the foreground group may read the terminal.
        if !context.python().debug {
            command.process_group(0);
        }
        for name in ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"] {
            command.env(name, context.threads().to_string());
        }
        // The order of a set of strings must be the same in every worker.
        command.env("PYTHONHASHSEED", env::var_os("PYTHONHASHSEED").unwrap_or("0".into()));
        // It needs no secret, and loggers in the user's code publish the environment.
        command.env_remove(SECRET_VARIABLE);
        let data = Server::start()?;
        data.configure(&mut command);
        let child = match command.spawn() {
            Ok(child) => child,
            Err(cause) => return Err(BridgeError::Start { exe, origin, cause }),
        };
        // The command holds the other end, which must close with the process.
        drop(command);

        let mut interpreter = Self {
            channel,
            process: Process { child, exe, status: None },
            lender: Lender::default(),
            _data: data,
            timeout: context.compute_timeout(),
            grace: Duration::ZERO,
            interrupt: None,
        };
        interpreter.send(&BTreeMap::from_iter(SOURCES.iter().copied()), None)?;
        if context.python().debug {
            interpreter.request_with(&Request::Debug, std::io::stdin().as_fd())?;
            interpreter.answer::<()>()?.done()?;
        }
        Ok(interpreter)
    }

    /// How long a request may take.
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn call<T: DeserializeOwned>(
        &mut self,
        request: &Request<'_>,
        buffer: Option<(&Buffer, Term)>,
    ) -> Result<T, BridgeError> {
        self.request(request, buffer)?;
        self.answer()?.done()
    }

    /// As [`request`](Self::request), for a buffer of which others may be reading a part.
    pub(crate) fn request_on(
        &mut self,
        request: &Request<'_>,
        segment: Option<&Arc<Segment>>,
    ) -> Result<(), BridgeError> {
        let lent = segment.map(|segment| self.lender.lend_segment(segment, Term::Lasting));
        let (buffer, file) = lent.unzip();
        self.send(&Envelope { request, buffer }, file.flatten())
    }

    /// As [`request`](Self::request), with a `file` for Python to keep.
    pub(crate) fn request_with(
        &mut self,
        request: &Request<'_>,
        file: BorrowedFd<'_>,
    ) -> Result<(), BridgeError> {
        self.send(&Envelope { request, buffer: None }, Some(file))
    }

    /// Python may read and write `buffer` until it answers.
    pub(crate) fn request(
        &mut self,
        request: &Request<'_>,
        buffer: Option<(&Buffer, Term)>,
    ) -> Result<(), BridgeError> {
        let lent = buffer.map(|(buffer, term)| self.lender.lend(buffer, term)).transpose()?;
        let (buffer, file) = lent.unzip();
        self.send(&Envelope { request, buffer }, file.flatten())
    }

    pub(crate) fn send(
        &mut self,
        message: &impl Serialize,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<(), BridgeError> {
        let body = serde_json::to_vec(message)?;
        self.supervised(self.timeout, |channel, waiting| channel.send(&body, file, waiting))
    }

    pub(crate) fn answer<T: DeserializeOwned>(&mut self) -> Result<Answer<T>, BridgeError> {
        self.answer_within(self.timeout)
    }

    pub(crate) fn answer_within<T: DeserializeOwned>(
        &mut self,
        timeout: Duration,
    ) -> Result<Answer<T>, BridgeError> {
        Ok(serde_json::from_slice(&self.supervised(timeout, Channel::receive)?)?)
    }

    fn supervised<T>(
        &mut self,
        timeout: Duration,
        transfer: impl FnOnce(&Channel, Waiting<'_>) -> Result<T, BridgeError>,
    ) -> Result<T, BridgeError> {
        let Self { channel, process, interrupt, .. } = self;
        // Ticks are counted, so that the time for which the worker was frozen is not.
        let (mut waited, mut traced) = (Duration::ZERO, false);
        let result = transfer(channel, &mut || {
            waited += TICK;
            if process.has_exited() {
                // Something that it forked still holds the channel.
                return Err(std::io::Error::from(std::io::ErrorKind::BrokenPipe).into());
            }
            if interrupt.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
                process.signal(Signal::URG);
            }
            if !traced && waited + TICK >= timeout.mul_f64(0.8) {
                traced = true;
                // It prints where each of its threads is, to the worker's log.
                process.signal(Signal::USR2);
            }
            // The device's own timeout comes first, and names the step.
            if waited > timeout + TICK { Err(BridgeError::Silent(timeout)) } else { Ok(()) }
        });
        result.map_err(|error| match error {
            BridgeError::Io(_) => match process.end(LAST_WORDS) {
                Some(status) => BridgeError::Ended { exe: process.exe.clone(), status },
                None => error,
            },
            _ => {
                process.end(Duration::ZERO);
                error
            }
        })
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        self.channel.hang_up();
        self.process.end(self.grace);
    }
}

struct Process {
    child: Child,
    exe: PathBuf,
    status: Option<ExitStatus>,
}

impl Process {
    fn has_exited(&self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.status.is_some()
            || !matches!(process::waitid(WaitId::Pid(Pid::from_child(&self.child)), peek), Ok(None))
    }

    fn signal(&self, signal: Signal) {
        process::kill_process(Pid::from_child(&self.child), signal).ok();
    }

    /// Waits up to `grace` for it to exit, and then kills its group.
    fn end(&mut self, grace: Duration) -> Option<ExitStatus> {
        if self.status.is_none() {
            let deadline = Instant::now() + grace;
            while !self.has_exited() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
            process::kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
            // It may have left its group.
            self.child.kill().ok();
            self.status = self.child.wait().ok();
        }
        self.status
    }
}

/// The interpreter to start, and why that one.
fn find(context: &Context) -> (PathBuf, &'static str) {
    let environment = env::var_os("VIRTUAL_ENV").filter(|folder| !folder.is_empty());
    match (&context.python().exe, environment) {
        (Some(exe), _) => (exe.clone(), "from --python-exe"),
        (None, Some(folder)) => (PathBuf::from(folder).join("bin/python"), "from VIRTUAL_ENV"),
        (None, None) => ("python3".into(), "the default"),
    }
}
