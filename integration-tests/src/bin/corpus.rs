//! A tiny model on a sharded dataset, with Flockstep's whole command line.
//!
//! `--set data=FOLDER` has files of `u16` tokens, and may have their registration. `cache` is a
//! folder, and `cap` and `shard-size` are in bytes.

use std::process::ExitCode;

use flockstep::workload::{Dataset, Measure, MicroBatch, Prefetch};
use flockstep::{Context, WorkloadError};
use flockstep_data::{Cache, Pipeline, Plan, Registration, TokenType, Tokens, Upstream};
use flockstep_testing::{Problem, Weights};

const WEIGHTS: usize = 16;

/// Predicts each token from the last bits of the one before.
struct Bigram {
    data: Pipeline<Vec<u32>>,
}

fn main() -> ExitCode {
    integration_tests::harness::die_with_harness();
    flockstep::main(|context: &Context| Ok(Weights::new(Bigram::new(context)?, WEIGHTS, 1e-3)))
}

impl Bigram {
    fn new(context: &Context) -> Result<Self, WorkloadError> {
        let folder = context.path("data")?.unwrap_or("data".into());
        let cache = context.path("cache")?.unwrap_or("cache".into());
        let cache = Cache::new(cache, context.operational("cap")?.unwrap_or(64 << 20));
        let upstream = Upstream::from(folder.as_path()).cache(cache).attempts(2);
        let plan = Plan::new(Tokens::new(256).raw(TokenType::U16));
        let plan = plan.shard_size(context.operational("shard-size")?.unwrap_or(2 << 20));
        let registration = if folder.join(Registration::FILE).exists() {
            Registration::load(upstream)?
        } else {
            Registration::scan(upstream, plan)?
        };
        let window = context.operational("window")?.unwrap_or(16);
        let data = Pipeline::sharded(registration).window(window).map(|record| record.tokens());
        Ok(Self { data })
    }
}

impl Prefetch for Bigram {
    fn lookahead(&self) -> usize {
        2
    }

    fn prefetch(&mut self, upcoming: &[MicroBatch]) -> Result<(), WorkloadError> {
        upcoming.iter().for_each(|batch| self.data.prefetch(&batch.samples));
        Ok(())
    }
}

impl Problem for Bigram {
    fn prefetcher(&mut self) -> Option<&mut dyn Prefetch> {
        Some(self)
    }

    fn data(&self) -> Dataset {
        self.data.descriptor().dataset.clone()
    }

    /// The metric `first` sums each sample's first token, so a test can tell which were used.
    fn gradient(
        &self,
        weights: &[f32],
        batch: &MicroBatch,
    ) -> Result<(Measure, Vec<f32>), WorkloadError> {
        let (mut gradient, mut loss, mut first) = (vec![0.0; WEIGHTS], 0.0, 0.0);
        for tokens in self.data.get(&batch.samples)? {
            first += f64::from(tokens[0]);
            for pair in tokens.windows(2) {
                let at = pair[0] as usize % WEIGHTS;
                let error = weights[at] - pair[1] as f32 / 65536.0;
                gradient[at] += 2.0 * error;
                loss += f64::from(error * error);
            }
        }
        let measure = Measure::new(loss, batch.samples.len() as u64).with_metric("first", first);
        Ok((measure, gradient))
    }
}
