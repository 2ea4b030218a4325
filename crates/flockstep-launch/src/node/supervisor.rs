//! The root of a node's actors. It restarts none: they hold one replica between them, and a fresh
//! node gets that from its peers.

use std::time::Duration;

use flockstep_run::Cause;
use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::mpsc;

/// How long actors get to finish the message in hand before they are killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// An actor, and what became of it. Each sends one.
type Exit = (ActorId, String);

struct Supervisor;

impl Actor for Supervisor {
    type Msg = ();
    type State = mpsc::UnboundedSender<Exit>;
    type Arguments = Self::State;

    async fn pre_start(
        &self,
        _: ActorRef<()>,
        exits: Self::State,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(exits)
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        exits: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let (actor, fate) = match event {
            SupervisionEvent::ActorFailed(actor, cause) => (actor, format!("failed: {cause}")),
            SupervisionEvent::ActorTerminated(actor, _, reason) => {
                (actor, format!("stopped: {}", reason.as_deref().unwrap_or("it gave no reason")))
            }
            _ => return Ok(()),
        };
        drop(exits.send((actor.get_id(), fate)));
        Ok(())
    }
}

/// A supervisor and the actors linked to it. Dropping it kills them all.
#[derive(Debug)]
pub(super) struct Tree {
    root: ActorRef<()>,
    names: Vec<(ActorId, &'static str)>,
    exits: mpsc::UnboundedReceiver<Exit>,
}

impl Tree {
    pub(super) async fn new() -> Result<Self, Cause> {
        let (sender, exits) = mpsc::unbounded_channel();
        let (root, _) = Actor::spawn(None, Supervisor, sender)
            .await
            .map_err(|error| Cause::Failed(format!("the supervisor cannot start: {error}")))?;
        Ok(Self { root, names: Vec::new(), exits })
    }

    /// Starts an actor under the supervisor. Messages call it the `name` actor.
    pub(super) async fn spawn<A: Actor>(
        &mut self,
        name: &'static str,
        actor: A,
        arguments: A::Arguments,
    ) -> Result<ActorRef<A::Msg>, Cause> {
        let (actor, _) = Actor::spawn_linked(None, actor, arguments, self.root.get_cell())
            .await
            .map_err(|error| Cause::Failed(format!("the {name} actor cannot start: {error}")))?;
        self.names.push((actor.get_id(), name));
        Ok(actor)
    }

    /// Waits for an actor to end, and says which did and how.
    pub(super) async fn exit(&mut self) -> String {
        let Some((id, fate)) = self.exits.recv().await else {
            return "the supervisor stopped".into();
        };
        let name = self.names.iter().find(|(actor, _)| *actor == id);
        format!("the {} actor {fate}", name.map_or("linked", |(_, name)| name))
    }

    pub(super) fn kill(&self) {
        self.root.kill();
    }

    pub(super) async fn stop(self) {
        self.root.stop_children_and_wait(None, Some(STOP_TIMEOUT)).await;
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.kill();
    }
}
