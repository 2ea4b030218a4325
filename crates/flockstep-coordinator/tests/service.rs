//! The services and the server, over loopback.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use flockstep_coordinator::{CheckpointState, Coordinator, Security, Server};
use futures_util::{StreamExt, stream};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Streaming};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use tonic_reflection::pb::v1::{ServerReflectionRequest, ServerReflectionResponse};

use proto::coordinator_client::CoordinatorClient;

#[allow(unreachable_pub, reason = "generated")]
mod proto {
    tonic::include_proto!("distributed");
}

const HOUR: Duration = Duration::from_secs(3600);

/// Turns a hang into a failure.
async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it hangs")
}

async fn connect(address: SocketAddr) -> Channel {
    soon(Endpoint::from_shared(format!("http://{address}")).unwrap().connect()).await.unwrap()
}

/// Each server gets a loopback address to itself, so no other test can take a port that it closed.
async fn serve(coordinator: &Coordinator) -> (Server, Channel) {
    static HOST: AtomicU8 = AtomicU8::new(1);
    let host = Ipv4Addr::new(127, 0, 9, HOST.fetch_add(1, Ordering::Relaxed));
    let listener = TcpListener::bind((host, 0)).unwrap();
    let server =
        Server::start(listener, coordinator, &Security::default(), |routes| routes).unwrap();
    let channel = connect(server.address()).await;
    (server, channel)
}

async fn register(channel: &Channel, id: &str) -> Result<i32, Code> {
    let request = proto::RegisterWorkerRequest { worker_id: id.into(), address: "host:1".into() };
    let reply = soon(CoordinatorClient::new(channel.clone()).register_worker(request)).await;
    reply.map(|reply| reply.get_ref().rank).map_err(|status| status.code())
}

async fn watch(channel: &Channel, service: &str) -> Streaming<HealthCheckResponse> {
    let request = HealthCheckRequest { service: service.into() };
    soon(HealthClient::new(channel.clone()).watch(request)).await.unwrap().into_inner()
}

async fn next(watch: &mut Streaming<HealthCheckResponse>) -> Option<ServingStatus> {
    soon(watch.message()).await.unwrap().map(|reply| reply.status())
}

/// A call that lists the services and then stays in flight.
async fn reflect(channel: &Channel) -> Streaming<ServerReflectionResponse> {
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = ServerReflectionRequest { host: String::new(), message_request };
    let requests = stream::iter([request]).chain(stream::pending());
    let mut client = ServerReflectionClient::new(channel.clone());
    soon(client.server_reflection_info(requests)).await.unwrap().into_inner()
}

fn assert_closed(address: SocketAddr) {
    assert_eq!(TcpStream::connect(address).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[tokio::test]
async fn concurrent_workers_get_distinct_ranks_and_complete_a_checkpoint() {
    let coordinator = Coordinator::new(HOUR);
    let (server, _) = serve(&coordinator).await;
    let (address, barrier) = (server.address(), Arc::new(tokio::sync::Barrier::new(8)));
    let mut workers = tokio::task::JoinSet::new();
    for worker_id in (0..8).map(|worker| format!("w{worker}")) {
        let barrier = barrier.clone();
        workers.spawn(async move {
            let channel = connect(address).await;
            let rank = register(&channel, &worker_id).await.unwrap();
            barrier.wait().await;
            let mut client = CoordinatorClient::new(channel);
            let beat = proto::HeartbeatRequest { worker_id: worker_id.clone() };
            assert_eq!(client.heartbeat(beat).await.unwrap().get_ref().status, "OK");
            let start = proto::StartCheckpointRequest { epoch: 7, path: "/p".into() };
            let checkpoint_id =
                client.start_checkpoint(start).await.unwrap().into_inner().checkpoint_id;
            let end = proto::EndCheckpointRequest {
                worker_id: worker_id.clone(),
                epoch: 7,
                checkpoint_id,
            };
            client.end_checkpoint(end).await.unwrap();
            client.unregister_worker(proto::UnregisterWorkerRequest { worker_id }).await.unwrap();
            rank
        });
    }
    let mut ranks = soon(workers.join_all()).await;
    ranks.sort_unstable();
    assert_eq!(ranks, [0, 1, 2, 3, 4, 5, 6, 7]);
    let status = coordinator.status();
    assert_eq!((status.members.len(), status.checkpoints.len()), (0, 1));
    assert_eq!(status.checkpoints[0].workers.len(), 8);
    assert_eq!(status.checkpoints[0].state, CheckpointState::Complete);
}

#[tokio::test]
async fn a_status_shows_an_eviction_with_no_call_in_between() {
    let coordinator = Coordinator::new(Duration::ZERO);
    let (_server, channel) = serve(&coordinator).await;
    assert_eq!(register(&channel, "a").await, Ok(0));
    assert_eq!(coordinator.status().members, []);
    assert_eq!(register(&channel, "a").await, Ok(1));
}

#[tokio::test]
async fn the_routes_work_in_another_server() {
    let coordinator = Coordinator::new(HOUR);
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = incoming.local_addr().unwrap();
    let router = tonic::transport::Server::builder().add_routes(coordinator.routes());
    tokio::spawn(router.serve_with_incoming(incoming));
    let channel = connect(address).await;
    let mut health = watch(&channel, "").await;
    assert_eq!(next(&mut health).await, Some(ServingStatus::Serving));
    assert_eq!(register(&channel, "a").await, Ok(0));
    assert_eq!(register(&channel, "a").await, Err(Code::AlreadyExists));
    assert_eq!(coordinator.status().members[0].id, "a");
    assert!(futures_util::FutureExt::now_or_never(health.message()).is_none(), "the watch ended");
}

#[tokio::test]
async fn a_server_serves_the_routes_that_it_is_given() {
    let (first, second) = (Coordinator::new(HOUR), Coordinator::new(HOUR));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server =
        Server::start(listener, &first, &Security::default(), |_| second.routes()).unwrap();
    assert_eq!(register(&connect(server.address()).await, "a").await, Ok(0));
    assert_eq!((first.status().members.len(), second.status().members.len()), (0, 1));
}

#[tokio::test]
async fn reflection_v1_lists_every_service() {
    let (_server, channel) = serve(&Coordinator::new(HOUR)).await;
    let reply = soon(reflect(&channel).await.message()).await.unwrap().unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = reply.message_response else {
        panic!("no list of services");
    };
    let names: Vec<_> = list.service.iter().map(|service| service.name.as_str()).collect();
    let expected = [
        "distributed.Coordinator",
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
    ];
    assert_eq!(names, expected);
}

#[tokio::test]
async fn a_graceful_stop_tells_health_watchers_and_does_not_wait_for_them() {
    let (server, channel) = serve(&Coordinator::new(HOUR)).await;
    let mut known = watch(&channel, "distributed.Coordinator").await;
    let mut unknown = watch(&channel, "other").await;
    assert_eq!(next(&mut known).await, Some(ServingStatus::Serving));
    assert_eq!(next(&mut unknown).await, Some(ServingStatus::ServiceUnknown));
    let address = server.address();
    soon(server.stop(HOUR)).await;
    assert_closed(address);
    assert_eq!(next(&mut known).await, Some(ServingStatus::NotServing));
    assert_eq!((next(&mut known).await, next(&mut unknown).await), (None, None));
}

#[tokio::test]
async fn a_graceful_stop_lets_a_call_in_flight_finish() {
    let (server, channel) = serve(&Coordinator::new(HOUR)).await;
    let mut health = watch(&channel, "").await;
    assert_eq!(next(&mut health).await, Some(ServingStatus::Serving));
    let request_after_the_stop = stream::once(async move {
        assert_eq!(next(&mut health).await, Some(ServingStatus::NotServing));
        let message_request = Some(MessageRequest::ListServices(String::new()));
        ServerReflectionRequest { host: String::new(), message_request }
    });
    let mut client = ServerReflectionClient::new(channel);
    let mut call = soon(client.server_reflection_info(request_after_the_stop)).await.unwrap();
    soon(server.stop(HOUR)).await;
    assert!(soon(call.get_mut().message()).await.unwrap().is_some());
}

#[tokio::test]
async fn a_graceful_stop_cuts_a_call_that_outlasts_the_grace() {
    let (server, channel) = serve(&Coordinator::new(HOUR)).await;
    let mut call = reflect(&channel).await;
    assert!(soon(call.message()).await.unwrap().is_some());
    soon(server.stop(Duration::from_millis(20))).await;
    assert!(soon(call.message()).await.is_err());
}

#[tokio::test]
async fn an_abort_closes_the_port_and_every_connection() {
    let coordinator = Coordinator::new(HOUR);
    let (server, channel) = serve(&coordinator).await;
    let mut health = watch(&channel, "").await;
    assert_eq!(next(&mut health).await, Some(ServingStatus::Serving));
    let address = server.address();
    server.abort();
    assert_closed(address);
    assert!(soon(health.message()).await.is_err());
    assert!(register(&channel, "a").await.is_err());
    assert_eq!(coordinator.status().members, []);
}
