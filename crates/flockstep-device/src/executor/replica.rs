//! A built workload, and all that changes or copies its state.

use std::sync::Arc;

use flockstep_core::config::NonFinite;
use flockstep_core::message::checkpoint::{Capture, CheckpointError};
use flockstep_core::message::control::Commit;
use flockstep_core::patch::{InForce, Settings};
use flockstep_core::workload::{Built, Measure, MicroBatch, PendingSnapshot, Update};
use flockstep_core::{Buffer, Config, Pool, Snapshot, Tally, Tensors, WorkloadError};
use flockstep_data::SampleOrder;

use super::subtree::{self, SubtreeSum};
use super::{Subtree, soundness, update};

pub(super) struct Replica {
    pub(super) built: Built,
    pub(super) order: SampleOrder,
    pub(super) sum: SubtreeSum,
    /// Whether the state is still as the factory built it.
    pub(super) pristine: bool,
    /// The patches that it follows, and the warm ones among them, with which it was built.
    pub(super) in_force: InForce,
    pub(super) warm: Settings,
    pub(super) rate: Option<f64>,
    pub(super) clip_norm: Option<f32>,
}

impl Replica {
    pub(super) fn new(built: Built, config: &Config, in_force: InForce, warm: Settings) -> Self {
        let (order, clip_norm) =
            (SampleOrder::new(config, &built.spec.train), built.spec.clip_norm);
        let sum = SubtreeSum::default();
        Self { built, order, sum, pristine: true, in_force, warm, rate: None, clip_norm }
    }

    pub(super) fn apply(
        &mut self,
        commit: &Commit,
        sum: Option<Arc<Buffer>>,
        pool: &Pool,
        on_non_finite: NonFinite,
    ) -> Result<(), WorkloadError> {
        let (Some(tally), Some(sum)) = (&commit.tally, sum) else { return Ok(()) };
        // The head is already in the next epoch after an epoch's last step.
        let after = commit.head.position;
        let epoch = after.epoch.saturating_sub((after.offset == 0).into());
        let updated =
            self.update(tally, sum, commit.head.step - self.in_force.start(), epoch, pool)?;
        // If not, every subtree was finite, so their sum overflowed. All replicas see the same sum.
        match updated || on_non_finite == NonFinite::Skip {
            true => Ok(()),
            false => Err(WorkloadError::failed("the sum of the gradients overflows")),
        }
    }

    /// Makes an optimizer step of one micro-batch, at `step` of the schedule, and returns its sums.
    /// One that is not finite has none, and changes nothing.
    pub(super) fn train_on(
        &mut self,
        batch: &MicroBatch,
        step: u64,
        pool: &Pool,
    ) -> Result<Option<Measure>, WorkloadError> {
        let Built { workload, spec, .. } = &mut self.built;
        let (workload, layout) = (workload.as_mut(), &spec.layout);
        let Subtree { tally, sum, .. } =
            subtree::Step { workload, spec, pool, batch: &|_| batch.clone(), leaves: 1 }.alone()?;
        if tally.culprit.is_some() {
            return Ok(None);
        }
        if tally.micro_batches == 0 {
            return Ok(Some(Measure::default()));
        }
        if !tally.outcome.touched.any_below(layout.parameters().len()) {
            return Err(WorkloadError::failed(
                "no parameter got a gradient: is the loss detached from the model?",
            ));
        }
        Ok(self.update(&tally, sum, step, batch.epoch, pool)?.then_some(tally.outcome.measure))
    }

    /// Has the workload apply `sum`, and says whether it was finite enough for that.
    fn update(
        &mut self,
        tally: &Tally,
        sum: Arc<Buffer>,
        step: u64,
        epoch: u64,
        pool: &Pool,
    ) -> Result<bool, WorkloadError> {
        let mut values = Arc::try_unwrap(sum).or_else(|shared| pool.copy_of(&shared[..]))?;
        if !update::to_means(values.as_mut_slice(), &self.built.spec.layout, self.clip_norm, tally)
        {
            return Ok(false);
        }
        let mut update = Update::default();
        (update.step, update.epoch, update.rate) = (step, epoch, self.rate);
        update.touched.clone_from(&tally.outcome.touched);
        update.integer_buffers.clone_from(&tally.outcome.integer_buffers);
        self.pristine = false;
        self.built.workload.apply(&values, &update).map(|()| true)
    }

    /// Makes the `pending` snapshot that of the checkpoint of `step`. The store's thread waits for
    /// it and checks it.
    pub(super) fn capture(
        &mut self,
        pending: PendingSnapshot,
        step: u64,
        constants: bool,
    ) -> Result<Capture, WorkloadError> {
        let Built { workload, spec, .. } = &mut self.built;
        let (constants, layout) =
            (constants.then(|| workload.constants()).transpose()?, spec.layout.clone());
        let snapshot = move || {
            pending()
                .and_then(|snapshot| soundness::check(&snapshot, &layout, step).map(|()| snapshot))
                .map_err(|error| CheckpointError::Snapshot { cause: error.to_string() })
        };
        Ok(Capture::new(snapshot, constants))
    }

    pub(super) fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        self.pristine = false;
        self.built.workload.load(snapshot)
    }

    /// Takes those of another workload's `weights` that have the name, shape and type of its own.
    pub(super) fn inherit(&mut self, mut weights: Tensors) -> Result<(), WorkloadError> {
        let mut snapshot = self.built.workload.snapshot()?;
        for (name, own) in &mut snapshot.model {
            if let Some(theirs) = weights.remove(name)
                && theirs.fits(own)
            {
                *own = theirs;
            }
        }
        self.load(snapshot)
    }
}
