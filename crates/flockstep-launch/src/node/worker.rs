//! A worker: a device, a communication and a checkpoint actor that live and die together.

use std::sync::Arc;
use std::time::Duration;

use flockstep_checkpoint::{CheckpointActor, Store};
use flockstep_comm::{CommActor, CommConfig, Endpoint};
use flockstep_core::message::control::{DeviceMsg, Ending, Report, SchedulerMsg};
use flockstep_core::{Config, Factory, Port, RunId, SessionId, WorkerId};
use flockstep_device::{DeviceActor, DeviceArgs, Ports};
use flockstep_rpc::network::Network;
use flockstep_run::Cause;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::supervisor::Tree;

/// All that a worker is started with.
#[derive(Debug)]
pub struct Worker {
    pub config: Config,
    pub factory: Factory,
    pub run: RunId,
    pub id: WorkerId,
    pub network: Network,
    pub has_run_dir: bool,
    pub store: Store,
    pub scheduler: Port<SchedulerMsg>,
}

impl Worker {
    /// Runs the worker to its end. It leaves the run once `drain` is ready.
    pub async fn run(self, drain: impl Future<Output = ()>) -> Ending {
        self.try_run(drain).await.unwrap_or_else(|cause| Ending::Failed(cause.to_string()))
    }

    async fn try_run(self, drain: impl Future<Output = ()>) -> Result<Ending, Cause> {
        let Self { config, factory, run, id, network, has_run_dir, store, scheduler } = self;
        let (mut comm, has_tls) = (CommConfig::new(run, id), network.security.has_tls());
        (comm.listen, comm.security) = (network.listen, network.security);
        comm.advertise = network.advertise.map(|advertised| advertised.ip);
        comm.advertise_port = network.advertise.and_then(|advertised| advertised.port);
        comm.transport = config.transport;
        comm.bandwidth_limit = config.bandwidth_limit.map(|limit| limit.bytes);
        comm.link_timeout = config.heartbeat_timeout;
        let endpoint = Endpoint::bind(comm).map_err(|error| Cause::Failed(error.to_string()))?;
        let (peer, pool) = (endpoint.peer(), endpoint.pool());

        let mut actors = WorkerActors::new(scheduler, config.drain_timeout).await?;
        let ports = Ports {
            scheduler: actors.scheduler(),
            comm: actors.tree.spawn("communication", CommActor, endpoint).await?.into(),
            checkpoint: actors.tree.spawn("checkpoint", CheckpointActor, store).await?.into(),
            ended: actors.ended(),
        };
        let mut device = DeviceArgs::new(config, factory, run, peer, ports);
        device.pool = pool;
        (device.has_run_dir, device.has_tls) = (has_run_dir, has_tls);
        let device = actors.tree.spawn("device", DeviceActor, device).await?;
        Ok(actors.watch(device.into(), drain).await)
    }
}

/// A worker's actors, with what it takes to speak for a device that cannot.
pub(super) struct WorkerActors {
    pub tree: Tree,
    scheduler: Port<SchedulerMsg>,
    /// The device's latest session.
    session: Arc<Mutex<Option<SessionId>>>,
    ended: (mpsc::Sender<Ending>, mpsc::Receiver<Ending>),
    drain_timeout: Duration,
}

impl WorkerActors {
    pub(super) async fn new(
        scheduler: Port<SchedulerMsg>,
        drain_timeout: Duration,
    ) -> Result<Self, Cause> {
        let (tree, session, ended) = (Tree::new().await?, Arc::default(), mpsc::channel(1));
        Ok(Self { tree, scheduler, session, ended, drain_timeout })
    }

    /// The device's port to the scheduler.
    pub(super) fn scheduler(&self) -> Port<SchedulerMsg> {
        let (scheduler, latest) = (self.scheduler.clone(), Arc::clone(&self.session));
        Port::new(move |message| {
            if let SchedulerMsg::Connect { session, .. } = message {
                *latest.lock() = Some(session);
            }
            scheduler.send(message);
        })
    }

    /// Where the device says why it stops.
    pub(super) fn ended(&self) -> Port<Ending> {
        let ended = self.ended.0.clone();
        Port::new(move |ending| drop(ended.try_send(ending)))
    }

    pub(super) async fn watch(
        mut self,
        device: Port<DeviceMsg>,
        drain: impl Future<Output = ()>,
    ) -> Ending {
        let overdue = async {
            drain.await;
            device.send(DeviceMsg::Drain);
            tokio::time::sleep(self.drain_timeout).await;
        };
        let (ending, cause) = tokio::select! {
            // A device says why it ends before it stops, and its own words come first.
            biased;
            Some(ending) = self.ended.1.recv() => (ending, None),
            cause = self.tree.exit() => match self.ended.1.try_recv() {
                Ok(ending) => (ending, None),
                Err(_) => (Ending::Failed(cause.clone()), Some(cause)),
            },
            () = overdue => {
                (Ending::Drained, Some("it was asked to stop, and --drain-timeout ran out".into()))
            }
        };
        self.tree.stop().await;
        let session = *self.session.lock();
        if let (Some(cause), Some(session)) = (cause, session) {
            self.scheduler.send(SchedulerMsg::Report { session, report: Report::Failed { cause } });
            self.scheduler.send(SchedulerMsg::Disconnect { session });
        }
        ending
    }
}
