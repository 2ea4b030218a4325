//! The types of single settings, each with the spelling that users type.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Head;

/// Text that is not a value of its setting.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected}")]
pub struct ValueError {
    pub(crate) expected: String,
}

/// An enum whose variants are spelled as single words.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $word)] $variant,)+
        }

        impl FromStr for $name {
            type Err = ValueError;

            fn from_str(word: &str) -> Result<Self, ValueError> {
                match word {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(ValueError { expected: [$($word),+].join(" or ") }),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)+
                })
            }
        }
    };
}

choice! {
    /// How replicas are kept together.
    Mode {
        /// Every step is reduced over all workers.
        Sync = "sync",
        /// Workers train windows, and each round's deltas are averaged.
        Local = "local",
        /// The same, with an outer Nesterov optimizer on the average.
        Diloco = "diloco",
        /// Each window's delta is applied when it arrives, discounted by its age.
        Async = "async",
        /// After each window, a worker averages its model with a few peers'.
        Gossip = "gossip",
    }
}

choice! {
    /// What a NaN or an infinity in a step does. It never reaches the model.
    NonFinite {
        /// The run fails.
        Stop = "stop",
        /// The step is committed and changes nothing.
        Skip = "skip",
    }
}

choice! {
    /// How a step's subtrees become the sum that each worker applies. All give the same bits.
    Exchange {
        /// On its device if one worker is alone, over NCCL if each has a GPU of its own, and
        /// otherwise through the host.
        Auto = "auto",
        /// Always through host memory.
        Host = "host",
        /// From GPU to GPU, even if workers share one.
        Nccl = "nccl",
        /// By the same code over Gloo, which needs no GPU.
        Gloo = "gloo",
    }
}

/// An amount of memory, as a message shows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).clamp(1, 3);
        let unit = ["KiB", "MiB", "GiB"][power - 1];
        write!(f, "{:.1} {unit}", self.0 as f64 / 1024_f64.powi(power as i32))
    }
}

choice! {
    /// What the workers share out, where each would else hold all of it.
    Shard {
        /// Nothing.
        None = "none",
        /// The optimizer's state, and the masters of 16-bit weights.
        Optimizer = "optimizer",
    }
}

choice! {
    /// How tensors travel between workers.
    Transport {
        /// Shared memory within a host, and TCP between hosts.
        Auto = "auto",
        /// Shared memory only. A peer on another host is an error.
        SharedMemory = "shm",
        /// TCP only.
        Tcp = "tcp",
    }
}

choice! {
    /// How floats are encoded between workers. With any but `None`, replicas still agree with each
    /// other, but the result depends on the cluster.
    Compression {
        /// As they are.
        None = "none",
        /// Rounded to bfloat16.
        Bf16 = "bf16",
        /// Rounded to IEEE half precision.
        F16 = "f16",
        /// Eight bits and a scale for each block, with error feedback.
        Int8 = "int8",
    }
}

choice! {
    /// The type that a workload's forward pass computes in.
    Precision {
        /// The model's own types.
        F32 = "f32",
        /// Autocast to bfloat16. Weights keep their own types.
        Bf16 = "bf16",
        /// The same, and PyTorch's matrices are held in bfloat16, with `f32` masters.
        Bf16Weights = "bf16-weights",
    }
}

choice! {
    /// What a PyTorch kernel does if its bits may differ from one run to the next.
    Deterministic {
        /// It fails.
        Strict = "strict",
        /// It runs if it has no deterministic form, and the run is marked as not reproducible.
        Warn = "warn",
        /// The fastest kernels run, and the run is marked as not reproducible.
        Off = "off",
    }
}

/// When a run is finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Length {
    /// After this many steps.
    Steps(u64),
    /// After this many passes over the training data.
    Epochs(u64),
}

impl fmt::Display for Length {
    /// As `--schedule-length` takes it: `2000steps` or `3epochs`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(steps) => write!(f, "{steps}steps"),
            Self::Epochs(epochs) => write!(f, "{epochs}epochs"),
        }
    }
}

/// How often something is done: `500` for steps, `epoch`, or a time such as `10m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interval {
    /// At each step that is a multiple of this.
    Steps(u64),
    /// At the last step of each epoch.
    Epoch,
    /// At the first step after this much time.
    Time(Duration),
}

impl Interval {
    /// Whether it is due at `head`, when it was last done this long `ago`.
    pub fn is_due(self, head: &Head, ago: Duration) -> bool {
        self.falls_on(head) || matches!(self, Self::Time(period) if ago >= period)
    }

    /// Whether it is due at `head` whatever the clock says, and so in any repeat of the run.
    pub fn falls_on(self, head: &Head) -> bool {
        match self {
            _ if head.step == 0 => false,
            Self::Steps(steps) => head.step.is_multiple_of(steps),
            Self::Epoch => head.position.offset == 0 && head.position.epoch > 0,
            Self::Time(_) => false,
        }
    }
}

impl FromStr for Interval {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text == "epoch" {
            return Ok(Self::Epoch);
        }
        let expected =
            || ValueError { expected: "a number of steps, or a time such as 10m, or epoch".into() };
        text.parse()
            .map(Self::Steps)
            .or_else(|_| humantime::parse_duration(text).map(Self::Time))
            .map_err(|_| expected())
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steps(steps) => steps.fmt(f),
            Self::Epoch => f.pad("epoch"),
            Self::Time(period) => humantime::format_duration(*period).fmt(f),
        }
    }
}

/// A rate, spelled in bits a second: `800kbit`, `20Mbit` or `1.5Gbit`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bandwidth {
    /// The bytes a second.
    pub bytes: NonZeroU64,
}

const BITS: [(&str, f64); 3] = [("Gbit", 1e9), ("Mbit", 1e6), ("kbit", 1e3)];

impl FromStr for Bandwidth {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let text = text.to_lowercase();
        let text = text.strip_suffix("/s").unwrap_or(&text);
        let bits = BITS.iter().find_map(|(unit, size)| {
            Some(text.strip_suffix(&unit.to_lowercase())?.trim().parse::<f64>().ok()? * size)
        });
        let bits = bits.filter(|bits| (1e3..=1e15).contains(bits));
        let bytes = bits.and_then(|bits| NonZeroU64::new((bits / 8.0).round() as u64));
        let expected = || ValueError { expected: "a rate such as 800kbit, 20Mbit or 1Gbit".into() };
        bytes.map(|bytes| Self { bytes }).ok_or_else(expected)
    }
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = self.bytes.get() as f64 * 8.0;
        let (unit, size) = BITS.into_iter().find(|(_, size)| bits >= *size).unwrap_or(BITS[2]);
        write!(f, "{}{unit}", bits / size)
    }
}

/// The best value of one metric of the evaluation: `min:loss` or `max:accuracy`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Best {
    /// The least value of this metric.
    Min(String),
    /// The greatest.
    Max(String),
}

impl Best {
    /// The metric's name.
    pub fn metric(&self) -> &str {
        let (Self::Min(metric) | Self::Max(metric)) = self;
        metric
    }

    /// The metric's value among `metrics`, with the sign that makes a greater one better.
    pub fn score(&self, metrics: &BTreeMap<String, f64>) -> Option<f64> {
        let value = metrics.get(self.metric()).filter(|value| value.is_finite())?;
        Some(if matches!(self, Self::Min(_)) { -value } else { *value })
    }
}

impl FromStr for Best {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.split_once(':').filter(|(_, metric)| !metric.is_empty()) {
            Some(("min", metric)) => Ok(Self::Min(metric.into())),
            Some(("max", metric)) => Ok(Self::Max(metric.into())),
            _ => Err(ValueError { expected: "min:METRIC or max:METRIC, such as min:loss".into() }),
        }
    }
}

impl fmt::Display for Best {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Min(metric) => write!(f, "min:{metric}"),
            Self::Max(metric) => write!(f, "max:{metric}"),
        }
    }
}
