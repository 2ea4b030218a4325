//! The settings of the modes that train in windows.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::{Compression, Config, Mode, RangeError, TIMES, TIMES_IN_WORDS, ValueError};

/// How the modes other than [`Mode::Sync`] train and merge.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Windows {
    /// The optimizer steps in a window, each on one micro-batch.
    pub steps: u32,
    /// The workers whose reports close a round. By default, all that have a lease.
    pub quorum: Option<u32>,
    /// How long a round stays open after its first report. By default twice as long as that
    /// window took, and at least the heartbeat timeout.
    pub round_timeout: Option<Duration>,
    /// How deltas are combined.
    pub merge: MergePolicy,
    /// The new model is `(1 - a) * base + a * merged`, for this `a`.
    pub root_ema: f64,
    /// The rate of DiLoCo's outer optimizer.
    pub outer_lr: f64,
    /// Its Nesterov momentum.
    pub outer_momentum: f64,
    /// Whether a worker trains its next window while the last is merged.
    pub overlap: bool,
    /// How a worker that has trained ahead takes up a new model.
    pub reconcile: Reconcile,
    /// The most merges that an update may be behind in `async`. By default twice the workers, and
    /// at least 4.
    pub staleness: Option<u64>,
    /// The peers that a worker averages with in `gossip`.
    pub fanout: u32,
}

impl Default for Windows {
    fn default() -> Self {
        Self {
            steps: 20,
            quorum: None,
            round_timeout: None,
            merge: MergePolicy::Mean,
            root_ema: 1.0,
            outer_lr: 0.7,
            outer_momentum: 0.9,
            overlap: false,
            reconcile: Reconcile(1.0),
            staleness: None,
            fanout: 1,
        }
    }
}

/// How the deltas of a merge are combined.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MergePolicy {
    /// The mean, weighted by tokens or samples.
    Mean,
    /// The same, after each delta is cut to this norm, or else to the median one.
    Clipped(Option<f64>),
    /// For each coordinate, the plain mean without this share of the values at each end.
    Trimmed(f64),
    /// A moving average from the base through each model in the order of arrival, at this rate.
    Ema(f64),
    /// The same from the worst validation loss to the best, at rates in inverse proportion to it.
    QualityEma(f64),
    /// The program's own.
    Custom,
}

/// `NAME`, or `NAME:NUMBER`.
fn split(text: &str) -> Option<(&str, Option<f64>)> {
    match text.split_once(':') {
        Some((name, number)) => Some((name, Some(number.parse().ok()?))),
        None => Some((text, None)),
    }
}

fn is_share(value: f64) -> bool {
    value > 0.0 && value <= 1.0
}

impl MergePolicy {
    /// Whether it needs several deltas at once.
    fn compares_deltas(&self) -> bool {
        match self {
            Self::Clipped(None) | Self::Trimmed(_) | Self::QualityEma(_) => true,
            Self::Mean | Self::Clipped(Some(_)) | Self::Ema(_) | Self::Custom => false,
        }
    }

    fn is_valid(&self) -> bool {
        match *self {
            Self::Clipped(Some(norm)) => norm > 0.0 && norm.is_finite(),
            Self::Trimmed(share) => share > 0.0 && share <= 0.5,
            Self::Ema(rate) | Self::QualityEma(rate) => is_share(rate),
            Self::Mean | Self::Clipped(None) | Self::Custom => true,
        }
    }
}

const POLICIES: &str = "mean, clipped[:NORM], trimmed[:SHARE up to 0.5], ema[:RATE up to 1], \
                        quality-ema[:RATE up to 1] or custom";

impl FromStr for MergePolicy {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let policy = match split(text) {
            Some(("mean", None)) => Some(Self::Mean),
            Some(("clipped", norm)) => Some(Self::Clipped(norm)),
            Some(("trimmed", share)) => Some(Self::Trimmed(share.unwrap_or(0.2))),
            Some(("ema", rate)) => Some(Self::Ema(rate.unwrap_or(0.5))),
            Some(("quality-ema", rate)) => Some(Self::QualityEma(rate.unwrap_or(0.5))),
            Some(("custom", None)) => Some(Self::Custom),
            _ => None,
        };
        policy.filter(Self::is_valid).ok_or_else(|| ValueError { expected: POLICIES.into() })
    }
}

impl fmt::Display for MergePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mean => f.write_str("mean"),
            Self::Clipped(None) => f.write_str("clipped"),
            Self::Clipped(Some(norm)) => write!(f, "clipped:{norm}"),
            Self::Trimmed(share) => write!(f, "trimmed:{share}"),
            Self::Ema(rate) => write!(f, "ema:{rate}"),
            Self::QualityEma(rate) => write!(f, "quality-ema:{rate}"),
            Self::Custom => f.write_str("custom"),
        }
    }
}

/// The weight of a new canonical model against a worker's own: `replace` for 1, or `blend:WEIGHT`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reconcile(pub f64);

impl FromStr for Reconcile {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match split(text) {
            Some(("replace", None)) => Ok(Self(1.0)),
            Some(("blend", Some(weight))) if is_share(weight) => Ok(Self(weight)),
            _ => Err(ValueError {
                expected: "replace, or blend:WEIGHT with a weight up to 1".into(),
            }),
        }
    }
}

impl fmt::Display for Reconcile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 1.0 { f.write_str("replace") } else { write!(f, "blend:{}", self.0) }
    }
}

/// Checks each setting's range, and that the run's mode would not ignore it.
pub(super) fn validate(config: &Config) -> Result<(), RangeError> {
    use Mode::{Async, Diloco, Gossip, Local};

    let (given, usual, mode) = (&config.windows, Windows::default(), config.mode);
    macro_rules! check {
        ($key:literal, $field:ident, $modes:pat, $valid:expr, $expected:expr) => {
            check!($key, $field as given.$field, $modes, $valid, $expected)
        };
        ($key:literal, $field:ident as $shown:expr, $modes:pat, $valid:expr, $expected:expr) => {
            let refuse = |expected| RangeError { key: $key, value: $shown.to_string(), expected };
            if !$valid {
                return Err(refuse($expected.into()));
            }
            if given.$field != usual.$field && !matches!(mode, $modes) {
                return Err(refuse(format!("left out under --mode {mode}")));
            }
        };
    }
    let some = "at least 1";
    let share = "above 0 and at most 1";
    check!("window", steps, Local | Diloco | Async | Gossip, given.steps > 0, some);
    let quorum = given.quorum.unwrap_or(1);
    check!("quorum", quorum as quorum, Local | Diloco, quorum > 0, some);
    let time = given.round_timeout.unwrap_or(Duration::from_secs(1));
    let (timely, time, times) =
        (TIMES.contains(&time), humantime::format_duration(time), TIMES_IN_WORDS);
    check!("round-timeout", round_timeout as time, Local | Diloco | Gossip, timely, times);
    check!("merge", merge, Local | Diloco | Async, given.merge.is_valid(), POLICIES);
    check!("root-ema", root_ema, Local | Diloco | Async, is_share(given.root_ema), share);
    let rate = given.outer_lr > 0.0 && given.outer_lr.is_finite();
    check!("outer-lr", outer_lr, Diloco, rate, "above 0");
    let momentum = (0.0..1.0).contains(&given.outer_momentum);
    check!("outer-momentum", outer_momentum, Diloco, momentum, "from 0 to below 1");
    check!("overlap", overlap, Local | Diloco | Async, true, "");
    check!("reconcile", reconcile, Local | Diloco | Async, is_share(given.reconcile.0), share);
    let (limit, most) = (given.staleness.unwrap_or(0), u64::from(u32::MAX));
    check!("staleness", staleness as limit, Async, limit <= most, format!("at most {most}"));
    check!("fanout", fanout, Gossip, (1..=255).contains(&given.fanout), "from 1 to 255");

    if mode != Mode::Sync && config.accumulate != 1 {
        let (value, expected) =
            (config.accumulate.to_string(), format!("left out under --mode {mode}"));
        return Err(RangeError { key: "accumulate", value, expected });
    }
    if mode == Async && given.merge.compares_deltas() {
        let expected = "mean, clipped:NORM, ema or custom, as async merges one update at a time";
        return Err(RangeError {
            key: "merge",
            value: given.merge.to_string(),
            expected: expected.into(),
        });
    }
    if mode == Gossip && config.compression != Compression::None {
        let (value, expected) =
            (config.compression.to_string(), "none, as gossip sends whole models");
        return Err(RangeError { key: "compression", value, expected: expected.into() });
    }
    Ok(())
}
