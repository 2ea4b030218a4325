//! A scheduler for one term, with its events on their way to the run directory and the user.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use flockstep_checkpoint::{CheckpointActor, Store};
use flockstep_core::message::admin::{Refusal, Request};
use flockstep_core::message::control::{DeviceMsg, SchedulerMsg};
use flockstep_core::{Config, Event, Port, RunId, Summary};
use flockstep_rpc::Served;
use flockstep_run::etcd::{self, Tenure};
use flockstep_run::run_dir::{Fence, Journal, Record, RunDirError, Tenancy};
use flockstep_run::{Cause, Error, Notice, Recorder, outcome, step_of};
use flockstep_scheduler::{SchedulerActor, SchedulerArgs};
use parking_lot::Mutex;
use ractor::Actor;
use tokio::sync::Notify;

use super::supervisor::Tree;

/// A running scheduler.
#[derive(Debug)]
pub struct Scheduler {
    config: Config,
    run: RunId,
    tree: Tree,
    store: Store,
    port: Port<SchedulerMsg>,
    sink: Arc<EventSink>,
}

/// What an elected scheduler acts under.
#[derive(Debug)]
pub struct Leadership {
    pub tenure: Tenure,
    /// Whether the last term's events are in this run directory, and not in another host's.
    pub has_journal: bool,
}

impl Scheduler {
    /// Begins a new term. `address` is where the caller serves it, if workers are remote.
    pub async fn start(
        config: &Config,
        address: Option<SocketAddr>,
        expected_workers: u32,
        notices: Port<Notice>,
    ) -> Result<Self, Error> {
        Self::start_actor(config, address, None, notices, SchedulerActor, |mut arguments| {
            arguments.expected_workers = expected_workers;
            arguments
        })
        .await
    }

    /// Begins a term that lasts only as long as its `leadership`.
    pub async fn start_elected(
        config: &Config,
        address: SocketAddr,
        expected_workers: u32,
        notices: Port<Notice>,
        Leadership { tenure, has_journal }: Leadership,
    ) -> Result<Self, Error> {
        let complete = |mut arguments: SchedulerArgs| {
            arguments.expected_workers = expected_workers;
            arguments.committed = if has_journal { arguments.committed } else { 0 };
            arguments
        };
        Self::start_actor(config, Some(address), Some(tenure), notices, SchedulerActor, complete)
            .await
    }

    pub(super) async fn start_actor<A: Actor<Msg: From<SchedulerMsg>>>(
        config: &Config,
        address: Option<SocketAddr>,
        tenure: Option<Tenure>,
        notices: Port<Notice>,
        actor: A,
        complete: impl FnOnce(SchedulerArgs) -> A::Arguments,
    ) -> Result<Self, Error> {
        let store = Store::open(config).map_err(RunDirError::from)?;
        let own = Record::read(&config.run_dir)?;
        let tenancy = || Tenancy::read(config, &store, own.as_ref(), tenure.is_some());
        tenancy()?.check(&store)?;
        let fence = etcd::fence(&config.run_dir, tenure.clone());
        fence.check()?;
        // The scheduler that this one replaces may yet wake up, in the middle of its claim.
        let claimed = match fence.has_rivals() {
            true => store.claim_while(move || fence.check().is_ok()),
            false => store.claim(),
        };
        tenure.check()?;
        let checkpoint = claimed.and_then(|()| store.latest_step()).map_err(RunDirError::from)?;
        tenancy()?.enter(&store)?;
        let recorder = Recorder::begin_term(config, address, tenure.clone())?;
        let record = recorder.record().clone();
        let state = State {
            recorder,
            step: checkpoint.unwrap_or(0),
            checkpoint,
            last: None,
            is_code_untried: false,
        };
        let (state, failed, has_failed) = (state.into(), Notify::new(), AtomicBool::new(false));
        let sink = Arc::new(EventSink { state, notices, failed, has_failed, tenure });
        sink.announce(Event::SchedulerStarted {
            address: address.map_or("in-process".into(), |address| address.to_string()),
            pid: std::process::id(),
            term: record.term,
        });
        let events = Arc::clone(&sink);
        let events = Port::new(move |event| events.announce(event));
        let mut tree = Tree::new().await?;
        let saves = tree.spawn("checkpoint", CheckpointActor, store.clone()).await?.into();
        let saves = sink.fence(saves, |_| true);
        let mut arguments =
            SchedulerArgs::new(config.clone(), record.run, record.term, events, saves);
        arguments.uses_checkpoint_actor = true;
        arguments.patches = record.patches;
        arguments.revision = record.revisions.last().cloned();
        arguments.checkpoint = checkpoint;
        arguments.committed = Journal::interrupted_at(&config.run_dir);
        let port = tree.spawn("scheduler", actor, complete(arguments)).await?.into();
        Ok(Self { config: config.clone(), run: record.run, tree, store, port, sink })
    }

    /// The run, as workers and users reach it.
    pub fn served(&self) -> Served {
        let (port, sink) = (self.port.clone(), Arc::clone(&self.sink));
        let scheduler = Port::new(move |mut message| {
            if let SchedulerMsg::Connect { device, .. } = &mut message {
                *device = sink.fence(device.clone(), |m| matches!(m, DeviceMsg::Command { .. }));
            }
            if let SchedulerMsg::Admin(Request::Patch { reply, .. }) = &mut message {
                // A patch that cannot be recorded ends the run, so a full disk is found beforehand.
                if let Err(error) = sink.state.lock().recorder.make_room() {
                    return reply.send(Err(Refusal::Rejected(error.to_string())));
                }
                let (user, sink) = (sink.fence(reply.clone(), |_| true), Arc::clone(&sink));
                *reply = Port::new(move |verdict| {
                    sink.outcome().map_or_else(|| user.send(verdict), drop)
                });
            }
            port.send(message);
        });
        Served { run: self.run, scheduler, store: self.store.clone() }
    }

    /// Where its notices go.
    pub fn notices(&self) -> Port<Notice> {
        self.sink.notices.clone()
    }

    /// Waits for the scheduler's end, and asks for it once `drain` is ready.
    ///
    /// If the actor dies, the error says how, and no last event is recorded: whoever started the
    /// scheduler may start another, or [`fail`](Self::fail) the run.
    pub async fn wait(&mut self, drain: impl Future<Output = ()>) -> Result<Summary, Error> {
        let overdue = async {
            drain.await;
            self.sink.notices.send(Notice::Draining);
            self.port.send(SchedulerMsg::Drain);
            tokio::time::sleep(self.config.drain_timeout).await;
        };
        let death = tokio::select! {
            cause = self.tree.exit() => Some(cause),
            () = self.sink.failed.notified() => None,
            () = self.sink.deposed() => None,
            () = overdue => None,
        };
        self.tree.kill();
        self.sink.outcome().unwrap_or_else(|| match (death, self.sink.tenure.check()) {
            (_, Err(deposed)) => Err(deposed.into()),
            (Some(cause), _) => Err(Cause::Failed(cause).into()),
            (None, _) => {
                self.sink.notices.send(Notice::overdue(self.config.drain_timeout));
                self.abandon()
            }
        })
    }

    /// Records that the run stops without waiting for its checkpoint, unless it has ended.
    pub fn abandon(&self) -> Result<Summary, Error> {
        // The store may be what is stuck, so it is not asked.
        let State { step, checkpoint, .. } = *self.sink.state.lock();
        self.sink.announce(Event::RunStopped { step, checkpoint });
        self.sink.outcome().unwrap_or(Err(Cause::Stopped { step, checkpoint }.into()))
    }

    /// Whether the run's last event is recorded.
    pub fn has_ended(&self) -> bool {
        self.sink.outcome().is_some()
    }

    /// Records that the run ends with `error`, unless it has ended.
    pub fn fail(&self, error: Error) -> Result<Summary, Error> {
        self.sink.outcome().unwrap_or_else(|| {
            self.sink.announce(Event::RunFailed { cause: error.to_string() });
            Err(error)
        })
    }
}

/// Writes each event down and then passes it on, before the scheduler acts on it.
#[derive(Debug)]
struct EventSink {
    state: Mutex<State>,
    notices: Port<Notice>,
    /// Rings when an event could not be made durable, so that the scheduler must not go on.
    failed: Notify,
    has_failed: AtomicBool,
    tenure: Option<Tenure>,
}

#[derive(Debug)]
struct State {
    recorder: Recorder,
    step: u64,
    checkpoint: Option<u64>,
    /// The run's last event. None is recorded after it.
    last: Option<Event>,
    /// Whether the workload's code has changed since the last step.
    is_code_untried: bool,
}

impl State {
    /// What to tell a user who has edited the workload since the run's last launch.
    fn note_code(&mut self, event: &Event) -> Option<String> {
        match event {
            Event::RevisionRecorded { revision } => {
                let changed = self.recorder.record().revisions.last()?.edited(revision)?;
                self.is_code_untried = true;
                return Some(format!("the code has changed since the last launch: {changed}"));
            }
            Event::StepCommitted { .. } => self.is_code_untried = false,
            Event::RunFinished { .. } if self.is_code_untried => {
                let advice = "give another --run-dir, or more --steps or --epochs";
                return Some(format!(
                    "the run was finished already, so nothing was trained with the changed code: {advice}"
                ));
            }
            _ => {}
        }
        None
    }
}

impl EventSink {
    fn outcome(&self) -> Option<Result<Summary, Error>> {
        self.state.lock().last.as_ref().and_then(outcome)
    }

    async fn deposed(&self) {
        match &self.tenure {
            Some(tenure) => tenure.lapsed().await,
            None => std::future::pending().await,
        }
    }

    /// `port`, but shut to what `acts` once another scheduler may lead, or this one has acted on an
    /// event that is not durable. The actor is killed then, but may have more actions in hand.
    fn fence<T: Send + 'static>(self: &Arc<Self>, port: Port<T>, acts: fn(&T) -> bool) -> Port<T> {
        let sink = Arc::clone(self);
        Port::new(move |message| {
            let leads = !sink.has_failed.load(Ordering::SeqCst) && sink.tenure.check().is_ok();
            if leads || !acts(&message) {
                port.send(message);
            }
        })
    }

    fn announce(&self, mut event: Event) {
        let mut state = self.state.lock();
        if state.last.is_some() || self.tenure.check().is_err() {
            return;
        }
        state.note_code(&event).into_iter().for_each(|it| self.notices.send(Notice::Warning(it)));
        let mended = state.recorder.mend();
        match mended.and_then(|warning| state.recorder.persist(&event).map(|()| warning)) {
            Ok(warning) => {
                warning.into_iter().for_each(|it| self.notices.send(Notice::Warning(it)))
            }
            Err(RunDirError::Deposed(_)) => return,
            Err(error) => {
                event = Event::RunFailed { cause: error.to_string() };
                self.has_failed.store(true, Ordering::SeqCst);
                self.failed.notify_one();
            }
        }
        if let Some(warning) = state.recorder.log(&event) {
            self.notices.send(Notice::Warning(warning));
        }
        let json = || serde_json::to_string(&event).unwrap_or_default();
        match event {
            Event::StepCommitted { .. } | Event::Merged { .. } | Event::Gossiped { .. } => {
                tracing::debug!(target: "flockstep::events", "{}", json());
            }
            _ => tracing::info!(target: "flockstep::events", "{}", json()),
        }
        state.step = step_of(&event).unwrap_or(state.step);
        if let Event::CheckpointSaved { step } | Event::CheckpointRestored { step, .. } = event {
            state.checkpoint = Some(step);
        }
        state.last = outcome(&event).map(|_| event.clone());
        self.notices.send(Notice::Event(event));
    }
}
