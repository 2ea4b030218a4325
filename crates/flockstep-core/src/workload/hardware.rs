//! What a workload finds on its host, and measures on its device.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Device, Placement};
use crate::message::group::Libraries;

/// What a host offers a workload beside its CPU.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hardware {
    /// The devices found.
    pub accelerators: Vec<Accelerator>,
    /// For each backend that has none, why not and what to do about it.
    pub notes: Vec<String>,
}

/// One device other than the CPU, as its driver describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Accelerator {
    /// What `--device` calls it.
    pub device: Device,
    /// Its model.
    pub name: String,
    /// The library that drives it.
    pub backend: String,
    /// Its memory in bytes, if the driver says.
    pub memory: Option<u64>,
    /// Whether `--device auto` uses it. It does not use a GPU that is emulated on the CPU, or a
    /// second way to the same card.
    pub auto: bool,
    /// Whether the workload gives the same bits on it each time. Only then does a run take it
    /// without being told to.
    pub repeatable: bool,
}

impl Accelerator {
    /// One that `--device auto` uses, with an unknown amount of memory.
    pub fn new(device: Device, name: impl Into<String>, backend: impl Into<String>) -> Self {
        let (name, backend) = (name.into(), backend.into());
        Self { device, name, backend, memory: None, auto: true, repeatable: false }
    }
}

impl Hardware {
    /// What `--device auto` comes to.
    pub fn placement(&self) -> Placement {
        let gpus = self.accelerators.iter().filter(|found| found.auto);
        let gpus = Vec::from_iter(gpus.map(|found| found.device));
        if gpus.is_empty() { Device::Cpu.into() } else { Placement::On(gpus) }
    }
}

/// What a workload has found out about where it runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Probe {
    /// The device, as its framework names it.
    pub device: String,
    /// Equal for devices whose arithmetic gives the same bits: the hardware, the backend and its
    /// version, but no index. Digests are compared within one kind.
    pub kind: String,
    /// What tells this very device from all others, such as a GPU's UUID.
    pub serial: Option<String>,
    /// The bytes of memory that the device has, if it says.
    pub memory: Option<u64>,
    /// The workload's name.
    pub workload: String,
    /// The measured time of one micro-batch, unless that failed.
    pub micro_batch_time: Option<Duration>,
    /// The ways in which it can exchange gradients with other devices directly.
    pub libraries: Libraries,
}

impl Probe {
    /// A probe with these fields, and the empty kind of a workload that has no probe.
    pub fn new(
        device: impl Into<String>,
        workload: impl Into<String>,
        micro_batch_time: impl Into<Option<Duration>>,
    ) -> Self {
        let micro_batch_time = micro_batch_time.into();
        let (device, workload) = (device.into(), workload.into());
        let (kind, serial, memory, libraries) = Default::default();
        Self { device, kind, serial, memory, workload, micro_batch_time, libraries }
    }
}
