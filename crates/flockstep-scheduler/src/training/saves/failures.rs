//! When a save that has failed is tried again, where, and when the run gives up on it.
//!
//! A save that the run cannot do without is tried until its time is up. After the first failure it
//! is also *rescued*, if the store is not in the run directory: it is written there.

use std::time::Duration;

use flockstep_core::Config;
use flockstep_core::message::checkpoint::{CheckpointError, Destination};

/// The least and the most time between two tries.
const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(15));

/// Why a save has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    Writers,
    Store,
    /// The store does not answer, and may be back at any time.
    Outage,
}

impl Blame {
    pub(super) fn of(error: &CheckpointError) -> Self {
        if matches!(error, CheckpointError::Away { .. }) { Self::Outage } else { Self::Store }
    }
}

/// Why a save that is wanted cannot start.
#[derive(Debug)]
pub(in crate::training) enum Obstacle {
    /// The run must wait for this.
    Passing(String),
    /// The run must fail, for this cause.
    Lasting(String),
    /// The run must stop. Its state is in the run directory.
    Rescued,
}

/// The saves that have failed since the last checkpoint.
#[derive(Debug)]
pub(super) struct Failures {
    /// The step of the latest, how often that has failed, and when it first did.
    pub(super) step: u64,
    count: u32,
    first: Duration,
    /// When the first of them all failed.
    since: Duration,
    /// The pauses double: the next try comes after as long again as the tries have taken so far.
    pub(super) retry_at: Duration,
    blame: Blame,
    pub(super) cause: String,
    /// The step of the latest rescue that has ended, and whether it worked.
    pub(super) rescue: Option<(u64, bool)>,
}

impl Failures {
    pub(super) fn after(
        earlier: Option<Self>,
        step: u64,
        blame: Blame,
        cause: String,
        now: Duration,
    ) -> Self {
        let (since, rescue) = earlier.as_ref().map_or((now, None), |it| (it.since, it.rescue));
        let earlier = earlier.filter(|earlier| earlier.step == step);
        let (count, first) = earlier.map_or((1, now), |it| (it.count + 1, it.first));
        let taken = now - if blame == Blame::Outage { since } else { first };
        let retry_at = now + taken.clamp(PAUSES.0, PAUSES.1);
        Self { step, count, first, since, retry_at, blame, cause, rescue }
    }

    /// Whether a save should follow though no interval has passed.
    pub(super) fn call_for_a_save(&self, now: Duration) -> bool {
        self.blame == Blame::Outage && now >= self.retry_at
    }

    /// Where a save of `step` goes that the run cannot do without, if it can be rescued.
    pub(super) fn destination(&self, step: u64) -> Destination {
        let is_failing =
            self.blame == Blame::Outage || (self.blame == Blame::Store && self.step == step);
        let is_tried = self.rescue.is_some_and(|(of, _)| of == step);
        if is_failing && !is_tried { Destination::RunDir } else { Destination::Store }
    }

    /// What keeps such a save from the store.
    pub(super) fn obstacle(
        &self,
        step: u64,
        config: &Config,
        winding_down: bool,
        now: Duration,
    ) -> Option<Obstacle> {
        let is_rescued = self.rescue == Some((step, true));
        let keeps_failing = self.count > config.max_restarts || self.blame == Blame::Outage;
        if self.step != step || !(keeps_failing || is_rescued) {
            return None;
        }
        // A stop must say why it has no checkpoint before it is cut short.
        let limit = match (winding_down, is_rescued) {
            (true, true) => config.drain_timeout / 4,
            (true, false) => config.drain_timeout * 3 / 4,
            (false, _) => Duration::MAX,
        };
        if now < self.first + config.checkpoint_timeout.min(limit) {
            let reason = format!("the store, to try the checkpoint of step {step} again");
            return (now < self.retry_at).then_some(Obstacle::Passing(reason));
        }
        let cause = format!("the last checkpoint, of step {step}, cannot be saved: {}", self.cause);
        Some(if is_rescued { Obstacle::Rescued } else { Obstacle::Lasting(cause) })
    }
}
