//! What runs beside a scheduler to show its run: the dashboard, and the files of its metrics.

mod holdings;

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::control::SchedulerMsg;
use flockstep_core::{Config, Port};
use flockstep_observe::{Audience, Dashboard, Files, Monitor, Registry, Source};
use flockstep_rpc::{Collector, Served};
use flockstep_run::run_dir::{EVENTS, TENSORBOARD, TRACE, USAGE};
use flockstep_run::{Error, Notice, os};
use flockstep_security::Security;
use holdings::RunDirectory;
use tokio::time::timeout;

use crate::site::Site;
use crate::wording;

/// How long the end of a run waits for its files.
const FINISH_WITHIN: Duration = Duration::from_secs(5);
/// The dashboard's port and its open tabs, in the run directory.
const AUDIENCE: &str = "logs/dashboard.json";

pub fn source(run_dir: &Path) -> Source {
    let whole = run_dir.canonicalize().unwrap_or_else(|_| run_dir.into());
    Source {
        name: whole.file_name().unwrap_or_default().display().to_string(),
        journal: run_dir.join(EVENTS),
        usage: run_dir.join(USAGE),
        describe: wording::describe,
        holdings: Arc::new(RunDirectory { path: run_dir.into(), live: None }),
    }
}

/// The address that `flag` gives for a dashboard, if one may and can listen there. A port of 0
/// stays 0, as the run directory may have one in mind.
pub fn try_address(
    flag: &'static str,
    given: &str,
    security: &Security,
) -> Result<SocketAddr, Error> {
    let (_, bound) = flockstep_rpc::listen_for(flag, given, security)?;
    let is_any = given.to_socket_addrs().is_ok_and(|mut all| all.any(|it| it.port() == 0));
    Ok(SocketAddr::new(bound.ip(), if is_any { 0 } else { bound.port() }))
}

/// Shows a run's end in the tabs that its scheduler has not told, as one that was killed has not.
/// The caller has recorded the last event. With no such tab, it returns at once.
pub async fn show_end(site: &Site, run_dir: &Path) {
    let audience = Audience::read(&run_dir.join(AUDIENCE));
    let serve = || {
        let port = audience.port().filter(|_| audience.is_waiting())?;
        let listener = TcpListener::bind((site.watch.dashboard?.ip(), port)).ok()?;
        let (files, registry) = Default::default();
        let monitor = Monitor::start(source(run_dir), files, registry, Port::new(drop)).ok()?;
        let security = &site.access.security;
        let dashboard = Dashboard::start(listener, security, &monitor, Port::new(drop), audience);
        Some((monitor, dashboard.ok()?))
    };
    if let Some((monitor, dashboard)) = serve()
        && timeout(FINISH_WITHIN, monitor.finish()).await.is_ok()
    {
        dashboard.finish().await;
    }
}

/// Listens on the port that was given, or else on the one that open tabs ask on, or else on any.
fn listen(
    given: SocketAddr,
    audience: &Audience,
    warnings: &Port<String>,
) -> io::Result<TcpListener> {
    let bind = |port| TcpListener::bind((given.ip(), port));
    let fall_back = || bind(audience.port().unwrap_or(0)).or_else(|_| bind(0));
    if given.port() == 0 {
        return fall_back();
    }
    // The port was free at the launch. Training does not stop if it is no longer.
    bind(given.port()).or_else(|error| {
        warnings.send(format!("the dashboard cannot listen on {given}: {error}"));
        fall_back()
    })
}

#[derive(Debug)]
pub(crate) struct Watcher {
    monitor: Monitor,
    pub(crate) collector: Collector,
    dashboard: Option<Dashboard>,
}

impl Watcher {
    pub(crate) fn start(
        site: &Site,
        config: &Config,
        served: &Served,
        notices: Port<Notice>,
    ) -> Result<Option<Self>, Error> {
        let (Site { watch, access, .. }, run_dir) = (site, &config.run_dir);
        if !watch.measures() && !watch.tensorboard {
            return Ok(None);
        }
        let mut files = Files::default();
        files.tensorboard = watch.tensorboard.then(|| run_dir.join(TENSORBOARD));
        files.trace = watch.trace.then(|| run_dir.join(TRACE));
        let (told, scheduler) = (notices.clone(), served.scheduler.clone());
        let warnings = Port::new(move |warning| told.send(Notice::Warning(warning)));
        let registry = if watch.measures() { Registry::global() } else { Registry::default() };
        let live = Some((served.store.clone(), config.keep_best.clone()));
        let holdings = Arc::new(RunDirectory { path: run_dir.clone(), live });
        let source = Source { holdings, ..source(run_dir) };
        let monitor = Monitor::start(source, files, registry, warnings.clone());
        let monitor = monitor.map_err(os("start a thread"))?;
        let serve = |address: SocketAddr| {
            let audience = Audience::read(&run_dir.join(AUDIENCE));
            let listener =
                listen(address, &audience, &warnings).map_err(os("serve the dashboard"))?;
            let status = Port::new(move |request| scheduler.send(SchedulerMsg::Admin(request)));
            let dashboard =
                Dashboard::start(listener, &access.security, &monitor, status, audience)?;
            let (url, has_secret) =
                (dashboard.url(site.address.ip()), access.security.secret().is_some());
            if has_secret && url.starts_with("http:") && !address.ip().to_canonical().is_loopback()
            {
                warnings.send(format!(
                    "{url} and its token travel in clear: give the run --credentials, for TLS"
                ));
            }
            notices.send(Notice::Dashboard { url, has_secret });
            Ok::<_, Error>(dashboard)
        };
        let dashboard = watch.dashboard.map(serve).transpose()?;
        let collector = Collector::new(served.run, monitor.inbox(), watch.trace);
        Ok(Some(Self { monitor, collector, dashboard }))
    }

    /// Takes the workers' last readings, and closes.
    pub(crate) async fn finish(self, has_run_ended: bool) {
        self.collector.flush().await;
        self.close(has_run_ended).await;
    }

    /// Completes the files. Unless the run has ended, its open tabs are left to the next dashboard.
    pub(crate) async fn close(self, has_run_ended: bool) {
        timeout(FINISH_WITHIN, self.monitor.finish()).await.ok();
        if let Some(dashboard) = self.dashboard.filter(|_| has_run_ended) {
            dashboard.finish().await;
        }
    }
}
