//! When checks, evaluations and checkpoints fall due.

use std::time::Duration;

use flockstep_core::config::Interval;

use super::Machine;
use super::boundary::AtHead;
use super::member::Member;

/// By default replicas are checked this often,
const CHECK_PERIOD: Duration = Duration::from_secs(10);
/// or after this many times as long as a check takes, which keeps checks to 0.5% of the run.
const CHECK_SPACING: u32 = 200;

/// When each thing was last done.
#[derive(Debug, Default)]
pub(super) struct Cadence {
    pub(super) checked: Duration,
    pub(super) evaluated: Duration,
    pub(super) saved: Duration,
    /// The shortest check so far. A longer one also waited for something else.
    pub(super) check_cost: Option<Duration>,
    /// How much longer the run last stood still, to give devices of several kinds one state.
    pub(super) alignment_cost: Duration,
}

impl Machine {
    /// Notes what an adopted head is owed. Nobody knows how old the newest checkpoint is, so with a
    /// timed interval one is due at once: a scheduler that keeps dying must not put it off for ever.
    pub(super) fn inherit_duties(&mut self) {
        let (now, step, saved) = (self.now, self.head.step, self.saves.latest.unwrap_or(0));
        self.cadence = Cadence { checked: now, evaluated: now, saved: now, ..Cadence::default() };
        self.saves.due = match self.config.checkpoint_every {
            Interval::Steps(steps) => step / steps > saved / steps,
            _ => step > saved,
        };
        let on_the_step = matches!(self.config.eval_every, Some(Interval::Steps(steps)) if step.is_multiple_of(steps));
        self.at_head = AtHead { evaluation_due: on_the_step && step > saved, ..AtHead::default() };
    }

    /// Notes what the new head is owed.
    pub(super) fn schedule_duties(&mut self) {
        let due =
            |interval: Interval, last: Duration| interval.is_due(self.head.step, self.now - last);
        let cost = self.cadence.check_cost.unwrap_or_default() + self.cadence.alignment_cost;
        let spacing = cost * CHECK_SPACING;
        let check_every =
            self.config.check_every.unwrap_or(Interval::Time(spacing.max(CHECK_PERIOD)));
        self.at_head = AtHead {
            check_due: due(check_every, self.cadence.checked),
            evaluation_due: self
                .config
                .eval_every
                .is_some_and(|every| due(every, self.cadence.evaluated)),
            ..AtHead::default()
        };
        // Not every workload can leave a micro-batch, and a stop would not wait for one so long.
        let is_slow = |member: &Member| member.progress.pace > Some(self.config.drain_timeout);
        let is_timed = matches!(self.config.checkpoint_every, Interval::Time(_));
        self.saves.due |= due(self.config.checkpoint_every, self.cadence.saved)
            || (is_timed && self.members.iter().any(is_slow));
    }
}
