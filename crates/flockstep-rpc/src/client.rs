//! The worker's end: asks a scheduler about its run, and then stands in for it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use flockstep_core::config::SECRET_VARIABLE;
use flockstep_core::message::control::{DeviceMsg, SchedulerMsg};
use flockstep_core::{Port, RunId, SessionId};
use flockstep_security::grpc::root_cause;
use flockstep_security::{HandshakeError, Security, grpc};
use tokio::runtime::Handle;
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use super::proto::control_client::ControlClient;
use super::proto::{DescribeRequest, DescribeResponse};
use super::session::{End, InFlight, Outbox};
use super::{
    Description, MAX_FRAME_BYTES, PROTOCOL, PROTOCOL_HEADER, RpcError, Target, version_mismatch,
};

const FIRST_RETRY: Duration = Duration::from_millis(5);
const LONGEST_RETRY: Duration = Duration::from_millis(250);

/// Why a scheduler gave no answer.
#[derive(Debug)]
pub(super) enum Failure {
    /// The two do not belong together, so it is no use to try again.
    Refused(String),
    Passing(String),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::FailedPrecondition => Self::Refused(status.message().into()),
            _ => Self::Passing(root_cause(&status)),
        }
    }
}

/// A connection to `target`, and the address that answered.
pub(super) async fn channel(
    target: &Target,
    security: &Security,
) -> Result<(Channel, SocketAddr), Failure> {
    let mut failure = "its name has no address".to_owned();
    for address in target.resolve().await.map_err(Failure::Passing)? {
        match grpc::connect(address, security).await {
            Ok(channel) => return Ok((channel, address)),
            Err(error) if error.is_refusal() => return Err(Failure::Refused(advise(&error))),
            Err(error) => failure = error.to_string(),
        }
    }
    Err(Failure::Passing(failure))
}

/// `refusal`, with the settings that would mend it.
fn advise(refusal: &HandshakeError) -> String {
    use HandshakeError::{LacksSecret, LacksTls, NeedsSecret, NeedsTls, WrongSecret};
    match refusal {
        NeedsSecret | LacksSecret | WrongSecret => {
            format!("{refusal} (--credentials, --secret-file or {SECRET_VARIABLE})")
        }
        NeedsTls | LacksTls => format!("{refusal} (--credentials or --tls-dir)"),
        _ => refusal.to_string(),
    }
}

pub(super) async fn connect(
    target: &Target,
    security: &Security,
) -> Result<(ControlClient<Channel>, SocketAddr), Failure> {
    let (channel, address) = channel(target, security).await?;
    Ok((ControlClient::new(channel).max_decoding_message_size(MAX_FRAME_BYTES), address))
}

pub(super) fn versioned<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(PROTOCOL_HEADER, MetadataValue::from_static(PROTOCOL));
    request
}

/// Asks `target` about its run until it answers or `timeout` is over. Says where it answered.
pub async fn describe(
    target: &Target,
    security: &Security,
    timeout: Duration,
) -> Result<(Description, SocketAddr), RpcError> {
    let incompatible = |reason| RpcError::Incompatible { target: target.to_string(), reason };
    let mut cause = "it stayed silent".to_owned();
    let attempts = async {
        let mut pause = FIRST_RETRY;
        loop {
            let attempt = async {
                let (mut client, at) = connect(target, security).await?;
                Ok((client.describe(versioned(DescribeRequest {})).await?.into_inner(), at))
            };
            cause = match target.while_it_leads(attempt).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(Failure::Refused(reason))) => return Err(incompatible(reason)),
                Ok(Err(Failure::Passing(cause))) | Err(cause) => cause,
            };
            tracing::info!("waiting for a scheduler at {target}: {cause}");
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_RETRY);
        }
    };
    let Ok(answer) = tokio::time::timeout(timeout, attempts).await else {
        let cause = target.absence().unwrap_or(cause);
        return Err(RpcError::Unreachable { target: target.to_string(), timeout, cause });
    };
    let (answer, address) = answer?;
    let found = RunId(answer.run);
    if answer.protocol != PROTOCOL {
        return Err(incompatible(version_mismatch(PROTOCOL, &answer.protocol)));
    }
    if let Target::RunDir { run: expected, .. } = *target
        && expected != found
    {
        return Err(RpcError::WrongRun { target: target.to_string(), expected, found });
    }
    let DescribeResponse { settings, working_directory, address: dialled, job, measures, .. } =
        answer;
    let dialled = dialled.parse().unwrap_or(address);
    Ok((
        Description { run: found, settings, working_directory, address: dialled, job, measures },
        address,
    ))
}

/// Takes a device's messages to a scheduler in another process.
#[derive(Debug)]
pub struct Proxy {
    target: Target,
    security: Security,
    runtime: Handle,
    open: DashMap<SessionId, Arc<Outbox>>,
    in_flight: InFlight,
}

impl Proxy {
    pub fn new(target: Target, security: Security) -> Arc<Self> {
        let (runtime, open, in_flight) = (Handle::current(), DashMap::new(), InFlight::default());
        Arc::new(Self { target, security, runtime, open, in_flight })
    }

    /// The remote scheduler's mailbox.
    pub fn port(self: &Arc<Self>) -> Port<SchedulerMsg> {
        let proxy = Arc::clone(self);
        Port::new(move |message| match message {
            SchedulerMsg::Connect { session, device } => proxy.open(session, device),
            SchedulerMsg::Report { session, report } => {
                proxy.open.get(&session).inspect(|outbox| outbox.send(&report));
            }
            SchedulerMsg::Disconnect { session } => {
                proxy.open.get(&session).inspect(|outbox| outbox.end(End::Closed));
            }
            SchedulerMsg::Drain | SchedulerMsg::Admin(_) => {
                tracing::warn!("{message:?} does not cross processes")
            }
        })
    }

    /// Ends every session, and waits briefly for the scheduler to read their last reports.
    pub async fn flush(&self) {
        self.open.iter().for_each(|outbox| outbox.end(End::Closed));
        self.in_flight.flush().await;
    }

    fn open(self: &Arc<Self>, session: SessionId, device: Port<DeviceMsg>) {
        let (outbox, reports) = Outbox::new();
        self.open.insert(session, Arc::clone(&outbox));
        let (proxy, in_flight) = (Arc::clone(self), self.in_flight.enter());
        self.runtime.spawn(async move {
            let target = &proxy.target;
            let deliver = |command| device.send(DeviceMsg::Command { session, command });
            let talk = async {
                let commands = match connect(target, &proxy.security).await {
                    Ok((mut client, _)) => client.session(versioned(reports)).await,
                    Err(Failure::Refused(cause) | Failure::Passing(cause)) => return cause,
                };
                match commands {
                    Ok(commands) => outbox.read(commands.into_inner(), deliver).await,
                    Err(status) => root_cause(&status),
                }
            };
            let connection = async { target.while_it_leads(talk).await.unwrap_or_else(|why| why) };
            let lost = |cause| {
                device
                    .send(DeviceMsg::Disconnected { session, cause: format!("{target}: {cause}") });
            };
            outbox.drive(connection, lost).await;
            proxy.open.remove(&session);
            drop(in_flight);
        });
    }
}
