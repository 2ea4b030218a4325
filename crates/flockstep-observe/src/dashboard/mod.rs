//! Serves the page, its data and `/metrics` over HTTP, on a thread of its own.
//!
//! Invariant: a connection has one request, and a deadline. One too many closes the oldest.

mod inventory;
mod site;
mod tabs;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use flockstep_core::Port;
use flockstep_core::message::admin;
use flockstep_security::limits::AUTHENTICATE_WITHIN;
use flockstep_security::{Security, SecurityError};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use site::{Connection, Site};
pub use tabs::Audience;
use tabs::Tabs;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::Monitor;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// With no file descriptor left, `accept` fails at once and would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The end of a run waits this long for an open tab to hear of it.
const TELL_WITHIN: Duration = Duration::from_secs(3);
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// Serves what a [`Monitor`] knows, until it is dropped.
#[derive(Debug)]
pub struct Dashboard {
    address: SocketAddr,
    has_tls: bool,
    is_over: watch::Sender<bool>,
    tabs: Arc<Tabs>,
    /// To drop the sender stops the thread.
    server: Option<(oneshot::Sender<()>, thread::JoinHandle<io::Result<()>>)>,
}

impl Dashboard {
    /// Fails if `security` may not listen where `listener` does. If it has TLS, a port that is not
    /// on loopback does too. It takes over the `audience` of the run's last dashboard.
    pub fn start(
        listener: TcpListener,
        security: &Security,
        monitor: &Monitor,
        scheduler: Port<admin::Request>,
        audience: Audience,
    ) -> Result<Self, SecurityError> {
        let address = listener.local_addr().map_err(SecurityError::Serve)?;
        security.check_listen(address.ip())?;
        let on_loopback = address.ip().to_canonical().is_loopback();
        let tls = security.tls_for_viewers().filter(|_| !on_loopback).map(TlsAcceptor::from);
        let (known, security, has_tls) = (monitor.known.clone(), security.clone(), tls.is_some());
        let inventory = inventory::Cache::new(Arc::clone(&known.source.holdings));
        let (tabs, is_over) =
            (Arc::new(Tabs::new(audience, address.port())), watch::Sender::new(false));
        let site = Arc::new(Site {
            known,
            inventory,
            scheduler,
            security,
            on_loopback,
            tabs: Arc::clone(&tabs),
            is_over: is_over.subscribe(),
        });
        let (stop, stopped) = oneshot::channel();
        let start = move || {
            listener.set_nonblocking(true)?;
            thread::Builder::new().name("flockstep-dashboard".into()).spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                let served = runtime.block_on(async {
                    let listener = tokio::net::TcpListener::from_std(listener)?;
                    tokio::select! {
                        () = sweep(&site.tabs) => {}
                        () = accept(Arc::clone(&site), listener, tls) => {}
                        _ = stopped => {}
                    }
                    Ok(())
                });
                // It does not wait for a store that is being read.
                runtime.shutdown_background();
                served
            })
        };
        let server = Some((stop, start().map_err(SecurityError::Serve)?));
        Ok(Self { address, has_tls, is_over, tabs, server })
    }

    /// Gives each open tab the run's last state, and closes. The monitor has finished by now.
    pub async fn finish(mut self) {
        self.is_over.send_replace(true);
        timeout(TELL_WITHIN, self.tabs.all_forgotten()).await.ok();
        self.close();
        self.tabs.forget_all();
    }

    /// The port is free when this returns.
    fn close(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            drop(stop);
            drop(thread.join());
        }
    }

    /// What to open. `host` stands in if it listens on every address.
    pub fn url(&self, host: IpAddr) -> String {
        let ip = Some(self.address.ip()).filter(|ip| !ip.is_unspecified()).unwrap_or(host);
        let scheme = if self.has_tls { "https" } else { "http" };
        format!("{scheme}://{}/", SocketAddr::new(ip, self.address.port()))
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        self.close();
    }
}

async fn sweep(tabs: &Tabs) {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        tabs.sweep();
    }
}

async fn accept(site: Arc<Site>, listener: tokio::net::TcpListener, tls: Option<TlsAcceptor>) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        // Requests move on between two connections, so that a burst does not expel itself.
        tokio::task::yield_now().await;
        let Ok((socket, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.pop_front().inspect(JoinHandle::abort);
        }
        let (site, tls) = (Arc::clone(&site), tls.clone());
        open.push_back(tokio::spawn(timeout(AUTHENTICATE_WITHIN, async move {
            let connection = Connection::new(socket.local_addr().ok()?, peer);
            match tls {
                Some(tls) => converse(&site, tls.accept(socket).await.ok()?, &connection).await,
                None => converse(&site, socket, &connection).await,
            }
        })));
    }
}

async fn converse(
    site: &Site,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: &Connection,
) -> Option<()> {
    let service = service_fn(|request| async move {
        Ok::<_, Infallible>(site.respond(&request, connection).await)
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
    http.serve_connection(TokioIo::new(stream), service).await.ok()?;
    // Only now has the answer left, so that the process may end.
    connection.told_the_end.get().map(|&tab| site.tabs.forget(tab))
}
