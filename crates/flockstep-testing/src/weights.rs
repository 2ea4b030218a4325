//! The plumbing of a workload that has one vector of weights and plain gradient descent.

use std::collections::BTreeMap;

use flockstep_core::job::JobBatch;
use flockstep_core::workload::{
    Dataset, EvalBatch, Layout, Measure, MicroBatch, Outcome, Prefetch, Slot, Spec, Update,
};
use flockstep_core::{Buffer, Pool, Snapshot, Tensor, Workload, WorkloadError};

const NAME: &str = "weight";

/// What is particular to such a workload.
pub trait Problem {
    fn data(&self) -> Dataset;

    /// The sums over a micro-batch, and the gradient of its summed loss.
    fn gradient(
        &self,
        weights: &[f32],
        batch: &MicroBatch,
    ) -> Result<(Measure, Vec<f32>), WorkloadError>;

    fn process(&mut self, _: &[f32], _: &JobBatch) -> Result<Vec<Vec<u8>>, WorkloadError> {
        Err(WorkloadError::usage("this workload only trains"))
    }

    fn prefetcher(&mut self) -> Option<&mut dyn Prefetch> {
        None
    }
}

pub struct Weights<P> {
    problem: P,
    values: Vec<f32>,
    rate: f32,
    slots: BTreeMap<Slot, Vec<f32>>,
}

impl<P> Weights<P> {
    /// `count` weights, which start at 0.
    pub fn new(problem: P, count: usize, rate: f32) -> Self {
        Self { problem, values: vec![0.0; count], rate, slots: BTreeMap::new() }
    }
}

impl<P: Problem> Workload for Weights<P> {
    fn spec(&self) -> Spec {
        Spec::new(Layout::new([(NAME.into(), vec![self.values.len()])], []), self.problem.data())
    }

    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        let (measure, gradient) = self.problem.gradient(&self.values, batch)?;
        self.slots.insert(slot, gradient);
        Ok(Outcome::new(measure, [0].into_iter().collect()))
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        let sum = self.slots[&into].iter().zip(&self.slots[&from]).map(|(a, b)| a + b).collect();
        self.slots.insert(into, sum);
        Ok(())
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        Ok(pool.copy_of(&self.slots[&slot])?)
    }

    fn apply(&mut self, mean: &Buffer, _: &Update) -> Result<(), WorkloadError> {
        let gradient = mean.as_slice::<f32>();
        self.values.iter_mut().zip(gradient).for_each(|(value, by)| *value -= self.rate * by);
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = Snapshot::default();
        snapshot.model.insert(NAME.into(), Tensor::from_f32([self.values.len()], &self.values));
        Ok(snapshot)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        self.values = snapshot.model[NAME].to_f32().expect("the weights are f32");
        Ok(())
    }

    fn evaluate(&mut self, _: &EvalBatch) -> Result<Measure, WorkloadError> {
        Err(WorkloadError::failed("it has no validation data"))
    }

    fn process(&mut self, batch: &JobBatch) -> Result<Vec<Vec<u8>>, WorkloadError> {
        self.problem.process(&self.values, batch)
    }

    fn prefetcher(&mut self) -> Option<&mut dyn Prefetch> {
        self.problem.prefetcher()
    }
}
