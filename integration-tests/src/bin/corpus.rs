//! A tiny model on a sharded dataset, with Flockstep's whole command line.
//!
//! `--set data=FOLDER` has files of `u16` tokens, and may have their registration. `cache` is a
//! folder, and `cap` and `shard-size` are in bytes.

use std::collections::BTreeMap;
use std::process::ExitCode;

use flockstep::workload::{
    EvalBatch, Layout, Measure, MicroBatch, Outcome, Prefetch, Slot, Spec, Update,
};
use flockstep::{Buffer, Context, Pool, Snapshot, Tensor, Workload, WorkloadError};
use flockstep_data::{Cache, Pipeline, Plan, Registration, TokenType, Tokens, Upstream};

const WEIGHTS: usize = 16;

/// Predicts each token from the last bits of the one before.
struct Bigram {
    data: Pipeline<Vec<u32>>,
    weights: Vec<f32>,
    slots: BTreeMap<Slot, Vec<f32>>,
}

fn main() -> ExitCode {
    integration_tests::harness::die_with_harness();
    flockstep::main(Bigram::new)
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
        Ok(Self { data, weights: vec![0.0; WEIGHTS], slots: BTreeMap::new() })
    }

    fn take(&mut self, slot: Slot) -> Result<Vec<f32>, WorkloadError> {
        self.slots.remove(&slot).ok_or_else(|| WorkloadError::failed(format!("{slot:?} is empty")))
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

impl Workload for Bigram {
    fn prefetcher(&mut self) -> Option<&mut dyn Prefetch> {
        Some(self)
    }

    fn spec(&self) -> Spec {
        let layout = Layout::new([("weights".into(), vec![WEIGHTS])], []);
        Spec::new(layout, self.data.descriptor().dataset.clone())
    }

    /// The metric `first` sums each sample's first token, so a test can tell which were used.
    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        let (mut gradient, mut loss, mut first) = (vec![0.0; WEIGHTS], 0.0, 0.0);
        for tokens in self.data.get(&batch.samples)? {
            first += f64::from(tokens[0]);
            for pair in tokens.windows(2) {
                let at = pair[0] as usize % WEIGHTS;
                let error = self.weights[at] - pair[1] as f32 / 65536.0;
                gradient[at] += 2.0 * error;
                loss += f64::from(error * error);
            }
        }
        self.slots.insert(slot, gradient);
        let measure = Measure::new(loss, batch.samples.len() as u64).with_metric("first", first);
        Ok(Outcome::new(measure, [0].into_iter().collect()))
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        let (into_values, from) = (self.take(into)?, self.take(from)?);
        self.slots.insert(into, into_values.iter().zip(from).map(|(a, b)| a + b).collect());
        Ok(())
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        Ok(pool.copy_of(&self.take(slot)?)?)
    }

    fn apply(&mut self, values: &Buffer, _: &Update) -> Result<(), WorkloadError> {
        let gradient = values.as_slice::<f32>();
        self.weights.iter_mut().zip(gradient).for_each(|(weight, g)| *weight -= 1e-3 * g);
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = Snapshot::default();
        snapshot.model.insert("weights".into(), Tensor::from_f32(vec![WEIGHTS], &self.weights));
        Ok(snapshot)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        let weights = snapshot.model.get("weights").and_then(Tensor::to_f32);
        self.weights = weights.ok_or_else(|| WorkloadError::failed("the state has no weights"))?;
        Ok(())
    }

    fn evaluate(&mut self, _: &EvalBatch) -> Result<Measure, WorkloadError> {
        Err(WorkloadError::failed("there is no validation data"))
    }
}
