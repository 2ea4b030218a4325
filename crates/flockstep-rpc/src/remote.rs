//! The other end of [`admin`](super::admin): a scheduler as a user's tools and a distant store see it.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use flockstep_checkpoint::Store;
use flockstep_core::RunId;
use flockstep_security::Security;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;

use super::client::{Failure, channel, versioned};
use super::proto::Call;
use super::proto::admin_client::AdminClient;
use super::{MAX_FRAME_BYTES, Question, RpcError, Target};

/// A scheduler or a coordinator in another process. Each call has a connection of its own, so it
/// finds a scheduler that has been replaced, and never holds up a worker's session.
#[derive(Debug, Clone)]
pub struct Remote {
    pub target: Target,
    pub security: Security,
    /// The run that it must have, if that is known.
    pub run: Option<RunId>,
    /// The longest that one call may take.
    pub timeout: Duration,
}

impl Remote {
    pub async fn ask<T: DeserializeOwned>(&self, question: &Question) -> Result<T, RpcError> {
        let malformed = |error: serde_json::Error| self.failed(error.to_string());
        let body = self.call(serde_json::to_vec(question).map_err(malformed)?, false).await?;
        serde_json::from_slice(&body).map_err(malformed)
    }

    /// Finds out whether the scheduler lets this program in, which its store's errors would blur.
    pub async fn greet(&self) -> Result<(), RpcError> {
        self.attempt(channel(&self.target, &self.security)).await.map(drop)
    }

    /// The scheduler's store. Its methods block, and must not be called on this runtime's threads.
    pub fn store(self) -> Store {
        let runtime = Handle::current();
        Store::relayed(format!("the store at {}", self.target), move |body| {
            let ((answer, answered), remote) = (mpsc::sync_channel(1), self.clone());
            runtime.spawn(async move { answer.send(remote.call(body, true).await) });
            answered.recv().map_err(io::Error::other)?.map_err(io::Error::other)
        })
    }

    async fn call(&self, body: Vec<u8>, for_store: bool) -> Result<Vec<u8>, RpcError> {
        let call = async {
            let (channel, _) = channel(&self.target, &self.security).await?;
            let mut client = AdminClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES);
            let call = versioned(Call { run: self.run.map(|run| run.0), body });
            let reply = if for_store { client.relay(call).await } else { client.ask(call).await };
            Ok(reply?.into_inner().body)
        };
        self.attempt(call).await
    }

    async fn attempt<T>(
        &self,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, RpcError> {
        match tokio::time::timeout(self.timeout, self.target.while_it_leads(call)).await {
            Ok(Ok(Ok(answer))) => Ok(answer),
            Ok(Ok(Err(Failure::Refused(reason)))) => {
                Err(RpcError::Refuses { target: self.target.to_string(), reason })
            }
            Ok(Ok(Err(Failure::Passing(cause))) | Err(cause)) => Err(self.failed(cause)),
            Err(_) => Err(self.failed(self.target.absence().unwrap_or_else(|| {
                format!("it was silent for {}", humantime::format_duration(self.timeout))
            }))),
        }
    }

    fn failed(&self, cause: String) -> RpcError {
        RpcError::NoAnswer { target: self.target.to_string(), cause }
    }
}
