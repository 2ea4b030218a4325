//! What a scheduler does whoever has started it.

use std::convert::Infallible;

use flockstep_coordinator::Coordinator;
use flockstep_core::config::Device;
use flockstep_core::message::admin::Request;
use flockstep_core::message::control::SchedulerMsg;
use flockstep_core::rewind::Steps;
use flockstep_core::{Config, Factory, Port, Summary};
use flockstep_rpc as rpc;
use flockstep_rpc::{Description, Server};
use flockstep_run::run_dir::{Record, RunDirError};
use flockstep_run::{Error, Notice, Observer, os};
use tokio::time::MissedTickBehavior;

use crate::node::Scheduler;
use crate::site::Site;
use crate::watcher::Watcher;
use crate::wording;

/// A scheduler trains whether or not its host can build the workload. It builds only a PyTorch one,
/// meanwhile, for its `on_event`.
pub fn observe(factory: &Factory, config: &Config) -> Result<Option<Observer>, Error> {
    let mut on_host = config.clone();
    on_host.device = Device::Cpu.into();
    let observer = config.python.target.as_ref().map(|_| Observer::start(factory, &on_host));
    Ok(observer.transpose()?.inspect(|observer| observer.follow(&config.run_dir)))
}

/// Gives a `sign` of life at each heartbeat. It goes through the actor, so a stuck one is silent.
pub fn watchdog<F: Fn() + Send + Sync + 'static>(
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

pub async fn serve(
    scheduler: &mut Scheduler,
    config: &Config,
    site: &Site,
    drain: impl Future<Output = ()>,
    abort: impl Future<Output = ()>,
) -> Result<Summary, Error> {
    let served = scheduler.served();
    let watcher = Watcher::start(site, config, &served, scheduler.notices())?;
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
        () = abort => {
            let result = scheduler.abandon();
            // The workers were not dismissed, so nothing waits for them.
            if let Some(watcher) = watcher {
                watcher.close(true).await;
            }
            return result;
        }
    };
    // The files are another's by now.
    let watcher = watcher.filter(|_| !result.as_ref().is_err_and(is_deposed));
    let finish = async {
        if let Some(watcher) = watcher {
            watcher.finish(scheduler.has_ended()).await;
        }
    };
    tokio::join!(server.flush(), finish);
    result
}

/// Whether a scheduler has ended because another leads now.
pub fn is_deposed(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(RunDirError::Deposed(_)))
}

/// Recorded patches override this launch's flags, which must not come as a surprise.
pub fn warn_of_patches(config: &Config, notices: &Port<Notice>) -> Result<(), Error> {
    let patches = Record::read(&config.run_dir)?.map(|record| record.patches).unwrap_or_default();
    for Steps(first, last) in patches.skipped() {
        notices
            .send(Notice::Note(format!("a rewind leaves out the data of steps {first} to {last}")));
    }
    let overriding = patches.iter().filter(|patch| wording::changes_settings(patch));
    let all = Vec::from_iter(overriding.map(wording::patch)).join("; ");
    if !all.is_empty() {
        notices.send(Notice::Warning(format!(
            "the run's patches override its flags (--drop-patches-from forgets them): {all}"
        )));
    }
    Ok(())
}
