//! The way between a device and its workload's side of a group, which passes the compute thread by.

use std::sync::Arc;

use flockstep_core::config::Exchange;
use flockstep_core::message::group::{GroupMsg, Libraries, News};
use flockstep_core::workload::{Built, Probe};
use flockstep_core::{Config, Port, Round, WorkloadError};
use parking_lot::Mutex;

/// It outlasts a workload that is rebuilt. Clones share it.
#[derive(Debug, Clone)]
pub struct GroupLink {
    news: Port<(Round, News)>,
    workload: Arc<Mutex<Option<Port<GroupMsg>>>>,
}

impl GroupLink {
    /// A link on which workloads will tell `news`.
    pub fn new(news: Port<(Round, News)>) -> Self {
        Self { news, workload: Arc::default() }
    }

    pub(crate) fn send(&self, message: GroupMsg) {
        if let Some(workload) = &*self.workload.lock() {
            workload.send(message);
        }
    }

    /// Leads it to a new workload, if the run may form a group.
    pub(super) fn open(&self, built: &mut Built, config: &Config) -> Result<(), WorkloadError> {
        let is_wanted = match config.exchange {
            Exchange::Auto => built.spec.on_device,
            Exchange::Host => false,
            Exchange::Nccl | Exchange::Gloo => true,
        };
        let gradients = built.workload.gradients().filter(|_| is_wanted);
        let opened = gradients.map_or(Ok(None), |it| it.open_groups(self.news.clone()))?;
        *self.workload.lock() = opened;
        Ok(())
    }
}

/// Takes from `probe` the libraries that this worker's own settings rule out.
pub(super) fn restrict(mut probe: Probe, config: &Config) -> Probe {
    if config.bandwidth_limit.is_some() {
        probe.libraries = Libraries::none("only the host keeps to --bandwidth-limit");
    }
    probe
}
