//! The checkpoints that a user can take. The store says which exist, and the events what is known
//! of each: when it was saved, and whether anything speaks against it.

use std::collections::{BTreeMap, VecDeque};

use flockstep_core::Event;
use serde::Serialize;

use super::curve::Value;
use super::text::{Message, clip};
use super::{MAX_KEPT, keep};
use crate::source::{Inventory, Stored};

const NOT_FINITE: &str = "the evaluation's loss was not finite by then";

#[derive(Debug, Default)]
pub(super) struct Checkpoints {
    /// One for each step, in the order of their events.
    saves: VecDeque<Checkpoint>,
    /// The step and the loss of the latest evaluation.
    evaluated: Option<(u64, f64)>,
    /// After an eviction, the last step that is sound, and what speaks against the later ones.
    sound_until: Option<(u64, String)>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Checkpoint {
    step: u64,
    state: State,
    time: Option<f64>,
    /// What it took to save.
    seconds: Option<f64>,
    bytes: Option<u64>,
    best: bool,
    pinned: bool,
    /// A metric of its evaluation, by name.
    score: Option<(String, Value)>,
    /// Why it is in its state, or is doubted.
    remark: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Saved,
    /// It is whole, but its numbers may be wrong.
    Doubted,
    Damaged,
    Writing,
    Failed,
    /// Its scheduler ended before it was whole.
    Abandoned,
    /// A rewind has left it behind.
    SetAside,
    /// It is kept on a disk, as its store could not be reached.
    Local,
}

impl Checkpoints {
    pub(super) fn follow(&mut self, time: f64, event: &Event) {
        let save = |step, state| Checkpoint { step, state, time: Some(time), ..Default::default() };
        match *event {
            Event::CheckpointStarted { step, .. } => self.put(save(step, State::Writing)),
            Event::CheckpointSaved { step } => {
                self.put(save(step, State::Saved));
                self.judge();
            }
            Event::CheckpointFailed { step, ref cause } => {
                let remark = Some(Message::new(cause).gist());
                self.put(Checkpoint { remark, ..save(step, State::Failed) });
            }
            Event::StoreAway { step, ref path, .. } => {
                let remark = Some(format!("in {}, until a resume moves it", clip(path)));
                self.put(Checkpoint { remark, ..save(step, State::Local) });
            }
            Event::Evaluated { step, ref metrics } => {
                self.evaluated = metrics.get("loss").map(|&loss| (step, loss));
                self.judge();
            }
            Event::TrainingStarted { step, .. } => {
                self.evaluated.take_if(|it| it.0 > step);
                self.sound_until = None;
            }
            Event::DeviceEvicted { sound_until, ref device, .. } => {
                let why = clip(&format!("it may have wrong numbers from {device}"));
                self.sound_until = Some((sound_until, why));
                self.judge();
            }
            Event::Rewound { to, ref kept, .. } => {
                self.saves.retain(|it| it.step <= to);
                kept.iter().for_each(|&step| self.put(save(step, State::SetAside)));
            }
            // A save does not outlast its scheduler.
            Event::SchedulerStarted { .. } | Event::RunStopped { .. } | Event::RunFailed { .. } => {
                let begun = self.saves.iter_mut().filter(|it| it.state == State::Writing);
                begun.for_each(|it| it.state = State::Abandoned);
            }
            _ => {}
        }
    }

    /// Those in the store, and the saves that it does not show, newest first. With no word from the
    /// store, all that were saved are listed.
    pub(super) fn list(&self, inventory: &Inventory) -> Vec<Checkpoint> {
        let stored = inventory.checkpoints.as_deref().unwrap_or_default();
        let mut all = BTreeMap::from_iter(stored.iter().map(|it| (it.step, self.complete(it))));
        let is_unlisted = |it: &Checkpoint| {
            inventory.checkpoints.is_err() || it.time.is_some_and(|time| time > inventory.time)
        };
        let newest = self.saves.iter().rposition(Checkpoint::is_whole);
        for (at, save) in self.saves.iter().enumerate() {
            let is_shown = match save.state {
                State::Saved | State::Doubted | State::Damaged => is_unlisted(save),
                State::SetAside => true,
                // These matter only until a later save succeeds.
                State::Writing | State::Failed | State::Abandoned | State::Local => {
                    Some(at) > newest
                }
            };
            if is_shown {
                all.entry(save.step).or_insert_with(|| save.clone());
            }
        }
        let marked = |(at, it): (usize, Checkpoint)| (at < MAX_KEPT || it.best).then_some(it);
        all.into_values().rev().enumerate().filter_map(marked).collect()
    }

    /// What the store says of a checkpoint, with what the events add.
    fn complete(&self, stored: &Stored) -> Checkpoint {
        let told = self.saves.iter().find(|it| it.step == stored.step && it.is_whole());
        let told = told.cloned().unwrap_or_default();
        let score = stored.score.as_ref().map(|(name, value)| (clip(name), Value(*value)));
        Checkpoint {
            step: stored.step,
            state: if stored.damage.is_some() { State::Damaged } else { told.state },
            bytes: Some(stored.bytes),
            best: stored.best,
            pinned: stored.pinned,
            score: score.or(told.score),
            remark: stored.damage.as_deref().map(clip).or(told.remark),
            ..told
        }
    }

    fn put(&mut self, mut save: Checkpoint) {
        let earlier = self.saves.iter().position(|it| it.step == save.step);
        let begun = earlier.and_then(|at| self.saves.remove(at));
        let begun = begun.filter(|it| it.state == State::Writing && save.state != State::Writing);
        save.seconds = begun.and_then(|begun| Some(save.time? - begun.time?));
        keep(&mut self.saves, save);
    }

    /// Holds an eviction and the latest evaluation against the checkpoints. Either may come first.
    fn judge(&mut self) {
        if let Some((step, why)) = &self.sound_until {
            self.saves.iter_mut().filter(|it| it.step > *step).for_each(|it| it.doubt(why));
        }
        let Some(((step, loss), save)) = self.evaluated.zip(self.saves.back_mut()) else { return };
        if save.step == step {
            save.score = Some(("loss".into(), Value(loss)));
        }
        if save.step >= step && !loss.is_finite() {
            save.doubt(NOT_FINITE);
        }
    }
}

impl Checkpoint {
    fn is_whole(&self) -> bool {
        matches!(self.state, State::Saved | State::Doubted)
    }

    fn doubt(&mut self, why: &str) {
        if self.state == State::Saved {
            (self.state, self.remark) = (State::Doubted, Some(why.into()));
        }
    }
}
