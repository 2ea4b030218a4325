//! What a factory may know of the run. It holds no rank and no worker count.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::Value;

use super::{Dataset, Hot, Live, WorkloadError};
use crate::config::{Device, Mode, Placement, Precision, Python};
use crate::{Batching, Config, Position, Revision};

const PRECISION: &str = "precision";

/// The run's settings, as a factory sees them.
///
/// It notes which of the `--set` keys are read. Those that are not are reported as unknown, and
/// the values of those that are become part of the run's [`Revision`].
#[derive(Debug)]
pub struct Context {
    config: Config,
    /// The keys read so far, each with its value if that affects the result.
    read: RefCell<BTreeMap<String, Option<String>>>,
    /// What else the factory has said that the result depends on.
    dependencies: RefCell<BTreeMap<String, String>>,
    live: RefCell<Live>,
}

impl Context {
    /// The context that `config` gives a factory.
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            read: RefCell::default(),
            dependencies: RefCell::default(),
            live: RefCell::default(),
        }
    }

    /// The seed for the model's initial weights.
    pub fn seed(&self) -> u64 {
        self.config.seed
    }

    /// The device to compute on.
    pub fn device(&self) -> Device {
        self.config.device.of_worker(0)
    }

    /// Whether the user has named devices, if only as `auto`.
    pub fn has_placement(&self) -> bool {
        self.config.device != Placement::Unset
    }

    /// The number of compute threads to use.
    pub fn threads(&self) -> usize {
        self.config.threads as usize
    }

    /// The type that the forward pass is to compute in. A workload that never asks is refused any
    /// but `f32`.
    pub fn precision(&self) -> Precision {
        if self.config.precision != Precision::F32 {
            self.depends_on(PRECISION, self.config.precision);
        }
        self.config.precision
    }

    /// The samples in a micro-batch.
    pub fn micro_batch_size(&self) -> u32 {
        self.config.micro_batch_size
    }

    /// The micro-batches that one optimizer step is made of.
    pub fn micro_batches_per_update(&self) -> u32 {
        if self.config.mode == Mode::Sync { self.config.micro_batches } else { 1 }
    }

    /// Whether every replica makes every update, as under `--mode sync`.
    pub fn is_synchronous(&self) -> bool {
        self.config.mode == Mode::Sync
    }

    /// Whether the optimizer's state is [shared out](super::Sharing).
    pub fn is_sharded(&self) -> bool {
        self.config.is_sharded()
    }

    /// The run's [edition](Config::edition).
    pub fn edition(&self) -> u32 {
        self.config.edition
    }

    /// How long one call of the workload may take.
    pub fn compute_timeout(&self) -> Duration {
        self.config.compute_timeout
    }

    /// The safetensors file that the run starts from. The runtime loads it after the factory returns.
    pub fn init(&self) -> Option<&Path> {
        self.config.init.as_deref()
    }

    /// The settings of a PyTorch workload.
    pub fn python(&self) -> &Python {
        &self.config.python
    }

    /// Every `--set` value, for a factory that passes them on. It marks none of them as read.
    pub fn settings(&self) -> &toml::Table {
        &self.config.set
    }

    /// Adds `key` to the run's [`Revision`], so that a resume with another `value` is refused.
    pub fn depends_on(&self, key: &str, value: impl ToString) {
        self.dependencies.borrow_mut().insert(key.into(), value.to_string());
    }

    /// The number of steps to stretch a schedule over. It stays as first launched when a finished
    /// run is trained on.
    pub fn total_steps(&self, train: &Dataset) -> u64 {
        let length = self.config.schedule_length.unwrap_or(self.config.length);
        Batching::new(&self.config, train).total_steps(length, 0, Position::START)
    }

    /// The setting `key`, or `default`. A resume with another value is refused.
    pub fn get<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        default: T,
    ) -> Result<T, WorkloadError> {
        let value = self.optional(key)?.unwrap_or(default);
        self.record(key, &value);
        Ok(value)
    }

    /// As [`get`](Self::get), and a patch may change it. Each worker then runs the factory again,
    /// which must build the same tensors and data, and loads the live state into the result.
    pub fn warm<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        default: T,
    ) -> Result<T, WorkloadError> {
        self.live.borrow_mut().warm.insert(key.into());
        self.get(key, default)
    }

    /// As [`get`](Self::get), and a patch may change it between two steps, to any value for which
    /// `check` has no complaint.
    pub fn hot<T: Serialize + DeserializeOwned + Clone + Send + 'static>(
        &self,
        key: &str,
        default: T,
        check: impl Fn(&T) -> Result<(), String> + Send + 'static,
    ) -> Result<Hot<T>, WorkloadError> {
        let first = self.get(key, default)?;
        check(&first)
            .map_err(|cause| WorkloadError::usage(format_args!("--set {key}: {cause}")))?;
        let read =
            move |value: &Value| convert(value).and_then(|value| check(&value).map(|()| value));
        Ok(self.live.borrow_mut().add_hot(key, first, read))
    }

    /// The setting `key`, if it is set. A resume with another value is refused.
    pub fn optional<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
    ) -> Result<Option<T>, WorkloadError> {
        let value = self.operational(key)?;
        value.iter().for_each(|value| self.record(key, value));
        Ok(value)
    }

    /// The setting `key`, if it is set. It must not affect the result, and may change freely.
    pub fn operational<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, WorkloadError> {
        self.read.borrow_mut().entry(key.into()).or_default();
        let Some(value) = self.config.set.get(key) else { return Ok(None) };
        let bad = |cause| WorkloadError::usage(format_args!("--set {key}={value}: {cause}"));
        convert(value).map(Some).map_err(bad)
    }

    /// The path in the setting `key`, if it is set. It may change freely, because what the file
    /// holds belongs in [`Dataset::identity`].
    pub fn path(&self, key: &str) -> Result<Option<PathBuf>, WorkloadError> {
        self.operational(key)
    }

    fn record(&self, key: &str, value: &impl Serialize) {
        // TOML widens an `f32`, which would show 0.02 as 0.019999999552965164.
        let text = Value::try_from(value).ok().map(|value| match value {
            Value::Float(wide) if f64::from(wide as f32) == wide => format!("{:?}", wide as f32),
            value => value.to_string(),
        });
        self.read.borrow_mut().insert(key.into(), text);
    }

    /// Refuses the keys that nobody read, and adds the others to `revision`.
    pub(super) fn close(self, revision: &mut Revision) -> Result<Live, WorkloadError> {
        let read = self.read.into_inner();
        if let Some(unknown) = self.config.set.keys().find(|key| !read.contains_key(*key)) {
            let known: Vec<_> = read.keys().map(String::as_str).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(WorkloadError::usage(format_args!(
                "--set {unknown}: the workload has no such setting (it has {known})"
            )));
        }
        let (dependencies, precision) = (self.dependencies.into_inner(), self.config.precision);
        if precision != Precision::F32 && !dependencies.contains_key(PRECISION) {
            return Err(WorkloadError::usage(format_args!(
                "--precision {precision}: the workload does not read Context::precision"
            )));
        }
        for (key, value) in dependencies {
            revision.record(key, value);
        }
        let mut live = self.live.into_inner();
        for (key, value) in read {
            value.into_iter().for_each(|value| revision.record(format!("set.{key}"), value));
            live.cold.insert(key);
        }
        Ok(live)
    }
}

fn convert<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    value.clone().try_into().or_else(|error: toml::de::Error| {
        // `--set name=2024` is typed as a number, and is still a good string.
        let as_text = (!value.is_str()).then(|| Value::from(value.to_string()).try_into().ok());
        as_text.flatten().ok_or_else(|| error.message().trim_end().to_owned())
    })
}
