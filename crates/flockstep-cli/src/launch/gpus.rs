//! Which device a rank takes.

use std::mem::discriminant;
use std::path::Path;

use flockstep_core::config::{Device, Placement};
use flockstep_core::workload::Hardware;
use flockstep_core::{Config, Factory, WorkloadError};
use flockstep_run::Error;

/// Whether the job has asked its launcher for GPUs. A pod has a driver's device files only then.
pub(super) fn were_allotted() -> bool {
    let has = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let in_pod = has("KUBERNETES_SERVICE_HOST") && Path::new("/dev/nvidiactl").exists();
    in_pod || has("SLURM_STEP_GPUS") || has("SLURM_JOB_GPUS")
}

/// Fails if a job that holds GPUs would train on the CPU.
pub(super) fn insist(found: &Hardware) -> Result<(), WorkloadError> {
    if found.accelerators.iter().any(|gpu| gpu.auto) {
        return Ok(());
    }
    let notes = String::from_iter(found.notes.iter().map(|note| format!("{note}. ")));
    Err(WorkloadError::usage(format_args!(
        "this job was given GPUs, and the workload finds none. {notes}To train on the CPU, give --device cpu"
    )))
}

/// The devices of a rank that was given none: those of the kind that its `run` has.
pub(crate) fn like_the_runs(
    run: &Config,
    local: u32,
    factory: &Factory,
) -> Result<Placement, Error> {
    let any = match run.device.of_worker(0) {
        Device::Cuda(_) => Device::Cuda(None),
        Device::Wgpu(_) => Device::Wgpu(None),
        other => other,
    };
    Ok(devices(&any.into(), local, || factory.hardware(run))?)
}

/// The devices of this host, starting with that of the process of rank `local` on it.
pub(crate) fn devices<E>(
    given: &Placement,
    local: u32,
    hardware: impl FnOnce() -> Result<Hardware, E>,
) -> Result<Placement, E> {
    let mut all = match given {
        Placement::On(one) if matches!(one[..], [Device::Cuda(None) | Device::Wgpu(None)]) => {
            let mut found = hardware()?.accelerators;
            found.retain(|found| discriminant(&found.device) == discriminant(&one[0]));
            if found.iter().any(|found| found.auto) {
                found.retain(|found| found.auto);
            }
            let found = Vec::from_iter(found.iter().map(|found| found.device));
            // With none, the workload says why.
            if found.is_empty() { given.clone() } else { Placement::On(found) }
        }
        Placement::Auto => hardware()?.placement(),
        _ => given.clone(),
    };
    if let Placement::On(devices) = &mut all {
        let own = local as usize % devices.len().max(1);
        devices.rotate_left(own);
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use flockstep_core::workload::Accelerator;

    use super::*;

    #[test]
    fn a_process_takes_the_device_of_its_local_rank_among_those_that_it_sees() {
        for (given, local, visible, expected) in [
            ("cuda", 2, 4, "cuda:2"),
            ("auto", 3, 4, "cuda:3"),
            ("cuda", 3, 1, "cuda:0"),
            ("cuda", 1, 0, "cuda"),
            ("auto", 1, 0, "cpu"),
            ("wgpu", 1, 2, "wgpu:1"),
            ("cuda:1", 0, 4, "cuda:1"),
            ("cuda:2,cuda:3", 1, 4, "cuda:3"),
            ("cpu", 5, 4, "cpu"),
        ] {
            let mut hardware = Hardware::default();
            for (kind, auto) in [(Device::Cuda as fn(_) -> _, true), (Device::Wgpu, false)] {
                hardware.accelerators.extend((0..visible).map(|index| {
                    let mut found = Accelerator::new(kind(Some(index)), "card", "backend");
                    found.auto = auto;
                    found
                }));
            }
            let placed = devices(&given.parse().unwrap(), local, || Ok::<_, ()>(hardware));
            assert_eq!(placed.unwrap().of_worker(0).to_string(), expected, "{given} {local}");
        }
    }
}
