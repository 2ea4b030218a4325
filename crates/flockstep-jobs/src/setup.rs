//! Says which model a cluster for jobs has, and on which devices.

use std::path::{Path, PathBuf};

use flockstep_core::config::{Device, Placement};
use flockstep_core::job::Limits;
use flockstep_core::{Config, Factory, Revision};
use flockstep_run::run_dir::{Record, RunDirError};
use flockstep_run::settings::SettingsError;
use flockstep_run::{Cause, Error, newest_checkpoint, os, stored_config};
use flockstep_security::Security;

use super::Cluster;
use super::host::{Host, Trained};

/// The keys of a revision, beside the flags, that say only how its weights were trained.
const TRAINING_KEYS: [&str; 4] = ["train-data", "shuffle", "drop-last", "clip-norm"];

/// A [`Cluster`] that has yet to start. It writes no file, and takes no run directory's lock.
#[derive(Debug)]
#[must_use]
pub struct Setup {
    config: Config,
    factory: Factory,
    trained: Option<Trained>,
    devices: Option<Vec<Device>>,
    listen: Option<String>,
    security: Security,
    limits: Limits,
}

impl Setup {
    /// A cluster with the model that `factory` builds under `config`, on the devices that `config`
    /// names.
    pub fn new(config: Config, factory: impl Into<Factory>) -> Self {
        let factory = factory.into().and_then(flockstep_launch::init::load);
        let (trained, devices, listen, security, limits) = Default::default();
        Self { config, factory, trained, devices, listen, security, limits }
    }

    /// A cluster with the settings and the newest checkpoint of the run in `run_dir`, on each GPU
    /// found here or else on the CPU.
    pub fn from_run(run_dir: impl AsRef<Path>, factory: impl Into<Factory>) -> Result<Self, Error> {
        let dir = run_dir.as_ref();
        let record = Record::read(dir)?.ok_or_else(|| RunDirError::NotARun { path: dir.into() })?;
        let mut config = stored_config(&std::path::absolute(dir).map_err(os("find the run"))?)?;
        (config.device, config.workers) = (Placement::Auto, 1);
        let flags = Revision::of_config(&config);
        config.allow_change = flags.keys().chain(TRAINING_KEYS).map(str::to_owned).collect();
        let step = newest_checkpoint(&config)?.ok_or_else(|| {
            Cause::Refused(format!(
                "the run in {} has no checkpoint: train it, or give Setup::new a model file",
                dir.display()
            ))
        })?;
        let (revision, patches) = (record.revisions.last().cloned(), record.patches);
        Ok(Self {
            trained: Some(Trained { step, revision, patches }),
            ..Self::new(config, factory)
        })
    }

    /// Takes the weights from a safetensors file, such as a run's `model.safetensors`, and not from
    /// the factory or a checkpoint.
    pub fn weights(mut self, file: impl Into<PathBuf>) -> Self {
        (self.config.init, self.trained) = (Some(file.into()), None);
        self
    }

    /// The devices of this process, with one actor for each entry. There may be none, if others
    /// [join](Self::listen).
    pub fn devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: Some(devices.into_iter().collect()), ..self }
    }

    /// Lets devices of other processes and hosts join, with `worker --join ADDRESS`.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: Some(address.into()), ..self }
    }

    /// The secret and certificates that workers must have. By default there is none, and the
    /// cluster may listen only on loopback.
    pub fn security(self, security: Security) -> Self {
        Self { security, ..self }
    }

    /// The bounds on jobs and their results.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Changes settings, such as timeouts, threads or the workload's own.
    pub fn configure(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// Starts the cluster, and blocks until each device of this process has its model.
    pub fn start(self) -> Result<Cluster, Error> {
        let Self { mut config, factory, trained, devices, listen, security, limits } = self;
        config.validate().map_err(SettingsError::from)?;
        // Workers that join may start in another folder.
        config.init = config.init.map(|file| std::path::absolute(&file).unwrap_or(file));
        let devices = match devices {
            Some(devices) => devices,
            None => {
                let mut placed = config.clone();
                factory.place(&mut placed)?;
                (0..placed.workers as usize).map(|index| placed.device.of_worker(index)).collect()
            }
        };
        if devices.is_empty() && listen.is_none() {
            let reason = "the cluster has no device, and none can join: give Setup::devices some, \
                          or call Setup::listen";
            return Err(Cause::Refused(reason.into()).into());
        }
        Cluster::start(Host { config, factory, trained, devices, listen, security, limits })
    }
}
