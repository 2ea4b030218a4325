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
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let rationed = CUDA.compiled && visible.is_some();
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
    if let Some(visible) = visible.filter(|_| !CUDA.compiled) {
        ration(&mut hardware, &visible);
    }
    hardware
}

/// For a build that cannot ask CUDA: leaves `auto` only the NVIDIA cards whose numbers are in the
/// list `visible`. If that is as long as the cards are many, the others are out of reach already.
fn ration(hardware: &mut Hardware, visible: &str) {
    let is_card = |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-");
    let listed = Vec::from_iter(visible.split(',').map(str::trim).take_while(is_card));
    let cards = hardware.accelerators.iter_mut().filter(|card| card.name.contains("NVIDIA"));
    let cards = Vec::from_iter(cards);
    if listed.len() < cards.len() {
        for (index, card) in cards.into_iter().enumerate() {
            card.auto &= listed.contains(&index.to_string().as_str());
        }
    }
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

#[cfg(test)]
mod tests {
    use flockstep_core::workload::Accelerator;

    use super::*;

    #[test]
    fn vulkan_takes_only_the_nvidia_cards_that_are_left_to_this_process() {
        for (visible, expected) in [
            ("1", [true, false, true]),
            ("", [true, false, false]),
            ("-1", [true, false, false]),
            ("2,3", [true; 3]),
            ("GPU-a,GPU-b", [true; 3]),
        ] {
            let mut hardware = Hardware::default();
            for (index, name) in (0..).zip(["AMD", "NVIDIA A", "NVIDIA B"]) {
                hardware.accelerators.push(Accelerator::new(Device::Wgpu(Some(index)), name, ""));
            }
            ration(&mut hardware, visible);
            let taken = Vec::from_iter(hardware.accelerators.iter().map(|card| card.auto));
            assert_eq!(taken, expected, "{visible:?}");
        }
    }
}
