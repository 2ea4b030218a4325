//! A run as its events tell it, built one event at a time.
//!
//! Invariant: its size is bounded, whatever the run's length and whatever names it is given.

mod curve;
mod workers;

use std::collections::{BTreeMap, VecDeque};

use curve::Curve;
use flockstep_core::{Event, Summary};
use serde::Serialize;
use workers::Workers;

use crate::journal::Line;
use crate::metrics::Exposition;
use crate::source::Describe;

/// For the workload's metrics of training, and again for those of evaluation.
const MAX_CURVES: usize = 24;
/// For faults, and again for other notes, for checkpoints and for workers that have left.
const MAX_KEPT: usize = 200;
const MAX_TEXT_CHARS: usize = 600;

#[derive(Debug, Default, Serialize)]
pub(crate) struct View {
    step: u64,
    total_steps: Option<u64>,
    loss: Curve,
    evaluations: BTreeMap<String, Curve>,
    metrics: BTreeMap<String, Curve>,
    /// In samples a second.
    throughput: Curve,
    epoch: u64,
    /// Steps that were committed again count again, as do their samples.
    commits: u64,
    samples: u64,
    /// What the losses have counted, which is more than the samples if those have tokens.
    count: u64,
    /// The time that its schedulers have run.
    seconds: f64,
    workload: Option<String>,
    end: Option<End>,
    pub workers: Workers,
    checkpoints: VecDeque<Checkpoint>,
    fault_count: u64,
    faults: VecDeque<Note>,
    notes: VecDeque<Note>,
    /// The time of the latest event.
    time: Option<f64>,
    #[serde(skip)]
    is_training: bool,
}

#[derive(Debug, Serialize)]
#[serde(tag = "how", rename_all = "snake_case")]
enum End {
    Finished { summary: Summary },
    Stopped,
    Failed { cause: String },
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
    /// Takes the next event, and gives back its words if users are told of it.
    pub(crate) fn apply(&mut self, line: &Line, describe: Describe) -> Option<String> {
        let &Line { time, ref event, .. } = line;
        let words = describe(event, self.is_training);
        let starts = matches!(event, Event::SchedulerStarted { .. });
        let replaced = starts && self.time.is_some() && self.end.is_none();
        let before = self.time.replace(time).filter(|_| !starts);
        self.seconds += before.map_or(0.0, |before| (time - before).max(0.0));
        self.follow_steps(line);
        self.workers.follow(event);
        self.follow_checkpoints(time, event);
        let (is_fault, words) = match event {
            _ if replaced => (true, Some("a new scheduler took the place of a lost one".into())),
            Event::RunFailed { cause } => (true, Some(format!("the run failed: {cause}"))),
            Event::WorkerLeft { .. }
            | Event::WorkerRefused { .. }
            | Event::UpdateDropped { .. }
            | Event::StepSkipped { .. }
            | Event::ReplicaDiverged { .. }
            | Event::WentBack { .. }
            | Event::AuditFailed { .. }
            | Event::DeviceEvicted { .. }
            | Event::StoreAway { .. }
            | Event::CheckpointFailed { .. } => (true, words),
            Event::Evaluated { .. } | Event::CheckpointSaved { .. } => return words,
            _ => (false, words),
        };
        words.inspect(|words| {
            self.fault_count += u64::from(is_fault);
            let list = if is_fault { &mut self.faults } else { &mut self.notes };
            keep(list, Note { time, step: self.step, text: clip(words) });
        })
    }

    /// Adds the figures of the run as a whole.
    pub(crate) fn expose(&self, to: &mut Exposition) {
        for (name, value) in [
            ("flockstep_run_step", Some(self.step as f64)),
            ("flockstep_run_total_steps", self.total_steps.map(|total| total as f64)),
            ("flockstep_run_workers", Some(self.workers.ready() as f64)),
            ("flockstep_run_loss", self.loss.latest()),
        ] {
            value.inspect(|&value| to.gauge(name, &[], value));
        }
        for (name, curve) in &self.evaluations {
            let labels = [("metric", name.as_str())];
            curve.latest().inspect(|&it| to.gauge("flockstep_run_evaluation", &labels, it));
        }
    }

    fn follow_steps(&mut self, Line { event, took, .. }: &Line) {
        match event {
            Event::SchedulerStarted { .. } => (self.end, self.is_training) = (None, false),
            &Event::TrainingStarted { step, total_steps } => {
                (self.step, self.total_steps) = (step, Some(total_steps));
                self.is_training = true;
                let others = self.metrics.values_mut().chain(self.evaluations.values_mut());
                for curve in others.chain([&mut self.loss, &mut self.throughput]) {
                    curve.forget_from(step.saturating_add(1));
                }
            }
            Event::Merged { total_steps, .. } => self.total_steps = Some(*total_steps),
            &Event::StepCommitted { step, epoch, loss, samples, count, ref metrics, .. } => {
                (self.step, self.epoch, self.commits) = (step, epoch, self.commits + 1);
                self.samples = self.samples.saturating_add(samples);
                self.count = self.count.saturating_add(count);
                loss.inspect(|&loss| self.loss.push(step, loss, 1.0));
                took.inspect(|&took| self.throughput.push(step, samples as f64 / took, took));
                plot(&mut self.metrics, step, metrics);
            }
            Event::StepLogged { step, values } => plot(&mut self.metrics, *step, values),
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

    fn follow_checkpoints(&mut self, time: f64, event: &Event) {
        let (step, state) = match *event {
            Event::CheckpointStarted { step, .. } => (step, "writing"),
            Event::CheckpointSaved { step } => (step, "saved"),
            Event::CheckpointFailed { step, .. } => (step, "failed"),
            // A save does not outlast its scheduler.
            Event::SchedulerStarted { .. } | Event::RunStopped { .. } | Event::RunFailed { .. } => {
                let begun = self.checkpoints.iter_mut().filter(|it| it.state == "writing");
                return begun.for_each(|it| it.state = "abandoned");
            }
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
