//! The scheduler's end: turns each stream into a session of the local scheduler actor.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use flockstep_core::message::control::{DeviceMsg, SchedulerMsg};
use flockstep_core::{Port, SessionId};
use flockstep_run::Error;
use flockstep_security::{Security, SecurityError, grpc};
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;
use tonic::codegen::BoxStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use super::proto::control_server::{Control, ControlServer};
use super::proto::{DescribeRequest, DescribeResponse, Frame};
use super::session::{InFlight, Outbox};
use super::{Description, MAX_FRAME_BYTES, PROTOCOL, PROTOCOL_HEADER, RpcError, version_mismatch};

/// Every worker of a run may connect at once, while no scheduler is there to accept.
const BACKLOG: i32 = 4096;

/// Binds `address` if `security` allows that, and says which address it came to.
pub fn listen(address: &str, security: &Security) -> Result<(TcpListener, SocketAddr), Error> {
    listen_for("--listen", address, security)
}

/// The same, for an address that `flag` gives.
pub fn listen_for(
    flag: &'static str,
    address: &str,
    security: &Security,
) -> Result<(TcpListener, SocketAddr), Error> {
    let failed = |cause| RpcError::Listen { address: address.into(), cause, flag };
    let resolved = Vec::from_iter(address.to_socket_addrs().map_err(failed)?);
    resolved.iter().try_for_each(|address| security.check_listen(address.ip()))?;
    let bind = || {
        let listener = TcpListener::bind(&resolved[..])?;
        rustix::net::listen(&listener, BACKLOG)?;
        listener.local_addr().map(|bound| (listener, bound))
    };
    Ok(bind().map_err(failed)?)
}

/// Serves the control plane until it is dropped.
#[derive(Debug)]
pub struct Server {
    task: JoinHandle<Result<(), tonic::transport::Error>>,
    sessions: InFlight,
}

impl Server {
    /// Serves workers' sessions beside the `others`.
    pub fn start(
        listener: TcpListener,
        security: &Security,
        description: Description,
        scheduler: Port<SchedulerMsg>,
        others: Routes,
    ) -> Result<Self, SecurityError> {
        let server = grpc::Server::new(listener, security)?;
        let sessions = InFlight::default();
        let service =
            Service { description, scheduler, sessions: sessions.clone(), next: AtomicU64::new(0) };
        let service = ControlServer::new(service).max_decoding_message_size(MAX_FRAME_BYTES);
        Ok(Self { task: tokio::spawn(server.serve(others.add_service(service))), sessions })
    }

    /// Takes no more connections, and waits briefly for the workers to read their last commands.
    pub async fn flush(self) {
        self.task.abort();
        self.sessions.flush().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Service {
    description: Description,
    scheduler: Port<SchedulerMsg>,
    sessions: InFlight,
    /// Sessions are numbered here, so that no worker can name another's.
    next: AtomicU64,
}

pub(super) fn check_protocol<T>(request: &Request<T>) -> Result<(), Status> {
    let theirs = request.metadata().get(PROTOCOL_HEADER).and_then(|value| value.to_str().ok());
    match theirs.unwrap_or("none") {
        PROTOCOL => Ok(()),
        theirs => Err(Status::failed_precondition(version_mismatch(theirs, PROTOCOL))),
    }
}

#[tonic::async_trait]
impl Control for Service {
    type SessionStream = BoxStream<Frame>;

    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<DescribeResponse>, Status> {
        check_protocol(&request)?;
        let Description { run, settings, working_directory, address, job, measures } =
            self.description.clone();
        let (protocol, run, address) = (PROTOCOL.into(), run.0, address.to_string());
        Ok(Response::new(DescribeResponse {
            protocol,
            run,
            settings,
            working_directory,
            address,
            job,
            measures,
        }))
    }

    async fn session(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        check_protocol(&request)?;
        let session = SessionId(self.next.fetch_add(1, Ordering::Relaxed));
        let (outbox, commands) = Outbox::new();
        let device = Arc::clone(&outbox);
        let device = Port::new(move |message| match message {
            DeviceMsg::Command { command, .. } => device.send(&command),
            DeviceMsg::Disconnected { cause, .. } => device.close(cause),
            DeviceMsg::Drain => tracing::warn!("a drain does not cross processes"),
        });
        let (scheduler, in_flight) = (self.scheduler.clone(), self.sessions.enter());
        scheduler.send(SchedulerMsg::Connect { session, device });
        tokio::spawn(async move {
            let deliver = |report| scheduler.send(SchedulerMsg::Report { session, report });
            let lost = |cause| {
                tracing::debug!(?session, cause, "a session ended");
                scheduler.send(SchedulerMsg::Disconnect { session });
            };
            outbox.drive(outbox.read(request.into_inner(), deliver), lost).await;
            drop(in_flight);
        });
        Ok(Response::new(Box::pin(commands.map(Ok))))
    }
}
