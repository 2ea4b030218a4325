//! The `scheduler` command, as a user starts it and as a launcher does.

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;

use clap::ArgMatches;
use flockstep_coordinator::Coordinator;
use flockstep_core::config::Device;
use flockstep_core::message::admin::Request;
use flockstep_core::message::control::SchedulerMsg;
use flockstep_core::{Config, Factory, Port, Summary};
use flockstep_launch::launcher::{EXPECTED_WORKERS, SETTINGS_VARIABLE, Uplink};
use flockstep_launch::node::Scheduler;
use flockstep_launch::signals::Signals;
use flockstep_launch::site::{JOB, Site};
use flockstep_rpc as rpc;
use flockstep_rpc::{Description, Server};
use flockstep_run::run_dir::RunDirError;
use flockstep_run::{Claim, Error, Notice, Observer, os, settings};
use tokio::time::MissedTickBehavior;

use super::watch::{self, Watcher};
use super::{access, election, progress, site, standby, warn_of_patches};

/// A scheduler that holds the run directory itself.
pub(super) async fn run(
    config: Config,
    factory: &Factory,
    arguments: &ArgMatches,
) -> Result<(), Error> {
    if let Some(etcd) = election::etcd(arguments, &config.run_dir)? {
        let (lease, site) = (election::lease(arguments)?, site::given(arguments)?);
        return standby::run(config, factory, site, (etcd, lease), 0).await;
    }
    let named = config.run_dir.clone();
    let mut claim = Claim::new(config)?;
    let placed = claim.place(factory)?;
    let site = site::given(arguments)?;
    let (drain, abort) = Signals::install()?.split();
    let (_lock, config) = claim.commit()?;
    let _observer = observe(factory, &config)?;
    let notices = progress::show(named);
    placed.into_iter().for_each(|placed| notices.send(Notice::Note(placed)));
    site.warn_if_open(&notices);
    warn_of_patches(&config, &notices)?;
    let mut scheduler = Scheduler::start(&config, Some(site.address), 0, notices).await?;
    let result = serve(&mut scheduler, &config, &site, drain, abort).await;
    result.or_else(|error| scheduler.fail(error)).map(drop)
}

/// A scheduler trains whether or not its host can build the workload. It builds only a PyTorch one,
/// meanwhile, for its `on_event`.
pub(super) fn observe(factory: &Factory, config: &Config) -> Result<Option<Observer>, Error> {
    let mut on_host = config.clone();
    on_host.device = Device::Cpu.into();
    let observer = config.python.target.as_ref().map(|_| Observer::start(factory, &on_host));
    Ok(observer.transpose()?.inspect(|observer| observer.follow(&config.run_dir)))
}

/// A launcher's scheduler: its standard input is the listening socket, and its standard output the
/// [`Uplink`]. If it dies, the launcher decides whether the run does.
pub(super) async fn run_launched(arguments: &ArgMatches) -> Result<(), Error> {
    let signals = Signals::install()?;
    let text = std::env::var(SETTINGS_VARIABLE).map_err(io::Error::other);
    let text = text.map_err(os("read the launcher's settings"))?;
    let config = settings::from_toml("the launcher's settings", &text)?;
    let inherit = os("take over the launcher's socket and pipe");
    let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned().map_err(&inherit)?);
    let (bound, advertised) =
        (listener.local_addr().map_err(&inherit)?, site::advertised(arguments)?);
    let address = advertised.map_or(bound, |given| given.address(bound));
    let (access, job) = (access::given(arguments)?, arguments.get_one(JOB).cloned());
    let watch = watch::handed_down(arguments);
    let site = Site { listener, bound, address, advertised, access, job, watch };
    let uplink = Arc::new(Uplink::new(io::stdout()).map_err(&inherit)?);
    let notices = Arc::clone(&uplink);
    let notices = Port::new(move |notice| notices.send(&notice));

    let expected = arguments.get_one(EXPECTED_WORKERS).copied().unwrap_or(0);
    let mut scheduler =
        Scheduler::start(&config, Some(site.address), expected, notices.clone()).await?;
    let alive = pulse(&scheduler, &config, move || notices.send(Notice::Alive));
    let (drain, abort) = signals.split();
    let result = tokio::select! {
        result = serve(&mut scheduler, &config, &site, drain, abort) => result,
        never = alive => match never {},
    };
    uplink.finish().map_err(os("reach the launcher"))?;
    result.map(drop)
}

/// Gives a `sign` of life at each heartbeat. It goes through the actor, so a stuck one is silent.
pub(super) fn pulse<F: Fn() + Send + Sync + 'static>(
    scheduler: &Scheduler,
    config: &Config,
    sign: F,
) -> impl Future<Output = Infallible> + use<F> {
    let (port, alive) = (scheduler.served().scheduler, Port::new(move |_| sign()));
    let mut ticks = tokio::time::interval(config.heartbeat_interval());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    async move {
        loop {
            ticks.tick().await;
            port.send(SchedulerMsg::Admin(Request::Status(alive.clone())));
        }
    }
}

pub(super) async fn serve(
    scheduler: &mut Scheduler,
    config: &Config,
    site: &Site,
    drain: impl Future<Output = ()>,
    abort: impl Future<Output = ()>,
) -> Result<Summary, Error> {
    let served = scheduler.served();
    let watcher = Watcher::start(site, &config.run_dir, &served, scheduler.notices())?;
    let description = Description {
        job: site.job.clone(),
        measures: site.watch.measures(),
        ..Description::new(served.run, config, site.address)
    };
    let (port, coordinator) =
        (served.scheduler.clone(), Coordinator::new(config.heartbeat_timeout));
    let mut others = rpc::add_admin(coordinator.routes(), coordinator, Some(served));
    if let Some(watcher) = &watcher {
        others = watcher.collector.add_to(others);
    }
    let listener = site.listener.try_clone().map_err(os("serve the control plane"))?;
    let server = Server::start(listener, &site.access.security, description, port, others)?;
    let result = tokio::select! {
        result = scheduler.wait(drain) => result,
        () = abort => return scheduler.abandon(),
    };
    // The files are another's by now.
    let watcher = watcher.filter(|_| !result.as_ref().is_err_and(is_deposed));
    let finish = async {
        if let Some(watcher) = watcher {
            watcher.finish().await;
        }
    };
    tokio::join!(server.flush(), finish);
    result
}

/// Whether a scheduler has ended because another leads now.
pub(super) fn is_deposed(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(RunDirError::Deposed(_)))
}
