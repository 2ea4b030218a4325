//! The scheduler's end of users' requests, and of the store that it serves to other hosts.

use std::sync::Arc;

use flockstep_checkpoint::Store;
use flockstep_coordinator::Coordinator;
use flockstep_core::message::admin::{self, Applied, Refusal};
use flockstep_core::message::control::SchedulerMsg;
use flockstep_core::patch::Settings;
use flockstep_core::rewind::Rewind;
use flockstep_core::{Port, RunId};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::MAX_FRAME_BYTES;
use super::proto::admin_server::{Admin, AdminServer};
use super::proto::{Call, Reply};
use super::server::check_protocol;

/// The relayed operations that run at once. Each has a thread and at most a frame of data.
const MOST_RELAYED: usize = 8;

/// What a user asks. Each variant's text names the type of its answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// [`Overview`].
    Status,
    /// `Result<u64, String>`.
    Save,
    /// [`Verdict`].
    Patch { settings: Settings, after: Option<u64> },
    /// `Result<SetAside, String>`.
    Rewind(Rewind),
}

pub type Verdict = Result<Applied, Refusal>;

/// All that `status` shows.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// A coordinator by itself has no run.
    pub run: Option<admin::Status>,
    pub coordinator: flockstep_coordinator::Status,
}

/// The parts of a live run that are served.
#[derive(Debug, Clone)]
pub struct Served {
    pub run: RunId,
    pub scheduler: Port<SchedulerMsg>,
    pub store: Store,
}

pub fn add_admin(routes: Routes, coordinator: Coordinator, served: Option<Served>) -> Routes {
    let service = Service { coordinator, served, relayed: Arc::new(Semaphore::new(MOST_RELAYED)) };
    routes.add_service(AdminServer::new(service).max_decoding_message_size(MAX_FRAME_BYTES))
}

struct Service {
    coordinator: Coordinator,
    served: Option<Served>,
    relayed: Arc<Semaphore>,
}

impl Service {
    fn body(&self, request: Request<Call>) -> Result<Vec<u8>, Status> {
        check_protocol(&request)?;
        let (Call { run, body }, ours) =
            (request.into_inner(), self.served.as_ref().map(|s| s.run));
        match run.map(RunId).filter(|&meant| Some(meant) != ours) {
            Some(meant) => {
                Err(Status::failed_precondition(format!("it does not have run {meant}")))
            }
            None => Ok(body),
        }
    }

    fn served(&self) -> Result<&Served, Status> {
        let alone = || Status::failed_precondition("it is only a coordinator, and has no run");
        self.served.as_ref().ok_or_else(alone)
    }

    async fn scheduler<T: Send + 'static>(
        &self,
        request: impl FnOnce(Port<T>) -> admin::Request,
    ) -> Result<T, Status> {
        let (answer, mut answered) = mpsc::channel(1);
        let reply = Port::new(move |value| drop(answer.try_send(value)));
        self.served()?.scheduler.send(SchedulerMsg::Admin(request(reply)));
        answered.recv().await.ok_or_else(|| Status::unavailable("it stopped before it answered"))
    }
}

#[tonic::async_trait]
impl Admin for Service {
    async fn ask(&self, request: Request<Call>) -> Result<Response<Reply>, Status> {
        let question = serde_json::from_slice(&self.body(request)?)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let body = match question {
            Question::Status => {
                let run = match self.served {
                    Some(_) => Some(self.scheduler(admin::Request::Status).await?),
                    None => None,
                };
                serde_json::to_vec(&Overview { run, coordinator: self.coordinator.status() })
            }
            Question::Save => serde_json::to_vec(&self.scheduler(admin::Request::Save).await?),
            Question::Rewind(rewind) => {
                serde_json::to_vec(&self.scheduler(|it| admin::Request::Rewind(rewind, it)).await?)
            }
            Question::Patch { settings, after } => {
                let patch = |reply| admin::Request::Patch { settings, after, reply };
                serde_json::to_vec(&self.scheduler(patch).await?)
            }
        };
        let body = body.map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(Reply { body }))
    }

    async fn relay(&self, request: Request<Call>) -> Result<Response<Reply>, Status> {
        let (call, store) = (self.body(request)?, self.served()?.store.clone());
        let turn = Arc::clone(&self.relayed).acquire_owned().await;
        let served = tokio::task::spawn_blocking(move || turn.map(|_turn| store.serve(&call)));
        let body = served.await.ok().and_then(Result::ok);
        Ok(Response::new(Reply { body: body.ok_or_else(|| Status::internal("its store failed"))? }))
    }
}
