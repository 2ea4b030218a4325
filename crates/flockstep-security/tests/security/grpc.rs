//! A guarded server on loopback, with this crate's client and with a standard one.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use aws_lc_rs::hmac;
use flockstep_security::limits::{AUTHENTICATE_WITHIN, MAX_STRANGERS};
use flockstep_security::{Secret, Security, grpc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::{assert_says, credentials, pairs};

fn serve(security: &Security) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let routes = Routes::new(tonic_health::server::health_reporter().1);
    tokio::spawn(grpc::Server::new(listener, security).unwrap().serve(routes));
    address
}

async fn call(channel: &Channel, header: Option<(&'static str, &str)>) -> Result<(), Status> {
    let mut request = Request::new(HealthCheckRequest::default());
    if let Some((name, value)) = header {
        request.metadata_mut().insert(name, value.parse().unwrap());
    }
    HealthClient::new(channel.clone()).check(request).await.map(drop)
}

fn standard(address: SocketAddr) -> Channel {
    Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy()
}

async fn is_closed(stream: &mut TcpStream, within: Duration) -> bool {
    tokio::time::timeout(within, stream.read_to_end(&mut Vec::new())).await.is_ok()
}

#[tokio::test]
async fn only_a_client_that_belongs_is_served_and_the_others_learn_why_not() {
    for (client, server, cause) in pairs() {
        let address = serve(&server);
        if let Some(cause) = cause {
            let error = grpc::connect(address, &client).await.expect_err(cause);
            assert!(error.is_refusal(), "{error}");
            assert_says(error, cause);
        }
        let welcome = if cause.is_some() { &server } else { &client };
        call(&grpc::connect(address, welcome).await.unwrap(), None).await.unwrap();
    }
}

#[tokio::test]
async fn without_tls_a_standard_client_answers_the_challenge_of_its_own_connection() {
    call(&standard(serve(&Security::default())), None).await.unwrap();

    let secret = Secret::generate().unwrap();
    let address = serve(&Security::with_secret(secret.clone()));
    let channel = standard(address);
    let refusal = call(&channel, None).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unauthenticated);
    let challenge = refusal.metadata().get("flockstep-challenge").unwrap().to_str().unwrap();
    let prove = |secret: &str| -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        let tag = hmac::sign(&key, format!("flockstep-grpc:{challenge}").as_bytes());
        tag.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    };
    let (right, wrong) = (prove(secret.expose()), prove("another secret"));
    call(&channel, Some(("flockstep-proof", &right))).await.unwrap();

    let bearer = format!("Bearer {}", secret.expose());
    for (channel, header) in [
        (&channel, None),
        (&channel, Some(("flockstep-proof", wrong.as_str()))),
        (&channel, Some(("authorization", bearer.as_str()))),
        (&standard(address), Some(("flockstep-proof", right.as_str()))),
    ] {
        assert_eq!(call(channel, header).await.unwrap_err().code(), Code::Unauthenticated);
    }
}

#[tokio::test]
async fn a_standard_client_cannot_go_round_tls() {
    let (_folder, files) = credentials();
    let security = files.load().unwrap();
    let bearer = format!("Bearer {}", security.secret().unwrap().expose());
    call(&standard(serve(&security)), Some(("authorization", &bearer))).await.unwrap_err();
}

#[tokio::test]
async fn strangers_make_way_for_newcomers() {
    let security = Security::with_secret(Secret::generate().unwrap());
    let address = serve(&security);
    let mut strangers = Vec::new();
    for start in [&b""[..], b"FLOCK", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"].repeat(100) {
        strangers.push(TcpStream::connect(address).await.unwrap());
        strangers.last_mut().unwrap().write_all(start).await.unwrap();
        tokio::task::yield_now().await;
    }
    let member = grpc::connect(address, &security).await.unwrap();
    call(&member, None).await.unwrap();
    let (oldest, newest) = strangers.split_at_mut(300 + 1 - MAX_STRANGERS);
    for stranger in oldest {
        // The deadline would close them too, but not so soon.
        assert!(is_closed(stranger, AUTHENTICATE_WITHIN / 2).await);
    }
    assert!(!is_closed(newest.last_mut().unwrap(), Duration::ZERO).await);
}
