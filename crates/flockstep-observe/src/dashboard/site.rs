//! What the dashboard answers, and to whom.
//!
//! Invariants:
//! - It only reads: no request changes the run.
//! - With a secret, nothing about the run is served without its viewing token.
//! - Without one, a port on loopback answers only its user, and only to the names of loopback.
//!   So a page from elsewhere cannot read it by having its own name resolve there.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use flockstep_core::Port;
use flockstep_core::message::admin::{self, Status};
use flockstep_security::Security;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::inventory::Cache;
use super::tabs::{TabId, Tabs};
use crate::metrics::{Exposition, Usage};
use crate::monitor::Known;
use crate::now;
use crate::page::{Data, HTML, Live, PublicStatus, SCRIPT, STYLE};

const STATUS_WITHIN: Duration = Duration::from_secs(1);
/// With the waits for the scheduler and the store, it is less than a connection's deadline.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; \
                      connect-src 'self'; form-action 'none'; frame-ancestors 'none'";

pub(super) struct Connection {
    own: SocketAddr,
    peer: SocketAddr,
    /// The tab whose answer on this connection has the run's last state.
    pub told_the_end: OnceLock<TabId>,
}

impl Connection {
    pub(super) fn new(own: SocketAddr, peer: SocketAddr) -> Self {
        Self { own, peer, told_the_end: OnceLock::new() }
    }
}

pub(super) struct Site {
    pub known: Arc<Known>,
    pub scheduler: Port<admin::Request>,
    pub security: Security,
    pub on_loopback: bool,
    pub inventory: Cache,
    pub tabs: Arc<Tabs>,
    pub is_over: watch::Receiver<bool>,
}

impl Site {
    pub(super) async fn respond(
        &self,
        request: &Request<Incoming>,
        connection: &Connection,
    ) -> Response<String> {
        let (status, kind, body) = self.answer(request, connection).await;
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
        connection: &Connection,
    ) -> (StatusCode, &'static str, String) {
        let refuse = |status, why: &str| (status, TEXT, format!("{why}\n"));
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        if let Err(error) = self.security.check_user(connection.own, connection.peer) {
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
            "/app.js" => ("text/javascript; charset=utf-8", SCRIPT.into()),
            "/data.json" | "/metrics" if !may_view => {
                let why = "send `Authorization: Bearer` with what `token` prints, never the secret";
                return refuse(StatusCode::UNAUTHORIZED, why);
            }
            "/data.json" => match self.data(request, connection).await {
                Some(data) => ("application/json", data),
                None => {
                    return refuse(StatusCode::SERVICE_UNAVAILABLE, "its events are being read");
                }
            },
            "/metrics" => ("text/plain; version=0.0.4; charset=utf-8", self.metrics()),
            _ => return refuse(StatusCode::NOT_FOUND, "there are only / and /metrics"),
        };
        (StatusCode::OK, kind, body)
    }

    async fn status(&self) -> Option<Status> {
        let (answer, mut answered) = mpsc::channel(1);
        let reply = Port::new(move |status| drop(answer.try_send(status)));
        self.scheduler.send(admin::Request::Status(reply));
        timeout(STATUS_WITHIN, answered.recv()).await.ok()?
    }

    /// A `tab` asks that its answer `wait` so many seconds, and then asks again at once. So it has a
    /// request in hand when the run ends, even where the browser has slowed its timers.
    async fn data(&self, request: &Request<Incoming>, connection: &Connection) -> Option<String> {
        let Known { source, registry, view, fleet, has_caught_up } = &*self.known;
        let tab = parameter(request, "tab").inspect(|&tab| self.tabs.see(tab));
        let wait = Duration::from_secs(parameter(request, "wait").unwrap_or(0).into());
        let (mut is_over, mut has_caught_up) = (self.is_over.clone(), has_caught_up.subscribe());
        timeout(LONGEST_WAIT, has_caught_up.wait_for(|&it| it)).await.ok()?.ok()?;
        drop(timeout(wait.min(LONGEST_WAIT), is_over.wait_for(|&it| it)).await);

        let (is_last, changes) = (*is_over.borrow(), view.lock().inventory_changes);
        let status = async { if is_last { None } else { self.status().await } };
        let (status, inventory) = tokio::join!(status, self.inventory.get(changes, is_last));
        // The workers have stopped reporting, so the end has the figures that a report would have.
        let usage = match is_last {
            true => Usage::read(&source.usage),
            false => fleet.lock().recent(&registry.read()),
        };
        tab.filter(|_| is_last).map(|tab| connection.told_the_end.set(tab));
        let live = Live { now: now(), status: status.map(PublicStatus::from), is_last };
        let view = view.lock();
        serde_json::to_string(&Data::new(&source.name, &view, &inventory, usage, Some(live))).ok()
    }

    fn metrics(&self) -> String {
        let (own, mut all) = (self.known.registry.read(), Exposition::default());
        all.add(&own, None);
        self.known.fleet.lock().fresh(&own).for_each(|(id, reading)| all.add(reading, Some(id)));
        if *self.known.has_caught_up.borrow() {
            self.known.view.lock().expose(&mut all);
        }
        all.text()
    }
}

/// The number that a request's query has for `name`.
fn parameter(request: &Request<Incoming>, name: &str) -> Option<u32> {
    let mut pairs = request.uri().query()?.split('&').filter_map(|pair| pair.split_once('='));
    pairs.find(|pair| pair.0 == name)?.1.parse().ok()
}

/// Whether a `Host` header is one that no name server decides on.
fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}
