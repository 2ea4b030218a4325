//! Finds and opens the GPUs of the backends that are compiled in.

use std::panic::{self, AssertUnwindSafe};

use burn::cubecl::{self, RuntimeId};
use burn::tensor::Device;
use flockstep_core::config;
use flockstep_core::workload::Accelerator;

use super::Opened;
use super::fault::text_of;

/// One device, before it is opened.
pub(super) struct Gpu {
    pub(super) name: config::Device,
    device: cubecl::Device,
}

/// CUDA's devices in its own order, and then wgpu's with the strongest kind first.
pub(super) fn all() -> Vec<Gpu> {
    let mut devices = cubecl::Device::enumerate_all();
    devices.sort_by_key(weakness);
    let of = |runtime, name: fn(Option<u32>) -> config::Device| {
        let devices = devices.iter().filter(move |device| device.runtime() == runtime).cloned();
        (0..).zip(devices).map(move |(index, device)| Gpu { name: name(Some(index)), device })
    };
    of(RuntimeId::Cuda, config::Device::Cuda)
        .chain(of(RuntimeId::Wgpu, config::Device::Wgpu))
        .collect()
}

/// The greatest is a driver that computes on the CPU.
fn weakness(device: &cubecl::Device) -> u8 {
    use cubecl::device::WgpuDeviceKind::{Cpu, DiscreteGpu};
    match device {
        cubecl::Device::Wgpu(device) if device.kind == Cpu => EMULATED,
        cubecl::Device::Wgpu(device) if !matches!(device.kind, DiscreteGpu(_)) => 1,
        _ => 0,
    }
}

const EMULATED: u8 = 2;

impl Gpu {
    /// Burn panics if the driver fails, so the error is the panic's text.
    pub(super) fn open(&self) -> Result<Opened, String> {
        let client = panic::catch_unwind(AssertUnwindSafe(|| self.device.client()));
        let client = client.map_err(|panic| text_of(&*panic).to_owned())?;
        let (identity, memory) = (&client.properties().identity, &client.properties().memory);
        let backend = format!("Burn {}", client.name());
        let mut about = Accelerator::new(self.name, &identity.name, backend);
        (about.memory, about.auto) = (memory.max_memory(), weakness(&self.device) < EMULATED);
        #[cfg(feature = "wgpu")]
        if about.memory.is_none() {
            about.memory = super::vulkan::memory_of(&about.name);
        }
        Ok(Opened { device: Device::new(self.device.clone()), about })
    }
}

/// Whether two ways lead to one card, as CUDA and Vulkan may.
pub(super) fn same_card(one: &Device, other: &Device) -> bool {
    let card = |device: &Device| device.identity()?.physical;
    card(one).zip(card(other)).is_some_and(|(one, other)| one.is_same_card(&other))
}
