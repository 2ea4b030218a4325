//! The actors of a cluster for jobs: a scheduler, this process's workers, and a server for others.

use std::future::pending;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use flockstep_checkpoint::Store;
use flockstep_coordinator::Coordinator;
use flockstep_core::config::Device;
use flockstep_core::job::Limits;
use flockstep_core::message::control::{Answer, Ending, Report, SchedulerMsg};
use flockstep_core::message::job::Processed;
use flockstep_core::patch::Patches;
use flockstep_core::{Config, Factory, Port, Revision, RunId, WorkerId};
use flockstep_launch::node::{Worker, block_on};
use flockstep_launch::restarts::RestartBudget;
use flockstep_rpc as rpc;
use flockstep_rpc::network::Network;
use flockstep_rpc::{Description, Served, Server};
use flockstep_run::run_dir::RunDirError;
use flockstep_run::{Cause, Error};
use flockstep_scheduler::{SchedulerActor, SchedulerArgs};
use flockstep_security::Security;
use ractor::Actor;
use tokio::task::JoinSet;

use super::readiness::Readiness;

/// How long dismissed workers get to stop by themselves.
const DISMISSAL_TIME: Duration = Duration::from_secs(1);

/// The scheduler's mailbox, and its address if it listens.
type Opened = Result<(Port<SchedulerMsg>, Option<SocketAddr>), Error>;

/// The run whose newest checkpoint the devices load.
#[derive(Debug)]
pub(super) struct Trained {
    pub step: u64,
    pub revision: Option<Revision>,
    pub patches: Patches,
}

#[derive(Debug)]
pub(super) struct Host {
    pub config: Config,
    pub factory: Factory,
    pub trained: Option<Trained>,
    pub devices: Vec<Device>,
    pub listen: Option<String>,
    pub security: Security,
    pub limits: Limits,
}

impl Host {
    /// Runs the actors on this thread until the scheduler stops. `opened` is told once.
    pub(super) fn run(self, readiness: Arc<Readiness>, opened: &mpsc::SyncSender<Opened>) {
        let result = block_on(self.serve(readiness, opened));
        result.unwrap_or_else(|error| drop(opened.send(Err(error))));
    }

    async fn serve(
        self,
        readiness: Arc<Readiness>,
        opened: &mpsc::SyncSender<Opened>,
    ) -> Result<(), Error> {
        let Self { config, factory, trained, devices, listen, security, limits } = self;
        // A run of its own, so that no worker that trains can take this scheduler for its own.
        let run = RunId(fastrand::u64(..));
        let store = Store::open(&config).map_err(RunDirError::from)?.read_only();
        let observer = Arc::clone(&readiness);
        let events = Port::new(move |event| observer.observe(event));
        let mut arguments = SchedulerArgs::new(config.clone(), run, 1, events, Port::new(drop));
        arguments.jobs = Some(limits);
        if let Some(Trained { step, revision, patches }) = trained {
            arguments.checkpoint = Some(step);
            (arguments.revision, arguments.patches) = (revision, patches);
        }
        let (scheduler, stopped) = Actor::spawn(None, SchedulerActor, arguments)
            .await
            .map_err(|error| Cause::Failed(format!("the scheduler actor cannot start: {error}")))?;
        let served = Served { run, scheduler: scheduler.into(), store };
        let server =
            listen.map(|address| open(&address, &security, &config, &served)).transpose()?;
        let (server, address) = server.unzip();
        drop(opened.send(Ok((served.scheduler.clone(), address))));

        let next_id = AtomicU32::new(devices.len() as u32);
        let local =
            Arc::new(LocalWorkers { config, factory, security, served, readiness, next_id });
        let keep = |(id, device)| Arc::clone(&local).keep(WorkerId(id), device);
        let workers = JoinSet::from_iter((0..).zip(devices).map(keep));
        drop(stopped.await);
        local.readiness.close();
        if let Some(server) = server {
            server.flush().await;
        }
        drop(tokio::time::timeout(DISMISSAL_TIME, workers.join_all()).await);
        Ok(())
    }
}

fn open(
    address: &str,
    security: &Security,
    config: &Config,
    served: &Served,
) -> Result<(Server, SocketAddr), Error> {
    let (listener, address) = rpc::listen(address, security)?;
    // Devices of jobs never dial each other, so none needs an address that other hosts reach.
    let local = (Ipv4Addr::LOCALHOST, address.port()).into();
    let description = Description::new(served.run, config, local);
    let coordinator = Coordinator::new(config.heartbeat_timeout);
    let others = rpc::add_admin(Default::default(), coordinator, Some(served.clone()));
    let server = Server::start(listener, security, description, served.scheduler.clone(), others);
    Ok((server?, address))
}

/// Starts this process's workers, and replaces them.
struct LocalWorkers {
    config: Config,
    factory: Factory,
    security: Security,
    served: Served,
    readiness: Arc<Readiness>,
    next_id: AtomicU32,
}

impl LocalWorkers {
    /// Keeps a worker on `device`, until more than `max_restarts` fail with no batch done between.
    async fn keep(self: Arc<Self>, mut id: WorkerId, device: Device) {
        let mut budget = RestartBudget::new(&self.config);
        loop {
            let worked = Arc::new(AtomicBool::new(false));
            let cause = match self.worker(id, device, Arc::clone(&worked)).run(pending()).await {
                Ending::Refused(cause) => Cause::Refused(cause),
                Ending::Failed(cause) => Cause::Failed(format!("{id} on {device}: {cause}")),
                Ending::Finished | Ending::Drained => return,
            };
            let Some(cause) = self.readiness.fail_start(cause) else { return };
            if worked.load(Ordering::Relaxed) {
                budget.refill();
            }
            if matches!(cause, Cause::Refused(_)) {
                return tracing::warn!("{device} is given up: {cause}");
            }
            if let Err(spent) = budget.spend() {
                return tracing::warn!("{device} is given up, with {spent}: {cause}");
            }
            tracing::warn!("{device} gets a new worker: {cause}");
            id = WorkerId(self.next_id.fetch_add(1, Ordering::Relaxed));
        }
    }

    fn worker(&self, id: WorkerId, device: Device, worked: Arc<AtomicBool>) -> Worker {
        let Served { run, scheduler, store } = self.served.clone();
        let scheduler = Port::new(move |message| {
            if let SchedulerMsg::Report { report: Report::Answer { answer, .. }, .. } = &message
                && let Answer::Processed(Processed::Done { outputs, .. }) = answer
            {
                worked.fetch_or(!outputs.is_empty(), Ordering::Relaxed);
            }
            scheduler.send(message);
        });
        let mut config = self.config.clone();
        config.device = device.into();
        let network = Network { security: self.security.clone(), ..Network::loopback() };
        let factory = self.factory.clone();
        Worker { config, factory, run, id, network, has_run_dir: false, store, scheduler }
    }
}
