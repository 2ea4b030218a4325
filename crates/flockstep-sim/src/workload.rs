//! A tiny model whose bits betray any wrong sample, seed, order of addition or missed update.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flockstep_core::config::Mode;
use flockstep_core::window::Delta;
use flockstep_core::workload::{
    Dataset, EvalBatch, Gradients, Hot, Layout, Measure, MicroBatch, Outcome, Probe, Sharing, Slot,
    Spec, Split, Unit, Update,
};
use flockstep_core::{
    Buffer, Context, Factory, Filler, Pool, Snapshot, Tensor, Workload, WorkloadError,
};

use crate::resident::Memory;
use crate::scenario::{Curse, Scenario};
use crate::share::{self, Share};

/// The samples whose visits the model counts.
pub(crate) const MOST_SAMPLES: u64 = 24;
pub(crate) const VALIDATION_SAMPLES: u64 = 5;

/// What the model says when it fails on purpose.
pub(crate) const CURSED: &str = "this micro-batch is cursed";
pub(crate) const EXHAUSTED: &str = "this micro-batch does not fit";

/// The layout: weights; a count for each sample; a 1 from an update's first micro-batch, by which
/// the counts' means are scaled back; and a buffer.
const WEIGHTS: usize = 3;
const UNIT: usize = WEIGHTS + MOST_SAMPLES as usize;
pub(crate) const BUFFER: usize = UNIT + 1;
pub(crate) type Values = [f32; BUFFER + 1];
/// The places of each parameter.
pub(crate) const PARAMETERS: [Range<usize>; WEIGHTS + 1] = [0..1, 1..2, 2..3, WEIGHTS..BUFFER];

/// Set from outside. Each strikes once, but for `lies`.
#[derive(Debug, Default)]
pub(crate) struct Sabotage {
    /// Damages the replica at the next commit.
    pub(crate) corrupt: AtomicBool,
    /// Makes the next micro-batch's gradient NaN.
    pub(crate) poison: AtomicBool,
    /// Makes the next subtree of a resident model wrong, which it notices once that has left.
    pub(crate) spoil: AtomicBool,
    /// Makes its next micro-batch run out of memory.
    pub(crate) exhaust: AtomicBool,
    /// Makes every gradient a little wrong.
    pub(crate) lies: AtomicBool,
}

pub(crate) struct Model {
    samples: u64,
    in_windows: bool,
    curse: Option<Curse>,
    noise: Hot<f32>,
    decay: f32,
    pub(crate) state: Values,
    pub(crate) share: Share,
    /// What its device has, if that is scarce.
    room: Option<u64>,
    pub(crate) slots: [Values; 16],
    /// Whether it has [`Gradients`], the measures of their subtree, and whether its sum is in slot 0.
    resident: bool,
    has_lanes: bool,
    pub(crate) measures: Vec<Measure>,
    pub(crate) is_kept: bool,
    pub(crate) memory: Memory,
    /// The optimizer's state, which with windows differs from worker to worker.
    updates: f32,
    /// Whether this is the second kind of device, and the rounding errors that it has piled up. No
    /// gradient reads them, so the losses of a mixed run can still be checked.
    accelerated: bool,
    rounding: f32,
    pub(crate) sabotage: Arc<Sabotage>,
}

pub(crate) fn factory(
    scenario: &Scenario,
    sabotage: Arc<Sabotage>,
    memory: &Memory,
    accelerated: bool,
) -> Factory {
    let (samples, mode, curse) = (scenario.samples, scenario.config.mode, scenario.curse);
    let (resident, has_lanes) = (scenario.resident, scenario.seed.is_multiple_of(3));
    let room = scenario.room;
    let named = |name, samples, sabotage: Arc<Sabotage>| {
        let memory = memory.clone();
        Factory::new(name, move |context: &Context| {
            let (noise, decay) =
                (context.hot("noise", 1.0, |_| Ok(()))?, context.warm("decay", 0.9)?);
            let mut state = [0.0; _];
            state[..WEIGHTS].fill(fastrand::Rng::with_seed(context.seed()).f32());
            Ok(Model {
                samples,
                in_windows: mode != Mode::Sync,
                curse,
                noise,
                decay,
                state,
                share: Share::default(),
                room,
                slots: [[0.0; _]; _],
                resident,
                has_lanes,
                measures: Vec::new(),
                is_kept: false,
                memory: memory.clone(),
                updates: 0.0,
                accelerated,
                rounding: 0.0,
                sabotage: Arc::clone(&sabotage),
            })
        })
    };
    named("sim", samples, Arc::clone(&sabotage))
        .with_merge(move |deltas, merged| add_up_visits(mode, deltas, merged))
        .or(named("other", samples.div_ceil(2), sabotage))
}

/// A merge policy under which each visit counts in full.
fn add_up_visits(mode: Mode, deltas: &[Delta<'_>], merged: &mut [f32]) {
    for Delta { values, contribution, .. } in deltas {
        let undiscounted = if mode == Mode::Async { 1.0 + contribution.age as f32 } else { 1.0 };
        (0..WEIGHTS).for_each(|i| merged[i] += values[i] / deltas.len() as f32);
        (WEIGHTS..UNIT).for_each(|i| merged[i] += values[i] * undiscounted);
    }
}

/// A merged delta of the parameters that damages whoever takes it, in a place that nothing reads.
pub(crate) fn damaged(delta: &Buffer, pool: &Pool) -> Buffer {
    let mut values = delta.as_slice::<f32>().to_vec();
    values[UNIT] += 1.0;
    pool.copy_of(&values).expect("a tiny buffer")
}

/// How often each sample is in the history that made `snapshot`.
pub(crate) fn visits(snapshot: &Snapshot) -> Vec<f32> {
    state_of(snapshot).map(|state| state[WEIGHTS..UNIT].to_vec()).unwrap_or_default()
}

fn state_of(snapshot: &Snapshot) -> Option<Values> {
    let values = entries().map(|(name, _)| snapshot.model.get(&name)?.to_f32());
    values.collect::<Option<Vec<_>>>()?.concat().try_into().ok()
}

/// The names and the places of the parameters, and then of the buffer.
fn entries() -> impl Iterator<Item = (String, Range<usize>)> {
    let parameters = PARAMETERS.into_iter().enumerate().map(|(at, it)| (format!("p{at}"), it));
    parameters.chain([("buffer".into(), BUFFER..BUFFER + 1)])
}

impl Model {
    fn error(&self, sample: u64, weight: usize) -> f32 {
        self.state[weight] - (sample % 97) as f32 / (weight + 3) as f32 + self.state[BUFFER]
    }
}

impl Workload for Model {
    fn spec(&self) -> Spec {
        let shapes = || entries().map(|(name, places)| (name, vec![places.len()]));
        let layout = Layout::new(shapes().take(PARAMETERS.len()), shapes().skip(PARAMETERS.len()));
        let mut spec = Spec::new(layout, Dataset::new(self.samples, "sim"));
        let unit = |at| Unit { prefix: share::name(at), rounded_to: None, bytes: share::BYTES };
        spec.units = (0..PARAMETERS.len()).map(unit).collect();
        spec.train.has_lanes = self.has_lanes;
        spec.validation = vec![Split::new("validation", VALIDATION_SAMPLES), Split::new("test", 2)];
        (spec.takes_rate, spec.on_device) = (true, self.accelerated);
        spec
    }

    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        let mut noise = fastrand::Rng::with_seed(batch.seed);
        let (mut values, mut loss): (Values, _) = ([0.0; _], 0.0);
        for &sample in &batch.samples {
            for (weight, gradient) in values[..WEIGHTS].iter_mut().enumerate() {
                let error = self.error(sample, weight) + self.noise.get() * noise.f32();
                *gradient += error;
                loss += f64::from(error * error);
            }
            values[WEIGHTS + (sample % MOST_SAMPLES) as usize] += 1.0;
        }
        values[UNIT] = f32::from(batch.index == 0 || self.in_windows);
        let curse = self.curse.filter(|_| (batch.step, batch.index) == (5, 0));
        if curse == Some(Curse::Error) {
            return Err(WorkloadError::failed(CURSED));
        }
        if curse == Some(Curse::NotFinite) || self.sabotage.poison.swap(false, Ordering::Relaxed) {
            values[0] = f32::NAN;
        }
        values[1] += f32::from(self.sabotage.lies.load(Ordering::Relaxed)) / 64.0;
        values[BUFFER] = self.decay * self.state[BUFFER] + 0.1 * noise.f32();
        self.slots[slot.0] = values;
        Ok(Outcome::new(
            Measure::new(loss, batch.samples.len() as u64),
            (0..=PARAMETERS.len()).collect(),
        ))
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        self.slots[into.0] = std::array::from_fn(|i| self.slots[into.0][i] + self.slots[from.0][i]);
        Ok(())
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        Ok(pool.copy_of(&self.slots[slot.0])?)
    }

    fn export_part(
        &mut self,
        slot: Slot,
        _: Range<usize>,
        into: &mut Filler,
    ) -> Result<(), WorkloadError> {
        assert!(into.append(&self.slots[slot.0]), "so small a model has one bucket");
        Ok(())
    }

    fn gradients(&mut self) -> Option<&mut dyn Gradients> {
        if self.resident { Some(self) } else { None }
    }

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        Some(self)
    }

    fn probe(&mut self, _: &MicroBatch) -> Result<Option<Probe>, WorkloadError> {
        let mut probe =
            Probe::new("sim", "sim", self.accelerated.then_some(Duration::from_millis(1)));
        probe.kind = if self.accelerated { "accelerator" } else { "" }.into();
        probe.memory = self.room;
        if self.resident {
            probe.libraries.gloo = Ok("sim".into());
        }
        Ok(Some(probe))
    }

    fn apply(&mut self, values: &Buffer, update: &Update) -> Result<(), WorkloadError> {
        let values: &[f32] = values.as_slice();
        let rate = update.rate.unwrap_or(0.2) as f32 / (update.step as f32).sqrt();
        for (i, &gradient) in values[..WEIGHTS].iter().enumerate() {
            self.state[i] -= self.share.step(i, gradient).map_or(0.0, |moment| rate * moment);
        }
        if self.share.step(WEIGHTS, 1.0).is_some() {
            (WEIGHTS..UNIT).for_each(|i| self.state[i] += (values[i] / values[UNIT]).round());
        }
        self.state[BUFFER] = values[BUFFER];
        // No gradient reads this place, so the damage stays with one replica until it is healed.
        self.state[UNIT] +=
            f32::from(!self.in_windows && self.sabotage.corrupt.swap(false, Ordering::Relaxed));
        self.updates += 1.0;
        self.rounding += f32::from(self.accelerated);
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = Snapshot::default();
        let tensor = |values: &[f32]| Tensor::from_f32([values.len()], values);
        snapshot.model.extend(entries().map(|(name, places)| (name, tensor(&self.state[places]))));
        snapshot.state = self.share.tensors();
        snapshot.state.insert("updates".into(), tensor(&[self.updates, self.rounding]));
        Ok(snapshot)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        let updates =
            snapshot.state.get("updates").and_then(|updates| updates.to_f32()?.try_into().ok());
        (self.state, [self.updates, self.rounding]) = (state_of(&snapshot).zip(updates))
            .ok_or_else(|| WorkloadError::failed("not this model's state"))?;
        self.share.load(&snapshot);
        Ok(())
    }

    fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError> {
        let loss = batch
            .samples
            .iter()
            .map(|&sample| f64::from(self.error(sample, batch.split)).exp2())
            .sum();
        Ok(Measure::new(loss, batch.samples.len() as u64))
    }
}
