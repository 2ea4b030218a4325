//! Workers' metrics on their way to the scheduler, on a connection that no step waits for.

use std::time::Duration;

use flockstep_core::{RunId, WorkerId, codec};
use flockstep_observe::{Inbox, Registry};
use flockstep_security::Security;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use super::client::{channel, versioned};
use super::proto::readings_client::ReadingsClient;
use super::proto::readings_server::{Readings, ReadingsServer};
use super::proto::{Call, Wanted};
use super::server::check_protocol;
use super::session::InFlight;
use super::{LINGER, MAX_FRAME_BYTES, Target};

const SEND_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// The scheduler's end.
#[derive(Debug, Clone)]
pub struct Collector {
    run: RunId,
    inbox: Inbox,
    spans: bool,
    streams: InFlight,
}

impl Collector {
    /// It asks for `spans` too, for a trace.
    pub fn new(run: RunId, inbox: Inbox, spans: bool) -> Self {
        Self { run, inbox, spans, streams: InFlight::default() }
    }

    pub fn add_to(&self, routes: Routes) -> Routes {
        let service = ReadingsServer::new(self.clone());
        routes.add_service(service.max_decoding_message_size(MAX_FRAME_BYTES))
    }

    /// Waits briefly for each worker's last reading.
    pub async fn flush(&self) {
        self.streams.flush().await;
    }
}

#[tonic::async_trait]
impl Readings for Collector {
    type SendStream = BoxStream<Wanted>;

    async fn send(
        &self,
        request: Request<Streaming<Call>>,
    ) -> Result<Response<Self::SendStream>, Status> {
        check_protocol(&request)?;
        let (mut calls, (wanted, answers)) = (request.into_inner(), mpsc::channel(1));
        wanted.try_send(Wanted { spans: self.spans }).ok();
        let (run, inbox, in_flight) = (self.run.0, self.inbox.clone(), self.streams.enter());
        tokio::spawn(async move {
            while let Ok(Some(call)) = calls.message().await
                && call.run == Some(run)
                && let Ok((worker, reading)) = codec::decode(&call.body)
            {
                inbox.send(worker, reading);
            }
            drop((wanted, in_flight));
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(answers).map(Ok))))
    }
}

/// The worker's end. It sends this process's readings to whichever scheduler the run has.
#[derive(Debug)]
pub struct Reporter {
    task: JoinHandle<()>,
    stop: watch::Sender<()>,
}

impl Reporter {
    pub fn start(target: Target, security: Security, run: RunId, id: WorkerId) -> Self {
        let (registry, (stop, mut stopped)) = (Registry::global(), watch::channel(()));
        // Until a scheduler says otherwise, so that a trace has the start.
        registry.keep_spans(true);
        let task = tokio::spawn(async move {
            loop {
                let link = Connection { registry: &registry, run, id, stopped: stopped.clone() };
                target.while_it_leads(link.report(&target, &security)).await.ok();
                if timeout(RETRY_AFTER, stopped.changed()).await.is_ok() {
                    return;
                }
            }
        });
        Self { task, stop }
    }

    /// Sends a last reading, and waits briefly for the scheduler to have it.
    pub async fn flush(self) {
        drop(self.stop);
        timeout(LINGER, self.task).await.ok();
    }
}

struct Connection<'a> {
    registry: &'a Registry,
    run: RunId,
    id: WorkerId,
    stopped: watch::Receiver<()>,
}

impl Connection<'_> {
    /// Reports until the worker stops or the connection ends.
    async fn report(mut self, target: &Target, security: &Security) -> Option<()> {
        let mut client = ReadingsClient::new(channel(target, security).await.ok()?.0);
        let (calls, sent) = mpsc::channel(1);
        let answers = client.send(versioned(ReceiverStream::new(sent))).await;
        let mut answers = answers.ok()?.into_inner();
        self.registry.keep_spans(answers.message().await.ok()??.spans);
        let mut is_last = false;
        loop {
            let body = codec::encode(&(self.id, self.registry.take())).ok()?;
            calls.send(Call { run: Some(self.run.0), body }).await.ok()?;
            if is_last {
                drop(calls);
                return answers.message().await.ok().map(drop);
            }
            tokio::select! {
                () = sleep(SEND_EVERY) => {}
                _ = self.stopped.changed() => is_last = true,
                _ = answers.message() => return None,
            }
        }
    }
}
