//! Picks Burn's backend, and keeps its process-wide state from reaching the result.
//!
//! # Invariants
//!
//! 1. Code that may draw random numbers runs in [`Backend::seeded`]. Each backend has one
//!    generator for the whole process, so devices that share a process take turns with it.
//! 2. Kernels run on a pool of exactly `--threads` threads that belongs to this device. The
//!    device's own thread is one of them, so a single thread hands no work over.

#[cfg(any(feature = "wgpu", feature = "cuda"))]
#[expect(unsafe_code, reason = "an environment variable is set")]
mod default_device;
mod fault;
#[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), path = "no_gpu.rs")]
mod gpu;
mod survey;
#[cfg(feature = "wgpu")]
mod vulkan;

use std::cell::OnceCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;
use flockstep_buffer::host_memory;
use flockstep_core::workload::{Accelerator, Probe};
use flockstep_core::{Context, WorkloadError, config};
use parking_lot::ReentrantMutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
pub(crate) use survey::hardware;

use crate::error::SetupError;

/// Reentrant, because the user's code runs under it and may build another model.
static GENERATOR: ReentrantMutex<()> = ReentrantMutex::new(());

thread_local! {
    /// A thread cannot leave a pool, so the pool lives for as long as the thread does.
    static POOL: OnceCell<ThreadPool> = const { OnceCell::new() };
}

/// A GPU that is ready for use.
struct Opened {
    device: Device,
    about: Accelerator,
}

/// The device that one replica computes on.
#[derive(Debug, Clone)]
pub(crate) struct Backend {
    /// The device without autodiff, for evaluation and for gradients.
    pub(crate) plain: Device,
    /// The device with autodiff.
    pub(crate) training: Device,
    /// Whether every kernel gives the same bits each time. On several threads, Burn adds up a very
    /// large tensor in no fixed order, and does not say when it has. Of a GPU it promises nothing.
    pub(crate) reproducible: bool,
    gpu: Option<Arc<InUse>>,
}

/// Gives the memory that Burn has pooled back to the driver, once the replica is gone.
#[derive(Debug)]
struct InUse(Accelerator, Device);

impl Drop for InUse {
    fn drop(&mut self) {
        // A lost device may panic, and has nothing to give back.
        drop(panic::catch_unwind(AssertUnwindSafe(|| self.1.memory_cleanup())));
    }
}

impl Backend {
    /// Opens the device that `context` names, for use from this thread.
    pub(crate) fn open(context: &Context) -> Result<Self, SetupError> {
        let (plain, gpu) = match context.device() {
            config::Device::Cpu => (Device::flex(), None),
            other => {
                let Opened { device, about } = survey::open(other)?;
                (device.clone(), Some(Arc::new(InUse(about, device))))
            }
        };
        join_pool(context.threads())?;
        let reproducible = context.threads() == 1 && gpu.is_none();
        Ok(Self { training: plain.clone().autodiff(), plain, reproducible, gpu })
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Runs `work` with the generators to itself, starting from `seed`.
    pub(crate) fn seeded<T>(&self, seed: u64, work: impl FnOnce() -> T) -> T {
        let _turn = GENERATOR.lock();
        Device::flex().seed(seed);
        if self.is_gpu() {
            self.plain.seed(seed);
        }
        work()
    }

    /// Runs `work`, and says so if it failed for want of device memory or of the device.
    pub(crate) fn watch<T>(
        &self,
        work: impl FnOnce() -> Result<T, WorkloadError>,
    ) -> Result<T, WorkloadError> {
        match &self.gpu {
            Some(gpu) => fault::watch(&gpu.0, work),
            None => work(),
        }
    }

    /// The probe of a workload that took `time` for a micro-batch here.
    pub(crate) fn probe(&self, time: Option<Duration>) -> Probe {
        let (device, kind, memory) = match self.gpu.as_deref() {
            Some(InUse(gpu, _)) => {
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

fn join_pool(wanted: usize) -> Result<(), SetupError> {
    if rayon::current_thread_index().is_some() {
        let found = rayon::current_num_threads();
        return if found == wanted { Ok(()) } else { Err(SetupError::OtherPool { wanted, found }) };
    }
    let pool = ThreadPoolBuilder::new()
        .num_threads(wanted)
        .use_current_thread()
        .thread_name(|index| format!("burn-{index}"))
        .build()
        .map_err(|cause| SetupError::NoThreads { wanted, cause })?;
    POOL.with(|kept| {
        kept.get_or_init(|| pool);
    });
    Ok(())
}
