//! The `scheduler` command, as a user starts it and as a launcher does.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;

use clap::ArgMatches;
use flockstep_core::{Config, Factory, Port};
use flockstep_launch::launcher::{EXPECTED_WORKERS, SETTINGS_VARIABLE, Uplink};
use flockstep_launch::node::Scheduler;
use flockstep_launch::serving::{observe, serve, warn_of_patches, watchdog};
use flockstep_launch::signals::Signals;
use flockstep_launch::site::{JOB, Site};
use flockstep_launch::watcher::show_end;
use flockstep_run::{Claim, Error, Notice, os, settings};

use super::watch::{self};
use super::{access, election, progress, site, standby};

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
    let result = result.or_else(|error| scheduler.fail(error));
    show_end(&site, &config.run_dir).await;
    result.map(drop)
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
    let alive = watchdog(&scheduler, &config, move || notices.send(Notice::Alive));
    let (drain, abort) = signals.split();
    let result = tokio::select! {
        result = serve(&mut scheduler, &config, &site, drain, abort) => result,
        never = alive => match never {},
    };
    uplink.finish().map_err(os("reach the launcher"))?;
    result.map(drop)
}
