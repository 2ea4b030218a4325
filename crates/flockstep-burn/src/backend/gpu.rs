//! Finds and opens the GPUs of the backends that are compiled in.

use std::panic::{self, AssertUnwindSafe};

use burn::tensor::Device;
use cubecl::device::WgpuDeviceKind as Kind;
use flockstep_core::config::Device as Name;
use flockstep_core::panic::panic_text;
use flockstep_core::workload::Accelerator;

use super::{Opened, ordered};

/// One device, before it is opened.
pub(super) struct Gpu {
    pub(super) name: Name,
    device: cubecl::Device,
}

/// CUDA's devices, in its own order.
pub(super) fn cuda(most: usize) -> Vec<Gpu> {
    named(Name::Cuda, (0..).map_while(|index| cubecl::Device::cuda(index).ok()).take(most))
}

/// Vulkan's devices, with the strongest kind first. wgpu would also try OpenGL, which is slow at
/// this and would go by the same name.
pub(super) fn wgpu(most: usize) -> Vec<Gpu> {
    let vulkan = |kind| cubecl::Device::vulkan(kind).ok();
    let kinds = [Kind::DiscreteGpu, Kind::IntegratedGpu, Kind::VirtualGpu, Kind::Other];
    let cards = kinds.into_iter().flat_map(|kind| (0..).map(kind).map_while(vulkan));
    named(Name::Wgpu, cards.chain([Kind::Cpu].into_iter().filter_map(vulkan)).take(most))
}

fn named(name: fn(Option<u32>) -> Name, devices: impl Iterator<Item = cubecl::Device>) -> Vec<Gpu> {
    (0..).zip(devices).map(|(index, device)| Gpu { name: name(Some(index)), device }).collect()
}

impl Gpu {
    /// Burn panics if the driver fails, so the error is the panic's text.
    pub(super) fn open(&self) -> Result<Opened, String> {
        let client = panic::catch_unwind(AssertUnwindSafe(|| ordered::client(&self.device)));
        let client = client.map_err(|panic| panic_text(&*panic).to_owned())?;
        let (identity, memory) = (&client.properties().identity, &client.properties().memory);
        let emulated =
            matches!(&self.device, cubecl::Device::Wgpu(device) if device.kind == Kind::Cpu);
        let backend = format!("Burn {}", client.name());
        let mut about = Accelerator::new(self.name, &identity.name, backend);
        (about.memory, about.auto) = (memory.max_memory(), !emulated);
        #[cfg(feature = "wgpu")]
        if about.memory.is_none() {
            about.memory = super::vulkan::memory_of(&about.name);
        }
        let disorder = ordered::disorder(&client);
        about.repeatable = disorder.is_none();
        Ok(Opened { device: Device::new(self.device.clone()), about, disorder })
    }
}

/// Whether two ways lead to one card, as CUDA and Vulkan may.
pub(super) fn same_card(one: &Device, other: &Device) -> bool {
    let card = |device: &Device| device.identity()?.physical;
    card(one).zip(card(other)).is_some_and(|(one, other)| one.is_same_card(&other))
}
