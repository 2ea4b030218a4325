//! A run as its events tell it, built one event at a time.
//!
//! Invariant: its size is bounded, whatever the run's length and whatever names it is given.

mod curve;

use std::collections::{BTreeMap, VecDeque};

use curve::Curve;
use flockstep_core::{Event, Summary, WorkerId};
use serde::Serialize;

use crate::journal::Line;

/// For the workload's metrics of training, and again for those of evaluation.
const MAX_CURVES: usize = 24;
/// For faults, and again for other notes, for checkpoints and for workers that have left.
const MAX_KEPT: usize = 200;
const MAX_TEXT_CHARS: usize = 600;

#[derive(Debug, Default, Serialize)]
pub(crate) struct View {
    pub step: u64,
    pub total_steps: Option<u64>,
    pub loss: Curve,
    pub evaluations: BTreeMap<String, Curve>,
    metrics: BTreeMap<String, Curve>,
    /// In samples a second.
    throughput: Curve,
    epoch: u64,
    /// Steps that were committed again count again, as do their samples.
    commits: u64,
    samples: u64,
    /// The time that its schedulers have run.
    seconds: f64,
    workload: Option<String>,
    end: Option<End>,
    workers: BTreeMap<u32, Worker>,
    checkpoints: VecDeque<Checkpoint>,
    fault_count: u64,
    faults: VecDeque<Note>,
    notes: VecDeque<Note>,
    /// The time of the latest event, and that at which the step in flight began.
    time: Option<f64>,
    #[serde(skip)]
    step_began: Option<f64>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "how", rename_all = "snake_case")]
enum End {
    Finished { summary: Summary },
    Stopped,
    Failed { cause: String },
}

#[derive(Debug, Default, Serialize)]
struct Worker {
    state: &'static str,
    device: String,
    reason: String,
    #[serde(skip)]
    left: Option<f64>,
}

#[derive(Debug, Serialize)]
struct Checkpoint {
    step: u64,
    state: &'static str,
    time: f64,
    seconds: Option<f64>,
}

#[derive(Debug, Serialize)]
struct Note {
    time: f64,
    step: u64,
    text: String,
}

impl View {
    /// Takes the next event, with its `words` if users are told of it.
    pub(crate) fn apply(&mut self, &Line { time, ref event }: &Line, words: Option<String>) {
        let starts = matches!(event, Event::SchedulerStarted { .. });
        let replaced = starts && self.time.is_some() && self.end.is_none();
        let before = self.time.replace(time).filter(|_| !starts);
        self.seconds += before.map_or(0.0, |before| (time - before).max(0.0));
        self.follow_steps(time, event);
        self.follow_workers(time, event);
        self.follow_checkpoints(time, event);
        let (is_fault, words) = match event {
            _ if replaced => (true, Some("a new scheduler took the place of a lost one".into())),
            Event::RunFailed { cause } => (true, Some(format!("the run failed: {cause}"))),
            Event::WorkerLeft { .. }
            | Event::WorkerRefused { .. }
            | Event::UpdateDropped { .. }
            | Event::StepSkipped { .. }
            | Event::ReplicaDiverged { .. }
            | Event::CheckpointFailed { .. } => (true, words),
            Event::Evaluated { .. } | Event::CheckpointSaved { .. } => (false, None),
            _ => (false, words),
        };
        if let Some(text) = words.as_deref().map(clip) {
            self.fault_count += u64::from(is_fault);
            let list = if is_fault { &mut self.faults } else { &mut self.notes };
            keep(list, Note { time, step: self.step, text });
        }
    }

    pub(crate) fn is_training(&self) -> bool {
        self.step_began.is_some()
    }

    fn follow_steps(&mut self, time: f64, event: &Event) {
        match event {
            Event::SchedulerStarted { .. } => (self.end, self.step_began) = (None, None),
            &Event::TrainingStarted { step, total_steps } => {
                (self.step, self.total_steps) = (step, Some(total_steps));
                self.step_began = Some(time);
                let others = self.metrics.values_mut().chain(self.evaluations.values_mut());
                for curve in others.chain([&mut self.loss, &mut self.throughput]) {
                    curve.forget_from(step.saturating_add(1));
                }
            }
            Event::Merged { total_steps, .. } => self.total_steps = Some(*total_steps),
            &Event::StepCommitted { step, epoch, loss, samples, ref metrics, .. } => {
                (self.step, self.epoch, self.commits) = (step, epoch, self.commits + 1);
                self.samples = self.samples.saturating_add(samples);
                loss.inspect(|&loss| self.loss.push(step, loss, 1.0));
                let seconds = self.step_began.replace(time).map(|began| time - began);
                if let Some(seconds) = seconds.filter(|&seconds| seconds > 0.0) {
                    self.throughput.push(step, samples as f64 / seconds, seconds);
                }
                plot(&mut self.metrics, step, metrics);
            }
            Event::Evaluated { step, metrics } => plot(&mut self.evaluations, *step, metrics),
            Event::WorkerProbed { workload, .. } | Event::WorkloadSwitched { workload, .. } => {
                self.workload = Some(clip(workload));
            }
            Event::RunFinished { summary, .. } => {
                self.end = Some(End::Finished { summary: summary.clone() });
            }
            Event::RunStopped { .. } => self.end = Some(End::Stopped),
            Event::RunFailed { cause } => self.end = Some(End::Failed { cause: clip(cause) }),
            _ => {}
        }
    }

    fn follow_workers(&mut self, time: f64, event: &Event) {
        match event {
            Event::SchedulerStarted { .. } => self.workers.clear(),
            Event::WorkerJoined { worker, .. } => {
                self.workers.insert(worker.0, Worker { state: "joining", ..Worker::default() });
            }
            Event::WorkerProbed { worker, device, .. } => {
                self.change(worker, |it| it.device = clip(device));
            }
            Event::TransferStarted { worker, .. } | Event::ReplicaDiverged { worker, .. } => {
                self.change(worker, |it| it.state = "healing");
            }
            Event::WorkerReady { worker, .. } => self.change(worker, |it| it.state = "ready"),
            Event::WorkerLeft { worker, reason } => {
                self.change(worker, |it| {
                    (it.state, it.reason, it.left) = ("left", clip(reason), Some(time));
                });
                let gone = self.workers.iter().filter_map(|(&id, it)| Some((it.left?, id)));
                if gone.clone().count() > MAX_KEPT
                    && let Some((_, oldest)) = gone.min_by(|a, b| a.0.total_cmp(&b.0))
                {
                    self.workers.remove(&oldest);
                }
            }
            _ => {}
        }
    }

    fn change(&mut self, worker: &WorkerId, change: impl FnOnce(&mut Worker)) {
        self.workers.get_mut(&worker.0).map(change);
    }

    fn follow_checkpoints(&mut self, time: f64, event: &Event) {
        let (step, state) = match *event {
            Event::CheckpointStarted { step, .. } => (step, "writing"),
            Event::CheckpointSaved { step } => (step, "saved"),
            Event::CheckpointFailed { step, .. } => (step, "failed"),
            _ => return,
        };
        let begun = self.checkpoints.pop_back_if(|it| it.state == "writing");
        let seconds = begun.filter(|it| it.step == step && state != "writing");
        let seconds = seconds.map(|begun| time - begun.time);
        keep(&mut self.checkpoints, Checkpoint { step, state, time, seconds });
    }
}

/// Whether a metric is only the number of things that others are means over.
pub(crate) fn is_count(name: &str) -> bool {
    name.rsplit('/').next() == Some("count")
}

fn plot(curves: &mut BTreeMap<String, Curve>, step: u64, values: &BTreeMap<String, f64>) {
    for (name, &value) in values.iter().filter(|(name, _)| !is_count(name)) {
        let name = clip(name);
        if curves.len() < MAX_CURVES || curves.contains_key(&name) {
            curves.entry(name).or_default().push(step, value, 1.0);
        }
    }
}

fn keep<T>(list: &mut VecDeque<T>, item: T) {
    if list.len() == MAX_KEPT {
        list.pop_front();
    }
    list.push_back(item);
}

fn clip(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_names_faults_and_workers_fit_a_bound() {
        let mut view = View::default();
        for n in 0..1000 {
            let (worker, step, long) = (WorkerId(n), n.into(), "é".repeat(2000));
            for event in [
                Event::WorkerJoined { worker, pid: 1, rank: n },
                Event::WorkerLeft { worker, reason: long.clone() },
                Event::Evaluated { step, metrics: [(format!("m{n}"), 1.0)].into() },
                Event::CheckpointSaved { step },
            ] {
                view.apply(&Line { time: n.into(), event }, Some(long.clone()));
            }
        }
        let kept =
            [view.workers.len(), view.faults.len(), view.notes.len(), view.checkpoints.len()];
        assert_eq!((kept, view.evaluations.len()), ([MAX_KEPT; 4], MAX_CURVES));
        assert_eq!((view.fault_count, view.workers.keys().next()), (1000, Some(&800)));
        assert_eq!(view.faults[0].text.chars().count(), MAX_TEXT_CHARS + 1);
    }
}
