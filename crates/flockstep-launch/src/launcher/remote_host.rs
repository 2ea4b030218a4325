//! The worker process of a rank, which is replaced while its run goes on.
//!
//! mpirun and torchrun end a whole job when one of its processes dies, so a worker's death must not
//! be that of its rank. Its output goes where this process's does, for the job's launcher to collect.

use std::net::IpAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use flockstep_core::Config;
use flockstep_core::config::Placement;
use flockstep_rpc::{Overview, Question, Remote, Target};
use flockstep_run::etcd::{Etcd, Finder};
use flockstep_run::{Cause, Error, ErrorKind, os, settings};
use rustix::process::{Pid, Signal};

use super::{SETTINGS_VARIABLE, process};
use crate::restarts::{FIRST_PAUSE, LONGEST_PAUSE, RestartBudget};
use crate::signals::Signals;
use crate::site::{Access, JOB};

/// The hidden flag by which a rank's worker chooses its device.
pub const LOCAL_RANK: &str = "local-rank";
/// How often a rank whose worker has left asks whether the run goes on.
const LINGER: Duration = Duration::from_millis(250);

/// Where the worker finds its scheduler.
#[derive(Debug, Clone)]
pub enum Join {
    /// In the run directory, or else at this address of rank 0.
    Job(Option<String>),
    Etcd(Etcd),
}

#[derive(Debug, Clone)]
pub struct RemoteHost {
    /// Its run directory is an absolute path.
    pub config: Config,
    pub access: Access,
    pub advertise: Option<IpAddr>,
    pub join: Join,
    /// The job whose scheduler alone its worker joins.
    pub job: String,
    /// Its number among the job's processes on this host.
    pub local_rank: u32,
    /// Whether the job's launcher would kill the other ranks if this one stopped first.
    pub lingers: bool,
}

impl RemoteHost {
    /// Returns when the worker has ended for good. It must run on a thread that lasts that long.
    pub async fn keep(self) -> Result<(), Error> {
        let mut signals = Signals::install()?;
        let (scheduler, mut budget, mut reached) =
            (self.scheduler(), RestartBudget::new(&self.config), 0);
        loop {
            let began = Instant::now();
            let status = self.work(&mut signals).await?;
            if status.success() {
                return Ok(());
            } else if process::was_refused(status) {
                return Err(Cause::Refused("this rank's worker was refused".into()).into());
            } else if process::was_stopped(status) {
                return self.linger(&scheduler, &mut signals).await;
            }
            let failed =
                |why| Cause::Failed(format!("this rank's worker ended with {status}, {why}"));
            // It sees no events, so a worker proves itself by lasting. There is always a pause, in
            // which a run that ends with its worker can do so.
            let pause = budget.pause(began.elapsed() > LONGEST_PAUSE).max(FIRST_PAUSE);
            let ask = async {
                tokio::time::sleep(pause).await;
                self.live_step(&scheduler).await
            };
            let step = tokio::select! {
                step = ask => step,
                _ = signals.next() => return Err(Cause::Left.into()),
            };
            let step = step.ok_or_else(|| failed("and its run does not go on".into()))?;
            if step > reached {
                reached = step;
                budget.refill();
            }
            budget.spend().map_err(|spent| failed(format!("with {spent}")))?;
            tracing::warn!("{}", failed("and is replaced".into()));
        }
    }

    /// The worker has left. If this process must not end first, it stays for as long as the run
    /// goes on. Where the run trained on without it, its leaving is then no reason to resume the job.
    async fn linger(&self, scheduler: &Remote, signals: &mut Signals) -> Result<(), Error> {
        let outlast = async {
            let (mut first, mut went_on) = (None, false);
            while self.lingers
                && let Some(step) = self.live_step(scheduler).await
            {
                // A run that is stopping too may yet commit the step in flight.
                if step > *first.get_or_insert(step) + 1 && !std::mem::replace(&mut went_on, true) {
                    tracing::warn!(
                        "the run goes on, so this rank stays without a worker until it ends"
                    );
                }
                tokio::time::sleep(LINGER).await;
            }
            went_on
        };
        tokio::select! {
            went_on = outlast => went_on.then_some(()).ok_or(Cause::Left.into()),
            () = signals.abort() => Err(Cause::Left.into()),
        }
    }

    /// Runs one worker to its end. Once that is asked for, any end but a finish counts as a stop.
    async fn work(&self, signals: &mut Signals) -> Result<ExitStatus, Error> {
        let mut command = process::command("worker", &self.access);
        command.env(SETTINGS_VARIABLE, settings::to_toml(&self.config));
        command.args(self.advertise.map(|ip| format!("--advertise={ip}")));
        let chooses = self.config.device == Placement::Unset;
        command.args(chooses.then(|| format!("--{LOCAL_RANK}={}", self.local_rank)));
        let job = format!("--{JOB}={}", self.job);
        command.args(match &self.join {
            Join::Job(first) => vec![format!("--join={}", first.as_deref().unwrap_or("")), job],
            Join::Etcd(etcd) => {
                vec![format!("--etcd={}", etcd.urls()), format!("--etcd-key={}", etcd.name()), job]
            }
        });
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut child = child.map_err(os("start the worker"))?;
        tokio::select! {
            // A signal to the whole job may have reached the worker first.
            biased;
            _ = signals.next() => {}
            status = child.wait() => return status.map_err(os("wait for the worker")),
        }
        if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            rustix::process::kill_process(pid, Signal::TERM).ok();
        }
        let stopped = ExitStatus::from_raw(i32::from(ErrorKind::Stopped.exit_status()) << 8);
        Ok(tokio::select! {
            status = child.wait() => status.ok().filter(ExitStatus::success).unwrap_or(stopped),
            () = tokio::time::sleep(self.config.drain_timeout + super::EXIT_TIMEOUT) => stopped,
            () = signals.abort() => stopped,
        })
    }

    /// Whichever scheduler the run has.
    fn scheduler(&self) -> Remote {
        let target = match &self.join {
            Join::Job(first) => Target::Job {
                job: self.job.clone(),
                dir: self.config.run_dir.clone(),
                first: first.clone(),
            },
            Join::Etcd(etcd) => Target::Etcd(Finder::start(etcd.clone())),
        };
        let (security, timeout) = (self.access.security.clone(), self.config.heartbeat_timeout);
        Remote { target, security, run: None, timeout }
    }

    /// The run's step, if it goes on.
    async fn live_step(&self, scheduler: &Remote) -> Option<u64> {
        // A scheduler that is being replaced fails the call in hand, and takes the next.
        let (began, mut tries) = (Instant::now(), 2);
        while tries > 0 {
            if let Ok(Overview { run, .. }) = scheduler.ask(&Question::Status).await {
                return run.filter(|run| run.state != "ended").map(|run| run.step);
            }
            // A dead leader has no successor until its lease ends, so that wait costs no try.
            if scheduler.target.awaits_successor() && began.elapsed() < self.config.join_timeout {
                tokio::time::sleep(LINGER).await;
            } else {
                tries -= 1;
            }
        }
        None
    }
}
