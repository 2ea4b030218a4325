//! A whole run inside this process: the same actors and run directory, joined by direct ports.

use std::fmt;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flockstep_core::config::{Device, Placement};
use flockstep_core::message::control::Ending;
use flockstep_core::{Config, Event, Factory, Port, Summary, WorkerId};
use flockstep_rpc::Served;
use flockstep_rpc::network::Network;
use flockstep_run::{Cause, Claim, Error, Notice, os, settings};
use flockstep_security::Security;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::node::{Scheduler, Worker};
use crate::restarts::{Action, Exit, Restarts, until};
use crate::site::{Access, Site};
use crate::{serving, watcher};

/// How long the end of a run waits for a checkpoint that is still being written.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

/// Trains until the run is finished, with all of its workers in this process.
///
/// It uses the run directory as the command line does, so it resumes what is there, and it
/// replaces workers that fail. It listens on loopback for `status`, `patch` and `checkpoint`. It reads
/// no arguments or variables, installs no signal handler or logger, and prints nothing. [`Run`] adds
/// the dashboard, and ways to follow it and to stop it.
pub fn run(config: Config, factory: impl Into<Factory>) -> Result<Summary, Error> {
    Run::new(config, factory).finish()
}

/// The settings that the command line has for `factory` when the user gives none, but with one
/// worker on the CPU unless the workload's defaults say otherwise.
pub fn default_config(factory: &Factory) -> Result<Config, Error> {
    let mut config = settings::defaults(factory)?;
    if config.device == Placement::Unset {
        config.device = Device::Cpu.into();
    }
    config.grows = false;
    Ok(config)
}

/// A [`run`] that has yet to start.
pub struct Run {
    config: Config,
    factory: Factory,
    on_event: Box<dyn FnMut(&Event) + Send>,
    drainer: Drainer,
    dashboard: Option<(SocketAddr, Port<String>)>,
    security: Security,
}

/// Asks a [`Run`] to save its latest step and stop.
#[derive(Debug, Clone)]
pub struct Drainer(watch::Sender<bool>);

impl Drainer {
    /// Returns at once. The run ends with [`ErrorKind::Stopped`](flockstep_run::ErrorKind::Stopped) within
    /// its `drain_timeout`, unless it finishes first.
    pub fn drain(&self) {
        self.0.send_replace(true);
    }

    async fn asked(&self) {
        drop(self.0.subscribe().wait_for(|&asked| asked).await);
    }
}

impl Run {
    /// A run of `factory`'s workload under `config`.
    pub fn new(config: Config, factory: impl Into<Factory>) -> Self {
        let drainer = Drainer(watch::Sender::new(false));
        Self {
            config,
            factory: factory.into().and_then(crate::init::load),
            on_event: Box::new(|_| {}),
            drainer,
            dashboard: None,
            security: Security::default(),
        }
    }

    /// Calls `on_event` with each event, in order. The scheduler waits for it, so it must be quick.
    #[must_use]
    pub fn on_event(mut self, on_event: impl FnMut(&Event) + Send + 'static) -> Self {
        self.on_event = Box::new(on_event);
        self
    }

    /// Serves the dashboard and `/metrics` at `address`, whose port may be 0, and tells `on_ready`
    /// the page's URL. It installs the process's `metrics` recorder, unless there is one.
    #[must_use]
    pub fn dashboard(
        mut self,
        address: impl Into<SocketAddr>,
        on_ready: impl Fn(String) + Send + Sync + 'static,
    ) -> Self {
        self.dashboard = Some((address.into(), Port::new(on_ready)));
        self
    }

    /// Sets who may use the run's ports. A dashboard off loopback needs a secret.
    #[must_use]
    pub fn security(mut self, security: Security) -> Self {
        self.security = security;
        self
    }

    /// A handle that stops this run, from any thread or from its `on_event`.
    pub fn drainer(&self) -> Drainer {
        self.drainer.clone()
    }

    /// Trains, and blocks until the run has ended and its directory is free again.
    pub fn finish(mut self) -> Result<Summary, Error> {
        self.factory.place(&mut self.config)?;
        let site = self.site()?;
        let mut claim = Claim::new(self.config)?;
        let observer = claim.check_workload(&self.factory)?;
        let (_lock, config) = claim.commit()?;
        observer.follow(&config.run_dir);
        self.config = config;
        // The caller may be inside an async runtime, where another cannot be started.
        let thread = std::thread::Builder::new().name("flockstep".into()).spawn(move || {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(cores.min(self.config.workers as usize))
                .thread_name("flockstep-actors")
                .enable_all()
                .build()
                .map_err(os("start the async runtime"))?;
            let result = runtime.block_on(self.train(site));
            runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
            result
        });
        let result = thread.map_err(os("start a thread"))?.join();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn site(&self) -> Result<Site, Error> {
        let access = Access { security: self.security.clone(), tls: None };
        let mut site = Site::open("the scheduler", "127.0.0.1:0", None, access)?;
        if let Some((address, _)) = self.dashboard {
            site.watch.dashboard =
                Some(watcher::try_address("the dashboard", &address.to_string(), &self.security)?);
        }
        Ok(site)
    }

    async fn train(self, site: Site) -> Result<Summary, Error> {
        let Self { config, factory, on_event, drainer, dashboard, .. } = self;
        let restarts = Arc::new(Mutex::new(Restarts::new(&config)));
        let (observer, on_event) = (Arc::clone(&restarts), std::sync::Mutex::new(on_event));
        let notices = Port::new(move |notice| match notice {
            Notice::Event(event) => {
                observer.lock().observe(&event);
                // One that panicked has failed the run, and is not called again.
                on_event.lock().into_iter().for_each(|mut on_event| on_event(&event));
            }
            Notice::Warning(warning) => tracing::warn!("{warning}"),
            Notice::Dashboard { url, .. } => {
                dashboard.iter().for_each(|(_, to)| to.send(url.clone()))
            }
            Notice::Note(_) | Notice::Draining | Notice::Alive => {}
        });
        site.warn_if_open(&notices);
        serving::warn_of_patches(&config, &notices)?;
        let mut scheduler =
            Scheduler::start(&config, Some(site.address), config.workers, notices).await?;
        let Served { run, scheduler: port, store } = scheduler.served();
        let worker = |id| Worker {
            config: config.clone(),
            factory: factory.clone(),
            run,
            id,
            network: Network::loopback(),
            has_run_dir: true,
            store: store.clone(),
            scheduler: port.clone(),
        };
        let drain = async {
            drainer.asked().await;
            restarts.lock().end();
        };
        let result = tokio::select! {
            result = serving::serve(&mut scheduler, &config, &site, drain, pending()) => result,
            cause = keep_workers(&restarts, worker, &drainer) => Err(cause.into()),
        };
        let result = result.or_else(|error| scheduler.fail(error));
        watcher::show_end(&site, &config.run_dir).await;
        result
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("config", &self.config).finish_non_exhaustive()
    }
}

/// Starts the workers and replaces them, until the run cannot go on.
async fn keep_workers(
    restarts: &Mutex<Restarts>,
    worker: impl Fn(WorkerId) -> Worker,
    drainer: &Drainer,
) -> Cause {
    let mut workers = JoinSet::new();
    loop {
        let action = restarts.lock().poll(Instant::now());
        match action {
            Some(Action::Start(id)) => {
                let mut worker = worker(id);
                worker.config.device =
                    worker.config.device.of_worker(restarts.lock().seat(id)).into();
                workers.spawn(async move { (id, worker.run(pending()).await) });
            }
            Some(Action::Warn(warning)) => tracing::warn!("{warning}"),
            Some(Action::Drain) => drainer.drain(),
            Some(Action::Fail(cause)) => return cause,
            None => {
                let deadline = restarts.lock().deadline();
                let (id, ending) = tokio::select! {
                    () = until(deadline) => continue,
                    Some(ended) = workers.join_next() => match ended {
                        Ok(ended) => ended,
                        Err(error) => return Cause::Failed(format!("a worker's {error}")),
                    },
                };
                let exit = match ending {
                    Ending::Refused(cause) => Exit::Refused(cause),
                    Ending::Failed(cause) => Exit::Failed(cause),
                    Ending::Finished | Ending::Drained => Exit::Drained,
                };
                restarts.lock().worker_exited(id, exit, Instant::now());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::mpsc;

    use flockstep_core::config::Length;
    use flockstep_run::ErrorKind;
    use flockstep_testing::{config, events, factory, failing};
    use tempfile::tempdir;

    use super::*;

    fn reference() -> Summary {
        run(config(tempdir().unwrap().path()), factory()).unwrap()
    }

    #[tokio::test]
    async fn a_failed_worker_is_replaced_and_the_caller_sees_the_journals_events() {
        let (dir, failed) = (tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
        let once = failing(move |batch| batch.step == 3 && !failed.swap(true, Ordering::Relaxed));
        let (seen, saw) = mpsc::channel();
        let run =
            Run::new(config(dir.path()), once).on_event(move |e| seen.send(e.clone()).unwrap());
        assert_eq!(run.finish().unwrap(), reference());
        let saw = Vec::from_iter(saw.try_iter());
        assert!(saw.iter().any(|e| matches!(e, Event::WorkerJoined { worker: WorkerId(1), .. })));
        assert_eq!(saw, events(dir.path()));
    }

    #[test]
    fn a_step_that_always_fails_ends_the_run_in_the_workloads_words() {
        let dir = tempdir().unwrap();
        let error = run(config(dir.path()), failing(|batch| batch.step == 3)).unwrap_err();
        assert!(error.to_string().contains("a scripted failure"), "{error}");
        assert_eq!(events(dir.path()).pop(), Some(Event::RunFailed { cause: error.to_string() }));
    }

    #[test]
    fn a_drained_run_frees_its_directory_and_resumes_on_more_workers() {
        let dir = tempdir().unwrap();
        let first = Run::new(config(dir.path()), factory());
        let drainer = first.drainer();
        let mut endless = first.on_event(move |event| {
            if matches!(event, Event::StepCommitted { .. }) {
                drainer.drain();
            }
        });
        endless.config.length = Length::Steps(1 << 40);
        assert_eq!(endless.finish().unwrap_err().kind(), ErrorKind::Stopped);
        let Some(Event::RunStopped { step, checkpoint }) = events(dir.path()).pop() else {
            panic!()
        };
        assert_eq!(checkpoint, Some(step));

        let finish = |dir: &std::path::Path, workers| {
            let mut config = config(dir);
            (config.workers, config.length) = (workers, Length::Steps(step + 5));
            run(config, factory()).unwrap()
        };
        assert_eq!(finish(dir.path(), 3), finish(tempdir().unwrap().path(), 1));
    }
}
