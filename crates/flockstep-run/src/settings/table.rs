//! The one list of settings. Flags, variables, file keys, `--help` and `config.toml` come from it.

use std::num::IntErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use flockstep_core::Config;
use flockstep_core::config::{
    Bandwidth, Best, Compression, Deterministic, Exchange, Interval, Length, MergePolicy, Mode,
    NonFinite, Placement, Precision, Python, Reconcile, Shard, Transport, ValueError,
};
use toml::Value;

/// One setting: its names, its help, and its way into and out of a [`Config`].
#[derive(Debug)]
pub struct Setting {
    /// The TOML key, and the flag without its dashes.
    pub key: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    /// The field that it sets. A layer may set each field once.
    pub field: &'static str,
    /// Reads a value as the user spells it, or says what was expected.
    pub read: fn(&mut Config, &str) -> Result<(), String>,
    /// The value for a file, if the setting has one.
    pub write: fn(&Config) -> Option<Value>,
}

impl Setting {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        GROUPS.iter().flat_map(|(_, settings)| *settings)
    }

    pub fn variable(&self) -> String {
        variable_of(self.key)
    }

    /// Its value in `config`, as a flag spells it.
    pub fn spell(&self, config: &Config) -> Option<String> {
        (self.write)(config)
            .map(|value| value.as_str().map_or_else(|| value.to_string(), Into::into))
    }

    /// Whether one worker may have another value than the run.
    pub fn is_per_worker(&self) -> bool {
        matches!(
            self.key,
            "run-dir" | "init" | "bandwidth-limit" | "device" | "join-timeout" | "drain-timeout"
        ) || matches!(self.key, "python" | "python-exe" | "loader-workers")
    }

    /// Whether only a PyTorch workload has it.
    pub fn is_python(&self) -> bool {
        self.field.starts_with("python.")
    }
}

/// The variable that stands for the flag `name`.
pub fn variable_of(name: &str) -> String {
    format!("FLOCKSTEP_{}", name.to_uppercase().replace('-', "_"))
}

/// A setting whose field's type knows its [`Spelling`], or one with its own two functions.
macro_rules! setting {
    ($key:literal $value_name:literal, $($field:ident).+, $help:literal) => {
        setting!($key $value_name, $($field).+, $help, Spelling::read, Spelling::write)
    };
    ($key:literal $value_name:literal, $($field:ident).+, $help:literal, $read:expr, $write:expr) => {
        Setting {
            key: $key,
            value_name: $value_name,
            help: $help,
            field: stringify!($($field).+),
            read: |config, text| $read(text).map(|value| config.$($field).+ = value),
            write: |config| $write(&config.$($field).+),
        }
    };
}

/// A field of [`Python`]. None is written while all are as by default, as for any other workload.
macro_rules! python_setting {
    ($key:literal $value_name:literal, $field:ident, $help:literal) => {
        Setting {
            key: $key,
            value_name: $value_name,
            help: $help,
            field: concat!("python.", stringify!($field)),
            read: |config, text| Spelling::read(text).map(|value| config.python.$field = value),
            write: |config| {
                config.python.$field.write().filter(|_| config.python != Python::default())
            },
        }
    };
}

/// The settings, under the headings of `--help`.
pub const GROUPS: &[(&str, &[Setting])] = &[
    ("PyTorch", PYTORCH),
    ("Run", RUN),
    ("Training", TRAINING),
    ("Modes other than sync", WINDOWS),
    ("Checkpoints and checks", CHECKS),
    ("Failures", FAILURES),
    ("Communication", COMMUNICATION),
];

pub(super) const PYTORCH: &[Setting] = &[
    python_setting!("python" "FILE:FUNCTION", target, "The function that returns the workload, in a file or a module"),
    python_setting!("python-exe" "PATH", exe, "The interpreter [default: the active virtual environment's, or python3]"),
    python_setting!("deterministic" "MODE", deterministic, "What a nondeterministic kernel does: strict, warn or off [default: warn]"),
    python_setting!("compile" "BOOL", compile, "Whether the loss and the model go through torch.compile [default: false]"),
    python_setting!("loader-workers" "N", loader_workers, "The processes that load batches for each worker [default: 0]"),
];

const RUN: &[Setting] = &[
    setting!("run-dir" "DIR", run_dir, "Where the run keeps its settings, events, checkpoints and result"),
    setting!("workload" "NAME", workload, "Which of this program's workloads to train, if not its first"),
    setting!("init" "FILE", init, "A safetensors file with the model's first weights, or a Hugging Face folder"),
    Setting {
        key: "workers",
        value_name: "N",
        help: "The workers that `run` starts, or auto for as many as are of use; 1 means one for each device named",
        field: "workers",
        read: |config, text| {
            let workers = read_optional(text, "auto")?;
            (config.workers, config.grows) = (workers.unwrap_or(1), workers.is_none());
            Ok(())
        },
        write: |config| write_optional(&(!config.grows).then_some(config.workers), "auto"),
    },
    setting!("device" "DEVICE", device, "What workers compute on: cpu, wgpu[:N], cuda[:N], a list such as cpu,cuda:0, or auto for every GPU [default: every GPU of one kind, or else cpu]",
        Placement::read, |devices: &Placement| devices.write().filter(|_| *devices != Placement::Unset)),
    setting!("steps" "N", length, "Finish after this many steps",
        |text| u64::read(text).map(Length::Steps),
        |length: &Length| if let Length::Steps(steps) = length { steps.write() } else { None }),
    setting!("epochs" "N", length, "Finish after this many passes over the training data",
        |text| u64::read(text).map(Length::Epochs),
        |length: &Length| if let Length::Epochs(epochs) = length { epochs.write() } else { None }),
    setting!("allow-change" "KEY", allow_change, "Resume although this setting differs from the run's, and record a new revision"),
    setting!("drop-patches-from" "STEP", drop_patches_from, "Resume without the recorded patches of this step and later ones",
        |text| u64::read(text).map(Some), |step: &Option<u64>| step.as_ref()?.write()),
];

const TRAINING: &[Setting] = &[
    setting!("precision" "TYPE", precision, "What the forward pass computes in: f32, bf16 with weights kept in f32, or for PyTorch bf16-weights"),
    setting!("micro-batches" "N", micro_batches, "The micro-batches in a step, however many workers there are"),
    setting!("micro-batch-size" "N", micro_batch_size, "The samples in a micro-batch"),
    setting!("accumulate" "N", accumulate, "How many of a step's micro-batches one worker adds in place, which saves memory"),
    setting!("shard" "WHAT", shard, "What the workers share out to save memory: none or optimizer"),
    setting!("shard-copies" "N", shard_copies, "The workers that hold each part of what is shared out"),
    setting!("seed" "N", seed, "Seeds the model, the order of samples and every micro-batch"),
    setting!("threads" "N", threads, "The compute threads of each worker"),
    setting!("mode" "MODE", mode, "How replicas are kept together: sync, local, diloco, async or gossip"),
    setting!("on-non-finite" "ACTION", on_non_finite, "What a NaN or an infinity in a step does: stop or skip"),
    setting!("edition" "N", edition, "The rules by which data is cut and identified; a run keeps those that it began with"),
    setting!("schedule-length" "LENGTH", schedule_length, "What schedules are stretched over, such as 2000steps or 3epochs, if not the length first launched"),
];

const WINDOWS: &[Setting] = &[
    setting!("window" "N", windows.steps, "The steps that a worker trains by itself, each on one micro-batch"),
    setting!("quorum" "N", windows.quorum, "The workers whose reports close a round, or all",
        |text| read_optional(text, "all"), |quorum| write_optional(quorum, "all")),
    setting!("round-timeout" "TIME", windows.round_timeout, "How long a round waits after its first report, or auto",
        |text| read_optional(text, "auto"), |time| write_optional(time, "auto")),
    setting!("merge" "POLICY", windows.merge, "mean, clipped[:NORM], trimmed[:SHARE], ema[:RATE], quality-ema[:RATE] or custom"),
    setting!("root-ema" "SHARE", windows.root_ema, "The share of the merged model in the new one"),
    setting!("outer-lr" "RATE", windows.outer_lr, "The rate of diloco's outer optimizer"),
    setting!("outer-momentum" "SHARE", windows.outer_momentum, "The Nesterov momentum of diloco's outer optimizer"),
    setting!("overlap" "BOOL", windows.overlap, "Whether a worker trains its next window while the last is merged"),
    setting!("reconcile" "HOW", windows.reconcile, "How a worker takes up a new model: replace, or blend:WEIGHT"),
    setting!("staleness" "N", windows.staleness, "The most merges that an update may be behind in async, or auto",
        |text| read_optional(text, "auto"), |limit| write_optional(limit, "auto")),
    setting!("fanout" "N", windows.fanout, "The peers that a worker averages with in gossip"),
];

const CHECKS: &[Setting] = &[
    setting!("checkpoint-every" "N|TIME", checkpoint_every, "Steps or time between checkpoints, or epoch"),
    setting!("keep-checkpoints" "N", keep_checkpoints, "How many of the newest checkpoints are kept"),
    setting!("keep-best" "min|max:METRIC", keep_best, "Save each evaluation, and make the best the final model, such as by min:loss",
        |text| Best::read(text).map(Some), |best: &Option<Best>| best.as_ref()?.write()),
    setting!("patience" "N", patience, "Finish once so many evaluations in a row have not improved the metric of --keep-best",
        |text| u32::read(text).map(Some), |count: &Option<u32>| count.as_ref()?.write()),
    setting!("min-delta" "AMOUNT", min_delta, "What that metric must improve by to count",
        f64::read, |delta: &f64| delta.write().filter(|_| *delta != 0.0)),
    setting!("store" "DIR|URL", store, "A folder or s3://BUCKET/PREFIX for the checkpoints, in place of the run directory's"),
    setting!("checkpoint-timeout" "TIME", checkpoint_timeout, "How long a save may take before it is given up"),
    setting!("eval-every" "N|TIME", eval_every, "Steps or time between evaluations, or epoch, or end for the last step only",
        |text| read_optional(text, "end"), |every| write_optional(every, "end")),
    setting!("check-every" "N|TIME", check_every, "Steps or time between comparisons of the replicas, or auto",
        |text| read_optional(text, "auto"), |every| write_optional(every, "auto")),
    setting!("audits" "BOOL", audits, "Have workers repeat each other's micro-batches, to catch a device that computes wrong numbers"),
    setting!("audit-every" "N|TIME", audit_every, "Steps or time between audits, or auto",
        |text| read_optional(text, "auto"), |every| write_optional(every, "auto")),
];

const FAILURES: &[Setting] = &[
    setting!("min-workers" "N", min_workers, "Wait while there are fewer workers"),
    setting!("max-restarts" "N", max_restarts, "How often a process is replaced with no new step committed between"),
    setting!("heartbeat-timeout" "TIME", heartbeat_timeout, "How long a worker, a scheduler or a link may be silent"),
    setting!("compute-timeout" "TIME", compute_timeout, "How long a micro-batch, or other work of the workload, may take"),
    setting!("drain-timeout" "TIME", drain_timeout, "How long a signalled process may take to finish its step and save"),
    setting!("join-timeout" "TIME", join_timeout, "How long a worker tries to reach the scheduler"),
];

const COMMUNICATION: &[Setting] = &[
    setting!("exchange" "FORM", exchange, "How gradients get from device to device: auto, host, nccl or gloo"),
    setting!("exchange-without-tls" "BOOL", exchange_without_tls, "Whether a run with TLS lets NCCL or Gloo carry gradients between hosts, unencrypted"),
    setting!("transport" "KIND", transport, "How tensors travel: auto, shm or tcp"),
    setting!("compression" "CODEC", compression, "How gradients and deltas are encoded: none, bf16, f16 or int8"),
    setting!("bandwidth-limit" "RATE", bandwidth_limit, "The most that a worker sends to its peers, such as 20Mbit, or none",
        |text| read_optional(text, "none"), |rate| write_optional(rate, "none")),
];

/// How users write the values of one type. Reading what was written gives the same value.
trait Spelling: Sized {
    fn read(text: &str) -> Result<Self, String>;
    fn write(&self) -> Option<Value>;
}

macro_rules! spell_numbers {
    ($($number:ty),+) => {$(
        impl Spelling for $number {
            fn read(text: &str) -> Result<Self, String> {
                text.trim().replace('_', "").parse::<Self>().map_err(|error| match error.kind() {
                    IntErrorKind::PosOverflow => format!("expected at most {}", Self::MAX),
                    _ => "expected a whole number that is not negative".into(),
                })
            }

            fn write(&self) -> Option<Value> {
                Value::try_from(self).ok()
            }
        }
    )+};
}

macro_rules! spell_words {
    ($($word:ty),+) => {$(
        impl Spelling for $word {
            fn read(text: &str) -> Result<Self, String> {
                text.trim().parse().map_err(|error: ValueError| error.to_string())
            }

            fn write(&self) -> Option<Value> {
                let text = self.to_string();
                Some(text.parse().map_or(Value::String(text), Value::Integer))
            }
        }
    )+};
}

spell_numbers!(u32, u64);
spell_words!(
    Bandwidth,
    Best,
    MergePolicy,
    Reconcile,
    Compression,
    Deterministic,
    Exchange,
    Interval,
    Mode,
    NonFinite,
    Placement,
    Precision,
    Shard,
    Transport
);

impl Spelling for f64 {
    fn read(text: &str) -> Result<Self, String> {
        text.trim().parse().map_err(|_| "expected a number".into())
    }

    fn write(&self) -> Option<Value> {
        Some((*self).into())
    }
}

impl Spelling for bool {
    fn read(text: &str) -> Result<Self, String> {
        text.trim().parse().map_err(|_| "expected true or false".into())
    }

    fn write(&self) -> Option<Value> {
        Some((*self).into())
    }
}

impl Spelling for Duration {
    fn read(text: &str) -> Result<Self, String> {
        humantime::parse_duration(text)
            .map_err(|_| "expected a time with its unit, such as 500ms, 10s or 5m".into())
    }

    fn write(&self) -> Option<Value> {
        Some(humantime::format_duration(*self).to_string().into())
    }
}

impl Spelling for PathBuf {
    fn read(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("expected a path".into()) } else { Ok(text.into()) }
    }

    fn write(&self) -> Option<Value> {
        Some(self.to_string_lossy().as_ref().into())
    }
}

impl Spelling for Option<PathBuf> {
    fn read(text: &str) -> Result<Self, String> {
        PathBuf::read(text).map(Some)
    }

    fn write(&self) -> Option<Value> {
        self.as_ref()?.write()
    }
}

impl Spelling for Option<String> {
    fn read(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("expected a value".into()) } else { Ok(Some(text.into())) }
    }

    fn write(&self) -> Option<Value> {
        self.as_deref().map(Value::from)
    }
}

impl Spelling for Vec<String> {
    fn read(text: &str) -> Result<Self, String> {
        Ok(text.split(',').map(str::trim).filter(|key| !key.is_empty()).map(Into::into).collect())
    }

    fn write(&self) -> Option<Value> {
        (!self.is_empty()).then(|| self.clone().into())
    }
}

impl Spelling for Option<Length> {
    fn read(text: &str) -> Result<Self, String> {
        let count = |unit| u64::read(text.trim().strip_suffix(unit)?).ok().filter(|&n| n > 0);
        let length = count("steps").map(Length::Steps).or(count("epochs").map(Length::Epochs));
        length.map(Some).ok_or_else(|| "expected a length such as 2000steps or 3epochs".into())
    }

    fn write(&self) -> Option<Value> {
        self.map(|length| length.to_string().into())
    }
}

fn read_optional<T: Spelling>(text: &str, none: &str) -> Result<Option<T>, String> {
    if text.trim() == none {
        return Ok(None);
    }
    T::read(text).map(Some).map_err(|expected| format!("{expected}, or {none}"))
}

fn write_optional<T: Spelling>(value: &Option<T>, none: &str) -> Option<Value> {
    value.as_ref().map_or(Some(none.into()), T::write)
}
