//! A built workload, and all that changes or copies its state.

use std::sync::Arc;

use flockstep_core::config::NonFinite;
use flockstep_core::message::control::Commit;
use flockstep_core::patch::{InForce, Settings};
use flockstep_core::tree::Leaves;
use flockstep_core::workload::{
    Built, Means, Measure, MicroBatch, Outbox, Remarks, Roles, Sum, UnitSet, Update,
};
use flockstep_core::{
    Batching, Buffer, Config, Head, Pool, Position, Snapshot, Tally, Tensors, WorkloadError,
};
use flockstep_data::SampleOrder;

use super::plain::{Partial, with_gradients};
use super::subtree::Passes;
use super::{Computed, LeasedMicroBatch, Subtree, lookahead};

/// The micro-batches that a workload may prepare for: so many of each of so many first steps.
const PREPARED: (u32, usize) = (4, 2);
/// Each lane would cost every host the fetching of a window.
const PREPARED_IN_LANES: (u32, usize) = (1, 8);

pub(crate) struct Replica {
    pub(crate) built: Built,
    pub(crate) order: SampleOrder,
    batching: Batching,
    partial: Partial,
    /// Whether the state is still as the factory built it.
    pub(crate) pristine: bool,
    pub(super) roles: Roles,
    /// Its units, once the optimizer's state is shared out.
    pub(super) held: Option<UnitSet>,
    /// Whether its workload has been asked to take part in groups.
    pub(super) is_linked: bool,
    /// The patches that it follows, and the warm ones among them, with which it was built.
    pub(crate) in_force: InForce,
    pub(crate) warm: Settings,
    pub(crate) rate: Option<f64>,
    pub(crate) clip_norm: Option<f32>,
}

impl Replica {
    pub(crate) fn new(
        mut built: Built,
        config: &Config,
        in_force: InForce,
        warm: Settings,
    ) -> Result<Self, WorkloadError> {
        let (train, clip_norm) = (&built.spec.train, built.spec.clip_norm);
        let (order, batching) = (SampleOrder::new(config, train), Batching::new(config, train));
        let (each, steps) = if train.has_lanes { PREPARED_IN_LANES } else { PREPARED };
        if let Some(gradients) = built.workload.gradients() {
            let first = lookahead::steps(batching, Head::START).take(steps);
            let batches = first.flat_map(|(head, leaves)| {
                (0..leaves.micro_batches.min(each)).map(move |index| (head, index))
            });
            let batches = batches.map(|(head, index)| order.micro_batch(&head, index));
            gradients.prepare(&Vec::from_iter(batches))?;
        }
        let (partial, pristine, is_linked, rate) = (Partial::default(), true, false, None);
        Ok(Self {
            roles: built.spec.roles(),
            held: None,
            built,
            order,
            batching,
            partial,
            pristine,
            is_linked,
            in_force,
            warm,
            rate,
            clip_norm,
        })
    }

    /// The tree of the step after `head`.
    pub(super) fn leaves(&self, head: Head) -> Leaves {
        self.batching.leaves(self.batching.settle(head.position))
    }

    /// Where that step ends in the data.
    pub(super) fn after(&self, head: Head) -> Position {
        self.batching.after(self.batching.settle(head.position))
    }

    pub(super) fn micro_batch(&self, mut head: Head, index: u32) -> MicroBatch {
        head.step -= self.in_force.start();
        self.order.micro_batch(&head, index)
    }

    /// Computes a micro-batch of the step after `head`.
    pub(crate) fn compute(
        &mut self,
        mut head: Head,
        leased: &LeasedMicroBatch,
        outbox: Outbox<'_>,
    ) -> Result<Computed, WorkloadError> {
        // A workload counts steps from its own start.
        head.step -= self.in_force.start();
        let Self { built, order, partial, .. } = self;
        if let Some(prefetcher) = built.workload.prefetcher().filter(|_| !leased.lease.is_empty()) {
            let LeasedMicroBatch { lease, index, .. } = leased;
            let upcoming = lookahead::upcoming(self.batching, head, lease, *index);
            let upcoming = upcoming.map(|(head, index)| order.micro_batch(&head, index));
            prefetcher.prefetch(&Vec::from_iter(upcoming.take(prefetcher.lookahead())))?;
        }
        let batch = &|index| order.micro_batch(&head, index);
        let couples = built.spec.coupled && leased.index == leased.leaves.under(leased.node).start;
        with_gradients(built, partial, outbox.pool, |gradients| {
            if couples {
                gradients.couple(&Vec::from_iter((0..leased.leaves.micro_batches).map(batch)));
            }
            Passes { gradients, batch, outbox }.compute(leased)
        })
    }

    pub(crate) fn unload(
        &mut self,
        sum: Sum,
        outbox: Outbox<'_>,
    ) -> Result<Arc<Buffer>, WorkloadError> {
        with_gradients(&mut self.built, &mut self.partial, outbox.pool, |it| it.unload(sum, outbox))
    }

    pub(crate) fn apply(
        &mut self,
        commit: &Commit,
        sum: Option<Sum>,
        pool: &Pool,
        on_non_finite: NonFinite,
    ) -> Result<(), WorkloadError> {
        if let (Some(metrics), Some(hooks)) = (&commit.evaluation, self.built.workload.hooks()) {
            self.pristine = false;
            hooks.evaluated(metrics)?;
        }
        let (Some(tally), Some(sum)) = (&commit.tally, sum) else { return Ok(()) };
        // The head is already in the next epoch after an epoch's last step.
        let after = commit.head.position;
        let mut update = Update::default();
        (update.step, update.ends_epoch) =
            (commit.head.step - self.in_force.start(), after.offset == 0);
        update.epoch = after.epoch.saturating_sub(update.ends_epoch.into());
        let updated = self.update(tally, sum, update, pool)?;
        // If not, every subtree was finite, so their sum overflowed. All replicas see the same sum.
        match updated || on_non_finite == NonFinite::Skip {
            true => Ok(()),
            false => Err(WorkloadError::failed("the sum of the gradients overflows")),
        }
    }

    /// Makes an optimizer step of one micro-batch, at `step` of the schedule, and returns its sums.
    /// One that is not finite has none, and changes nothing.
    pub(crate) fn train_on(
        &mut self,
        batch: &MicroBatch,
        step: u64,
        pool: &Pool,
    ) -> Result<Option<Measure>, WorkloadError> {
        let outbox = Outbox { pool, announce: &drop };
        let Subtree { tally, sum, .. } =
            with_gradients(&mut self.built, &mut self.partial, pool, |gradients| {
                Passes { gradients, batch: &|_| batch.clone(), outbox }.alone()
            })?;
        if tally.culprit.is_some() {
            return Ok(None);
        }
        if tally.micro_batches == 0 {
            return Ok(Some(Measure::default()));
        }
        if !tally.outcome.touched.any_below(self.built.spec.layout.parameters().len()) {
            return Err(WorkloadError::failed(
                "no parameter got a gradient: is the loss detached from the model?",
            ));
        }
        let mut update = Update::default();
        (update.step, update.epoch) = (step, batch.epoch);
        Ok(self.update(&tally, sum, update, pool)?.then_some(tally.outcome.measure))
    }

    /// Has the workload apply `sum`, and says whether it was finite enough for that.
    fn update(
        &mut self,
        tally: &Tally,
        sum: Sum,
        mut update: Update,
        pool: &Pool,
    ) -> Result<bool, WorkloadError> {
        let (weight, micro_batches) = (tally.outcome.measure.weight, tally.micro_batches);
        let means = Means { weight, micro_batches, clip_norm: self.clip_norm };
        (update.rate, update.measure) = (self.rate, tally.outcome.measure.clone());
        update.touched.clone_from(&tally.outcome.touched);
        update.integer_buffers.clone_from(&tally.outcome.integer_buffers);
        update.notes.clone_from(&tally.notes);
        self.pristine = false;
        with_gradients(&mut self.built, &mut self.partial, pool, |it| it.step(sum, means, &update))
    }

    pub(super) fn remarks(&mut self) -> Remarks {
        self.built.workload.hooks().map(|hooks| hooks.remarks()).unwrap_or_default()
    }

    pub(crate) fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        self.pristine = false;
        self.built.workload.load(snapshot)
    }

    /// Takes those of another workload's `weights` that have the name, shape and type of its own.
    pub(crate) fn inherit(&mut self, mut weights: Tensors) -> Result<(), WorkloadError> {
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
