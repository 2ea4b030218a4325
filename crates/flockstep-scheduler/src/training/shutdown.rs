//! Whether a run must stop before its end, and why.
//!
//! A run that must stop first *drains*: it gives up the step in flight and saves its latest commit.

use std::time::Duration;

use flockstep_core::Event;
use flockstep_core::message::control::Ending;

use super::replica::Cluster;

/// How long dismissed workers have to close their sessions, which shows that they were told.
const DISMISSAL_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Shutdown {
    draining: bool,
    /// Why the run fails once it has drained.
    failure: Option<String>,
    /// The workers that have failed since the last new step, each by its micro-batch if it had one.
    worker_failures: Vec<Option<u64>>,
}

impl Shutdown {
    pub(super) fn is_draining(&self) -> bool {
        self.draining
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn drain(&mut self) {
        self.draining = true;
    }

    /// Saves what can be saved, and then fails the run.
    pub(super) fn drain_and_fail(&mut self, cause: String) {
        self.failure.get_or_insert(cause);
        self.drain();
    }

    /// The same, for something that the run's user must change before another try.
    pub(super) fn refuse(&mut self, cause: &str) {
        self.drain_and_fail(format!("{}{cause}", Event::REFUSED));
    }

    pub(super) fn take_failure(&mut self) -> Option<String> {
        self.failure.take()
    }

    /// Notes a worker's failure, and returns the number of failures that point to one fault.
    ///
    /// Any number of workers may fail for reasons of their own, as all on one host do. The fault is
    /// the workload's when one micro-batch fails wherever it goes, or when no replica `survives`.
    pub(super) fn count_failure(&mut self, micro_batch: Option<u64>, survives: bool) -> usize {
        self.worker_failures.push(micro_batch);
        let alike = |other: &&Option<u64>| !survives || (other.is_some() && **other == micro_batch);
        self.worker_failures.iter().filter(alike).count()
    }

    /// Forgets the failures, but for those in the micro-batches to `keep`.
    pub(super) fn forget_failures(&mut self, keep: impl Fn(u64) -> bool) {
        self.worker_failures.retain(|micro_batch| micro_batch.is_some_and(&keep));
    }
}

/// The time after a run's last event, in which its workers go.
#[derive(Debug)]
pub(super) struct Dismissal {
    /// What the workers are told, as is any that registers late.
    pub(super) ending: Ending,
    pub(super) deadline: Duration,
}

impl Dismissal {
    pub(super) fn new(ending: Ending, now: Duration) -> Self {
        Self { ending, deadline: now + DISMISSAL_TIME }
    }

    pub(super) fn is_over(&self, cluster: &Cluster) -> bool {
        cluster.members.len() == 0 || self.deadline <= cluster.now()
    }
}
