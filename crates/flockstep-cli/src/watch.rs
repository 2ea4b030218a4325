//! How a scheduler shows its run: the flags, and what they start beside it.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgMatches};
use flockstep_core::Port;
use flockstep_core::message::control::SchedulerMsg;
use flockstep_launch::site::{OFF, Site, Watch};
use flockstep_observe::{Dashboard, Files, Monitor, Registry, Source};
use flockstep_rpc as rpc;
use flockstep_rpc::{Collector, Served};
use flockstep_run::run_dir::{EVENTS, TENSORBOARD, TRACE, USAGE};
use flockstep_run::{Error, Notice, os};
use flockstep_security::Security;

use super::flag::{text, with_variable};
use super::wording;

const ANY_PORT: &str = "127.0.0.1:0";
/// How long the end of a run waits for its files.
const FINISH_WITHIN: Duration = Duration::from_secs(5);

pub(super) fn arguments() -> [Arg; 3] {
    let switch = |name, help| {
        let switch = with_variable(name, "BOOL", help).value_parser(BoolishValueParser::new());
        switch.num_args(0..=1).default_missing_value("true")
    };
    let dashboard = "Where the dashboard and /metrics listen, or off to measure nothing";
    [
        with_variable("dashboard", "ADDR", dashboard).default_value(ANY_PORT),
        switch("tensorboard", "Write tensorboard/ in the run directory").default_value("true"),
        switch("trace", "Write trace.json, a timeline of all workers that Perfetto opens"),
    ]
    .map(|arg| arg.help_heading("Observing"))
}

/// It tries the dashboard's address, and settles its port for all schedulers of this launch.
pub(super) fn given(arguments: &ArgMatches, security: &Security) -> Result<Watch, Error> {
    let address = Some(text(arguments, "dashboard").unwrap_or(ANY_PORT)).filter(|&it| it != OFF);
    let tried = address.map(|address| rpc::listen_for("--dashboard", address, security));
    let dashboard = tried.transpose()?.map(|(_, bound)| bound);
    Ok(Watch { dashboard, ..handed_down(arguments) })
}

/// What a launcher has settled.
pub(super) fn handed_down(arguments: &ArgMatches) -> Watch {
    let [tensorboard, trace] =
        ["tensorboard", "trace"].map(|name| arguments.get_one(name) == Some(&true));
    let dashboard = text(arguments, "dashboard").and_then(|address| address.parse().ok());
    Watch { dashboard, tensorboard, trace }
}

pub(super) fn source(run_dir: &Path) -> Source {
    let whole = run_dir.canonicalize().unwrap_or_else(|_| run_dir.into());
    let name = whole.file_name().unwrap_or_default().display().to_string();
    Source::new(name, run_dir.join(EVENTS), run_dir.join(USAGE), wording::describe)
}

/// What runs beside a scheduler for its [`Watch`].
#[derive(Debug)]
pub(super) struct Watcher {
    monitor: Monitor,
    pub collector: Collector,
    _dashboard: Option<Dashboard>,
}

impl Watcher {
    pub(super) fn start(
        site: &Site,
        run_dir: &Path,
        served: &Served,
        notices: Port<Notice>,
    ) -> Result<Option<Self>, Error> {
        let Site { watch, access, .. } = site;
        if !watch.measures() && !watch.tensorboard {
            return Ok(None);
        }
        let mut files = Files::default();
        files.tensorboard = watch.tensorboard.then(|| run_dir.join(TENSORBOARD));
        files.trace = watch.trace.then(|| run_dir.join(TRACE));
        let (told, scheduler) = (notices.clone(), served.scheduler.clone());
        let warnings = Port::new(move |warning| told.send(Notice::Warning(warning)));
        let registry = if watch.measures() { Registry::global() } else { Registry::default() };
        let monitor = Monitor::start(source(run_dir), files, registry, warnings.clone());
        let monitor = monitor.map_err(os("start a thread"))?;
        let serve = |address: SocketAddr| {
            // The port was free at the launch. Training does not stop if it is no longer.
            let listener = TcpListener::bind(address).or_else(|error| {
                warnings.send(format!("the dashboard cannot listen on {address}: {error}"));
                TcpListener::bind((address.ip(), 0))
            });
            let listener = listener.map_err(os("serve the dashboard"))?;
            let status = Port::new(move |request| scheduler.send(SchedulerMsg::Admin(request)));
            let dashboard = Dashboard::start(listener, &access.security, &monitor, status)?;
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
        let _dashboard = watch.dashboard.map(serve).transpose()?;
        let collector = Collector::new(served.run, monitor.inbox(), watch.trace);
        Ok(Some(Self { monitor, collector, _dashboard }))
    }

    /// Takes the workers' last readings, and completes the files.
    pub(super) async fn finish(self) {
        self.collector.flush().await;
        tokio::time::timeout(FINISH_WITHIN, self.monitor.finish()).await.ok();
    }
}
