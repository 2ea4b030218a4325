//! Serves the page, its data and `/metrics` over HTTP, on a thread of its own.
//!
//! Invariants:
//! - It only reads: no request changes anything.
//! - With a secret, nothing about the run is served without its viewing token.
//! - Without one, a port on loopback answers only to the names of loopback. So a page from
//!   elsewhere cannot read it by having its own name resolve there.
//! - A connection has one request, and a deadline. One too many closes the oldest.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::Port;
use flockstep_core::message::admin::{self, Status};
use flockstep_security::limits::AUTHENTICATE_WITHIN;
use flockstep_security::{Security, SecurityError};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::metrics::Exposition;
use crate::monitor::Known;
use crate::page::{Data, HTML, SCRIPTS, STYLE};
use crate::{Monitor, lock, now};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// With no file descriptor left, `accept` fails at once and would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const STATUS_WITHIN: Duration = Duration::from_secs(1);
const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; \
                      connect-src 'self'; form-action 'none'; frame-ancestors 'none'";

/// Serves what a [`Monitor`] knows, until it is dropped.
#[derive(Debug)]
pub struct Dashboard {
    address: SocketAddr,
    has_tls: bool,
    _stop: oneshot::Sender<()>,
}

struct Site {
    known: Arc<Known>,
    scheduler: Port<admin::Request>,
    security: Security,
    on_loopback: bool,
}

impl Dashboard {
    /// Fails if `security` may not listen where `listener` does. If it has TLS, a port that is not
    /// on loopback does too.
    pub fn start(
        listener: TcpListener,
        security: &Security,
        monitor: &Monitor,
        scheduler: Port<admin::Request>,
    ) -> Result<Self, SecurityError> {
        let address = listener.local_addr().map_err(SecurityError::Serve)?;
        security.check_listen(address.ip())?;
        let on_loopback = address.ip().to_canonical().is_loopback();
        let tls = security.tls_for_viewers().filter(|_| !on_loopback).map(TlsAcceptor::from);
        let (known, security, has_tls) = (monitor.known.clone(), security.clone(), tls.is_some());
        let site = Arc::new(Site { known, scheduler, security, on_loopback });
        let (stop, stopped) = oneshot::channel();
        let start = move || {
            listener.set_nonblocking(true)?;
            std::thread::Builder::new().name("flockstep-dashboard".into()).spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                runtime.block_on(async {
                    let listener = tokio::net::TcpListener::from_std(listener)?;
                    tokio::spawn(site.accept(listener, tls));
                    stopped.await.or(Ok::<_, std::io::Error>(()))
                })
            })
        };
        start().map_err(SecurityError::Serve)?;
        Ok(Self { address, has_tls, _stop: stop })
    }

    /// What to open. `host` stands in if it listens on every address.
    pub fn url(&self, host: IpAddr) -> String {
        let ip = Some(self.address.ip()).filter(|ip| !ip.is_unspecified()).unwrap_or(host);
        let scheme = if self.has_tls { "https" } else { "http" };
        format!("{scheme}://{}/", SocketAddr::new(ip, self.address.port()))
    }
}

impl Site {
    async fn accept(self: Arc<Self>, listener: tokio::net::TcpListener, tls: Option<TlsAcceptor>) {
        let mut open = VecDeque::<JoinHandle<_>>::new();
        loop {
            // Requests move on between two connections, so that a burst does not expel itself.
            tokio::task::yield_now().await;
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            open.retain(|task| !task.is_finished());
            if open.len() == MAX_CONNECTIONS {
                open.pop_front().inspect(JoinHandle::abort);
            }
            let (site, tls) = (Arc::clone(&self), tls.clone());
            open.push_back(tokio::spawn(timeout(AUTHENTICATE_WITHIN, async move {
                match tls {
                    Some(tls) => site.converse(tls.accept(socket).await.ok()?).await,
                    None => site.converse(socket).await,
                }
            })));
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<()> {
        let service = service_fn(|request| async move {
            let (status, kind, body) = self.answer(&request).await;
            let mut response = Response::new(body);
            *response.status_mut() = status;
            let mut set = |name, value| {
                response.headers_mut().insert(name, HeaderValue::from_static(value));
            };
            set(header::CONTENT_TYPE, kind);
            set(header::CONTENT_SECURITY_POLICY, POLICY);
            set(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
            set(header::CACHE_CONTROL, "no-store");
            match status {
                StatusCode::UNAUTHORIZED => set(header::WWW_AUTHENTICATE, "Bearer"),
                StatusCode::METHOD_NOT_ALLOWED => set(header::ALLOW, "GET, HEAD"),
                _ => {}
            }
            Ok::<_, Infallible>(response)
        });
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
        http.serve_connection(TokioIo::new(stream), service).await.ok()
    }

    async fn answer(&self, request: &Request<Incoming>) -> (StatusCode, &'static str, String) {
        let refuse = |status, why: &str| (status, TEXT, format!("{why}\n"));
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let secret = self.security.secret();
        if self.on_loopback && secret.is_none() && !header(header::HOST).is_some_and(is_loopback) {
            let why = "open it as localhost or by its address, or give the run a secret";
            return refuse(StatusCode::MISDIRECTED_REQUEST, why);
        }
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return refuse(StatusCode::METHOD_NOT_ALLOWED, "the dashboard only reads");
        }
        let token = header(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
        let may_view = secret.is_none_or(|secret| secret.is_viewing_token(token.unwrap_or("")));
        let (kind, body) = match request.uri().path() {
            "/" => ("text/html; charset=utf-8", HTML.into()),
            "/style.css" => ("text/css; charset=utf-8", STYLE.into()),
            "/data.json" | "/metrics" if !may_view => {
                let why = "send `Authorization: Bearer` with what `token` prints, never the secret";
                return refuse(StatusCode::UNAUTHORIZED, why);
            }
            "/data.json" => ("application/json", self.data(self.status().await)),
            "/metrics" => ("text/plain; version=0.0.4; charset=utf-8", self.metrics()),
            path => match SCRIPTS.iter().find(|(name, _)| path.strip_prefix('/') == Some(name)) {
                Some(&(_, script)) => ("text/javascript; charset=utf-8", script.into()),
                None => return refuse(StatusCode::NOT_FOUND, "there are only / and /metrics"),
            },
        };
        (StatusCode::OK, kind, body)
    }

    async fn status(&self) -> Option<Status> {
        let (answer, mut answered) = mpsc::channel(1);
        let reply = Port::new(move |status| drop(answer.try_send(status)));
        self.scheduler.send(admin::Request::Status(reply));
        timeout(STATUS_WITHIN, answered.recv()).await.ok()?
    }

    fn data(&self, status: Option<Status>) -> String {
        let Known { source, registry, view, fleet } = &*self.known;
        let usage = lock(fleet).recent(&registry.read());
        let data = Data { name: &source.name, view: &lock(view), usage, now: Some(now()), status };
        serde_json::to_string(&data).expect("every key is text or a number")
    }

    fn metrics(&self) -> String {
        let (own, mut all) = (self.known.registry.read(), Exposition::default());
        all.add(&own, None);
        lock(&self.known.fleet).fresh(&own).for_each(|(id, reading)| all.add(reading, Some(id)));
        let view = lock(&self.known.view);
        all.gauge("flockstep_run_step", &[], view.step as f64);
        view.total_steps.inspect(|&total| all.gauge("flockstep_run_last_step", &[], total as f64));
        view.loss.latest().inspect(|&loss| all.gauge("flockstep_run_loss", &[], loss));
        for (name, curve) in &view.evaluations {
            let labels = [("metric", name.as_str())];
            curve.latest().inspect(|&it| all.gauge("flockstep_run_evaluation", &labels, it));
        }
        all.text()
    }
}

/// Whether a `Host` header is one that no name server decides on.
fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}
