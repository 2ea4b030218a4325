use std::net::SocketAddr;
use std::sync::Arc;

use flockstep_core::message::control::{Command, DeviceMsg, Order, Report, SchedulerMsg};
use flockstep_core::{Port, Round, SessionId};
use flockstep_run::{Claim, Recorder};
use flockstep_security::Security;
use flockstep_testing as testing;
use flockstep_testing::{Mailbox, mailbox, soon};
use rustix::event::{PollFd, PollFlags, poll};
use tokio_stream::StreamExt;

use super::proto::frame::Body;
use super::session::{End, Outbox, QUEUE};
use super::*;

const OURS: SessionId = SessionId(77);
const PATIENCE: Duration = Duration::from_secs(30);

fn description() -> Description {
    Description::new(RunId(7), &Config::default(), ([127, 0, 0, 9], 7).into())
}

fn listen(address: &str) -> Result<(std::net::TcpListener, SocketAddr), flockstep_run::Error> {
    super::listen(address, &Security::default())
}

async fn describe(
    target: &Target,
    timeout: Duration,
) -> Result<(Description, SocketAddr), RpcError> {
    super::describe(target, &Security::default(), timeout).await
}

fn start(listener: std::net::TcpListener, scheduler: Port<SchedulerMsg>) -> Server {
    Server::start(listener, &Security::default(), description(), scheduler, Default::default())
        .unwrap()
}

fn serve() -> (Server, SocketAddr, Mailbox<SchedulerMsg>) {
    let ((listener, address), (port, scheduler)) = (listen("127.0.0.1:0").unwrap(), mailbox());
    (start(listener, port), address, scheduler)
}

fn target(address: SocketAddr) -> Target {
    Target::parse(&address.to_string()).unwrap()
}

fn open(address: SocketAddr) -> (Arc<Proxy>, Mailbox<DeviceMsg>) {
    let (proxy, (port, device)) = (Proxy::new(target(address), Security::default()), mailbox());
    proxy.port().send(SchedulerMsg::Connect { session: OURS, device: port });
    (proxy, device)
}

async fn accept(scheduler: &mut Mailbox<SchedulerMsg>) -> (SessionId, Port<DeviceMsg>) {
    match scheduler.next().await {
        SchedulerMsg::Connect { session, device } => (session, device),
        other => panic!("{other:?}"),
    }
}

async fn cause_of_end(device: &mut Mailbox<DeviceMsg>) -> String {
    match device.next().await {
        DeviceMsg::Disconnected { session: OURS, cause } => cause,
        other => panic!("{other:?}"),
    }
}

fn report(number: u32) -> Report {
    // One is larger than gRPC's usual limit.
    let padding = " ".repeat(if number == 1 { 5 << 20 } else { 0 });
    Report::Failed { cause: format!("{number}{padding}") }
}

fn command(members: u32) -> Box<Command> {
    Box::new(Command::new(Round::default(), Order::Heartbeat { members }))
}

#[tokio::test]
async fn reports_sent_before_a_disconnect_arrive_in_order_ahead_of_it() {
    let (_server, address, mut scheduler) = serve();
    let (proxy, device) = open(address);
    (0..100)
        .for_each(|n| proxy.port().send(SchedulerMsg::Report { session: OURS, report: report(n) }));
    proxy.port().send(SchedulerMsg::Disconnect { session: OURS });
    let (theirs, _device) = accept(&mut scheduler).await;
    for expected in (0..100).map(report) {
        let SchedulerMsg::Report { session, report } = scheduler.next().await else { panic!() };
        assert!((session, report) == (theirs, expected));
    }
    assert!(
        matches!(scheduler.next().await, SchedulerMsg::Disconnect { session } if session == theirs)
    );
    proxy.flush().await;
    assert!(device.is_empty(), "the end that closed is not told");
}

#[tokio::test]
async fn commands_sent_before_a_close_arrive_in_order_ahead_of_its_reason() {
    let (server, address, mut scheduler) = serve();
    let (_proxy, mut device) = open(address);
    let (session, port) = accept(&mut scheduler).await;
    (0..100).for_each(|n| port.send(DeviceMsg::Command { session, command: command(n) }));
    port.send(DeviceMsg::Disconnected { session, cause: "evicted".into() });
    server.flush().await;
    for expected in (0..100).map(command) {
        let DeviceMsg::Command { session, command } = device.next().await else { panic!() };
        assert_eq!((session, command), (OURS, expected));
    }
    assert_eq!(cause_of_end(&mut device).await, format!("{address}: evicted"));
    assert!(scheduler.is_empty(), "the end that closed is not told");
}

#[tokio::test]
async fn each_end_hears_of_the_others_death() {
    let process =
        || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let worker = process().unwrap();
    let (_server, address, mut scheduler) = serve();
    let _ends = { (worker.enter(), open(address)).1 };
    let _session = accept(&mut scheduler).await;
    worker.shutdown_background();
    assert!(matches!(scheduler.next().await, SchedulerMsg::Disconnect { .. }));

    let host = process().unwrap();
    let (_server, address, mut scheduler) = { (host.enter(), serve()).1 };
    let (_proxy, mut device) = open(address);
    let _session = accept(&mut scheduler).await;
    host.shutdown_background();
    assert!(cause_of_end(&mut device).await.starts_with(&address.to_string()));
}

#[tokio::test]
async fn a_session_waits_in_the_backlog_for_the_next_scheduler() {
    let (listener, address) = listen("127.0.0.1:0").unwrap();
    let (proxy, _device) = open(address);
    proxy.port().send(SchedulerMsg::Report { session: OURS, report: report(0) });
    let queued = tokio::task::spawn_blocking(move || {
        let patience = PATIENCE.try_into().unwrap();
        assert_eq!(poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&patience)), Ok(1));
        listener
    });
    let (port, mut scheduler) = mailbox();
    let _server = start(queued.await.unwrap(), port);
    let _session = accept(&mut scheduler).await;
    assert!(matches!(scheduler.next().await, SchedulerMsg::Report { .. }));
}

#[tokio::test]
async fn a_queue_that_overflows_ends_its_session_with_no_gap() {
    let (outbox, frames) = Outbox::new();
    (0..QUEUE + 10).for_each(|number| outbox.send(&number));
    assert!(matches!(soon(outbox.ended()).await, End::Lost(cause) if cause.contains("unread")));
    assert_eq!(soon(frames.collect::<Vec<_>>()).await.len(), QUEUE);
}

#[tokio::test]
async fn a_frame_that_does_not_decode_ends_only_its_session() {
    let (_server, address, mut scheduler) = serve();
    let (mut client, _) = client::connect(&target(address), &Security::default()).await.unwrap();
    let garbage = proto::Frame { body: Some(Body::Message(vec![0xff; 9])) };
    let frames = tokio_stream::iter([garbage]).chain(tokio_stream::pending());
    let _commands = client.session(client::versioned(frames)).await.unwrap();
    let _session = accept(&mut scheduler).await;
    assert!(matches!(scheduler.next().await, SchedulerMsg::Disconnect { .. }));
    assert_eq!(describe(&target(address), PATIENCE).await.unwrap(), (description(), address));
}

#[tokio::test]
async fn another_version_is_refused_by_name() {
    let (_server, address, _scheduler) = serve();
    let (mut client, _) = client::connect(&target(address), &Security::default()).await.unwrap();
    let mut request = tonic::Request::new(proto::DescribeRequest {});
    request.metadata_mut().insert(PROTOCOL_HEADER, "0/old".parse().unwrap());
    let status = client.describe(request).await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::FailedPrecondition);
    assert!(status.message().contains("0/old") && status.message().contains(PROTOCOL));
}

#[tokio::test]
async fn a_run_directory_whose_address_is_now_another_runs_is_refused() {
    let ((_server, address, _scheduler), dir) = (serve(), tempfile::tempdir().unwrap());
    let (_lock, config) = Claim::new(testing::config(dir.path())).unwrap().commit().unwrap();
    Recorder::begin_term(&config, Some(address), None).unwrap();
    let target = Target::parse(dir.path().to_str().unwrap()).unwrap();
    let error = describe(&target, PATIENCE).await.unwrap_err();
    assert!(matches!(error, RpcError::WrongRun { found: RunId(7), .. }), "{error}");
}

#[tokio::test]
async fn a_scheduler_that_is_absent_or_silent_is_given_up() {
    // A socket that is bound and does not listen keeps its port from other tests.
    let absent = tokio::net::TcpSocket::new_v4().unwrap();
    absent.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (absent, silent) = (absent.local_addr().unwrap(), listen("127.0.0.1:0").unwrap());
    for address in [absent, silent.1] {
        let error = describe(&target(address), Duration::from_millis(20)).await.unwrap_err();
        let expected = format!("no scheduler answered at {address} within 20ms (--join-timeout)");
        assert!(error.to_string().starts_with(&expected), "{error}");
    }
    assert!(cause_of_end(&mut open(absent).1).await.contains("refused"));
}

#[test]
fn bad_addresses_are_usage_errors() {
    let (_listener, taken) = listen("127.0.0.1:0").unwrap();
    for address in [&taken.to_string(), "127.0.0.1", "127.0.0.1:99999"] {
        let error = listen(address).unwrap_err();
        assert!(error.is_usage() && error.to_string().contains(address), "{error}");
    }
    let empty = tempfile::tempdir().unwrap();
    for given in
        ["", "runs/none", "localhost", ":80", "localhost:0", empty.path().to_str().unwrap()]
    {
        assert!(Target::parse(given).unwrap_err().is_usage(), "{given}");
    }
}
