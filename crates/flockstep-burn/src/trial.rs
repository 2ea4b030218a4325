//! Finds out whether a workload repeats its bits, and weighs its samples as one large batch would.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use burn::module::Module;
use flockstep_core::workload::{MicroBatch, Probe};
use flockstep_core::{Digest, WorkloadError};

use crate::backend::Backend;
use crate::readings::Readings;
use crate::replica::Replica;
use crate::subtree::Yield;
use crate::{slots, weighting};

/// The micro-batches that are tried on several threads. An unordered sum rounds alike in some.
const TRIED_ON_THREADS: usize = 4;
/// Later ones are tried at each power of two, and then one in so many, which costs under half a percent.
const RECHECK_EVERY: u64 = 512;
const FIRST_RECHECK: u64 = 8;
const DIFFERS: &str = "a micro-batch gave other bits when it was loaded and computed again; keep no \
                       state in the data or the loss, and draw random numbers from Burn";

/// What is known so far.
pub(crate) struct Trial {
    /// False once anything has run that may give other bits another time.
    pub(crate) repeats: bool,
    /// Whether forward passes keep to one thread, as they give other bits on several.
    pub(crate) is_careful: bool,
    /// The time and the loss of the run's first micro-batch, unless it has failed.
    first: Option<(Duration, f64)>,
    passes: u64,
}

impl Trial {
    pub(crate) fn new(backend: &Backend) -> Self {
        let mut trial = Self { repeats: true, is_careful: false, first: None, passes: 0 };
        backend.disorder().inspect(|why| trial.fail(why));
        trial
    }

    fn fail(&mut self, why: &str) {
        if std::mem::take(&mut self.repeats) {
            tracing::warn!("the run is not reproducible: {why}");
        }
    }
}

/// One computation of a micro-batch.
struct Attempt {
    time: Duration,
    loss: f64,
    /// A hash of the loss, and of the norms of the gradient's rows.
    bits: Digest,
}

impl<M: Module, I, B> Replica<M, I, B> {
    /// Computes the run's first micro-batches more than once.
    pub(crate) fn try_out(&mut self, batches: &[MicroBatch]) -> Result<(), WorkloadError> {
        let has_helpers = self.model.backend.has_helpers();
        for batch in batches.iter().take(if has_helpers { TRIED_ON_THREADS } else { 1 }) {
            // The first also fills caches and compiles kernels, so the last is timed.
            let first = self.attempt(batch, has_helpers)?;
            let mut last = self.attempt(batch, self.trial.is_careful)?;
            if last.bits != first.bits && has_helpers {
                self.trial.is_careful = true;
                last = self.attempt(batch, true)?;
            }
            if last.bits != first.bits {
                self.trial.fail(DIFFERS);
            }
            self.trial.first.get_or_insert((last.time, first.loss));
        }
        Ok(())
    }

    /// Now and then, makes sure that a micro-batch still repeats its bits, as data may change its ways.
    pub(crate) fn recheck(&mut self, batch: &MicroBatch) -> Result<(), WorkloadError> {
        self.trial.passes += 1;
        let Trial { passes, repeats, is_careful, .. } = self.trial;
        let is_due = passes.is_power_of_two() || passes.is_multiple_of(RECHECK_EVERY);
        let has_helpers = self.model.backend.has_helpers();
        if repeats
            && is_due
            && passes >= FIRST_RECHECK
            && self.attempt(batch, has_helpers)?.bits != self.attempt(batch, is_careful)?.bits
        {
            self.trial.is_careful = has_helpers;
            self.trial.fail(DIFFERS);
        }
        Ok(())
    }

    pub(crate) fn probe(&mut self, batch: &MicroBatch) -> Result<Probe, WorkloadError> {
        let mut probe = self.model.backend.probe(self.trial.first.map(|(time, _)| time));
        if let Some((_, loss)) = self.trial.first {
            self.check_weighting(batch)?;
            if self.trial.repeats {
                // So a worker that runs another build, or reads other data, is of another kind.
                probe.kind = format!("{}, first loss {loss}", probe.kind);
            }
        }
        Ok(probe)
    }

    fn attempt(&mut self, batch: &MicroBatch, alone: bool) -> Result<Attempt, WorkloadError> {
        let started = Instant::now();
        let Yield { report, gradients, .. } = self.differentiate(batch, alone)?;
        self.model.backend.plain.sync().map_err(WorkloadError::failed)?;
        let time = started.elapsed();
        let mut readings = Readings::default();
        let report = report.ask(&mut readings);
        let rows = slots::squares_by_row(&gradients, &self.spec.layout).map(|it| readings.ask(it));
        let answers = readings.read()?;
        let loss = report.measure(&answers)?.loss;
        let rows = rows.map_or(&[][..], |rows| answers[rows].as_bytes());
        Ok(Attempt { time, loss, bits: Digest::of_parts([&loss.to_le_bytes(), rows]) })
    }

    /// Refuses a bare mean under which a step would not be one large batch.
    fn check_weighting(&mut self, batch: &MicroBatch) -> Result<(), WorkloadError> {
        let Self { model, recipe, sharing, .. } = self;
        // A loss in bf16 has too few digits to show its weights.
        if model.steps_are_whole || model.backend.narrow.is_some() {
            return Ok(());
        }
        let device = model.backend.plain.clone();
        // For evaluation, so that dropout and BatchNorm tie no sample to its company.
        let mean = |samples: &[u64]| {
            let report = |module: &M| {
                let loaded = (recipe.batcher)(recipe.train.items(samples)?, &device);
                Ok(recipe.run(recipe.plain_loss(), &module.valid(), loaded, samples.len())?.report)
            };
            let caught = |module: &M| Ok(catch_unwind(AssertUnwindSafe(|| report(module))));
            let report: Result<_, WorkloadError> =
                model.run(batch.seed, &sharing.evaluation, caught).ok()?.0.ok()?;
            let bare = report.ok().filter(|report| !report.is_counted)?;
            bare.measure_now().ok()?.mean_loss()
        };
        weighting::uneven(&batch.samples, mean).map_or(Ok(()), |([first, other], ratio)| {
            let cure = match recipe.inference {
                Some(_) => "tell Builder::count",
                None => "return Loss::mean_over(mean, count), with",
            };
            Err(WorkloadError::usage(format_args!(
                "the loss is a mean in which sample {first} weighs {ratio:.2} times as much as \
                 sample {other}, so micro-batches would be weighted wrongly: {cure} the count that \
                 the mean was divided by"
            )))
        })
    }
}
