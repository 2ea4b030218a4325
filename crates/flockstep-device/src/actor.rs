//! The shell: it feeds messages and the time to the machine, and carries out its actions.

use flockstep_core::message::checkpoint::CheckpointMsg;
use flockstep_core::message::comm::{CommMsg, Peer};
use flockstep_core::message::control::{DeviceMsg, Ending, SchedulerMsg};
use flockstep_core::time::Alarm;
use flockstep_core::{Config, Factory, Pool, Port, Round, RunId, WorkloadError};
use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::machine::{
    Action, GroupLink, Identity, Input, Machine, Merger, StoreReply, StoreRequest,
};
use crate::thread::Thread;

/// The device actor. Its [`ActorRef`] converts into a `Port<DeviceMsg>`.
///
/// It builds its workload, joins the run, and reconnects by itself whenever it loses the
/// scheduler. When its part is over it tells [`Ports::ended`] why, and stops.
#[derive(Debug, Clone, Copy)]
pub struct DeviceActor;

/// The actors that a device works with.
#[derive(Debug, Clone)]
pub struct Ports {
    /// The scheduler, or a proxy for it.
    pub scheduler: Port<SchedulerMsg>,
    /// This worker's communication actor.
    pub comm: Port<CommMsg>,
    /// The checkpoint actor.
    pub checkpoint: Port<CheckpointMsg>,
    /// Told once why the device stops.
    pub ended: Port<Ending>,
}

/// What a [`DeviceActor`] is started with.
#[derive(Debug)]
#[non_exhaustive]
pub struct DeviceArgs {
    /// The run's settings.
    pub config: Config,
    /// Builds the workload.
    pub factory: Factory,
    /// The run to join.
    pub run: RunId,
    /// This worker's id, and the address of its communication actor.
    pub peer: Peer,
    /// The other actors.
    pub ports: Ports,
    /// Where gradients are put. The communication actor's own pool saves a copy.
    pub pool: Pool,
    /// Whether this worker can write the run directory, as it can by default. One that can is
    /// preferred for reading a checkpoint, and for the workload's `finish`.
    pub has_run_dir: bool,
    /// Whether the communication actor may have TLS, as is assumed by default. Gradients then go to
    /// other hosts only through that actor, unless [`Config::exchange_without_tls`] is set.
    pub has_tls: bool,
}

impl DeviceArgs {
    /// The arguments that have no default.
    pub fn new(config: Config, factory: Factory, run: RunId, peer: Peer, ports: Ports) -> Self {
        Self {
            config,
            factory,
            run,
            peer,
            ports,
            pool: Pool::new(),
            has_run_dir: true,
            has_tls: true,
        }
    }
}

/// A message in a [`DeviceActor`]'s mailbox. Make one from a [`DeviceMsg`].
#[derive(Debug)]
pub struct DeviceInput(Input);

impl From<DeviceMsg> for DeviceInput {
    fn from(message: DeviceMsg) -> Self {
        Self(Input::Message(message))
    }
}

/// The state of a running [`DeviceActor`].
#[derive(Debug)]
pub struct Shell {
    machine: Machine,
    alarm: Alarm,
    thread: Thread,
    merger: Merger,
    link: GroupLink,
    ports: Ports,
}

impl Actor for DeviceActor {
    type Msg = DeviceInput;
    type State = Shell;
    type Arguments = DeviceArgs;

    async fn pre_start(
        &self,
        myself: ActorRef<DeviceInput>,
        args: DeviceArgs,
    ) -> Result<Shell, ActorProcessingErr> {
        let DeviceArgs { config, factory, run, peer, ports, pool, has_run_dir, has_tls } = args;
        config.validate()?;
        let alarm = Alarm::default();
        let identity = Identity {
            run,
            peer,
            pid: std::process::id(),
            place: place(peer),
            has_run_dir,
            has_tls,
            first_session: fastrand::u64(..),
        };
        let machine = Machine::new(&config, identity, alarm.now());
        let merger = Merger::new(&config, &factory, pool.clone());
        let (exported, done) = (reply_to(&myself, Input::Exported), reply_to(&myself, Input::Done));
        let link = GroupLink::new(reply_to(&myself, |(group, news)| Input::Group(group, news)));
        let thread = crate::thread::spawn(config, factory, pool, link.clone(), exported, done)?;
        myself.send_message(DeviceInput(Input::Tick))?;
        Ok(Shell { machine, alarm, thread, merger, link, ports })
    }

    async fn handle(
        &self,
        myself: ActorRef<DeviceInput>,
        DeviceInput(input): DeviceInput,
        shell: &mut Shell,
    ) -> Result<(), ActorProcessingErr> {
        if matches!(input, Input::Tick) {
            shell.alarm.clear();
        }
        for action in shell.machine.handle(input, shell.alarm.now()) {
            shell.perform(action, &myself)?;
        }
        shell.alarm.wake_by(shell.machine.deadline(), &myself, || DeviceInput(Input::Tick));
        Ok(())
    }
}

impl Shell {
    fn perform(
        &self,
        action: Action,
        myself: &ActorRef<DeviceInput>,
    ) -> Result<(), ActorProcessingErr> {
        let Ports { scheduler, comm, checkpoint, ended } = &self.ports;
        match action {
            Action::Connect(session) => {
                metrics::counter!("flockstep_device_sessions_total").increment(1);
                scheduler.send(SchedulerMsg::Connect { session, device: myself.clone().into() });
            }
            Action::Report(session, report) => {
                scheduler.send(SchedulerMsg::Report { session, report })
            }
            Action::Disconnect(session) => scheduler.send(SchedulerMsg::Disconnect { session }),
            Action::Run(instruction, patches) => self
                .thread
                .instructions
                .try_send((instruction, patches))
                .map_err(|_| "the compute thread has stopped")?,
            Action::Merge(round, slice, gathered) => {
                let merger = self.merger.clone();
                let reply = reply_to(myself, move |result| Input::Merged(round, slice, result));
                tokio::spawn(async move {
                    let merged = tokio::task::spawn_blocking(move || merger.run(&gathered)).await;
                    reply.send(merged.unwrap_or_else(|panic| Err(WorkloadError::failed(panic))));
                });
            }
            Action::Submit(task) => {
                let tag = task.tag;
                let reply = reply_to(myself, move |result| Input::Communicated(tag, result));
                comm.send(CommMsg::Submit { task, reply });
            }
            Action::Comm(message) => comm.send(message),
            Action::Group(message) => self.link.send(message),
            Action::Store(round, request) => checkpoint.send(store_message(round, request, myself)),
            Action::End(ending) => {
                tracing::debug!(?ending, "the device stops");
                ended.send(ending);
                myself.stop(None);
            }
        }
        Ok(())
    }
}

/// Containers may share a host's name, or a GPU's number.
fn place(peer: Peer) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let gpus = std::env::var("CUDA_VISIBLE_DEVICES").ok().filter(|gpus| !gpus.is_empty());
    let gpus = gpus.map(|gpus| format!(", CUDA_VISIBLE_DEVICES={gpus}")).unwrap_or_default();
    format!("{} ({}{gpus})", host.trim(), peer.address.ip())
}

fn store_message(
    round: Round,
    request: StoreRequest,
    myself: &ActorRef<DeviceInput>,
) -> CheckpointMsg {
    match request {
        StoreRequest::Write(state, share, to) => to.address(CheckpointMsg::Write {
            state,
            share,
            reply: reply_to(myself, move |result| {
                Input::Stored(round, StoreReply::Written(result))
            }),
        }),
        StoreRequest::Restore => CheckpointMsg::Restore {
            reply: reply_to(myself, move |result| {
                Input::Stored(round, StoreReply::Restored(Box::new(result)))
            }),
        },
        StoreRequest::RestorePart(wanted, latest) => CheckpointMsg::RestorePart {
            wanted,
            latest,
            reply: reply_to(myself, move |result| {
                Input::Stored(round, StoreReply::Restored(Box::new(result)))
            }),
        },
        StoreRequest::RestoreBest(by, wanted) => CheckpointMsg::RestoreBest {
            by,
            wanted,
            reply: reply_to(myself, move |result| Input::Stored(round, StoreReply::Best(result))),
        },
        StoreRequest::Export(weights) => CheckpointMsg::Export {
            weights,
            reply: reply_to(myself, move |result| {
                Input::Stored(round, StoreReply::Exported(result))
            }),
        },
    }
}

fn reply_to<T>(
    myself: &ActorRef<DeviceInput>,
    wrap: impl Fn(T) -> Input + Send + Sync + 'static,
) -> Port<T> {
    let myself = myself.clone();
    Port::new(move |reply| drop(myself.send_message(DeviceInput(wrap(reply)))))
}
