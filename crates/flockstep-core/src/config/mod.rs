//! A run's resolved settings. The `flockstep` crate reads them from flags, variables and files.

mod device;
mod python;
mod values;
mod windows;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use device::{Device, Placement};
pub use python::Python;
pub use values::{
    Bandwidth, Best, Bytes, Compression, Deterministic, Exchange, Interval, Length, Mode,
    NonFinite, Precision, Shard, Transport, ValueError,
};
pub use windows::{MergePolicy, Reconcile, Windows};

/// The variable with the run's secret. The command line reads it, and the Python bridge withholds it.
pub const SECRET_VARIABLE: &str = "FLOCKSTEP_SECRET";
/// The most micro-batches that a step may have.
const MAX_MICRO_BATCHES: u32 = 1 << 20;
/// The [edition](Config::edition) of a new run.
const EDITION: u32 = 2;
/// The most samples that a micro-batch may have.
const MAX_MICRO_BATCH_SIZE: u32 = 1 << 20;
/// What a setting that is a time may be.
const TIMES: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_hours(24 * 365);
const TIMES_IN_WORDS: &str = "between 1ms and 365 days";

/// The settings of a run. Start from [`Config::default`] and assign to the fields.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Where the run keeps its settings, events, checkpoints and result.
    pub run_dir: PathBuf,
    /// Which of a program's workloads to train, if not its first.
    pub workload: Option<String>,
    /// A safetensors file with the model's first weights.
    pub init: Option<PathBuf>,
    /// The workers that a local cluster starts.
    pub workers: u32,
    /// Whether `run` starts more, as far as they speed it up. That is the command line's default.
    pub grows: bool,
    /// What they compute on. A worker that is started alone takes the first device.
    pub device: Placement,
    /// When the run is finished.
    pub length: Length,
    /// The length that schedules are stretched over, if it is not `length`. A resumed run keeps
    /// the length that it was first launched with here.
    pub schedule_length: Option<Length>,
    /// The micro-batches in a step.
    pub micro_batches: u32,
    /// The samples in a micro-batch.
    pub micro_batch_size: u32,
    /// The micro-batches that make one leaf of the tree. They are added in place, in order and by
    /// one worker, which takes no memory beyond one gradient.
    pub accumulate: u32,
    /// What the workers share out. The result is the same.
    pub shard: Shard,
    /// The workers that hold each part of that.
    pub shard_copies: u32,
    /// Seeds the model, the sample order and every micro-batch.
    pub seed: u64,
    /// The compute threads of each worker. It never follows the number of workers, because
    /// parallel sums may differ with it.
    pub threads: u32,
    /// The type that the forward pass computes in.
    pub precision: Precision,
    /// How replicas are kept together.
    pub mode: Mode,
    /// The settings of every mode but `sync`.
    pub windows: Windows,
    /// What a NaN or an infinity in a step does.
    pub on_non_finite: NonFinite,
    /// How often a checkpoint is saved. The last step always is.
    pub checkpoint_every: Interval,
    /// How many of the newest checkpoints are kept.
    pub keep_checkpoints: u32,
    /// The metric whose best checkpoint is kept too, and is the final model. Each evaluation is
    /// then saved.
    pub keep_best: Option<Best>,
    /// The run ends once so many evaluations in a row have not improved that metric.
    pub patience: Option<u32>,
    /// What the metric must improve by, for the patience to start again.
    pub min_delta: f64,
    /// The folder or `s3://` URL of the checkpoints, if not the run directory's `checkpoints`.
    pub store: Option<String>,
    /// How long a save may take before it is given up.
    pub checkpoint_timeout: Duration,
    /// How often the validation data is measured. The last step always is.
    pub eval_every: Option<Interval>,
    /// How often replicas compare digests. By default every 10 s, or as much less often as keeps
    /// checks to 0.5% of the time. Every checkpoint, evaluation and join is a check too.
    pub check_every: Option<Interval>,
    /// Whether workers compare their results for some micro-batches, to find a wrong device.
    pub audits: bool,
    /// How often. By default every 10 s, or as much less often as keeps audits to 0.5% of the time.
    pub audit_every: Option<Interval>,
    /// The run waits while it has fewer workers.
    pub min_workers: u32,
    /// How often a failure is retried with no new commit between.
    pub max_restarts: u32,
    /// How long a worker, a scheduler or a link may be silent.
    pub heartbeat_timeout: Duration,
    /// How long one piece of a workload's work, such as a micro-batch, may take.
    pub compute_timeout: Duration,
    /// How long a signalled process may take to finish its step and save.
    pub drain_timeout: Duration,
    /// How long a worker tries to reach a scheduler before it gives up.
    pub join_timeout: Duration,
    /// How a step's gradients are added up between workers.
    pub exchange: Exchange,
    /// Whether a run that has TLS lets NCCL or Gloo carry gradients between hosts, in the clear.
    pub exchange_without_tls: bool,
    /// How tensors travel between workers.
    pub transport: Transport,
    /// The most that a worker sends of tensors.
    pub bandwidth_limit: Option<Bandwidth>,
    /// How gradients are encoded on their way.
    pub compression: Compression,
    /// The settings of a PyTorch workload. Any other ignores them.
    pub python: Python,
    /// The keys of the [`Revision`](crate::Revision) that may differ from the run directory's.
    pub allow_change: Vec<String>,
    /// The run directory's patches of this step and later ones are forgotten.
    pub drop_patches_from: Option<u64>,
    /// The rules by which data is cut and identified, and a PyTorch model is stored. A run keeps
    /// those that it began with.
    pub edition: u32,
    /// The workload's own settings, which it reads through its [`Context`](crate::Context).
    pub set: toml::Table,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            run_dir: "runs/default".into(),
            workload: None,
            init: None,
            workers: 1,
            grows: false,
            device: Device::Cpu.into(),
            length: Length::Epochs(1),
            schedule_length: None,
            micro_batches: 8,
            micro_batch_size: 16,
            accumulate: 1,
            shard: Shard::None,
            shard_copies: 2,
            seed: 0,
            threads: 1,
            precision: Precision::F32,
            mode: Mode::Sync,
            windows: Windows::default(),
            on_non_finite: NonFinite::Stop,
            checkpoint_every: Interval::Time(Duration::from_mins(10)),
            keep_checkpoints: 3,
            keep_best: None,
            patience: None,
            min_delta: 0.0,
            store: None,
            checkpoint_timeout: Duration::from_mins(10),
            eval_every: None,
            check_every: None,
            audits: true,
            audit_every: None,
            min_workers: 1,
            max_restarts: 3,
            heartbeat_timeout: Duration::from_secs(10),
            compute_timeout: Duration::from_mins(10),
            drain_timeout: Duration::from_secs(25),
            join_timeout: Duration::from_mins(1),
            exchange: Exchange::Auto,
            exchange_without_tls: false,
            transport: Transport::Auto,
            bandwidth_limit: None,
            compression: Compression::None,
            python: Python::default(),
            allow_change: Vec::new(),
            drop_patches_from: None,
            edition: EDITION,
            set: toml::Table::new(),
        }
    }
}

/// A setting is out of its range.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{key} is {value}, but must be {expected}")]
#[non_exhaustive]
pub struct RangeError {
    /// The setting, as its flag spells it.
    pub key: &'static str,
    /// The value given.
    pub value: String,
    /// The range allowed.
    pub expected: String,
}

impl Config {
    /// The folder that takes a last checkpoint which `--store` does not.
    pub fn rescue_dir(&self) -> PathBuf {
        self.run_dir.join("checkpoints/rescued")
    }

    /// The keys in which a launch may differ from its run. The workload's code is always one, and
    /// so is the edition, for a program that keeps its own record of revisions.
    pub fn changes_at_launch(&self) -> Vec<String> {
        let always = [crate::Revision::CODE, "edition"].map(String::from);
        self.allow_change.iter().cloned().chain(always).collect()
    }

    /// Drops the flags that take patches back. They are for the start of a launch: a scheduler that
    /// takes over later must keep the patches and the evictions that have come since.
    pub fn keep_patches(&mut self) {
        self.drop_patches_from = None;
        self.allow_change.retain(|key| key != crate::rewind::EVICTED);
    }

    /// Checks that every setting is in its range.
    pub fn validate(&self) -> Result<(), RangeError> {
        let count = |key, value: u64, most: u64| match value {
            0 => Err(RangeError { key, value: "0".into(), expected: "at least 1".into() }),
            _ if value > most => Err(RangeError {
                key,
                value: value.to_string(),
                expected: format!("at most {most}"),
            }),
            _ => Ok(()),
        };
        let time = |key, value: Duration| {
            if TIMES.contains(&value) {
                return Ok(());
            }
            let value = humantime::format_duration(value).to_string();
            Err(RangeError { key, value, expected: TIMES_IN_WORDS.into() })
        };
        // TOML's integers are signed, and `config.toml` must hold every setting.
        let largest = i64::MAX as u64;
        count("workers", self.workers.into(), 4096)?;
        count("micro-batches", self.micro_batches.into(), MAX_MICRO_BATCHES.into())?;
        count("edition", self.edition.into(), EDITION.into())?;
        count("micro-batch-size", self.micro_batch_size.into(), MAX_MICRO_BATCH_SIZE.into())?;
        count("accumulate", self.accumulate.into(), self.micro_batches.into())?;
        count("shard-copies", self.shard_copies.into(), 4096)?;
        if self.is_sharded() && self.mode != Mode::Sync {
            let expected = format!("none under --mode {}, where optimizers differ", self.mode);
            return Err(RangeError { key: "shard", value: self.shard.to_string(), expected });
        }
        count("seed", self.seed.max(1), largest)?;
        count("threads", self.threads.into(), 4096)?;
        count("loader-workers", self.python.loader_workers.max(1).into(), 256)?;
        count("keep-checkpoints", self.keep_checkpoints.into(), largest)?;
        count("min-workers", self.min_workers.into(), largest)?;
        match self.length {
            Length::Steps(steps) => count("steps", steps, largest)?,
            Length::Epochs(epochs) => count("epochs", epochs, largest)?,
        }
        for (key, interval) in [
            ("checkpoint-every", Some(self.checkpoint_every)),
            ("eval-every", self.eval_every),
            ("check-every", self.check_every),
            ("audit-every", self.audit_every),
        ] {
            match interval {
                Some(Interval::Steps(steps)) => count(key, steps, largest)?,
                Some(Interval::Time(period)) => time(key, period)?,
                Some(Interval::Epoch) if self.mode != Mode::Sync => {
                    let expected = format!("steps or a time under --mode {}", self.mode);
                    return Err(RangeError { key, value: "epoch".into(), expected });
                }
                Some(Interval::Epoch) | None => {}
            }
        }
        count("patience", self.patience.unwrap_or(1).into(), largest)?;
        self.validate_patience()?;
        windows::validate(self)?;
        time("heartbeat-timeout", self.heartbeat_timeout)?;
        time("compute-timeout", self.compute_timeout)?;
        time("checkpoint-timeout", self.checkpoint_timeout)?;
        time("drain-timeout", self.drain_timeout)?;
        time("join-timeout", self.join_timeout)
    }

    fn validate_patience(&self) -> Result<(), RangeError> {
        let refuse = |key, value: &dyn ToString, expected: &str| {
            Err(RangeError { key, value: value.to_string(), expected: expected.into() })
        };
        match self.patience {
            _ if !(0.0..f64::INFINITY).contains(&self.min_delta) => {
                refuse("min-delta", &self.min_delta, "a finite number that is not negative")
            }
            None if self.min_delta > 0.0 => {
                refuse("min-delta", &self.min_delta, "given with --patience")
            }
            Some(patience) if self.keep_best.is_none() => {
                refuse("patience", &patience, "given with --keep-best, which names its metric")
            }
            Some(patience) if !self.evaluates_at_fixed_steps() => refuse(
                "patience",
                &patience,
                "given with --eval-every STEPS or --eval-every epoch, under --mode sync",
            ),
            _ => Ok(()),
        }
    }

    /// Whether any repeat of the run evaluates the same states, so that it may act on the results.
    pub fn evaluates_at_fixed_steps(&self) -> bool {
        let is_fixed = matches!(self.eval_every, Some(Interval::Steps(_) | Interval::Epoch));
        is_fixed && self.mode == Mode::Sync
    }

    /// Whether each worker holds only a share of the optimizer's state.
    pub fn is_sharded(&self) -> bool {
        self.shard != Shard::None
    }

    /// The leaves of a full step's tree, and so the most workers that can share it.
    pub fn leaves(&self) -> u32 {
        self.micro_batches.div_ceil(self.accumulate.max(1))
    }

    /// The folder or URL of the checkpoints.
    pub fn store_location(&self) -> String {
        let folder = || self.run_dir.join("checkpoints").to_string_lossy().into_owned();
        self.store.clone().unwrap_or_else(folder)
    }

    /// How often heartbeats are sent: five may be lost before anyone is given up.
    pub fn heartbeat_interval(&self) -> Duration {
        (self.heartbeat_timeout / 5).min(Duration::from_secs(1))
    }
}
