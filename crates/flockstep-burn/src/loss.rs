//! What a loss function returns.

use std::collections::BTreeMap;

use burn::tensor::{DType, Tensor};

use crate::error::RunError;
use crate::forward::{Backward, Figure, Forward, Report, Summand};

/// A batch's loss, with the count that weighs it against the step's other batches.
#[derive(Debug, Clone)]
#[must_use]
pub struct Loss {
    value: Tensor<1>,
    reduction: Reduction,
    metrics: BTreeMap<String, Figure<Tensor<1>>>,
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
        self.metrics.insert(name.into(), Figure::Known(sum.into()));
        self
    }

    /// As [`with_metric`](Self::with_metric), for the sum of the elements of `terms`, such as a 1 for
    /// each right answer. They are read after the last micro-batch, so a GPU is not waited for.
    pub fn with_metric_terms(mut self, name: impl Into<String>, terms: Tensor<1>) -> Self {
        self.metrics.insert(name.into(), Figure::Unread(terms.detach()));
        self
    }

    fn new(value: Tensor<1>, reduction: Reduction) -> Self {
        Self { value, reduction, metrics: BTreeMap::new() }
    }

    /// A bare mean is one over `samples`.
    pub(crate) fn into_forward(self, samples: u64) -> Result<Forward, RunError> {
        let Self { value, reduction, metrics } = self;
        let [elements] = value.dims();
        if elements != 1 {
            return Err(RunError::LossNotScalar(elements));
        }
        let (count, factor) = match reduction {
            Reduction::MeanOverSamples => (samples, samples as f64),
            Reduction::Mean(count) => (count, count as f64),
            Reduction::Sum(count) => (count, 1.0),
        };
        let wide = if value.dtype() == DType::BF16 { value.cast(DType::F32) } else { value };
        let loss = Summand::Times(wide.clone().without_autodiff(), factor);
        let is_counted = !matches!(reduction, Reduction::MeanOverSamples);
        let backward = if count == 0 { Backward::Nothing } else { Backward::From(wide * factor) };
        Ok(Forward { report: Report { count, is_counted, loss, metrics }, backward, output: None })
    }
}
