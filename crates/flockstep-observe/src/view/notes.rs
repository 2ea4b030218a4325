//! The events that the page lists: faults, patches, and the rest that users are told of.

use std::collections::VecDeque;

use flockstep_core::Event;
use serde::Serialize;

use super::keep;
use super::text::Message;

/// Older notes keep only their first line and their error, as each refresh sends them all.
const MAX_DETAILED: usize = 10;

#[derive(Debug, Default, Serialize)]
pub(super) struct Notes {
    fault_count: u64,
    faults: VecDeque<Note>,
    notes: VecDeque<Note>,
    /// Each is at the first step that has its values.
    #[serde(skip)]
    pub patches: VecDeque<Note>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Note {
    pub(super) time: f64,
    pub(super) step: u64,
    #[serde(flatten)]
    message: Message,
}

impl Notes {
    /// Lists the `words` for an `event` that came when the run was at `step`.
    pub(super) fn add(&mut self, time: f64, step: u64, event: &Event, words: &str) {
        let (list, step) = match *event {
            Event::Evaluated { step, ref metrics }
                if metrics.values().any(|it| !it.is_finite()) =>
            {
                return self.add_fault(time, step, words);
            }
            Event::StepSkipped { step, .. }
            | Event::AuditFailed { step, .. }
            | Event::CheckpointFailed { step, .. } => return self.add_fault(time, step, words),
            Event::WorkerLeft { .. }
            | Event::WorkerRefused { .. }
            | Event::UpdateDropped { .. }
            | Event::ReplicaDiverged { .. }
            | Event::WentBack { .. }
            | Event::DeviceEvicted { .. }
            | Event::StoreAway { .. }
            | Event::RunFailed { .. } => return self.add_fault(time, step, words),
            // The curves and the checkpoints show these.
            Event::Evaluated { .. } | Event::CheckpointSaved { .. } => return,
            Event::Patched { ref patch } => (&mut self.patches, patch.step.saturating_add(1)),
            _ => (&mut self.notes, step),
        };
        push(list, time, step, words);
    }

    pub(super) fn add_fault(&mut self, time: f64, step: u64, words: &str) {
        self.fault_count += 1;
        push(&mut self.faults, time, step, words);
    }
}

fn push(list: &mut VecDeque<Note>, time: f64, step: u64, words: &str) {
    keep(list, Note { time, step, message: Message::new(words) });
    let mut detailed = list.iter_mut().rev().filter(|note| note.message.detail.is_some());
    detailed.nth(MAX_DETAILED).into_iter().for_each(|note| note.message.detail = None);
}
