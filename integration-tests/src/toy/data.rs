//! Examples that are made from their index.

use fastrand::Rng;
use flockstep::workload::{Dataset, Split};
use flockstep::{Context, WorkloadError};

/// Validation samples are numbered from here, so they are not training samples.
pub(super) const VALIDATION: u64 = 1 << 40;

pub(super) struct Data {
    pub(super) train: Dataset,
    pub(super) validation: Split,
    pub(super) size: usize,
    tokens: Vec<u64>,
    /// Whether the validation samples have NaN as their targets.
    is_spoiled: bool,
    /// What is added to every target, and the sample whose targets are far too large.
    staleness: f32,
    spike: Option<u64>,
}

/// One target to predict.
pub(super) struct Token {
    pub(super) features: Vec<f32>,
    pub(super) target: f32,
    /// Whether the rare bias takes part in its prediction.
    pub(super) rare: bool,
}

impl Data {
    pub(super) fn new(context: &Context) -> Result<Self, WorkloadError> {
        if let Some(path) = context.path("data")? {
            let missing = |e| WorkloadError::usage(format!("cannot read {}: {e}", path.display()));
            path.metadata().map_err(missing)?;
        }
        let mut train = Dataset::new(context.get("samples", 100)?, "toy");
        train.shuffle = context.get("shuffle", true)?;
        let tokens = context.get("tokens", vec![1, 3, 2])?;
        if tokens.is_empty() {
            return Err(WorkloadError::usage("--set tokens: give at least one count"));
        }
        let validation = Split::new("validation", context.get("validation", 7)?);
        let is_spoiled = context.operational("nan-validation")?.unwrap_or(false);
        let (size, spike) = (context.get("size", 16)?, context.optional("spike")?);
        let staleness = context.operational("stale")?.unwrap_or(0.0);
        Ok(Self { train, validation, size, tokens, is_spoiled, staleness, spike })
    }

    pub(super) fn tokens(&self, sample: u64) -> impl Iterator<Item = Token> {
        let mut rng = Rng::with_seed(sample);
        let scale = (self.size as f32).sqrt().recip();
        (0..self.tokens[sample as usize % self.tokens.len()]).map(move |_| {
            let features: Vec<_> =
                (0..self.size).map(|_| (4.0 * rng.f32() - 2.0) * scale).collect();
            let signal: f32 =
                features.iter().zip([1.0, -2.0, 0.5].iter().cycle()).map(|(x, w)| x * w).sum();
            let signal = if self.is_spoiled && sample >= VALIDATION { f32::NAN } else { signal };
            let signal = if self.spike == Some(sample) { 1e3 } else { signal + self.staleness };
            Token { features, target: signal + 0.1 * rng.f32(), rare: sample.is_multiple_of(25) }
        })
    }
}
