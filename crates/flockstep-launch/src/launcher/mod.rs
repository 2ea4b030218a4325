//! A local cluster: the scheduler and each worker are children of this process.
//!
//! Invariants:
//! - The launcher holds the run's lock and the listening socket for the whole run. A new scheduler
//!   therefore has the old one's address, and workers that reconnect early wait in the backlog.
//! - A scheduler is reaped before the next is started, so only one writes the run directory.
//! - No child outlives the launcher. Linux ties that to the *thread* that spawned the child, so
//!   [`launch`] must run on a thread that lasts as long as the run.
//! - However the run ends, the journal gets a last event, unless the launcher is killed. It gets
//!   none from a launcher that hands the run over, or whose directory another host has taken.

mod growth;
mod process;
mod remote_host;
mod scheduler;
mod uplink;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::time::{Duration, Instant};

use flockstep_buffer::{free_memory, peak_memory};
use flockstep_core::{Config, Event, Port, Summary, WorkerId};
use flockstep_rpc::{self as rpc, Question, Remote, Target};
use flockstep_run::run_dir::{Fence, Guard, Journal};
use flockstep_run::{Cause, Error, Notice, newest_checkpoint, os, outcome, step_of};
pub use growth::Growth;
use growth::Room;
use process::Process;
pub use process::{LAUNCHED_BY, die_with};
pub use remote_host::{Join, LOCAL_RANK, RemoteHost};
use rustix::process::Signal;
use scheduler::SchedulerProcess;
pub use scheduler::{EXPECTED_WORKERS, SETTINGS_VARIABLE};
use tokio::signal::unix::{SignalKind, signal};
pub use uplink::Uplink;

use crate::restarts::{Action, Exit, Restarts, until};
use crate::signals::{Request, Signals};
use crate::site::Site;

/// The hidden flag that gives a worker its id.
pub const WORKER_ID: &str = "id";
/// How long dismissed workers get to exit by themselves. A frozen one is then killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs a local cluster to its end, in a run directory that the caller has locked. It expects
/// some workers from `elsewhere`, and starts more of its own if `growth` finds them of use.
pub async fn launch(
    config: Config,
    site: Site,
    elsewhere: u32,
    growth: Option<Growth>,
    signals: Signals,
    notices: Port<Notice>,
) -> Result<Summary, Error> {
    let crew = Crew { own: config.workers, elsewhere, growth, hands_over: false };
    launch_with(config, site, crew, signals, notices).await
}

/// The workers of a launcher's run.
#[derive(Debug)]
pub struct Crew {
    /// How many it starts itself.
    pub own: u32,
    pub elsewhere: u32,
    pub growth: Option<Growth>,
    /// Whether a signal is meant for this host alone. The launcher then saves the run, and leaves
    /// it to the workers elsewhere, if any stay.
    pub hands_over: bool,
}

/// [`launch`], for any `crew`.
pub async fn launch_with(
    config: Config,
    site: Site,
    Crew { own, elsewhere, growth, hands_over }: Crew,
    signals: Signals,
    notices: Port<Notice>,
) -> Result<Summary, Error> {
    let exits = signal(SignalKind::child()).map_err(os("watch child processes"))?;
    let scheduler = SchedulerProcess::spawn(&config, &site, own + elsewhere)
        .map_err(os("start the scheduler"))?;
    let mut launcher = Launcher {
        restarts: Restarts::of(&config, own),
        guard: Guard::new(&config.run_dir),
        step: newest_checkpoint(&config)?.unwrap_or(0),
        config,
        site,
        scheduler,
        workers: BTreeMap::new(),
        members: BTreeSet::new(),
        elsewhere,
        growth,
        exits,
        signals,
        notices,
        drain_by: None,
        hands_over,
        parting_save: None,
    };
    let result = match launcher.supervise().await {
        End::Announced(result) => {
            launcher.see_off().await;
            result
        }
        End::HandedOver => return Err(Cause::HandedOver.into()),
        End::Stopped => launcher.cut_short(None).await,
        End::Failed(error) => launcher.cut_short(Some(error)).await,
    };
    // The scheduler's process has the dashboard's port for as long as it lives.
    launcher.scheduler.kill();
    if launcher.guard.check().is_ok() {
        crate::watcher::show_end(&launcher.site, &launcher.config.run_dir).await;
    }
    result
}

/// How a run comes to its end.
enum End {
    /// By the scheduler's last event.
    Announced(Result<Summary, Error>),
    /// By the launcher, which does not wait for a drain any longer.
    Stopped,
    /// By the launcher, which has given up.
    Failed(Error),
    /// It goes on under another scheduler.
    HandedOver,
}

struct Launcher {
    config: Config,
    site: Site,
    scheduler: SchedulerProcess,
    workers: BTreeMap<WorkerId, Process>,
    /// The workers that the scheduler will dismiss at the end.
    members: BTreeSet<WorkerId>,
    restarts: Restarts,
    /// The workers that others start.
    elsewhere: u32,
    /// Until it has decided.
    growth: Option<Growth>,
    exits: tokio::signal::unix::Signal,
    signals: Signals,
    notices: Port<Notice>,
    step: u64,
    drain_by: Option<Instant>,
    guard: Guard,
    hands_over: bool,
    /// The save before it hands over, which gives whether it worked.
    parting_save: Option<Pin<Box<dyn Future<Output = bool>>>>,
}

impl Launcher {
    async fn supervise(&mut self) -> End {
        loop {
            while let Some(action) = self.restarts.poll(Instant::now()) {
                match action {
                    Action::Start(id) => self.start_worker(id),
                    Action::Warn(warning) => self.notices.send(Notice::Warning(warning)),
                    Action::Drain => self.drain(),
                    Action::Fail(cause) => return End::Failed(cause.into()),
                }
            }
            if self.parting_save.is_some() && !self.restarts.has_outsiders() {
                self.drain();
            }
            tokio::select! {
                // Notices come before exits, so that a dismissed worker is not taken for dead.
                biased;
                request = self.signals.next() => match request {
                    Request::Drain if self.hands_over && self.drain_by.is_none() => self.part(),
                    Request::Drain => self.drain(),
                    Request::Abort => return End::Stopped,
                },
                () = until(self.drain_by) => {
                    self.notices.send(Notice::overdue(self.config.drain_timeout));
                    return End::Stopped;
                }
                notice = self.scheduler.next() => match notice.map(|notice| self.hear(notice)) {
                    Ok(Some(result)) => return End::Announced(result),
                    Ok(None) => {}
                    Err(_) if self.drain_by.is_some() && self.workers.is_empty() => return End::Stopped,
                    Err(cause) => if let Err(error) = self.restart_scheduler(&cause) {
                        return End::Failed(error);
                    },
                },
                Some(saved) = async { Some(self.parting_save.as_mut()?.await) } => match saved {
                    true => return End::HandedOver,
                    false => self.drain(),
                },
                _ = self.exits.recv() => self.reap(),
                () = until(self.restarts.deadline()) => {}
            }
        }
    }

    /// Takes note of `notice`, shows it, and gives the run's result if it is the last.
    fn hear(&mut self, notice: Notice) -> Option<Result<Summary, Error>> {
        let mut result = None;
        if notice == Notice::Draining {
            self.drain();
        }
        if let Notice::Event(event) = &notice {
            match event {
                Event::SchedulerStarted { .. } => self.members.clear(),
                Event::WorkerJoined { worker, .. } => drop(self.members.insert(*worker)),
                Event::WorkerLeft { worker, .. } => drop(self.members.remove(worker)),
                _ => self.step = step_of(event).unwrap_or(self.step),
            }
            self.restarts.observe(event);
            self.grow(event);
            result = outcome(event);
        }
        self.notices.send(notice);
        result
    }

    fn grow(&mut self, event: &Event) {
        let room = || Room {
            cores: std::thread::available_parallelism().map_or(1, usize::from) as u32,
            free_bytes: free_memory().unwrap_or(0),
            worker_bytes: self.workers.values().filter_map(|it| peak_memory(it.id())).sum(),
        };
        let decided = self.growth.as_mut().and_then(|it| it.observe(event, Instant::now(), room));
        let Some(workers) = decided else { return };
        self.growth = None;
        if workers > 1 {
            self.restarts.grow(&self.config, workers);
            let note = format!("growing to {workers} workers; --workers sets their number");
            self.notices.send(Notice::Note(note));
        }
    }

    fn start_worker(&mut self, id: WorkerId) {
        let name = format!("worker-{}", id.0);
        let timeout = humantime::format_duration(self.config.join_timeout);
        let device = self.config.device.of_worker(self.restarts.seat(id));
        let Site { bound, advertised, access, .. } = &self.site;
        let (command, address) = (process::command("worker", access), rpc::reachable(*bound));
        let spawned = Process::spawn(&self.config.run_dir, &name, command, |command| {
            command.args(advertised.map(|advertised| format!("--advertise={}", advertised.ip)));
            command.arg(format!("--{WORKER_ID}={}", id.0));
            command.arg(format!("--device={device}"));
            command.args([format!("--join={address}"), format!("--join-timeout={timeout}")])
        });
        match spawned {
            Ok(process) => drop(self.workers.insert(id, process)),
            Err(error) => {
                let exit = Exit::Failed(format!("its process cannot be started: {error}"));
                self.restarts.worker_exited(id, exit, Instant::now());
            }
        }
    }

    fn reap(&mut self) {
        self.workers.retain(|&id, process| match process.exit() {
            Some(exit) => {
                self.restarts.worker_exited(id, exit, Instant::now());
                false
            }
            None => true,
        });
    }

    fn restart_scheduler(&mut self, cause: &str) -> Result<(), Error> {
        self.guard.check()?;
        self.restarts.scheduler_exited(cause)?;
        let expected = self.restarts.expected_workers() + self.elsewhere;
        self.scheduler = SchedulerProcess::spawn(&self.config, &self.site, expected)
            .map_err(os("restart the scheduler"))?;
        if self.drain_by.is_some() {
            self.scheduler.drain();
        }
        Ok(())
    }

    /// Begins to hand the run over. It is saved first, as the other hosts may be next to go.
    fn part(&mut self) {
        let target = Target::Address(rpc::reachable(self.site.bound).to_string());
        let (security, timeout) = (self.site.access.security.clone(), self.config.drain_timeout);
        let scheduler = Remote { target, security, run: None, timeout };
        self.parting_save.get_or_insert(Box::pin(async move {
            matches!(scheduler.ask(&Question::Save).await, Ok(Ok::<u64, String>(_)))
        }));
    }

    fn drain(&mut self) {
        self.parting_save = None;
        if self.drain_by.is_none() {
            self.drain_by = Some(Instant::now() + self.config.drain_timeout);
            self.restarts.end();
            self.scheduler.drain();
        }
    }

    /// Gives the members of a run that has ended time to exit, and the scheduler to dismiss them.
    async fn see_off(&mut self) {
        self.workers.retain(|id, _| self.members.contains(id));
        let exited = async {
            while self.scheduler.next().await.is_ok() {}
            loop {
                self.workers.retain(|_, process| process.exit().is_none());
                if self.workers.is_empty() || self.exits.recv().await.is_none() {
                    break;
                }
            }
        };
        drop(tokio::time::timeout(EXIT_TIMEOUT, exited).await);
    }

    /// Kills the run and records its end, unless the scheduler had just done so.
    async fn cut_short(&mut self, failure: Option<Error>) -> Result<Summary, Error> {
        self.workers.values_mut().for_each(|process| process.signal(Signal::KILL));
        self.scheduler.kill();
        self.workers.clear();
        while let Ok(notice) = self.scheduler.next().await {
            if let Some(result) = self.hear(notice) {
                return result;
            }
        }
        self.guard.check()?;
        let (error, event) = match failure {
            None => {
                let (step, checkpoint) = (self.step, newest_checkpoint(&self.config)?);
                (Cause::Stopped { step, checkpoint }.into(), Event::RunStopped { step, checkpoint })
            }
            Some(error) => {
                let cause = error.to_string();
                (error, Event::RunFailed { cause })
            }
        };
        if let Err(lost) = Journal::open(&self.config.run_dir).and_then(|mut j| j.append(&event)) {
            self.notices.send(Notice::Warning(lost.to_string()));
        }
        self.notices.send(Notice::Event(event));
        Err(error)
    }
}
