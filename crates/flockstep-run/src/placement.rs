//! The devices that a run takes when its user has named none.
//!
//! A new run takes every GPU of one kind, and a resumed one the kind that it had. Devices of one
//! kind give the same bits however many they are, so the result does not depend on the host's size.

use std::cmp::Reverse;
use std::mem::discriminant;

use flockstep_core::config::{Compression, Device, Mode, Placement};
use flockstep_core::workload::{Accelerator, Hardware};
use flockstep_core::{Config, WorkloadError};
use serde::{Deserialize, Serialize};

/// What a run was last launched on, as `run.json` keeps it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind {
    /// The first of its devices, as `--device` spells it.
    device: String,
    /// The model of that GPU, if it is known.
    model: Option<String>,
}

impl Kind {
    /// That of devices which the user has named.
    pub fn of(placement: &Placement) -> Option<Self> {
        let device = placement.of_worker(0).to_string();
        matches!(placement, Placement::On(_)).then_some(Self { device, model: None })
    }
}

/// Whether more workers leave the result as it is.
pub fn may_add_workers(config: &Config) -> bool {
    config.grows && config.mode == Mode::Sync && config.compression == Compression::None
}

/// Gives `config` the devices for a run that has `had` a kind, if it is not new, and returns their
/// kind. `survey` lists the hardware for some settings.
pub(crate) fn choose(
    config: &mut Config,
    had: Option<&Kind>,
    survey: impl FnOnce(&Config) -> Result<Hardware, WorkloadError>,
) -> Result<Kind, WorkloadError> {
    let mut gpus = match had.and_then(|had| Some((had.device.parse().ok()?, had))) {
        Some((Device::Cpu, _)) => Vec::new(),
        Some((device, had)) => {
            config.device = Placement::Auto;
            of_kind(survey(config)?, device, had)?
        }
        None => match survey(config) {
            // A scheduler's host need not be able to build the workload, and any other will say so.
            Err(WorkloadError::Usage(_)) => Vec::new(),
            found => largest_kind(found?.accelerators),
        },
    };
    if !may_add_workers(config) {
        gpus.truncate(config.workers as usize);
    }
    let Some(first) = gpus.first() else {
        config.device = Device::Cpu.into();
        return Ok(Kind { device: Device::Cpu.to_string(), model: None });
    };
    config.device = Placement::On(gpus.iter().map(|gpu| gpu.device).collect());
    Ok(Kind { device: first.device.to_string(), model: Some(first.name.clone()) })
}

/// What the user is told of a choice of GPUs.
pub fn describe(kind: &Kind, placement: &Placement) -> Option<String> {
    let model = kind.model.as_ref()?;
    Some(format!("training on {placement} ({model}); --device chooses others"))
}

/// Of the GPUs that repeat their bits, those of the model that has the most memory in all.
fn largest_kind(mut gpus: Vec<Accelerator>) -> Vec<Accelerator> {
    gpus.retain(|gpu| gpu.auto && gpu.repeatable);
    let memory = |like: &Accelerator| {
        let alike = gpus.iter().filter(|gpu| is_alike(gpu, like));
        alike.map(|gpu| gpu.memory.unwrap_or(1)).sum::<u64>()
    };
    let best = gpus.iter().min_by_key(|gpu| Reverse(memory(gpu))).cloned();
    gpus.retain(|gpu| best.as_ref().is_some_and(|best| is_alike(gpu, best)));
    gpus
}

/// The GPUs that are like the `device` which a run has `had`.
fn of_kind(found: Hardware, device: Device, had: &Kind) -> Result<Vec<Accelerator>, WorkloadError> {
    let mut gpus = found.accelerators;
    gpus.retain(|gpu| discriminant(&gpu.device) == discriminant(&device));
    let same_place = gpus.iter().find(|gpu| gpu.device == device).or(gpus.first());
    let model = had.model.clone().or_else(|| Some(same_place?.name.clone()));
    gpus.retain(|gpu| Some(&gpu.name) == model.as_ref());
    if gpus.is_empty() {
        let kind = had.model.as_ref().unwrap_or(&had.device);
        return Err(WorkloadError::usage(format_args!(
            "the run has trained on {kind}, and this host has no such device. Another kind gives \
             other bits: to go on with one, name it with --device"
        )));
    }
    Ok(gpus)
}

fn is_alike(one: &Accelerator, other: &Accelerator) -> bool {
    (&one.name, &one.backend) == (&other.name, &other.backend)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is chosen on a host with a small GPU, two large ones, and one that does not repeat.
    fn chosen(
        adjust: fn(&mut Config),
        had: Option<(&str, Option<&str>)>,
    ) -> Result<String, String> {
        let mut hardware = Hardware::default();
        for (index, name) in (0..).zip(["small", "large", "large", "erratic"]) {
            let mut gpu = Accelerator::new(Device::Cuda(Some(index)), name, "backend");
            (gpu.memory, gpu.repeatable) = (Some(10 << (index * index)), name != "erratic");
            hardware.accelerators.push(gpu);
        }
        let mut config = Config::default();
        config.grows = true;
        adjust(&mut config);
        let had = had.map(|(at, model)| Kind { device: at.into(), model: model.map(Into::into) });
        choose(&mut config, had.as_ref(), |_| Ok(hardware)).map_err(|error| error.to_string())?;
        Ok(config.device.to_string())
    }

    #[test]
    fn a_new_run_takes_every_gpu_of_one_kind_unless_their_number_would_change_its_result() {
        assert_eq!(chosen(|_| (), None).unwrap(), "cuda:1,cuda:2");
        assert_eq!(chosen(|config| config.grows = false, None).unwrap(), "cuda:1");
        assert_eq!(chosen(|config| config.mode = Mode::Diloco, None).unwrap(), "cuda:1");
    }

    #[test]
    fn a_resumed_run_keeps_its_kind_or_is_refused() {
        let resumed = |device, model| chosen(|_| (), Some((device, model)));
        assert_eq!(resumed("cpu", None).unwrap(), "cpu");
        assert_eq!(resumed("cuda", None).unwrap(), "cuda:0");
        assert_eq!(resumed("cuda:2", None).unwrap(), "cuda:1,cuda:2");
        assert_eq!(resumed("cuda:1", Some("small")).unwrap(), "cuda:0");
        assert!(resumed("cuda:0", Some("H100")).unwrap_err().contains("has trained on H100"));
        assert!(resumed("wgpu", None).unwrap_err().contains("--device"));
    }
}
