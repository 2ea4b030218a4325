//! What workers compute on.

use std::fmt;
use std::str::FromStr;

use super::ValueError;

/// The device that a worker computes on. A workload refuses those that it has no backend for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    /// The host's processor.
    Cpu,
    /// A GPU through wgpu: the one with this index, or else the default one.
    Wgpu(Option<u32>),
    /// A GPU through CUDA: the one with this index, or else the default one.
    Cuda(Option<u32>),
}

impl FromStr for Device {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let expected =
            || ValueError { expected: "auto, or one or more of cpu, wgpu[:N] and cuda[:N]".into() };
        let (kind, index) = match text.split_once(':') {
            Some((kind, index)) => (kind, Some(index.parse().map_err(|_| expected())?)),
            None => (text, None),
        };
        match (kind, index) {
            ("cpu", None) => Ok(Self::Cpu),
            ("wgpu", _) => Ok(Self::Wgpu(index)),
            ("cuda", _) => Ok(Self::Cuda(index)),
            _ => Err(expected()),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, index) = match *self {
            Self::Cpu => ("cpu", None),
            Self::Wgpu(index) => ("wgpu", index),
            Self::Cuda(index) => ("cuda", index),
        };
        f.write_str(kind)?;
        index.map_or(Ok(()), |index| write!(f, ":{index}"))
    }
}

/// The devices that a host's workers compute on, as `--device` gives them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    /// Each GPU that the workload finds, or else the CPU. See
    /// [`Factory::place`](crate::Factory::place).
    Auto,
    /// The command line's default: whatever suits the run. The process that owns a run replaces it
    /// before any worker starts.
    Unset,
    /// These, in turn.
    On(Vec<Device>),
}

impl Placement {
    /// The device of the host's worker number `index`. Until devices are chosen, it is the CPU.
    pub fn of_worker(&self, index: usize) -> Device {
        match self {
            Self::On(devices) if !devices.is_empty() => devices[index % devices.len()],
            _ => Device::Cpu,
        }
    }
}

impl From<Device> for Placement {
    fn from(device: Device) -> Self {
        Self::On(vec![device])
    }
}

impl FromStr for Placement {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text == "auto" {
            return Ok(Self::Auto);
        }
        text.split(',').map(|device| device.trim().parse()).collect::<Result<_, _>>().map(Self::On)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Unset => Ok(()),
            Self::On(devices) => {
                f.write_str(&Vec::from_iter(devices.iter().map(Device::to_string)).join(","))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placement_reads_what_it_writes() {
        for text in ["auto", "cpu", "wgpu", "cpu,wgpu:1,cuda:0"] {
            assert_eq!(text.parse::<Placement>().unwrap().to_string(), text);
        }
        for text in ["", "gpu", "cpu:0", "cuda:-1", "cuda:", "cpu,", "auto,cpu"] {
            assert!(text.parse::<Placement>().is_err(), "{text}");
        }
    }

    #[test]
    fn workers_take_the_devices_in_turn() {
        let placement: Placement = "cpu, cuda:1".parse().unwrap();
        let devices = [0, 1, 2].map(|index| placement.of_worker(index));
        assert_eq!(devices, [Device::Cpu, Device::Cuda(Some(1)), Device::Cpu]);
    }
}
