//! How far the run has come, and the curves of the steps that hold.

use std::collections::{BTreeMap, VecDeque};

use flockstep_core::Event;
use serde::Serialize;

use super::curve::Curve;
use super::keep;
use super::pace::Pace;
use super::text::clip;
use crate::journal::Line;
use crate::metrics::Exposition;
use crate::rewinds::goes_back_to;

/// For the workload's metrics of training, and again for those of evaluation.
const MAX_CURVES: usize = 24;
/// These have a curve however many others came first.
const ALWAYS_PLOTTED: [&str; 3] = ["loss", "lr", "grad_norm"];

#[derive(Debug, Default, Serialize)]
pub(super) struct History {
    pub step: u64,
    /// It is beyond `step` while steps that a fall back lost are made again.
    pub reached: u64,
    total_steps: Option<u64>,
    /// That of `step`, unless the run has gone back beyond all that `epochs` knows.
    epoch: Option<u64>,
    /// The latest epochs, each after the first step that was seen of it.
    #[serde(skip)]
    epochs: VecDeque<(u64, u64)>,
    /// The time of the latest commit that changed the model.
    trained_at: Option<f64>,
    /// The first and the last of the steps whose data rewinds leave out. They take no time.
    left_out: VecDeque<(u64, u64)>,
    /// The step that has been skipped for not being finite, until its commit.
    #[serde(skip)]
    not_finite: Option<u64>,
    loss: Curve,
    evaluations: BTreeMap<String, Curve>,
    metrics: BTreeMap<String, Curve>,
    /// In samples a second.
    throughput: Curve,
    pace: Pace,
    /// Whether the steps that the next start cuts off are given up, and not lost by accident.
    #[serde(skip)]
    gives_up: bool,
}

impl History {
    pub(super) fn follow(&mut self, &Line { time, ref event, took }: &Line) {
        match event {
            &Event::TrainingStarted { step, total_steps } => {
                self.total_steps = Some(total_steps);
                self.pace.start();
                self.go_to(step);
            }
            &Event::Rewound { to, skip, .. } => {
                skip.into_iter().for_each(|steps| keep(&mut self.left_out, steps));
                self.gives_up = true;
                self.go_to(to);
            }
            Event::Patched { .. } => self.gives_up |= goes_back_to(event).is_some(),
            // What follows the end of a launch is another launch.
            Event::RunFinished { .. } | Event::RunStopped { .. } | Event::RunFailed { .. } => {
                self.gives_up = true
            }
            &Event::StepSkipped { step, .. } => self.not_finite = Some(step),
            Event::Merged { total_steps, .. } => self.total_steps = Some(*total_steps),
            &Event::StepCommitted { step, epoch, loss, samples, count, ref metrics, .. } => {
                if self.step < self.reached && step >= self.reached {
                    self.curves().for_each(Curve::forget_lost);
                }
                (self.step, self.reached) = (step, self.reached.max(step));
                if self.epochs.back().is_none_or(|last| last.1 != epoch) {
                    keep(&mut self.epochs, (step, epoch));
                }
                self.epoch = Some(epoch);
                if loss.is_some() {
                    self.trained_at = Some(time);
                    // A launch can drop a rewind's patch, and no event says so.
                    self.left_out.retain(|&(first, last)| !(first..=last).contains(&step));
                }
                let skipped = self.not_finite.take().filter(|&it| it == step).map(|_| f64::NAN);
                loss.or(skipped).inspect(|&loss| self.loss.push(step, loss, 1.0));
                if let Some(took) = took {
                    self.throughput.push(step, samples as f64 / took, took);
                    self.pace.add_step(took, samples, count);
                }
                plot(&mut self.metrics, step, metrics);
            }
            Event::StepLogged { step, values } => plot(&mut self.metrics, *step, values),
            Event::Evaluated { step, metrics } => plot(&mut self.evaluations, *step, metrics),
            _ => {}
        }
    }

    pub(super) fn expose(&self, to: &mut Exposition) {
        for (name, value) in [
            ("flockstep_run_step", Some(self.step as f64)),
            ("flockstep_run_total_steps", self.total_steps.map(|total| total as f64)),
            ("flockstep_run_loss", self.loss.latest()),
        ] {
            value.inspect(|&value| to.gauge(name, &[], value));
        }
        for (name, curve) in &self.evaluations {
            let labels = [("metric", name.as_str())];
            curve.latest().inspect(|&it| to.gauge("flockstep_run_evaluation", &labels, it));
        }
    }

    fn go_to(&mut self, step: u64) {
        let from = std::mem::replace(&mut self.step, step);
        self.epochs.retain(|it| it.0 <= step);
        self.epoch = self.epochs.back().map(|it| it.1).or((step == 0).then_some(0));
        self.not_finite = None;
        self.curves().for_each(|curve| curve.fall_back(from, step));
        if std::mem::take(&mut self.gives_up) || step >= self.reached {
            self.reached = step;
            self.curves().for_each(Curve::forget_lost);
        }
    }

    fn curves(&mut self) -> impl Iterator<Item = &mut Curve> {
        let named = self.metrics.values_mut().chain(self.evaluations.values_mut());
        named.chain([&mut self.loss, &mut self.throughput])
    }
}

/// Whether a metric is only the number of things that others are means over.
pub(crate) fn is_count(name: &str) -> bool {
    name.rsplit('/').next() == Some("count")
}

fn plot(curves: &mut BTreeMap<String, Curve>, step: u64, values: &BTreeMap<String, f64>) {
    for (name, &value) in values.iter().filter(|(name, _)| !is_count(name)) {
        let name = clip(name);
        let has_room = curves.len() < MAX_CURVES || ALWAYS_PLOTTED.contains(&name.as_str());
        if has_room || curves.contains_key(&name) {
            curves.entry(name).or_default().push(step, value, 1.0);
        }
    }
}
