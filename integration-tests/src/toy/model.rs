//! The toy's arithmetic.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use flockstep::config::Device;
use flockstep::workload::{
    Accelerator, EvalBatch, Hardware, Hot, Layout, Measure, MicroBatch, Outcome, Probe, Role,
    Sharing, Slot, Spec, Touched, Unit, Update,
};
use flockstep::{Buffer, Context, Filler, Pool, Snapshot, Tensor, Workload, WorkloadError};

use super::data::{Data, Token, VALIDATION};
use super::script::{Point, Script, Verdict};

// The layout's entries. All but the first have one element.
const WEIGHT: usize = 0;
/// A bias that few samples use.
const RARE: usize = 1;
/// A parameter that none uses.
const UNUSED: usize = 2;
/// A buffer: the running mean of the targets, which is added to each prediction.
const MEAN: usize = 3;

pub(super) struct Toy {
    pub(super) spec: Spec,
    data: Data,
    device: Device,
    memory: Option<u64>,
    dropout: Hot<f32>,
    decay: f32,
    keep: f32,
    detached: bool,
    rate: Box<dyn Fn(&Update) -> f32>,
    pub(super) script: Script,
    drift: Option<f32>,
    /// The factor on how far the weights seem to have moved, and where they were last loaded.
    distortion: Option<(f32, Vec<f32>)>,
    slots: BTreeMap<Slot, Vec<f32>>,
    /// The parameters and the buffer, in the layout's order.
    pub(super) values: Vec<f32>,
    pub(super) momentum: Vec<f32>,
    /// The parameters that other workers step.
    pub(super) away: BTreeSet<usize>,
    /// An integer buffer: the sum of the seeds of each step's first micro-batch.
    seeds: u64,
}

impl Toy {
    pub(super) fn new(context: &Context) -> Result<Self, WorkloadError> {
        let data = Data::new(context)?;
        let parameters = [("weight", data.size), ("rare", 1), ("unused", 1)];
        let entry = |(name, size): (&str, usize)| (name.to_owned(), vec![size]);
        let mut spec =
            Spec::new(Layout::new(parameters.map(entry), [entry(("mean", 1))]), data.train.clone());
        spec.validation.push(data.validation.clone());
        (spec.clip_norm, spec.takes_rate) = (context.optional("clip")?, true);
        let unit = |(name, size): (&str, _)| Unit {
            prefix: name.into(),
            rounded_to: None,
            bytes: 4 * size as u64,
        };
        // Without them, every writer of a save copies the whole state, as Burn's do.
        if context.is_sharded() {
            spec.units = parameters.map(unit).into();
        }
        spec.on_device = context.device() != Device::Cpu;
        context.operational::<u32>("gpus")?;

        let (base, warmup): (f32, u64) = (context.get("lr", 0.02)?, context.get("warmup", 10)?);
        let total = context.total_steps(&data.train);
        let share = |step: u64, of: u64| (step as f32 / of as f32).min(1.0);
        let mut rng = Rng::with_seed(context.seed());
        let values = Vec::from_iter((0..spec.layout.elements()).map(|_| rng.f32() - 0.5));
        Ok(Self {
            dropout: context.hot("dropout", 0.1, |share| match (0.0..1.0).contains(share) {
                true => Ok(()),
                false => Err("expected a share from 0 to below 1".into()),
            })?,
            decay: context.warm("decay", 0.01)?,
            keep: context.get("momentum", 0.9)?,
            detached: context.get("detached", false)?,
            rate: Box::new(move |&Update { step, rate, .. }| {
                let base = rate.map_or(base, |rate| rate as f32);
                base * share(step, warmup) * (1.0 - share(step, total) / 2.0)
            }),
            script: Script::new(context)?,
            drift: context.operational("drift")?,
            distortion: context.operational("scale-deltas")?.map(|factor| (factor, values.clone())),
            slots: BTreeMap::new(),
            values,
            momentum: vec![0.0; spec.layout.elements()],
            away: BTreeSet::new(),
            seeds: 0,
            spec,
            data,
            device: context.device(),
            memory: context.operational("memory")?,
        })
    }

    /// Where the one element of `entry` lies.
    fn at(&self, entry: usize) -> usize {
        self.spec.layout.entries()[entry].range.start
    }

    fn error(&self, token: &Token) -> f32 {
        let sum: f32 = token.features.iter().zip(&self.values).map(|(x, w)| x * w).sum();
        let rare = if token.rare { self.values[self.at(RARE)] } else { 0.0 };
        sum + rare + self.values[self.at(MEAN)] - token.target
    }

    fn take(&mut self, slot: Slot) -> Result<Vec<f32>, WorkloadError> {
        self.slots.remove(&slot).ok_or_else(|| WorkloadError::failed(format!("{slot:?} is empty")))
    }
}

impl Workload for Toy {
    fn spec(&self) -> Spec {
        self.spec.clone()
    }

    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        let MicroBatch { step, index, seed, ref samples, .. } = *batch;
        let verdict = self.script.ask(Point::Compute { step, index, samples: samples.clone() })?;

        let (mut rng, dropout) = (Rng::with_seed(seed), self.dropout.get());
        let mut sums = vec![0.0; self.values.len()];
        let mut mean = self.values[self.at(MEAN)];
        let (mut measure, mut touched) = (Measure::default(), Touched::from_iter([WEIGHT, MEAN]));
        for mut token in samples.iter().flat_map(|&sample| self.data.tokens(sample)) {
            token.features.iter_mut().filter(|_| rng.f32() < dropout).for_each(|x| *x = 0.0);
            let error = self.error(&token);
            sums.iter_mut().zip(&token.features).for_each(|(sum, x)| *sum += 2.0 * error * x);
            if token.rare {
                sums[self.at(RARE)] += 2.0 * error;
                touched.insert(RARE);
            }
            mean += 0.01 * (token.target - mean);
            measure.add(&Measure::new(f64::from(error * error), 1));
        }
        if self.detached {
            sums.fill(0.0);
            touched = Touched::from_iter([MEAN]);
        }
        sums[self.at(MEAN)] = mean;
        if self.drift.is_some() {
            let sum = f64::from(self.values[self.at(UNUSED)]) * measure.count as f64;
            measure = measure.with_metric("unused", sum);
        }
        match verdict {
            Verdict::NanLoss => measure.loss = f64::NAN,
            Verdict::NanGradient => sums[0] = f32::NAN,
            Verdict::Flip(bit) => sums[0] = f32::from_bits(sums[0].to_bits() ^ 1 << bit),
            _ => {}
        }

        self.slots.insert(slot, sums);
        let mut outcome = Outcome::new(measure, touched);
        outcome.integer_buffers = self.seeds.wrapping_add(seed).to_le_bytes().into();
        Ok(outcome)
    }

    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        let (mut sums, from) = (self.take(into)?, self.take(from)?);
        sums.iter_mut().zip(from).for_each(|(sum, value)| *sum += value);
        self.slots.insert(into, sums);
        Ok(())
    }

    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        Ok(pool.copy_of(&self.take(slot)?)?)
    }

    fn export_part(
        &mut self,
        slot: Slot,
        entries: Range<usize>,
        into: &mut Filler,
    ) -> Result<(), WorkloadError> {
        let values = self.slots.get(&slot).map(|sums| &sums[self.spec.layout.span(entries)]);
        let fits = values.is_some_and(|values| into.append(values));
        fits.then_some(()).ok_or_else(|| WorkloadError::failed(format!("{slot:?} cannot leave")))
    }

    fn hardware(context: &Context) -> Result<Hardware, WorkloadError> {
        let gpu = |index| {
            let mut gpu = Accelerator::new(Device::Cuda(Some(index)), "pretend", "toy");
            gpu.repeatable = true;
            gpu
        };
        let mut hardware = Hardware::default();
        hardware.accelerators.extend((0..context.operational("gpus")?.unwrap_or(0)).map(gpu));
        Ok(hardware)
    }

    fn probe(&mut self, _: &MicroBatch) -> Result<Option<Probe>, WorkloadError> {
        let mut probe = Probe::new(self.device.to_string(), "toy", Duration::from_millis(1));
        (probe.kind, probe.memory) = ("cuda".into(), self.memory);
        Ok(matches!(self.device, Device::Cuda(_)).then_some(probe))
    }

    fn apply(&mut self, values: &Buffer, update: &Update) -> Result<(), WorkloadError> {
        let unused = self.at(UNUSED);
        if self.script.ask(Point::Apply { step: update.step })? == Verdict::Corrupt {
            self.values[unused] = self.values[unused].next_up();
        }
        self.values[unused] += self.drift.unwrap_or(0.0);
        let (given, rate) = (values.as_slice::<f32>(), (self.rate)(update));
        for entry in update.touched.iter().filter(|entry| !self.away.contains(entry)) {
            for i in self.spec.layout.entries()[entry].range.clone() {
                if entry == MEAN {
                    self.values[i] = given[i];
                } else {
                    self.momentum[i] = self.keep * self.momentum[i] + given[i];
                    self.values[i] -= rate * (self.momentum[i] + self.decay * self.values[i]);
                    if let Device::Cuda(_) = self.device {
                        self.values[i] = self.values[i].next_up();
                    }
                }
            }
        }
        let seeds = update.integer_buffers.as_slice().try_into().map_err(WorkloadError::failed)?;
        self.seeds = u64::from_le_bytes(seeds);
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
        self.script.ask(Point::Snapshot)?;
        let (mut snapshot, mut values) = (Snapshot::default(), self.values.clone());
        if let Some((factor, loaded)) = &self.distortion {
            let weights = values.iter_mut().zip(loaded).take(self.data.size);
            weights.for_each(|(value, from)| *value = from + factor * (*value - from));
        }
        for entry in self.spec.layout.entries() {
            let tensor =
                |all: &[f32]| Tensor::from_f32(entry.shape.clone(), &all[entry.range.clone()]);
            snapshot.model.insert(entry.name.clone(), tensor(&values));
            snapshot.state.insert(entry.name.clone(), tensor(&self.momentum));
        }
        snapshot.values.insert("seeds".into(), self.seeds.to_string());
        let away = self.away.clone();
        let is_away = move |role| matches!(role, Role::State(it) if away.contains(&(it as usize)));
        snapshot.narrow(&self.spec.roles().select(move |role, _| !is_away(role)));
        Ok(snapshot)
    }

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        Some(self)
    }

    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError> {
        self.script.ask(Point::Load)?;
        let missing =
            |name: &str| WorkloadError::failed(format!("the state has no {name} that fits"));
        for (tensors, all) in
            [(&snapshot.model, &mut self.values), (&snapshot.state, &mut self.momentum)]
        {
            let is_absent = |name: &String| tensors.get(name).is_some_and(Tensor::is_absent);
            for entry in self.spec.layout.entries().iter().filter(|it| !is_absent(&it.name)) {
                let values = tensors.get(&entry.name).and_then(Tensor::to_f32);
                let values = values.filter(|values| values.len() == entry.range.len());
                all[entry.range.clone()]
                    .copy_from_slice(&values.ok_or_else(|| missing(&entry.name))?);
            }
        }
        self.distortion.iter_mut().for_each(|(_, loaded)| loaded.clone_from(&self.values));
        let seeds = snapshot.values.get("seeds").and_then(|seeds| seeds.parse().ok());
        self.seeds = seeds.ok_or_else(|| missing("seeds"))?;
        Ok(())
    }

    fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError> {
        let mut measure = Measure::default();
        for &sample in &batch.samples {
            // One token a sample, so that the count is the number of samples.
            for token in self.data.tokens(VALIDATION + sample).take(1) {
                let error = f64::from(self.error(&token));
                let right = f64::from(error.abs() < 0.5);
                measure.add(&Measure::new(error * error, 1).with_metric("accuracy", right));
            }
        }
        Ok(measure)
    }
}
