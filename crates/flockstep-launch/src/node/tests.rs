use std::future::{pending, ready};
use std::marker::PhantomData;
use std::path::Path;
use std::time::Duration;

use flockstep_core::message::control::{DeviceMsg, Ending, Report, SchedulerMsg};
use flockstep_core::{Digest, Port, SessionId};
use flockstep_run::{Claim, ErrorKind};
use flockstep_testing as testing;
use flockstep_testing::{Mailbox, events, mailbox, soon};
use ractor::{Actor, ActorProcessingErr, ActorRef, ActorStatus};

use flockstep_core::{Event, Summary};

use super::worker::WorkerActors;
use super::*;

type Reaction = Box<dyn Fn() -> Result<(), ActorProcessingErr> + Send>;

/// An actor that has one reaction to every message.
struct Puppet<M>(PhantomData<fn(M)>);

impl<M: ractor::Message> Actor for Puppet<M> {
    type Msg = M;
    type State = Reaction;
    type Arguments = Reaction;

    async fn pre_start(
        &self,
        _: ActorRef<M>,
        react: Reaction,
    ) -> Result<Reaction, ActorProcessingErr> {
        Ok(react)
    }

    async fn handle(
        &self,
        _: ActorRef<M>,
        _: M,
        react: &mut Reaction,
    ) -> Result<(), ActorProcessingErr> {
        react()
    }
}

const SESSION: SessionId = SessionId(3);
const NEVER: Duration = Duration::from_hours(1);

/// A worker whose device has opened a session.
async fn started(drain_timeout: Duration) -> (WorkerActors, Mailbox<SchedulerMsg>) {
    let (port, mut scheduler) = mailbox();
    let node = WorkerActors::new(port, drain_timeout).await.unwrap();
    node.scheduler().send(SchedulerMsg::Connect { session: SESSION, device: Port::new(drop) });
    scheduler.next().await;
    (node, scheduler)
}

async fn spawn(
    node: &mut WorkerActors,
    name: &'static str,
    react: Reaction,
) -> ActorRef<DeviceMsg> {
    node.tree.spawn(name, Puppet(PhantomData), react).await.unwrap()
}

async fn last_words(scheduler: &mut Mailbox<SchedulerMsg>) -> String {
    let SchedulerMsg::Report { session: SESSION, report: Report::Failed { cause } } =
        scheduler.next().await
    else {
        panic!("the scheduler was not told why");
    };
    assert!(matches!(scheduler.next().await, SchedulerMsg::Disconnect { session: SESSION }));
    cause
}

#[tokio::test]
async fn any_actor_that_panics_fails_or_stops_ends_its_worker_with_the_cause() {
    const NAMES: [&str; 3] = ["communication", "checkpoint", "device"];
    for (victim, name) in NAMES.into_iter().enumerate() {
        for fate in ["failed: a panic", "failed: an error", "stopped: killed"] {
            let (mut node, mut scheduler) = started(NEVER).await;
            let mut actors = Vec::new();
            for name in NAMES {
                let react = move || match fate {
                    "failed: a panic" => panic!("a panic"),
                    _ => Err("an error".into()),
                };
                actors.push(spawn(&mut node, name, Box::new(react)).await);
            }
            match fate {
                "stopped: killed" => actors[victim].kill(),
                _ => actors[victim].send_message(DeviceMsg::Drain).unwrap(),
            }
            let ending = soon(node.watch(actors[2].clone().into(), pending())).await;
            let cause = format!("the {name} actor {fate}");
            assert_eq!(last_words(&mut scheduler).await, cause);
            assert_eq!(ending, Ending::Failed(cause));
            assert!(actors.iter().all(|actor| actor.get_status() == ActorStatus::Stopped));
        }
    }
}

#[tokio::test]
async fn a_device_that_drains_speaks_for_itself() {
    let (mut node, scheduler) = started(NEVER).await;
    let ended = node.ended();
    let react = move || {
        ended.send(Ending::Drained);
        Ok(())
    };
    let device = spawn(&mut node, "device", Box::new(react)).await;
    assert_eq!(soon(node.watch(device.into(), ready(()))).await, Ending::Drained);
    assert!(scheduler.is_empty());
}

#[tokio::test]
async fn a_device_that_does_not_drain_is_ended_at_the_timeout() {
    let (mut node, mut scheduler) = started(Duration::from_millis(1)).await;
    let device = spawn(&mut node, "device", Box::new(|| Ok(()))).await;
    assert_eq!(soon(node.watch(device.into(), ready(()))).await, Ending::Drained);
    assert!(last_words(&mut scheduler).await.contains("--drain-timeout"));
}

/// A scheduler that does `react` with its port for events when it is asked to drain.
async fn scheduler(dir: &Path, drain_timeout: Duration, react: fn(&Port<Event>)) -> Scheduler {
    let (_lock, mut config) = Claim::new(testing::config(dir)).unwrap().commit().unwrap();
    config.drain_timeout = drain_timeout;
    let actor = Puppet::<SchedulerMsg>(PhantomData);
    let started =
        Scheduler::start_actor(&config, None, None, Port::new(drop), actor, |arguments| {
            Box::new(move || {
                react(&arguments.events);
                Ok(())
            })
        });
    started.await.unwrap()
}

#[tokio::test]
async fn a_scheduler_that_panics_ends_its_node_and_leaves_the_verdict_to_its_starter() {
    let dir = tempfile::tempdir().unwrap();
    let mut scheduler = scheduler(dir.path(), NEVER, |_| panic!("a bug")).await;
    let error = soon(scheduler.wait(ready(()))).await.unwrap_err();
    assert!(matches!(events(dir.path())[..], [Event::SchedulerStarted { term: 1, .. }]));
    assert_eq!(scheduler.fail(error).unwrap_err().kind(), ErrorKind::Failed);
    let cause = "the scheduler actor failed: a bug".into();
    assert_eq!(events(dir.path()).pop(), Some(Event::RunFailed { cause }));
}

#[tokio::test]
async fn a_scheduler_that_does_not_drain_is_ended_at_the_timeout() {
    let dir = tempfile::tempdir().unwrap();
    let mut scheduler = scheduler(dir.path(), Duration::from_millis(1), |_| {}).await;
    assert_eq!(soon(scheduler.wait(ready(()))).await.unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(events(dir.path()).pop(), Some(Event::RunStopped { step: 0, checkpoint: None }));
}

#[tokio::test]
async fn a_run_whose_summary_cannot_be_written_has_failed() {
    let dir = tempfile::tempdir().unwrap();
    let mut scheduler = scheduler(dir.path(), NEVER, |events| {
        let summary = Summary::new(1, Digest::of(b""), None, [].into());
        events.send(Event::RunFinished { summary, note: None });
    })
    .await;
    std::fs::create_dir(dir.path().join("summary.json")).unwrap();
    let error = soon(scheduler.wait(ready(()))).await.unwrap_err();
    assert!(error.to_string().contains("summary.json"), "{error}");
    assert!(matches!(events(dir.path())[1..], [Event::RunFailed { .. }]));
}
