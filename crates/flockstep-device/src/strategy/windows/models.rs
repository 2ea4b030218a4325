//! A worker's two models when it trains in windows: the canonical one, which is the same on all
//! workers, and its own, which the workload trains.
//!
//! # Invariants
//!
//! - Only a commit changes the canonical model. It is what is checked, evaluated, saved and donated.
//! - The optimizer's state, integer buffers and any other state stay the worker's own.
//! - A window's delta is the sum of its own steps, however often it was reconciled on the way.

use std::ops::Range;
use std::sync::Arc;

use flockstep_core::config::{MergePolicy, Mode};
use flockstep_core::message::control::Answer;
use flockstep_core::window::{Lease, WindowReport};
use flockstep_core::workload::{Layout, Measure, PendingSnapshot, Remarks};
use flockstep_core::{Batching, Buffer, DType, Digest, Head, Snapshot, Tensor, WorkloadError};
use flockstep_merge::{Canonical, blend};

use super::flat;
use super::merger::{self, Slices};
use crate::executor::{Done, Instruction, Replica, Tools, update};
use crate::strategy::RunState;

/// The name of the outer optimizer's state in a snapshot.
const MOMENTUM: &str = "outer/momentum";
/// The validation batches by which a window's quality is judged.
const QUALITY_BATCHES: u64 = 4;

pub(crate) struct Models {
    canonical: Canonical,
    /// Those of its values that the model holds in a 16-bit type.
    narrow: Vec<(Range<usize>, DType)>,
    /// Whether the worker's own model must take that up again.
    behind: bool,
    /// The worker's own values, while the workload has the canonical ones.
    parked: Option<Vec<f32>>,
    window: Option<Window>,
    /// The latest step of the schedule. A framework's schedule may be unable to go back.
    schedule: u64,
}

struct Window {
    report: WindowReport,
    /// The values that its steps count from. A reconciliation moves them with the model.
    origin: Vec<f32>,
}

impl Tools<'_> {
    fn values(&mut self) -> Result<Vec<f32>, WorkloadError> {
        flat::read(&self.replica.built.workload.snapshot()?, &self.replica.built.spec.layout)
    }

    /// Lets `change` work on the workload's values.
    fn edit<T>(&mut self, change: impl FnOnce(&mut Vec<f32>) -> T) -> Result<T, WorkloadError> {
        let mut snapshot = self.replica.built.workload.snapshot()?;
        let mut values = flat::read(&snapshot, &self.replica.built.spec.layout)?;
        let result = change(&mut values);
        flat::write(&mut snapshot, &self.replica.built.spec.layout, &values)?;
        self.replica.load(snapshot).map(|()| result)
    }
}

impl RunState for Models {
    fn run(&mut self, tools: Tools<'_>, instruction: Instruction) -> Result<Done, WorkloadError> {
        Ok(match instruction {
            Instruction::Train { lease, number, head } => {
                Done::Trained(lease.round, self.train(tools, &lease, number, head)?)
            }
            Instruction::Absorb { merged, age, .. } => {
                self.absorb(tools, &merged, age).map(|()| Done::Applied(Remarks::default()))?
            }
            Instruction::Undo { delta } => {
                self.undo(tools, &delta).map(|()| Done::Applied(Remarks::default()))?
            }
            Instruction::Offer { round } => Done::Offered(round, Arc::new(self.offer(tools)?)),
            Instruction::Mix { round, offered, mean } => {
                self.mix(tools, offered.as_slice(), mean.as_slice())?;
                Done::Answered(round, Answer::Mixed)
            }
            other => unreachable!("the executor does {other:?} itself"),
        })
    }

    fn trains_beside_evaluation(&self) -> bool {
        true
    }

    /// Gives the workload the canonical model, until its own is needed again.
    fn show_model(&mut self, mut tools: Tools<'_>) -> Result<(), WorkloadError> {
        if self.parked.is_none() {
            self.parked =
                Some(tools.edit(|own| std::mem::replace(own, self.canonical.values.clone()))?);
        }
        Ok(())
    }

    fn shared_digest(&self, _: &mut Replica) -> Result<Digest, WorkloadError> {
        let Canonical { values, momentum, .. } = &self.canonical;
        Ok(Digest::of_parts([values, momentum].map(|part| bytemuck::cast_slice::<_, u8>(part))))
    }

    fn digest(&self, replica: &mut Replica) -> Result<Digest, WorkloadError> {
        Ok(self.state(replica)?.digest())
    }

    /// The whole state: the canonical model, with the rest of this worker's own.
    fn state(&self, replica: &mut Replica) -> Result<Snapshot, WorkloadError> {
        let mut state = replica.built.workload.snapshot()?;
        flat::write(&mut state, &replica.built.spec.layout, &self.canonical.values)?;
        let momentum = &self.canonical.momentum;
        if !momentum.is_empty() {
            state.state.insert(MOMENTUM.into(), Tensor::from_f32([momentum.len()], momentum));
        }
        Ok(state)
    }

    fn begin_snapshot(&self, replica: &mut Replica) -> Result<PendingSnapshot, WorkloadError> {
        let state = self.state(replica)?;
        Ok(Box::new(move || Ok(state)))
    }

    fn load(&mut self, tools: Tools<'_>, mut state: Snapshot) -> Result<(), WorkloadError> {
        *self = Self::from_state(&mut state, &tools.replica.built.spec.layout, tools.config.mode)?;
        tools.replica.load(state)
    }
}

impl Models {
    /// Takes the canonical model out of a whole state, and leaves what the workload loads.
    pub(crate) fn from_state(
        state: &mut Snapshot,
        layout: &Layout,
        mode: Mode,
    ) -> Result<Self, WorkloadError> {
        let parameters = layout.elements() - layout.buffer_elements();
        let mut canonical = Canonical::new(flat::read(state, layout)?, parameters, mode);
        if let Some(momentum) = state.state.remove(MOMENTUM) {
            let momentum = momentum.to_f32().filter(|all| all.len() == canonical.momentum.len());
            canonical.momentum = momentum.ok_or_else(|| {
                WorkloadError::failed("the outer momentum does not fit the model")
            })?;
        }
        let types = layout
            .entries()
            .iter()
            .map(|entry| (entry.range.clone(), state.model[&entry.name].dtype));
        let narrow = types.filter(|(_, dtype)| dtype.size() == 2).collect();
        Ok(Self { canonical, narrow, behind: false, parked: None, window: None, schedule: 0 })
    }

    fn absorb(
        &mut self,
        mut tools: Tools<'_>,
        merged: &Slices,
        age: u64,
    ) -> Result<(), WorkloadError> {
        self.unpark(&mut tools)?;
        let merged = Vec::from_iter(merged.iter().map(|slice| slice.as_slice::<f32>())).concat();
        self.canonical.absorb(&merged, age, tools.config);
        // A joiner gets these values in the model's own types, and must then hold the same.
        for (range, dtype) in &self.narrow {
            let values = &mut self.canonical.values[range.clone()];
            let rounded = Tensor::from_f32([values.len()], values).cast(*dtype);
            let rounded = rounded.and_then(|tensor| tensor.cast(DType::F32)?.to_f32());
            rounded.inspect(|rounded| values.copy_from_slice(rounded));
        }
        (self.behind, tools.replica.pristine) = (true, false);
        Ok(())
    }

    fn unpark(&mut self, tools: &mut Tools<'_>) -> Result<(), WorkloadError> {
        self.parked.take().map_or(Ok(()), |own| tools.edit(|shown| *shown = own))
    }

    /// Blends the canonical model into the worker's own, and returns the result.
    fn reconcile(&mut self, tools: &mut Tools<'_>) -> Result<Vec<f32>, WorkloadError> {
        let weight = tools.config.windows.reconcile.0;
        self.behind = false;
        tools.edit(|own| {
            let before = own.clone();
            blend(own, &self.canonical.values, weight);
            let origin = self.window.iter_mut().flat_map(|window| &mut window.origin);
            origin
                .zip(own.iter().zip(before))
                .for_each(|(origin, (new, old))| *origin += new - old);
            own.clone()
        })
    }

    /// Trains micro-batch `number` of `lease`, and returns the window once it is over. Its first
    /// starts a new window, from the commit `head`.
    fn train(
        &mut self,
        mut tools: Tools<'_>,
        lease: &Lease,
        number: u64,
        head: u64,
    ) -> Result<Option<(WindowReport, Slices)>, WorkloadError> {
        let (range, overlap, gossip) =
            (&lease.micro_batches, tools.config.windows.overlap, tools.config.mode == Mode::Gossip);
        self.unpark(&mut tools)?;
        if number == range.start {
            if let Some(Window { origin, .. }) = self.window.take() {
                self.abandon(&mut tools, origin)?;
            }
            // Only these two train on from a model that has not been merged.
            let keeps_own = !self.behind && (overlap || gossip);
            let own = if keeps_own { tools.values()? } else { self.reconcile(&mut tools)? };
            let mut report = WindowReport::default();
            (report.base, report.elements) = (head, own.len());
            let origin = if range.is_empty() { self.canonical.values.clone() } else { own };
            self.window = Some(Window { report, origin });
        } else if self.behind && overlap {
            self.reconcile(&mut tools)?;
        }

        let finite = range.is_empty() || self.step(&mut tools, lease, number)?;
        match self.window.take_if(|_| !finite || number + 1 >= range.end) {
            Some(Window { mut report, origin }) if !finite => {
                self.abandon(&mut tools, origin)?;
                report.norm = f64::NAN;
                Ok(Some((report, Slices::new())))
            }
            Some(window) => self.conclude(&mut tools, window).map(Some),
            None => Ok(None),
        }
    }

    /// Gives up the steps of a window that will be leased again. In `gossip` they would count twice.
    /// Elsewhere only deltas count, and `origin` may be no model that ever was.
    fn abandon(&mut self, tools: &mut Tools<'_>, origin: Vec<f32>) -> Result<(), WorkloadError> {
        if tools.config.mode == Mode::Gossip {
            return tools.edit(|own| *own = origin);
        }
        self.behind = true;
        Ok(())
    }

    /// Takes out a whole window that will be leased again. Whatever peers have got of it meanwhile,
    /// the sum of all models then has none.
    fn undo(&mut self, mut tools: Tools<'_>, delta: &Slices) -> Result<(), WorkloadError> {
        self.unpark(&mut tools)?;
        let parameters = self.canonical.parameters;
        let subtract = |values: &mut Vec<f32>| {
            let moves = delta.iter().flat_map(|slice| slice.as_slice::<f32>());
            values[..parameters].iter_mut().zip(moves).for_each(|(value, by)| *value -= by);
        };
        self.window.iter_mut().for_each(|window| subtract(&mut window.origin));
        tools.edit(subtract)
    }

    /// One optimizer step. It changes nothing, and returns false, if the gradient is not finite.
    fn step(
        &mut self,
        tools: &mut Tools<'_>,
        lease: &Lease,
        number: u64,
    ) -> Result<bool, WorkloadError> {
        let Tools { replica, config, pool } = tools;
        let batching = Batching::new(config, &replica.built.spec.train);
        let batch = |number| {
            let ((step, position, index), mut head) = (batching.locate(number), Head::START);
            (head.step, head.position) = (step, position);
            replica.order.micro_batch(&head, index)
        };
        if let Some(prefetcher) = replica.built.workload.prefetcher() {
            let upcoming = (number + 1..lease.micro_batches.end).take(prefetcher.lookahead());
            prefetcher.prefetch(&Vec::from_iter(upcoming.map(batch)))?;
        }
        let batch = batch(number);
        let trained = lease.progress + (number - lease.micro_batches.start) * u64::from(lease.pace);
        let last = batching.total_micro_batches(config.length).saturating_sub(1);
        self.schedule = self.schedule.max(batching.locate(trained.min(last)).0 + 1);

        let Some(measure) = replica.train_on(&batch, self.schedule, pool)? else {
            return Ok(false);
        };
        if let Some(Window { report, .. }) = &mut self.window {
            report.measure.add(&measure);
            report.samples += batch.samples.len() as u64;
        }
        Ok(true)
    }

    fn conclude(
        &self,
        tools: &mut Tools<'_>,
        window: Window,
    ) -> Result<(WindowReport, Slices), WorkloadError> {
        let (Window { mut report, origin }, parameters) = (window, self.canonical.parameters);
        let mut delta = tools.values()?;
        delta[..parameters].iter_mut().zip(origin).for_each(|(value, origin)| *value -= origin);
        report.norm = update::norm(&delta[..parameters]);
        if !report.norm.is_finite() {
            return Err(WorkloadError::failed(
                "the model has NaN or infinity, though every gradient was finite: \
                 is the learning rate too high?",
            ));
        }
        if matches!(tools.config.windows.merge, MergePolicy::QualityEma(_)) {
            let Replica { built, order, .. } = &mut *tools.replica;
            let samples = QUALITY_BATCHES * u64::from(tools.config.micro_batch_size);
            let samples = built.spec.validation.first().map_or(0, |split| split.len.min(samples));
            let mut total = Measure::default();
            for batch in order.eval_batches(0, 0..samples) {
                total.add(&built.workload.evaluate(&batch)?);
            }
            report.validation_loss = Some(total.loss / total.weight);
        }
        let ranges = merger::slices(parameters, delta.len(), tools.config).into_iter();
        let slices = ranges.map(|range| tools.pool.copy_of(&delta[range]).map(Arc::new));
        Ok((report, slices.collect::<Result<_, _>>()?))
    }

    /// The worker's own model, for its peers in `gossip`.
    fn offer(&mut self, mut tools: Tools<'_>) -> Result<Buffer, WorkloadError> {
        self.unpark(&mut tools)?;
        let own = if self.behind { self.reconcile(&mut tools)? } else { tools.values()? };
        Ok(tools.pool.copy_of(&own)?)
    }

    /// Moves its own model by as much as the group's `mean` is from what it `offered`. The moves of
    /// a group add up to 0, whatever each worker has trained meanwhile.
    fn mix(
        &mut self,
        mut tools: Tools<'_>,
        offered: &[f32],
        mean: &[f32],
    ) -> Result<(), WorkloadError> {
        self.unpark(&mut tools)?;
        let parameters = self.canonical.parameters;
        let shift = |values: &mut [f32]| {
            let moves = mean.iter().zip(offered).map(|(mean, offered)| mean - offered);
            values[..parameters].iter_mut().zip(moves).for_each(|(value, by)| *value += by);
        };
        self.window.iter_mut().for_each(|window| shift(&mut window.origin));
        tools.edit(|own| {
            shift(own);
            own[parameters..].copy_from_slice(&mean[parameters..]);
        })
    }
}
