//! What events say of a run that goes back on purpose, for a rewind or to undo wrong numbers.

use flockstep_core::Event;
use flockstep_core::patch::Patches;

/// The scheduler's reason for a step whose data is left out.
const LEFT_OUT: &str = "a rewind has left its data out";
/// Its cause for a save of a state that the run gives up.
const GIVEN_UP: &str = "the run goes back";

/// Whether `event` is a step that is skipped, or a save that is given up, because the run has gone
/// back. Such an event is no fault.
pub fn follows_from_a_rewind(event: &Event) -> bool {
    match event {
        Event::StepSkipped { reason, .. } => reason == LEFT_OUT,
        Event::CheckpointFailed { cause, .. } => cause == GIVEN_UP,
        _ => false,
    }
}

/// The last step that stands, if `event` abandons the later ones.
pub(crate) fn goes_back_to(event: &Event) -> Option<u64> {
    match event {
        Event::Patched { patch } => {
            Patches::default().with(patch.clone()).go_back().then_some(patch.step)
        }
        Event::Rewound { to, .. } => Some(*to),
        _ => None,
    }
}
