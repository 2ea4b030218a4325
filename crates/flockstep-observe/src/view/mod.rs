//! A run as its events tell it, built one event at a time. Each part follows the events that it needs.
//!
//! Invariant: its size is bounded, whatever the run's length and whatever names it is given.

mod checkpoints;
mod curve;
mod doubts;
mod history;
mod notes;
mod pace;
mod setup;
mod text;
mod workers;

use std::collections::VecDeque;

pub(crate) use checkpoints::Checkpoint;
use checkpoints::Checkpoints;
use flockstep_core::{Event, Summary};
use history::History;
pub(crate) use history::is_count;
pub(crate) use notes::Note;
use notes::Notes;
use serde::Serialize;
use setup::Setup;
use text::Message;
use workers::Workers;

use crate::journal::Line;
use crate::metrics::Exposition;
use crate::source::{Describe, Inventory};

/// For faults, and again for patches, other notes, checkpoints and workers that have left.
const MAX_KEPT: usize = 200;

#[derive(Debug, Default, Serialize)]
pub(crate) struct View {
    #[serde(flatten)]
    history: History,
    #[serde(flatten)]
    notes: Notes,
    #[serde(skip)]
    checkpoints: Checkpoints,
    pub workers: Workers,
    setup: Setup,
    end: Option<End>,
    /// The time that its schedulers have run.
    seconds: f64,
    /// The time of the latest event.
    time: Option<f64>,
    /// The events so far after which an earlier [`Inventory`] may be wrong.
    #[serde(skip)]
    pub inventory_changes: u64,
    #[serde(skip)]
    is_training: bool,
}

#[derive(Debug, Serialize)]
#[serde(tag = "how", rename_all = "snake_case")]
enum End {
    Finished { summary: Summary },
    Stopped { checkpoint: Option<u64> },
    Failed { cause: Message },
}

impl View {
    /// Takes the next event, and gives back its words if users are told of it.
    pub(crate) fn apply(&mut self, line: &Line, describe: Describe) -> Option<String> {
        let &Line { time, ref event, .. } = line;
        let words = describe(event, self.is_training).or_else(|| last_words(event));
        let before = self.time.replace(time).filter(|_| self.end.is_none());
        self.history.follow(line);
        self.workers.follow(time, event);
        self.checkpoints.follow(time, event);
        self.setup.follow(event);
        self.follow_launch(event);
        match (event, before) {
            (Event::SchedulerStarted { .. }, Some(_)) => {
                let words = "a new scheduler took the place of a lost one";
                self.notes.add_fault(time, self.history.step, words);
                return Some(words.into());
            }
            (_, Some(before)) => self.seconds += (time - before).max(0.0),
            (_, None) => {}
        }
        let has_failed = matches!(event, Event::RunFailed { .. });
        let step = if has_failed { self.history.reached } else { self.history.step };
        words.inspect(|words| self.notes.add(time, step, event, words))
    }

    /// Adds the figures of the run as a whole.
    pub(crate) fn expose(&self, to: &mut Exposition) {
        self.history.expose(to);
        to.gauge("flockstep_run_workers", &[], self.workers.ready() as f64);
    }

    pub(crate) fn checkpoints(&self, inventory: &Inventory) -> Vec<Checkpoint> {
        self.checkpoints.list(inventory)
    }

    /// The patches, but for those that a later launch has dropped.
    pub(crate) fn patches(&self, inventory: &Inventory) -> Vec<&Note> {
        let is_recorded = |note: &&Note| {
            let mut steps = inventory.patches.iter().flatten();
            inventory.patches.is_none()
                || note.time > inventory.time
                || steps.any(|after| after.saturating_add(1) == note.step)
        };
        self.notes.patches.iter().filter(is_recorded).collect()
    }

    fn follow_launch(&mut self, event: &Event) {
        match event {
            Event::SchedulerStarted { .. } => (self.end, self.is_training) = (None, false),
            Event::TrainingStarted { .. } => self.is_training = true,
            Event::RunFinished { summary, .. } => {
                self.end = Some(End::Finished { summary: summary.clone() });
            }
            &Event::RunStopped { checkpoint, .. } => self.end = Some(End::Stopped { checkpoint }),
            Event::RunFailed { cause } => {
                self.end = Some(End::Failed { cause: Message::new(cause) })
            }
            Event::CheckpointSaved { .. } | Event::Rewound { .. } => {}
            _ => return,
        }
        self.inventory_changes += 1;
    }
}

/// The line for a launch's last event, which the terminal shows as the command's result.
fn last_words(event: &Event) -> Option<String> {
    Some(match event {
        Event::RunFinished { summary: Summary { stopped_early: Some(why), .. }, .. } => {
            format!("the run finished early: {why}")
        }
        Event::RunFinished { .. } => "the run finished".into(),
        Event::RunStopped { checkpoint: Some(step), .. } => {
            format!("the run was stopped, and resumes after step {step}")
        }
        Event::RunStopped { .. } => {
            "the run was stopped, with no checkpoint, and starts again from step 0".into()
        }
        Event::RunFailed { cause } => format!("the run failed: {cause}"),
        _ => return None,
    })
}

fn keep<T>(list: &mut VecDeque<T>, item: T) {
    if list.len() == MAX_KEPT {
        list.pop_front();
    }
    list.push_back(item);
}
