//! The shell: it feeds messages and the time to the machine, and carries out its actions.

use std::collections::HashMap;
use std::time::Duration;

use flockstep_core::job::Limits;
use flockstep_core::message::checkpoint::CheckpointMsg;
use flockstep_core::message::control::{DeviceMsg, SchedulerMsg};
use flockstep_core::patch::Patches;
use flockstep_core::time::Alarm;
use flockstep_core::{Config, Event, Port, Revision, RunId, SessionId};
use ractor::{Actor, ActorProcessingErr, ActorRef};

use crate::io::{Action, Input, Start, StoreRequest};
use crate::jobs;
use crate::training::Machine;

/// The scheduler actor. Its [`ActorRef`] converts into a `Port<SchedulerMsg>`.
///
/// After the run's last event it dismisses the workers, gives them a moment to close their
/// sessions, and stops. One that serves [jobs](SchedulerArgs::jobs) runs until it is drained.
#[derive(Debug, Clone, Copy)]
pub struct SchedulerActor;

/// What a [`SchedulerActor`] is started with.
#[derive(Debug)]
#[non_exhaustive]
pub struct SchedulerArgs {
    /// The run's settings.
    pub config: Config,
    /// The run. Workers of any other are refused.
    pub run: RunId,
    /// At least 1, and greater than that of every earlier scheduler of this run. It must be
    /// durable before the actor starts, or two schedulers could share it.
    pub term: u64,
    /// Gets each event before any worker is told of it.
    pub events: Port<Event>,
    /// The checkpoint actor that completes saves. It must have the store that the workers write to.
    pub store: Port<CheckpointMsg>,
    /// Whether that is `flockstep_checkpoint::CheckpointActor`, in every worker too. It makes one
    /// checkpoint of its writers' parts, so a PyTorch worker copies only its own share. It also
    /// keeps a last checkpoint in the run directory if `--store` fails.
    pub uses_checkpoint_actor: bool,
    /// The patches of every earlier [`Event::Patched`], which must be durable when `events` returns.
    pub patches: Patches,
    /// The revision that workers must have. With `None`, the first worker sets it.
    pub revision: Option<Revision>,
    /// The step of the newest checkpoint. It is restored unless a worker is at least as far.
    pub checkpoint: Option<u64>,
    /// The step that the last scheduler had committed when it died, or 0 if that is not known.
    /// Workers that are further behind are not followed until others have had time to reconnect.
    pub committed: u64,
    /// The workers that are known to be starting. The first step waits a while for them.
    pub expected_workers: u32,
    /// If set, it serves jobs within these limits and does not train. Its devices load their
    /// store's newest checkpoint if `checkpoint` is set, and it never uses `store`.
    pub jobs: Option<Limits>,
}

impl SchedulerArgs {
    /// The arguments for a run with no history.
    pub fn new(
        config: Config,
        run: RunId,
        term: u64,
        events: Port<Event>,
        store: Port<CheckpointMsg>,
    ) -> Self {
        Self {
            config,
            run,
            term,
            events,
            store,
            uses_checkpoint_actor: false,
            patches: Patches::default(),
            revision: None,
            checkpoint: None,
            committed: 0,
            expected_workers: 0,
            jobs: None,
        }
    }
}

/// A message in a [`SchedulerActor`]'s mailbox. Make one from a [`SchedulerMsg`].
#[derive(Debug)]
pub struct SchedulerInput(Mail);

#[derive(Debug)]
enum Mail {
    Message(SchedulerMsg),
    /// From the alarm or the store.
    Input(Input),
}

impl SchedulerInput {
    fn tick() -> Self {
        Self(Mail::Input(Input::Tick))
    }
}

impl From<SchedulerMsg> for SchedulerInput {
    fn from(message: SchedulerMsg) -> Self {
        Self(Mail::Message(message))
    }
}

/// The state of a running [`SchedulerActor`].
#[derive(Debug)]
pub struct Shell {
    machine: Role,
    alarm: Alarm,
    sessions: HashMap<SessionId, Port<DeviceMsg>>,
    events: Port<Event>,
    store: Port<CheckpointMsg>,
}

/// A scheduler does one or the other: a job's model must not change under it.
#[derive(Debug)]
enum Role {
    Training(Box<Machine>),
    Jobs(Box<jobs::Machine>),
}

impl Role {
    fn handle(&mut self, input: Input, now: Duration) -> Vec<Action> {
        match self {
            Self::Training(machine) => machine.handle(input, now),
            Self::Jobs(machine) => machine.handle(input, now),
        }
    }

    fn deadline(&self) -> Duration {
        match self {
            Self::Training(machine) => machine.deadline(),
            Self::Jobs(machine) => machine.deadline(),
        }
    }
}

impl Actor for SchedulerActor {
    type Msg = SchedulerInput;
    type State = Shell;
    type Arguments = SchedulerArgs;

    async fn pre_start(
        &self,
        myself: ActorRef<SchedulerInput>,
        args: SchedulerArgs,
    ) -> Result<Shell, ActorProcessingErr> {
        let SchedulerArgs {
            config,
            run,
            term,
            events,
            store,
            uses_checkpoint_actor,
            patches,
            revision,
            checkpoint,
            committed,
            expected_workers,
            jobs,
        } = args;
        config.validate()?;
        let alarm = Alarm::default();
        let start = Start {
            run,
            term,
            revision,
            patches,
            checkpoint,
            committed,
            expected_workers,
            uses_checkpoint_actor,
        };
        let machine = match jobs {
            None => Role::Training(Box::new(Machine::new(&config, start, alarm.now()))),
            Some(limits) => {
                Role::Jobs(Box::new(jobs::Machine::new(&config, start, limits, alarm.now())))
            }
        };
        myself.send_message(SchedulerInput::tick())?;
        Ok(Shell { machine, alarm, sessions: HashMap::new(), events, store })
    }

    async fn handle(
        &self,
        myself: ActorRef<SchedulerInput>,
        message: SchedulerInput,
        shell: &mut Shell,
    ) -> Result<(), ActorProcessingErr> {
        let Some(input) = shell.admit(message) else { return Ok(()) };
        for action in shell.machine.handle(input, shell.alarm.now()) {
            shell.perform(action, &myself);
        }
        shell.alarm.wake_by(shell.machine.deadline(), &myself, SchedulerInput::tick);
        Ok(())
    }
}

impl Shell {
    /// Deals with sessions, and returns what is for the machine.
    fn admit(&mut self, message: SchedulerInput) -> Option<Input> {
        let message = match message.0 {
            Mail::Message(message) => message,
            Mail::Input(input) => {
                if matches!(input, Input::Tick) {
                    self.alarm.clear();
                }
                return Some(input);
            }
        };
        match message {
            SchedulerMsg::Report { session, report } => {
                return self
                    .sessions
                    .contains_key(&session)
                    .then_some(Input::Report(session, report));
            }
            SchedulerMsg::Disconnect { session } => {
                return self.sessions.remove(&session).map(|_| Input::Closed(session));
            }
            SchedulerMsg::Drain => return Some(Input::Drain),
            SchedulerMsg::Connect { session, device } => {
                drop(self.sessions.insert(session, device))
            }
            SchedulerMsg::Admin(request) => return Some(Input::Request(request)),
        }
        None
    }

    fn perform(&mut self, action: Action, myself: &ActorRef<SchedulerInput>) {
        match action {
            Action::Send(session, command) => {
                if let Some(device) = self.sessions.get(&session) {
                    device.send(DeviceMsg::Command { session, command });
                }
            }
            Action::Close(session, cause) => {
                if let Some(device) = self.sessions.remove(&session) {
                    device.send(DeviceMsg::Disconnected { session, cause });
                }
            }
            Action::Emit(event) => {
                tracing::debug!(?event);
                count(&event);
                self.events.send(event);
            }
            Action::Store(to, request) => {
                self.store.send(to.address(store_message(request, myself.clone())))
            }
            Action::Reply(reply) => reply.send(),
            Action::Stop => myself.stop(None),
        }
    }
}

fn store_message(request: StoreRequest, myself: ActorRef<SchedulerInput>) -> CheckpointMsg {
    let answer = move |input| drop(myself.send_message(SchedulerInput(Mail::Input(input))));
    match request {
        StoreRequest::Begin => CheckpointMsg::Begin,
        StoreRequest::Abort => CheckpointMsg::Abort,
        StoreRequest::Commit { id, descriptor, receipts } => {
            let reply = Port::new(move |result| answer(Input::Committed(id, result)));
            CheckpointMsg::Commit { descriptor, receipts, reply }
        }
        StoreRequest::SetAside { id, patches } => {
            let reply = Port::new(move |result| answer(Input::SetAside(id, result)));
            CheckpointMsg::SetAside { patches, reply }
        }
    }
}

/// A scheduler that stops or fails closes its sessions, as a process's death closes its sockets.
impl Drop for Shell {
    fn drop(&mut self) {
        for (session, device) in self.sessions.drain() {
            device.send(DeviceMsg::Disconnected {
                session,
                cause: "the scheduler has stopped".into(),
            });
        }
    }
}

fn count(event: &Event) {
    let name = match event {
        Event::StepCommitted { samples, workers, .. } => {
            metrics::counter!("flockstep_scheduler_samples_total").increment(*samples);
            metrics::gauge!("flockstep_scheduler_workers").set(*workers);
            "flockstep_scheduler_steps_total"
        }
        Event::UpdateDropped { .. } => "flockstep_scheduler_dropped_updates_total",
        Event::Patched { .. } => "flockstep_scheduler_patches_total",
        Event::WorkerJoined { .. } => "flockstep_scheduler_joins_total",
        Event::WorkerLeft { .. } => "flockstep_scheduler_departures_total",
        Event::LeaseTakenOver { .. } => "flockstep_scheduler_takeovers_total",
        Event::ReplicaDiverged { .. } => "flockstep_scheduler_divergences_total",
        _ => return,
    };
    metrics::counter!(name).increment(1);
}

#[cfg(test)]
mod tests {
    use flockstep_core::job::JobError;
    use flockstep_core::message::admin::Request;
    use flockstep_core::message::job::JobRequest;

    use super::*;

    #[test]
    fn a_scheduler_that_trains_refuses_jobs() {
        let machine = Machine::new(&Config::default(), Start::new(RunId(1), 1), Duration::ZERO);
        let (answer, answered) = std::sync::mpsc::channel();
        let reply = Port::new(move |value| answer.send(value).unwrap());
        let request = Input::Request(Request::Job(JobRequest::Devices { reply }));
        Role::Training(Box::new(machine)).handle(request, Duration::ZERO);
        assert_eq!(answered.try_recv().unwrap(), Err(JobError::Training));
    }
}
