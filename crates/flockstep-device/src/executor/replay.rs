//! Makes a run's steps again on this thread, with no scheduler, and writes nothing.

use std::sync::Arc;

use flockstep_core::message::checkpoint::Restored;
use flockstep_core::message::control::{Answer, Commit};
use flockstep_core::patch::{self, Patches};
use flockstep_core::tree::Node;
use flockstep_core::workload::Sum;
use flockstep_core::{
    Config, Digest, Factory, Head, Pool, Port, Position, Revision, Round, Tally, WorkloadError,
};
use std::collections::BTreeMap;

use super::{Computed, Done, Executor, GroupLink, Instruction, LeasedMicroBatch, Replica};

/// One worker that goes on from a checkpoint as a run under `--mode sync` did.
pub struct Replay {
    executor: Executor,
    patches: Patches,
    head: Head,
    revision: Revision,
}

/// What one micro-batch has given its step.
#[derive(Debug)]
pub struct Inspected {
    /// Its samples. Those of a stream are only counted.
    pub samples: Vec<u64>,
    /// Its count of samples or tokens.
    pub count: u64,
    /// Its mean loss.
    pub loss: f64,
    /// The L2 norm of the gradient of that.
    pub gradient_norm: f64,
}

impl Replay {
    /// Builds the workload, in the state that its factory gives it.
    pub fn new(config: Config, factory: Factory, patches: Patches) -> Result<Self, WorkloadError> {
        let mut executor =
            Executor::new(config, factory, Pool::new(), GroupLink::new(Port::new(drop)));
        let revision = executor.fit(&patches, Some(0), false)?.built.revision.clone();
        Ok(Self { executor, patches, head: Head::START, revision })
    }

    /// What the result of the workload depends on, as it was built here.
    pub fn revision(&self) -> &Revision {
        &self.revision
    }

    /// The latest step that it has made.
    pub fn head(&self) -> Head {
        self.head
    }

    /// Takes the state of a checkpoint.
    pub fn restore(&mut self, restored: Restored) -> Result<(), WorkloadError> {
        self.head = restored.checkpoint.head;
        let (round, restored) = (Round::default(), Some(Box::new(restored)));
        self.run(Instruction::Restore { round, restored, units: None }).map(drop)
    }

    /// The digest of its state.
    pub fn digest(&mut self) -> Result<Digest, WorkloadError> {
        match self.run(Instruction::Check { round: Round::default() })? {
            Done::Checked(_, Answer::Checked(digest), _) => Ok(digest),
            other => unreachable!("a check gives a digest, and not {other:?}"),
        }
    }

    /// Each micro-batch of the next step, computed by itself. One that fails has its error.
    pub fn inspect(&mut self) -> Result<Vec<(Inspected, Option<WorkloadError>)>, WorkloadError> {
        if !self.patches.trains_after(self.head.step) {
            return Ok(Vec::new());
        }
        let (head, pool, replica) = (self.head, self.executor.pool.clone(), self.replica()?);
        let layout = &replica.built.spec.layout;
        let parameters = layout.elements() - layout.buffer_elements();
        let count = replica.leaves(head).micro_batches;
        let inspect = |index| {
            let computed = replica.by_itself(head, index, &pool, Arc::default());
            let (samples, (loss, gradient_norm)) =
                (replica.micro_batch(head, index).samples, (f64::NAN, f64::NAN));
            let mut found = Inspected { samples, count: 0, loss, gradient_norm };
            if let Ok((Tally { outcome, .. }, sum)) = &computed {
                let squares =
                    sum.as_slice::<f32>()[..parameters].iter().map(|&it| f64::from(it).powi(2));
                let measure = &outcome.measure;
                (found.count, found.loss) = (measure.count, measure.loss / measure.weight);
                found.gradient_norm = squares.sum::<f64>().sqrt() / measure.weight;
            }
            (found, computed.err())
        };
        Ok((0..count).map(inspect).collect())
    }

    /// Makes the next step, and gives its mean loss if it changed anything. `evaluations` has the
    /// metrics by step, for a workload that acts on them.
    pub fn step(
        &mut self,
        evaluations: &BTreeMap<u64, BTreeMap<String, f64>>,
    ) -> Result<Option<f64>, WorkloadError> {
        let (head, mut commit, mut sum) = (self.head, Commit::new(self.head), None);
        if self.patches.switches_after(head.step) {
            commit.head = head.next(0, Position::START, None);
        } else {
            let in_force = self.patches.in_force(head.step).settings;
            let config = patch::with_intervals(&self.executor.builder.config, &in_force);
            let every = config.map_err(WorkloadError::Usage)?.eval_every;
            let replica = self.replica()?;
            if replica.built.spec.reads.is_some() && every.is_some_and(|it| it.falls_on(&head)) {
                let lost = || format!("the run's events lack the evaluation of step {}", head.step);
                let metrics =
                    evaluations.get(&head.step).ok_or_else(|| WorkloadError::Usage(lost()));
                commit.evaluation = Some(metrics?.clone());
            }
            let position = replica.after(head);
            if self.patches.trains_after(self.head.step) {
                let (tally, whole) = self.compute()?;
                let counts = tally.culprit.is_none() && tally.micro_batches > 0;
                (commit.tally, sum) = counts.then_some((tally, whole)).unzip();
            }
            commit.head = head.next(0, position, None);
        }
        let loss = commit.tally.as_ref().and_then(|tally| tally.outcome.measure.mean_loss());
        self.head = commit.head;
        self.run(Instruction::Apply { commit: Arc::new(commit), sum }).map(|_| loss)
    }

    /// The whole tree of the next step.
    fn compute(&mut self) -> Result<(Tally, Sum), WorkloadError> {
        let head = self.head;
        let leaves = self.replica()?.leaves(head);
        let (node, mut index) = (Node { start: 0, end: leaves.count() }, 0);
        loop {
            let (lease, exports, target, interrupt) =
                (Arc::from([node]), false, None, Arc::default());
            let leased =
                LeasedMicroBatch { leaves, lease, node, index, exports, target, interrupt };
            index = match self.run(Instruction::Compute { head, leased })? {
                Done::Computed(Computed::Whole(subtree)) => {
                    return Ok((subtree.tally, subtree.sum));
                }
                Done::Computed(Computed::Again) => 0,
                _ => index + 1,
            };
        }
    }

    /// The replica, with the settings of the next step.
    fn replica(&mut self) -> Result<&mut Replica, WorkloadError> {
        self.executor.fit(&self.patches, Some(self.head.step + 1), false)
    }

    fn run(&mut self, instruction: Instruction) -> Result<Done, WorkloadError> {
        self.executor.run(instruction, &self.patches, &drop)
    }
}
