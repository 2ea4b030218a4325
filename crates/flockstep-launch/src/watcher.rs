//! What runs beside a scheduler to show its run: the dashboard, and the files of its metrics.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use flockstep_core::Port;
use flockstep_core::message::control::SchedulerMsg;
use flockstep_observe::{Dashboard, Files, Monitor, Registry, Source};
use flockstep_rpc::{Collector, Served};
use flockstep_run::run_dir::{EVENTS, TENSORBOARD, TRACE, USAGE};
use flockstep_run::{Error, Notice, os};

use crate::site::Site;
use crate::wording;

/// How long the end of a run waits for its files.
const FINISH_WITHIN: Duration = Duration::from_secs(5);

pub fn source(run_dir: &Path) -> Source {
    let whole = run_dir.canonicalize().unwrap_or_else(|_| run_dir.into());
    let name = whole.file_name().unwrap_or_default().display().to_string();
    Source::new(name, run_dir.join(EVENTS), run_dir.join(USAGE), wording::describe)
}

#[derive(Debug)]
pub(crate) struct Watcher {
    monitor: Monitor,
    pub(crate) collector: Collector,
    _dashboard: Option<Dashboard>,
}

impl Watcher {
    pub(crate) fn start(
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
    pub(crate) async fn finish(self) {
        self.collector.flush().await;
        tokio::time::timeout(FINISH_WITHIN, self.monitor.finish()).await.ok();
    }
}
