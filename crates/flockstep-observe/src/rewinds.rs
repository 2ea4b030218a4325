//! What events say of a run that goes back on purpose, for a rewind or to undo wrong numbers.

use flockstep_core::Event;
use flockstep_core::patch::Patches;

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
