//! Which steps are in doubt, from a failed audit or a going back until training starts again.

use flockstep_core::Event;

use crate::rewinds::goes_back_to;

const DISPUTED: &str = "an audit has failed, and it may have the wrong worker's numbers";
const LEFT_BEHIND: &str = "the run has gone back from it";

#[derive(Debug, Default)]
pub(super) struct Doubts {
    /// The step to which the run goes back. The store may still have later ones as its own.
    going_back: Option<u64>,
    /// The last step that is sound whoever turns out to be wrong, while an audit has no verdict.
    dispute: Option<u64>,
}

impl Doubts {
    pub(super) fn follow(&mut self, event: &Event) {
        self.going_back = self.going_back.into_iter().chain(goes_back_to(event)).min();
        match *event {
            Event::AuditFailed { .. } => self.dispute = Some(0),
            Event::Audited { .. } | Event::Unaudited { .. } | Event::DeviceEvicted { .. } => {
                self.dispute = None;
            }
            Event::AuditUndecided { sound_until, .. } => self.dispute = Some(sound_until),
            Event::TrainingStarted { .. } => *self = Self::default(),
            _ => {}
        }
    }

    /// What speaks against the state of `step`.
    pub(super) fn against(&self, step: u64) -> Option<&'static str> {
        let beyond = |last: Option<u64>, why| last.is_some_and(|it| step > it).then_some(why);
        beyond(self.going_back, LEFT_BEHIND).or(beyond(self.dispute, DISPUTED))
    }
}
