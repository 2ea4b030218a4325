//! What comes of running the model on a batch, whether by a loss function or by Burn's steps.

use std::any::Any;
use std::collections::BTreeMap;

use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use flockstep_core::WorkloadError;
use flockstep_core::workload::Measure;

use crate::readings::{Answers, Asked, Readings};
use crate::steps::Gauges;

pub(crate) struct Forward {
    pub(crate) report: Report,
    pub(crate) backward: Backward,
}

/// The way to the gradient of the summed loss.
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
    pub(crate) figures: Figures<T>,
}

pub(crate) enum Figures<T> {
    /// The summed loss is `value` times `factor`.
    Loss { value: T, factor: f64, metrics: BTreeMap<String, Figure<T>> },
    /// The output of one of Burn's steps, which its metrics read.
    Output(Box<dyn Any>),
}

#[derive(Debug, Clone)]
pub(crate) enum Figure<T> {
    Known(f64),
    Unread(T),
}

impl Report {
    pub(crate) fn ask(self, readings: &mut Readings) -> Report<Asked> {
        let figures = match self.figures {
            Figures::Output(output) => Figures::Output(output),
            Figures::Loss { value, factor, metrics } => {
                let value = readings.ask(value);
                let ask = |(name, figure)| match figure {
                    Figure::Known(sum) => (name, Figure::Known(sum)),
                    Figure::Unread(sum) => (name, Figure::Unread(readings.ask(sum))),
                };
                Figures::Loss { value, factor, metrics: metrics.into_iter().map(ask).collect() }
            }
        };
        Report { count: self.count, is_counted: self.is_counted, figures }
    }

    /// Waits for the device.
    pub(crate) fn measure_now(self, gauges: &Gauges) -> Result<Measure, WorkloadError> {
        let mut readings = Readings::default();
        let asked = self.ask(&mut readings);
        asked.measure(&readings.read()?, gauges)
    }
}

impl Report<Asked> {
    pub(crate) fn measure(
        self,
        answers: &Answers,
        gauges: &Gauges,
    ) -> Result<Measure, WorkloadError> {
        match self.figures {
            _ if self.count == 0 => Ok(Measure::default()),
            Figures::Output(output) => gauges.measure(&*output, self.count),
            Figures::Loss { value, factor, metrics } => {
                let mut measure = Measure::new(answers.number(value) * factor, self.count);
                measure.metrics.extend(metrics.into_iter().map(|(name, figure)| match figure {
                    Figure::Known(sum) => (name, sum),
                    Figure::Unread(sum) => (name, answers.number(sum)),
                }));
                Ok(measure)
            }
        }
    }
}
