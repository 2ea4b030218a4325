//! SIGTERM, SIGINT, SIGHUP and SIGUSR1, as requests to stop. The last is what Slurm is usually told
//! to send ahead of a job's time limit.

use flockstep_run::{Error, os};
use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Request {
    /// Save and stop. It may come often: a launcher passes on what the whole group may have got.
    Drain,
    /// A second SIGINT: stop now.
    Abort,
}

#[derive(Debug)]
pub struct Signals {
    terminate: Signal,
    warning: Signal,
    interrupt: Signal,
    /// Under `nohup` it stays ignored.
    hangup: Option<Signal>,
    interrupted: bool,
}

impl Signals {
    pub fn install() -> Result<Self, Error> {
        let install = |kind| signal(kind).map_err(os("handle signals"));
        let terminate = install(SignalKind::terminate())?;
        let warning = install(SignalKind::user_defined1())?;
        Ok(Self {
            terminate,
            warning,
            hangup: (!ignores_hangups()).then(|| install(SignalKind::hangup())).transpose()?,
            interrupt: install(SignalKind::interrupt())?,
            interrupted: false,
        })
    }

    /// The next request. It is safe to cancel.
    pub async fn next(&mut self) -> Request {
        tokio::select! {
            _ = self.terminate.recv() => Request::Drain,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Request::Drain,
            _ = self.warning.recv() => Request::Drain,
            _ = self.interrupt.recv() => match std::mem::replace(&mut self.interrupted, true) {
                false => Request::Drain,
                true => Request::Abort,
            },
        }
    }

    /// Returns at an abort, and passes over other requests.
    pub async fn abort(&mut self) {
        while self.next().await != Request::Abort {}
    }

    /// Two futures: one that is ready at the first request, and one at an abort. The second must be
    /// polled for the first to be.
    pub fn split(mut self) -> (impl Future<Output = ()>, impl Future<Output = ()>) {
        let (ask, asked) = tokio::sync::oneshot::channel();
        let abort = async move {
            let first = self.next().await;
            ask.send(()).ok();
            if first != Request::Abort {
                self.abort().await;
            }
        };
        (async { asked.await.unwrap_or_default() }, abort)
    }
}

fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (SignalKind::hangup().as_raw_value() - 1) & 1 == 1)
}
