//! The checkpoints that a user can take. The store says which exist, and the events what is known
//! of each: when it was saved, and whether anything speaks against it.

use std::collections::{BTreeMap, VecDeque};

use flockstep_core::Event;
use serde::Serialize;

use super::curve::Value;
use super::doubts::Doubts;
use super::text::{Message, clip};
use super::{MAX_KEPT, keep};
use crate::rewinds::goes_back_to;
use crate::source::{Inventory, Stored};

const NOT_FINITE: &str = "the evaluation's loss was not finite by then";

#[derive(Debug, Default)]
pub(super) struct Checkpoints {
    /// One for each step, in the order of their events.
    saves: VecDeque<Checkpoint>,
    /// The step and the loss of the latest evaluation.
    evaluated: Option<(u64, f64)>,
    doubts: Doubts,
    /// When the run last went back, and to which step.
    went_back: Option<(f64, u64)>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Checkpoint {
    step: u64,
    /// What the command line calls an abandoned one, of which a step can have several.
    id: Option<String>,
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
    /// Its scheduler ended, or its run went back, before it was whole.
    Interrupted,
    /// Its run has gone back from it, and the store keeps it under an id of its own.
    Abandoned,
    /// It is kept on a disk, as its store could not be reached.
    Local,
}

impl Checkpoints {
    pub(super) fn follow(&mut self, time: f64, event: &Event) {
        let save = |step, state| Checkpoint { step, state, time: Some(time), ..Default::default() };
        self.doubts.follow(event);
        if let Some(to) = goes_back_to(event) {
            self.went_back = Some((time, to));
            self.saves.retain(|it| it.step <= to);
        }
        match *event {
            Event::CheckpointStarted { step, .. } => self.put(save(step, State::Writing)),
            Event::CheckpointSaved { step } => {
                self.put(save(step, State::Saved));
                self.judge();
            }
            Event::CheckpointDropped { step } => self.put(save(step, State::Interrupted)),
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
            }
            // A save does not outlast its scheduler.
            Event::SchedulerStarted { .. } | Event::RunStopped { .. } | Event::RunFailed { .. } => {
                let begun = self.saves.iter_mut().filter(|it| it.state == State::Writing);
                begun.for_each(|it| it.state = State::Interrupted);
            }
            _ => {}
        }
    }

    /// Those in the store, and the saves that it does not show, newest first and the abandoned
    /// last. With no word from the store, all that were saved are listed.
    pub(super) fn list(&self, inventory: &Inventory) -> Vec<Checkpoint> {
        let stored = inventory.checkpoints.as_deref().unwrap_or_default();
        // The store's answer may be from before the run went back.
        let stands = |it: &&Stored| {
            let is_behind = |(time, to)| time > inventory.time && it.step > to;
            it.abandoned.is_some() || !self.went_back.is_some_and(is_behind)
        };
        let row = |it: &Stored| ((it.step, it.abandoned.clone()), self.complete(it));
        let mut all = BTreeMap::from_iter(stored.iter().filter(stands).map(row));
        let is_unlisted = |it: &Checkpoint| {
            inventory.checkpoints.is_err() || it.time.is_some_and(|time| time > inventory.time)
        };
        let newest = self.saves.iter().rposition(Checkpoint::is_whole);
        for (at, save) in self.saves.iter().enumerate() {
            let is_shown = match save.state {
                State::Saved | State::Doubted | State::Damaged | State::Abandoned => {
                    is_unlisted(save)
                }
                // These matter only until a later save succeeds.
                State::Writing | State::Failed | State::Interrupted | State::Local => {
                    Some(at) > newest
                }
            };
            if is_shown {
                all.entry((save.step, None)).or_insert_with(|| save.clone());
            }
        }
        for it in all.values_mut() {
            self.doubts.against(it.step).into_iter().for_each(|why| it.doubt(why));
        }
        // However many are abandoned, they hide none that can be taken.
        let (abandoned, own): (Vec<_>, _) = all.into_values().rev().partition(|it| it.id.is_some());
        let marked = |(at, it): (usize, Checkpoint)| (at < MAX_KEPT || it.best).then_some(it);
        let own = own.into_iter().enumerate().filter_map(marked);
        own.chain(abandoned.into_iter().take(MAX_KEPT)).collect()
    }

    /// What the store says of a checkpoint, with what the events add.
    fn complete(&self, stored: &Stored) -> Checkpoint {
        let told = self.saves.iter().find(|it| it.step == stored.step && it.is_whole());
        let told = told.filter(|_| stored.abandoned.is_none()).cloned().unwrap_or_default();
        let score = stored.score.as_ref().map(|(name, value)| (clip(name), Value(*value)));
        Checkpoint {
            step: stored.step,
            id: stored.abandoned.clone(),
            state: match stored {
                Stored { abandoned: Some(_), .. } => State::Abandoned,
                Stored { damage: Some(_), .. } => State::Damaged,
                _ => told.state,
            },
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

    /// Holds the latest evaluation against the latest checkpoint. Either may come first.
    fn judge(&mut self) {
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
