//! Notices that a run stands still in a phase that should move.
//!
//! It looks only at each heartbeat and decides nothing, so it costs a step nothing.

use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use super::phase::Phase;
use super::run::Run;

/// A stall is at least this long, or half of `--heartbeat-timeout` if that is less.
const LEAST_STALL: Duration = Duration::from_secs(5);
/// It is also at least this many times as long as the step before.
const STEPS_OF_PATIENCE: u32 = 3;

/// Where the heartbeats have found the run, and since when.
#[derive(Debug, Default)]
pub(super) struct Stall {
    step: u64,
    step_since: Duration,
    last_step: Duration,
    phase: Option<Discriminant<Phase>>,
    since: Duration,
    /// Why the run was last said to wait here.
    told: Option<String>,
}

impl Stall {
    fn has_moved(&self, run: &Run, phase: &Phase) -> bool {
        (self.step, self.phase) != (run.history.step(), Some(discriminant(phase)))
    }

    pub(super) fn observe(&mut self, run: &Run, phase: &Phase) {
        let (step, now) = (run.history.step(), run.now());
        if self.has_moved(run, phase) {
            (self.phase, self.since, self.told) = (Some(discriminant(phase)), now, None);
        }
        if self.step != step {
            self.last_step = (now - self.step_since).div_f64(step.abs_diff(self.step) as f64);
            (self.step, self.step_since) = (step, now);
        }
    }

    pub(super) fn is_stalled(&self, run: &Run, phase: &Phase) -> bool {
        let least = LEAST_STALL.min(run.config().heartbeat_timeout / 2);
        let patience = least.max(self.last_step.saturating_mul(STEPS_OF_PATIENCE));
        !self.has_moved(run, phase) && run.now() - self.since >= patience
    }

    /// Notes `why` the run waits, and says whether the user has yet to be told of that.
    pub(super) fn is_news(&mut self, why: &str) -> bool {
        self.told.replace(why.into()).as_deref() != Some(why)
    }
}
