//! The scheduler's process, as its launcher sees it.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use flockstep_core::Config;
use flockstep_run::run_dir::{HOLDER_VARIABLE, Holder};
use flockstep_run::{Notice, settings};
use rustix::process::Signal;
use tokio::time::{Interval, MissedTickBehavior};

use super::process::{self, Process};
use super::uplink::Downlink;
use crate::site::{JOB, Site};

/// The variable in which a launched scheduler, or the worker of a rank, gets the run's settings.
pub const SETTINGS_VARIABLE: &str = "FLOCKSTEP_LAUNCHED_WITH";
/// The hidden flag that tells it how many workers are coming.
pub const EXPECTED_WORKERS: &str = "expected-workers";
/// The least time that a process gets to start, however short the heartbeat timeout is.
const START_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct SchedulerProcess {
    process: Process,
    downlink: Downlink,
    /// Silence is counted in ticks, so that time in which the launcher was frozen does not count.
    ticks: Interval,
    silence: Duration,
    timeout: Duration,
    /// Whether it has been heard. Before that, SIGTERM would kill it.
    started: bool,
    drain: bool,
}

impl SchedulerProcess {
    /// Starts a scheduler at `site`, whose socket it gets as its standard input.
    pub(super) fn spawn(config: &Config, site: &Site, expected_workers: u32) -> io::Result<Self> {
        let listener = std::os::fd::OwnedFd::from(site.listener.try_clone()?);
        let command = process::command("scheduler", &site.access);
        let mut process = Process::spawn(&config.run_dir, "scheduler", command, |command| {
            command.arg(format!("--advertise={}", site.address));
            command.args(site.watch.flags());
            command.args(site.job.iter().map(|job| format!("--{JOB}={job}")));
            command.arg(format!("--{EXPECTED_WORKERS}={expected_workers}"));
            command.env(SETTINGS_VARIABLE, settings::to_toml(config));
            command.env(HOLDER_VARIABLE, Holder::this().id.to_string());
            command.stdin(listener).stdout(Stdio::piped())
        })?;
        let downlink = Downlink::new(process.take_stdout().ok_or(io::ErrorKind::BrokenPipe)?)?;
        let mut ticks = tokio::time::interval(config.heartbeat_interval());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (silence, timeout) = (Duration::ZERO, config.heartbeat_timeout);
        Ok(Self { process, downlink, ticks, silence, timeout, started: false, drain: false })
    }

    /// The next notice, or why there will be none: the process is dead then. It is safe to cancel.
    pub(super) async fn next(&mut self) -> Result<Notice, String> {
        loop {
            tokio::select! {
                biased;
                notice = self.downlink.next() => {
                    let notice = notice.ok_or_else(|| self.process.kill())?;
                    self.silence = Duration::ZERO;
                    if !std::mem::replace(&mut self.started, true) && self.drain {
                        self.drain();
                    }
                    return Ok(notice);
                }
                _ = self.ticks.tick() => self.silence += self.ticks.period(),
            }
            let limit = if self.started { self.timeout } else { self.timeout.max(START_TIMEOUT) };
            if self.silence > limit {
                self.process.kill();
                let limit = humantime::format_duration(limit);
                return Err(format!("it was silent for {limit} (--heartbeat-timeout)"));
            }
        }
    }

    /// Asks it to save and stop, as soon as it can hear that.
    pub(super) fn drain(&mut self) {
        self.drain = true;
        if self.started {
            self.process.signal(Signal::TERM);
        }
    }

    /// Kills it. [`next`](Self::next) still gives the notices that it had sent.
    pub(super) fn kill(&mut self) {
        self.process.kill();
    }
}
