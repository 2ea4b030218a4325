//! A coordinator on a port of its own.
//!
//! tonic serves each connection in a task that outlives the server. So this server has a thread and
//! a runtime to itself, and closes every connection by dropping that runtime.

use std::net::{SocketAddr, TcpListener};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use flockstep_security::{Security, SecurityError, grpc};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{oneshot, watch};
use tonic::service::Routes;

use crate::{Coordinator, service};

/// Serves a [`Coordinator`] on a thread of its own. Dropping it is the same as [`Server::abort`].
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    stopping: watch::Sender<bool>,
    /// Nothing is sent: the thread ends when this is closed, and closes it when it ends.
    running: oneshot::Receiver<()>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Serves the coordinator's [routes](Coordinator::routes), and any that `extend` adds to them.
    /// Those run on the server's one thread, so they must not block. `security` guards them all.
    pub fn start(
        listener: TcpListener,
        coordinator: &Coordinator,
        security: &Security,
        extend: impl FnOnce(Routes) -> Routes,
    ) -> Result<Self, SecurityError> {
        let (address, security) =
            (listener.local_addr().map_err(SecurityError::Serve)?, security.clone());
        let (stopping, stop) = watch::channel(false);
        let routes = extend(service::routes(coordinator.clone(), stop.clone()));
        let (mut wanted, running) = oneshot::channel();
        let (started, start) = std::sync::mpsc::sync_channel(1);
        // The runtime is made on the thread, as it may not be dropped in a caller's async context.
        let thread = thread::Builder::new().name("coordinator".into()).spawn(move || {
            let (runtime, server) = match prepare(listener, &security) {
                Ok(prepared) => prepared,
                Err(error) => return drop(started.send(error)),
            };
            drop(started);
            runtime.block_on(async {
                tokio::select! {
                    () = serve(server, routes, stop) => {}
                    () = wanted.closed() => {}
                }
            });
            runtime.shutdown_background();
        });
        let thread = thread.map_err(SecurityError::Serve)?;
        let server = Self { address, stopping, running, thread: Some(thread) };
        start.recv().map_or(Ok(server), Err)
    }

    /// The address that is bound, with the port that was chosen for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Stops gracefully: takes no more connections or calls, tells those who watch its health that
    /// it is `NOT_SERVING`, and lets the calls in flight finish. After `grace` it cuts what is left.
    pub async fn stop(mut self, grace: Duration) {
        self.stopping.send_replace(true);
        if tokio::time::timeout(grace, &mut self.running).await.is_err() {
            tracing::debug!(?grace, "the coordinator cut the connections that were still open");
        }
    }

    /// Stops at once. On return the port and every connection are closed.
    pub fn abort(self) {
        drop(self);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.running.close();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the coordinator's thread panicked");
        }
    }
}

fn prepare(
    listener: TcpListener,
    security: &Security,
) -> Result<(Runtime, grpc::Server), SecurityError> {
    let runtime =
        Builder::new_current_thread().enable_all().build().map_err(SecurityError::Serve)?;
    let server = runtime.block_on(async { grpc::Server::new(listener, security) })?;
    Ok((runtime, server))
}

/// Returns once `stop` is true and the last connection has closed.
async fn serve(server: grpc::Server, routes: Routes, mut stop: watch::Receiver<bool>) {
    let stop = async move { drop(stop.wait_for(|&stopping| stopping).await) };
    if let Err(error) = server.serve_until(routes, stop).await {
        tracing::error!("the coordinator stopped serving: {error}");
    }
}
