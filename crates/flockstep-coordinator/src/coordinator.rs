//! The machine's shell: a lock, a clock and a log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tonic::service::Routes;

use crate::machine::Machine;
use crate::{Status, service};

/// The members and checkpoints of one coordinator, in memory. Clones share them.
#[derive(Clone, Debug)]
pub struct Coordinator {
    machine: Arc<Mutex<Machine>>,
    started: Instant,
}

impl Coordinator {
    /// A coordinator that evicts a worker once it has been silent for longer than `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self { machine: Arc::new(Mutex::new(Machine::new(timeout))), started: Instant::now() }
    }

    /// `distributed.Coordinator`, gRPC health, and reflection in v1 and v1alpha. Services that are
    /// added to these are served, but health and reflection do not know them. They ask for no
    /// secret themselves: a [`grpc::Server`](flockstep_security::grpc::Server) does that.
    pub fn routes(&self) -> Routes {
        let (_, never_stopping) = watch::channel(false);
        service::routes(self.clone(), never_stopping)
    }

    /// The members and checkpoints as of now.
    pub fn status(&self) -> Status {
        self.machine().status()
    }

    /// The machine, brought up to the present. Every look at it passes here, so eviction needs no
    /// timer.
    pub(crate) fn machine(&self) -> MutexGuard<'_, Machine> {
        let mut machine = self.machine.lock();
        for worker in machine.advance(self.started.elapsed()) {
            tracing::warn!(%worker, "the coordinator evicted a silent worker");
        }
        machine
    }
}
