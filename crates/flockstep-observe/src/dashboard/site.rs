//! What the dashboard answers, and to whom.
//!
//! Invariants:
//! - It only reads: no request changes anything.
//! - With a secret, nothing about the run is served without its viewing token.
//! - Without one, a port on loopback answers only its user, and only to the names of loopback.
//!   So a page from elsewhere cannot read it by having its own name resolve there.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::Port;
use flockstep_core::message::admin::{self, Status};
use flockstep_security::Security;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::metrics::Exposition;
use crate::monitor::Known;
use crate::now;
use crate::page::{Data, HTML, PublicStatus, SCRIPTS, STYLE};

const STATUS_WITHIN: Duration = Duration::from_secs(1);
const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; \
                      connect-src 'self'; form-action 'none'; frame-ancestors 'none'";

/// A connection's own address, and its peer's.
pub(super) type Ends = (SocketAddr, SocketAddr);

pub(super) struct Site {
    pub known: Arc<Known>,
    pub scheduler: Port<admin::Request>,
    pub security: Security,
    pub on_loopback: bool,
}

impl Site {
    pub(super) async fn respond(
        &self,
        request: &Request<Incoming>,
        ends: Ends,
    ) -> Response<String> {
        let (status, kind, body) = self.answer(request, ends).await;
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
        response
    }

    async fn answer(
        &self,
        request: &Request<Incoming>,
        (own, peer): Ends,
    ) -> (StatusCode, &'static str, String) {
        let refuse = |status, why: &str| (status, TEXT, format!("{why}\n"));
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        if let Err(error) = self.security.check_user(own, peer) {
            return refuse(StatusCode::FORBIDDEN, &format!("this run is private: {error}"));
        }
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
            "/data.json" => {
                ("application/json", self.data(self.status().await.map(PublicStatus::from)))
            }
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

    fn data(&self, status: Option<PublicStatus>) -> String {
        let Known { source, registry, view, fleet } = &*self.known;
        let usage = fleet.lock().recent(&registry.read());
        let data = Data { name: &source.name, view: &view.lock(), usage, now: Some(now()), status };
        serde_json::to_string(&data).expect("every key is text or a number")
    }

    fn metrics(&self) -> String {
        let (own, mut all) = (self.known.registry.read(), Exposition::default());
        all.add(&own, None);
        self.known.fleet.lock().fresh(&own).for_each(|(id, reading)| all.add(reading, Some(id)));
        self.known.view.lock().expose(&mut all);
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
