//! One try at the next commit. Every follower must come to hold the same update, whether that is a
//! step's gradient or a merge of windows. If one cannot, the strategy makes another attempt.

use std::collections::BTreeSet;
use std::time::Duration;

use flockstep_core::message::comm::Peer;
use flockstep_core::{Round, WorkerId};

#[derive(Debug)]
pub(super) struct Attempt {
    round: Round,
    /// When the first attempt at this commit began.
    started: Duration,
    /// The followers that do not hold the update yet.
    unreduced: BTreeSet<WorkerId>,
    /// When to make the next attempt. It is set once this one cannot succeed.
    retry_at: Option<Duration>,
}

impl Attempt {
    pub(super) fn new(round: Round, started: Duration, followers: &[Peer]) -> Self {
        metrics::counter!("flockstep_scheduler_attempts_total").increment(1);
        let unreduced = followers.iter().map(|peer| peer.id).collect();
        Self { round, started, unreduced, retry_at: None }
    }

    pub(super) fn round(&self) -> Round {
        self.round
    }

    pub(super) fn started(&self) -> Duration {
        self.started
    }

    pub(super) fn unreduced(&self) -> Vec<WorkerId> {
        self.unreduced.iter().copied().collect()
    }

    /// Notes that `worker` holds the update, and says whether that makes it ready to commit.
    pub(super) fn reduced_by(&mut self, worker: WorkerId) -> bool {
        self.unreduced.remove(&worker) && self.is_whole()
    }

    pub(super) fn is_whole(&self) -> bool {
        self.unreduced.is_empty() && self.retry_at.is_none()
    }

    /// Gives this attempt up, for another that starts `at` that time.
    pub(super) fn retry(&mut self, at: Duration) {
        self.retry_at = Some(at);
    }

    pub(super) fn retry_at(&self) -> Option<Duration> {
        self.retry_at
    }

    pub(super) fn retry_is_due(&self, now: Duration) -> bool {
        self.retry_at.is_some_and(|at| at <= now)
    }
}
