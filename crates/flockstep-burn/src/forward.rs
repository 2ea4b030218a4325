//! What comes of running the model on a batch, whether by a loss function or by Burn's steps.

use std::any::Any;
use std::collections::BTreeMap;

use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use burn::train::metric::LossInput;
use flockstep_core::WorkloadError;
use flockstep_core::workload::Measure;

use crate::readings::{Answers, Asked, Readings};
use crate::steps;

pub(crate) struct Forward {
    pub(crate) report: Report,
    pub(crate) backward: Backward,
    /// That of one of Burn's steps, which its metrics read. It may be as large as the logits.
    pub(crate) output: Option<Box<dyn Any>>,
}

/// The way to the gradient of the summed loss.
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub(crate) enum Backward {
    /// The batch does not count.
    Nothing,
    /// A backward pass from this sum.
    From(Tensor<1>),
    /// These gradients of the mean, times the count.
    Done(GradientsParams),
}

/// The figures of a batch, of which those of type `T` have not been read.
pub(crate) struct Report<T = Tensor<1>> {
    pub(crate) count: u64,
    /// Whether the user has given the count, which is otherwise that of the samples.
    pub(crate) is_counted: bool,
    pub(crate) loss: Summand<T>,
    pub(crate) metrics: BTreeMap<String, Figure<T>>,
}

/// The way to the summed loss.
pub(crate) enum Summand<T> {
    Times(T, f64),
    /// A mean, which only Burn's own metric can read.
    Mean(Box<LossInput>),
}

#[derive(Debug, Clone)]
pub(crate) enum Figure<T> {
    Known(f64),
    Unread(T),
}

impl Report {
    pub(crate) fn ask(self, readings: &mut Readings) -> Report<Asked> {
        let loss = match self.loss {
            Summand::Times(value, factor) => Summand::Times(readings.ask(value), factor),
            Summand::Mean(mean) => Summand::Mean(mean),
        };
        let metrics = self.metrics.into_iter().map(|(name, figure)| match figure {
            Figure::Known(sum) => (name, Figure::Known(sum)),
            Figure::Unread(sum) => (name, Figure::Unread(readings.ask(sum))),
        });
        Report { count: self.count, is_counted: self.is_counted, loss, metrics: metrics.collect() }
    }

    /// Waits for the device.
    pub(crate) fn measure_now(self) -> Result<Measure, WorkloadError> {
        let mut readings = Readings::default();
        let asked = self.ask(&mut readings);
        asked.measure(&readings.read()?)
    }
}

impl Report<Asked> {
    pub(crate) fn measure(self, answers: &Answers) -> Result<Measure, WorkloadError> {
        let loss = match self.loss {
            _ if self.count == 0 => return Ok(Measure::default()),
            Summand::Times(value, factor) => answers.number(value) * factor,
            Summand::Mean(mean) => steps::read_loss(&mean)? * self.count as f64,
        };
        let mut measure = Measure::new(loss, self.count);
        measure.metrics.extend(self.metrics.into_iter().map(|(name, figure)| match figure {
            Figure::Known(sum) => (name, sum),
            Figure::Unread(sum) => (name, answers.number(sum)),
        }));
        Ok(measure)
    }
}
