//! Picks Burn's backend, and keeps its process-wide state from reaching the result.
//!
//! Code that may draw random numbers runs in [`Backend::seeded`], or else under a [`Sharing`].

#[cfg(feature = "gpu")]
#[expect(unsafe_code, reason = "an environment variable is set")]
mod default_device;
mod fault;
mod generator;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
#[cfg(feature = "gpu")]
mod ordered;
mod survey;
pub(crate) mod threads;
#[cfg(feature = "wgpu")]
mod vulkan;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use burn::tensor::{DType, Device, FloatDType};
use flockstep_buffer::host_memory;
use flockstep_core::config::Precision;
use flockstep_core::workload::{Accelerator, Probe};
use flockstep_core::{Context, WorkloadError, config};
pub(crate) use generator::Sharing;
pub(crate) use survey::hardware;

use crate::error::SetupError;

/// A GPU that is ready for use.
#[derive(Debug)]
struct Opened {
    device: Device,
    about: Accelerator,
    /// Why its kernels may not repeat their bits, if they may not.
    disorder: Option<&'static str>,
}

/// The device that one replica computes on.
#[derive(Debug, Clone)]
pub(crate) struct Backend {
    /// The device without autodiff, for evaluation and for gradients.
    pub(crate) plain: Device,
    /// The device with autodiff.
    pub(crate) training: Device,
    /// The type that the forward pass computes in, if that is not `f32`.
    pub(crate) narrow: Option<DType>,
    threads: usize,
    gpu: Option<Arc<InUse>>,
}

/// Gives the memory that Burn has pooled back to the driver, once the replica is gone.
#[derive(Debug)]
struct InUse(Opened);

impl Drop for InUse {
    fn drop(&mut self) {
        // The wait keeps the driver's work from meeting the process's exit.
        let free = || (self.0.device.memory_cleanup(), self.0.device.sync());
        // A lost device may panic, and has nothing to give back.
        drop(panic::catch_unwind(AssertUnwindSafe(free)));
    }
}

impl Backend {
    /// Opens the device that `context` names, for use from this thread.
    pub(crate) fn open(context: &Context) -> Result<Self, SetupError> {
        let (plain, gpu) = match context.device() {
            config::Device::Cpu => (Device::flex(), None),
            other => {
                let opened = survey::open(other)?;
                (opened.device.clone(), Some(Arc::new(InUse(opened))))
            }
        };
        let narrow = (context.precision() == Precision::Bf16).then_some(DType::BF16);
        let threads = context.threads();
        threads::join_pool(threads)?;
        Ok(Self { training: plain.clone().autodiff(), plain, narrow, threads, gpu })
    }

    /// Makes the run's precision the type of new tensors on a GPU. Burn allows that once in a process.
    pub(crate) fn set_precision(&self, context: &Context) -> Result<(), SetupError> {
        let (device, wanted) = (context.device(), self.narrow.unwrap_or(DType::F32));
        // On the CPU, Burn would only convert to `f32` and back, and round the optimizer's state.
        if self.narrow.is_some() && !(self.is_gpu() && self.plain.supports_dtype(wanted)) {
            return Err(SetupError::NoBf16(device));
        }
        if !self.is_gpu() || self.plain.clone().configure(FloatDType::from(wanted)).is_ok() {
            return Ok(());
        }
        match self.plain.settings().float_dtype.into() {
            found if found == wanted => Ok(()),
            found => Err(SetupError::OtherPrecision { wanted: context.precision(), found, device }),
        }
    }

    /// Why its kernels may not repeat their bits, if they may not.
    pub(crate) fn disorder(&self) -> Option<&'static str> {
        self.gpu.as_ref()?.0.disorder
    }

    /// Whether its kernels run on several threads.
    pub(crate) fn has_helpers(&self) -> bool {
        self.threads > 1 && !self.is_gpu()
    }

    /// Whether to try `sharing`. Nothing shows a draw from a GPU's generator without a wait.
    pub(crate) fn may_share(&self, sharing: &Sharing) -> bool {
        !self.is_gpu() && !sharing.has_drawn()
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Runs `work` with the generators to itself, starting from `seed`.
    pub(crate) fn seeded<T>(&self, seed: u64, work: impl FnOnce() -> T) -> T {
        generator::seeded(seed, self.is_gpu().then_some(&self.plain), work)
    }

    /// Runs `work`, and says so if it failed for want of device memory or of the device.
    pub(crate) fn watch<T>(
        &self,
        work: impl FnOnce() -> Result<T, WorkloadError>,
    ) -> Result<T, WorkloadError> {
        match &self.gpu {
            Some(gpu) => fault::watch(&gpu.0.about, work),
            None => work(),
        }
    }

    /// The probe of a workload that took `time` for a micro-batch here.
    pub(crate) fn probe(&self, time: Option<Duration>) -> Probe {
        let (device, kind, memory) = match self.gpu.as_deref() {
            Some(InUse(Opened { about: gpu, .. })) => {
                (gpu.device, format!("{}, {}", gpu.name, gpu.backend), gpu.memory)
            }
            None => (config::Device::Cpu, format!("{}, Burn flex", processor()), host_memory()),
        };
        let mut probe = Probe::new(format!("{device} ({kind})"), "Burn", time);
        (probe.kind, probe.memory) = (kind, memory);
        probe
    }
}

/// Burn picks its CPU kernels by the instructions that there are.
fn processor() -> String {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        let vectors = if is_x86_feature_detected!("avx512f") { "AVX512" } else { "AVX2" };
        return format!("x86_64 {vectors}");
    }
    std::env::consts::ARCH.into()
}
