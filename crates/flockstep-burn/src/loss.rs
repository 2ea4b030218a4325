//! What a loss function returns.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use flockstep_core::workload::Measure;

use crate::error::RunError;

/// A batch's loss, with the count that weighs it against the step's other batches.
#[derive(Debug, Clone)]
#[must_use]
pub struct Loss {
    value: Tensor<1>,
    reduction: Reduction,
    metrics: BTreeMap<String, f64>,
}

#[derive(Debug, Clone, Copy)]
enum Reduction {
    MeanOverSamples,
    Mean(u64),
    Sum(u64),
}

impl Loss {
    /// A mean over the batch's samples. Where samples have different numbers of targets, as padded
    /// sequences do, it is refused: use [`mean_over`](Self::mean_over) or [`sum`](Self::sum).
    pub fn mean(mean: Tensor<1>) -> Self {
        Self::new(mean, Reduction::MeanOverSamples)
    }

    /// A mean over `count` targets. With a count of 0 the batch contributes nothing, and the mean
    /// may be NaN.
    pub fn mean_over(mean: Tensor<1>, count: u64) -> Self {
        Self::new(mean, Reduction::Mean(count))
    }

    /// A sum over `count` targets. With a count of 0 the batch contributes nothing.
    pub fn sum(sum: Tensor<1>, count: u64) -> Self {
        Self::new(sum, Reduction::Sum(count))
    }

    /// Adds a metric as a `sum` over the same count, such as the number of right answers for
    /// `accuracy`. The run reports its mean.
    pub fn with_metric(mut self, name: impl Into<String>, sum: impl Into<f64>) -> Self {
        self.metrics.insert(name.into(), sum.into());
        self
    }

    fn new(value: Tensor<1>, reduction: Reduction) -> Self {
        Self { value, reduction, metrics: BTreeMap::new() }
    }

    /// Its value, if it is a mean with no count of its own.
    pub(crate) fn bare_mean(self) -> Option<f64> {
        let is_bare = matches!(self.reduction, Reduction::MeanOverSamples);
        (is_bare && self.value.dims() == [1]).then(|| self.value.into_scalar())
    }

    /// The measure of a batch of `samples`, and the summed loss if the batch counts.
    pub(crate) fn summed(self, samples: usize) -> Result<(Measure, Option<Tensor<1>>), RunError> {
        let [elements] = self.value.dims();
        if elements != 1 {
            return Err(RunError::LossNotScalar(elements));
        }
        let (count, factor) = match self.reduction {
            Reduction::MeanOverSamples => (samples as u64, samples as f64),
            Reduction::Mean(count) => (count, count as f64),
            Reduction::Sum(count) => (count, 1.0),
        };
        if count == 0 {
            return Ok((Measure::default(), None));
        }
        let mut measure = Measure::new(self.value.clone().into_scalar::<f64>() * factor, count);
        measure.metrics = self.metrics;
        Ok((measure, Some(self.value.mul_scalar(factor))))
    }
}
