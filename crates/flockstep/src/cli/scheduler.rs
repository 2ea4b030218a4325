//! The `scheduler` command, as a user starts it and as a launcher does.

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
use tokio::time::MissedTickBehavior;

use super::{Signals, listen, progress, warn_if_exposed, warn_of_patches};
use crate::error::os;
use crate::launcher::{EXPECTED_WORKERS, SETTINGS_VARIABLE, Uplink};
use crate::node::{Notice, Scheduler};
use crate::observer::Observer;
use crate::rpc::{self, Description, Server};
use crate::run_dir::Claim;
use crate::{Error, settings};

/// A scheduler that holds the run directory itself. It trains whether or not this host can build
/// the workload, and builds only a PyTorch one, meanwhile, for its `on_event`.
pub(super) async fn run(
    config: Config,
    factory: &Factory,
    arguments: &ArgMatches,
) -> Result<(), Error> {
    let named = config.run_dir.clone();
    let claim = Claim::new(config)?;
    let (listener, address) = listen(arguments)?;
    let signals = Signals::install()?;
    let (_lock, config) = claim.commit()?;
    let mut on_host = config.clone();
    on_host.device = Device::Cpu.into();
    let observer = config.python.target.as_ref().map(|_| Observer::start(factory, &on_host));
    let _observer = observer.transpose()?.inspect(|observer| observer.follow(&config.run_dir));
    let notices = progress::show(named);
    warn_if_exposed(address, &notices);
    warn_of_patches(&config, &notices)?;
    let mut scheduler = Scheduler::start(&config, Some(address), 0, notices).await?;
    let result = serve(&mut scheduler, &config, listener, signals).await;
    result.or_else(|error| scheduler.fail(error)).map(drop)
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
    let address = listener.local_addr().map_err(&inherit)?;
    let uplink = Arc::new(Uplink::new(io::stdout()).map_err(&inherit)?);
    let notices = Arc::clone(&uplink);
    let notices = Port::new(move |notice| notices.send(&notice));

    let expected = arguments.get_one(EXPECTED_WORKERS).copied().unwrap_or(0);
    let mut scheduler = Scheduler::start(&config, Some(address), expected, notices.clone()).await?;
    let (port, period) = (scheduler.served().scheduler, config.heartbeat_interval());
    tokio::spawn(async move {
        // The sign of life goes through the actor, so that a stuck one is silent too.
        let alive = Port::new(move |_| notices.send(Notice::Alive));
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            port.send(SchedulerMsg::Admin(Request::Status(alive.clone())));
        }
    });
    let result = serve(&mut scheduler, &config, listener, signals).await;
    uplink.finish().map_err(os("reach the launcher"))?;
    result.map(drop)
}

async fn serve(
    scheduler: &mut Scheduler,
    config: &Config,
    listener: TcpListener,
    signals: Signals,
) -> Result<Summary, Error> {
    let served = scheduler.served();
    let description = Description {
        run: served.run,
        settings: settings::to_toml(config),
        working_directory: std::env::current_dir().unwrap_or_default().display().to_string(),
    };
    let (port, coordinator) =
        (served.scheduler.clone(), Coordinator::new(config.heartbeat_timeout));
    let others = rpc::add_admin(coordinator.routes(), coordinator, Some(served));
    let server = Server::start(listener, description, port, others);
    let server = server.map_err(os("serve the control plane"))?;
    let (drain, abort) = signals.split();
    let result = tokio::select! {
        result = scheduler.wait(drain) => result,
        () = abort => return scheduler.abandon(),
    };
    server.flush().await;
    result
}
