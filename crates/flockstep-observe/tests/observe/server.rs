//! Who may read the dashboard.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flockstep_core::Port;
use flockstep_observe::{Dashboard, Files};
use flockstep_security::{Credentials, Secret, Security, SecurityError};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::Run;

fn ask(mut stream: impl Read + Write, request: &str, headers: &str) -> String {
    stream.write_all(format!("{request} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).ok();
    String::from_utf8_lossy(&answer).into()
}

fn status(address: SocketAddr, request: &str, headers: &str) -> String {
    ask(TcpStream::connect(address).unwrap(), request, headers).chars().skip(9).take(3).collect()
}

/// The body at `path`, once it has `words`.
pub(crate) fn await_words(address: SocketAddr, path: &str, token: &str, words: &str) -> String {
    let (headers, began) =
        (format!("Host: localhost\r\nAuthorization: Bearer {token}"), Instant::now());
    loop {
        let answer = ask(TcpStream::connect(address).unwrap(), &format!("GET {path}"), &headers);
        match answer.split_once("\r\n\r\n") {
            Some((_, body)) if body.contains(words) => return body.into(),
            _ => assert!(began.elapsed() < Duration::from_secs(60), "no {words} in {answer}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Waits until the monitor has read the whole journal.
pub(crate) fn await_journal(address: SocketAddr, token: &str) {
    await_words(address, "/metrics", token, "flockstep_run_evaluation{metric=\"loss\"} 0.5");
}

#[test]
fn a_viewer_is_told_who_is_silent_but_not_where_they_are() {
    let run = Run::new();
    *run.mock.waits.lock() = true;
    let (_served, address) = run.serve("127.0.0.1", &Security::default());
    let data = await_words(address, "/data.json", "", "\"silent\":[0]");
    assert!(!data.contains("127.0.0.1"), "{data}");
}

#[tokio::test]
async fn tabs_are_handed_to_the_next_dashboard_and_a_closed_one_does_not_keep_a_run_from_ending() {
    let (run, security) = (Run::new(), Security::default());
    let (served, address) = run.serve("127.0.0.1", &security);
    await_words(address, "/data.json?tab=none&wait=-1", "", "\"step\":300");
    assert!(!run.audience().is_waiting());
    await_words(address, "/data.json?tab=7", "", "\"is_last\":false");
    drop(served);
    let ((_monitor, dashboard), again) = run.serve("127.0.0.1", &security);
    assert!(again == address && run.audience().is_waiting());
    dashboard.finish().await;
    assert!(!run.audience().is_waiting());
}

#[test]
fn on_loopback_it_answers_reads_under_loopback_names_alone() {
    let run = Run::new();
    let (_served, address) = run.serve("127.0.0.1", &Security::default());
    for (request, host, expected) in [
        ("GET /data.json", "localhost:8080", "200"),
        ("GET /metrics", "127.0.0.1", "200"),
        ("HEAD /", "[::1]:80", "200"),
        ("GET /data.json", "rebound.example", "421"),
        ("GET /metrics", "localhost.rebound.example:80", "421"),
        ("POST /data.json", "localhost", "405"),
        ("GET /../events.jsonl", "localhost", "404"),
    ] {
        assert_eq!(
            status(address, request, &format!("Host: {host}")),
            expected,
            "{request} {host}"
        );
    }
}

#[test]
fn idle_connections_and_random_bytes_keep_nobody_out() {
    let run = Run::new();
    let (_served, address) = run.serve("127.0.0.1", &Security::default());
    let idle = Vec::from_iter((0..100).map(|_| TcpStream::connect(address).unwrap()));
    assert_eq!(status(address, "\u{1}\u{2}\0 ?", ""), "400");
    assert_eq!(status(address, "GET /metrics", "Host: localhost"), "200");
    // This is less than its deadline.
    idle[0].set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0, "the oldest is closed");
}

#[test]
fn a_secret_asks_for_its_token_and_never_takes_the_secret_itself() {
    let (run, secret) = (Run::new(), Secret::generate().unwrap());
    let (_served, address) = run.serve("127.0.0.1", &Security::with_secret(secret.clone()));
    let (own, other) = (secret.viewing_token(), Secret::generate().unwrap().viewing_token());
    assert!(!own.contains(secret.expose()));
    for (token, expected) in [("", "401"), (secret.expose(), "401"), (&other, "401"), (&own, "200")]
    {
        for request in ["GET /data.json", "GET /metrics"] {
            let headers = format!("Host: head\r\nAuthorization: Bearer {token}");
            assert_eq!(status(address, request, &headers), expected);
        }
    }
}

#[test]
fn off_loopback_it_needs_a_secret_and_has_the_runs_tls() {
    let run = Run::new();
    let (monitor, listener) =
        (run.monitor(Files::default(), Port::new(drop)), TcpListener::bind("0.0.0.0:0").unwrap());
    let open =
        Dashboard::start(listener, &Security::default(), &monitor, Port::new(drop), run.audience());
    assert!(matches!(open, Err(SecurityError::Exposed(_))));

    let credentials = Credentials::generate(&run.folder.path().join("keys"), &[], 1).unwrap();
    let security = credentials.load().unwrap();
    let ((_monitor, dashboard), address) = run.serve("0.0.0.0", &security);
    assert_eq!(dashboard.url(address.ip()), format!("https://{address}/"));
    let token = security.secret().unwrap().viewing_token();
    let headers = format!("Host: localhost\r\nAuthorization: Bearer {token}");
    assert_ne!(status(address, "GET /metrics", &headers), "200");

    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&credentials.ca).unwrap()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider);
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = Arc::new(config.with_root_certificates(roots).with_no_client_auth());
    let tls = rustls::ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap();
    let stream = rustls::StreamOwned::new(tls, TcpStream::connect(address).unwrap());
    assert!(ask(stream, "GET /data.json", &headers).contains("\"step\":300"));
}
