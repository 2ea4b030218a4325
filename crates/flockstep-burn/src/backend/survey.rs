//! Which devices there are, and what to do about those that there are not.

use flockstep_core::config::Device;
use flockstep_core::workload::Hardware;

use super::Opened;
use super::gpu::{self, Gpu};
use crate::error::SetupError;

/// One of Burn's GPU backends.
struct Family {
    /// Its name in `--device`, and that of its Cargo feature.
    name: &'static str,
    compiled: bool,
    needs: &'static str,
    /// Its first devices, up to so many. Each is a question to the driver.
    find: fn(usize) -> Vec<Gpu>,
}

const CUDA: Family = Family {
    name: "cuda",
    compiled: cfg!(feature = "cuda"),
    needs: "check the NVIDIA driver (nvidia-smi) and CUDA_VISIBLE_DEVICES",
    find: gpu::cuda,
};

const WGPU: Family = Family {
    name: "wgpu",
    compiled: cfg!(feature = "wgpu"),
    needs: "install Vulkan's loader and the GPU's driver (Debian: libvulkan1, and \
            mesa-vulkan-drivers or the vendor's)",
    find: gpu::wgpu,
};

impl Family {
    /// Why there are no more than `found`, and what to do.
    fn shortage(&self, found: usize) -> String {
        let Self { name, needs, .. } = self;
        match found {
            _ if !self.compiled => format!(
                "this build has no {name} backend; build it with flockstep-burn's feature `{name}`"
            ),
            0 => format!("no {name} device was found; {needs}"),
            _ => format!("the last one here is {name}:{}; `devices` lists them", found - 1),
        }
    }
}

/// Opens every GPU, to ask it what it is.
pub(crate) fn hardware() -> Hardware {
    let (mut hardware, mut seen) = (Hardware::default(), Vec::new());
    // Vulkan does not heed this, and would bring back the cards that it hides.
    let rationed = CUDA.compiled && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    for family in [CUDA, WGPU] {
        let gpus = (family.find)(usize::MAX);
        if gpus.is_empty() {
            hardware.notes.push(format!("{}: {}", family.name, family.shortage(0)));
        }
        for gpu in gpus {
            match gpu.open() {
                Ok(Opened { device, mut about, .. }) => {
                    let hidden =
                        rationed && family.name == WGPU.name && about.name.contains("NVIDIA");
                    about.auto &=
                        !hidden && !seen.iter().any(|other| gpu::same_card(other, &device));
                    hardware.accelerators.push(about);
                    seen.push(device);
                }
                Err(cause) => {
                    hardware.notes.push(format!("{} cannot be opened: {cause}", gpu.name))
                }
            }
        }
    }
    hardware
}

/// Opens the GPU that `--device` names.
pub(super) fn open(wanted: Device) -> Result<Opened, SetupError> {
    let refuse = |cause| SetupError::NoDevice { wanted, cause };
    let (family, index) = match wanted {
        Device::Cuda(index) => (CUDA, index),
        Device::Wgpu(index) => (WGPU, index),
        _ => return Err(refuse("Burn workloads run on cpu, wgpu[:N] or cuda[:N]".into())),
    };
    let index = index.unwrap_or(0) as usize;
    let found = (family.find)(index + 1);
    let gpu = found.get(index).ok_or_else(|| refuse(family.shortage(found.len())))?;
    gpu.open().map_err(|cause| SetupError::Unopened { wanted, cause })
}
