//! Asks Vulkan how much memory a device has, which wgpu does not pass on.

use ash::{Entry, vk};

/// The largest heap of the first device called `name`. `None` if Vulkan has no such device.
#[expect(unsafe_code, reason = "Vulkan is a C library")]
pub(super) fn memory_of(name: &str) -> Option<u64> {
    // SAFETY: this is the system's own loader, which wgpu has loaded already. Each handle goes to
    // the instance that gave it, and nothing of the instance outlives it.
    unsafe {
        let entry = Entry::load().ok()?;
        let instance = entry.create_instance(&vk::InstanceCreateInfo::default(), None).ok()?;
        let devices = instance.enumerate_physical_devices().unwrap_or_default();
        let device = devices.into_iter().find(|&device| {
            let properties = instance.get_physical_device_properties(device);
            properties.device_name_as_c_str().is_ok_and(|its| its.to_bytes() == name.as_bytes())
        });
        let memory = device.map(|device| instance.get_physical_device_memory_properties(device));
        instance.destroy_instance(None);
        let is_own =
            |heap: &&vk::MemoryHeap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
        memory?.memory_heaps_as_slice().iter().filter(is_own).map(|heap| heap.size).max()
    }
}
