//! The actor: a mailbox and a place in a supervision tree for the endpoint's thread.

use std::sync::Arc;

use flockstep_core::Port;
use flockstep_core::message::comm::CommMsg;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::sync::oneshot;

use crate::Endpoint;
use crate::driver::Driver;

/// The communication actor. It takes [`CommMsg`]s, and its arguments are an [`Endpoint`].
///
/// It fails if its thread panics. When it stops, every unfinished task is answered with
/// [`Stopped`](flockstep_core::message::comm::CommError::Stopped).
#[derive(Debug, Clone, Copy, Default)]
pub struct CommActor;

/// The state of a [`CommActor`]. It is public only because `Actor` names it.
#[derive(Debug)]
pub struct CommState {
    driver: Arc<Driver>,
    exited: oneshot::Receiver<()>,
}

impl Drop for CommState {
    fn drop(&mut self) {
        self.driver.stop();
    }
}

impl Actor for CommActor {
    type Msg = CommMsg;
    type State = CommState;
    type Arguments = Endpoint;

    async fn pre_start(
        &self,
        myself: ActorRef<CommMsg>,
        endpoint: Endpoint,
    ) -> Result<CommState, ActorProcessingErr> {
        let (exit, exited) = oneshot::channel();
        let (driver, _) = Driver::start(endpoint, move || {
            // Any message makes the handler see a panic.
            let _ = myself.send_message(CommMsg::Stats(Port::new(drop)));
            let _ = exit.send(());
        })?;
        Ok(CommState { driver, exited })
    }

    async fn handle(
        &self,
        _: ActorRef<CommMsg>,
        message: CommMsg,
        state: &mut CommState,
    ) -> Result<(), ActorProcessingErr> {
        state.driver.tell(message);
        match state.driver.panic() {
            Some(panic) => Err(format!("the communication thread panicked: {panic}").into()),
            None => Ok(()),
        }
    }

    async fn post_stop(
        &self,
        _: ActorRef<CommMsg>,
        state: &mut CommState,
    ) -> Result<(), ActorProcessingErr> {
        state.driver.stop();
        let _ = (&mut state.exited).await;
        Ok(())
    }
}
