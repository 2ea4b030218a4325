//! Changes to a live run's settings.
//!
//! A patch belongs to a step and not to a moment. The settings of step `n` are a pure function of
//! the recorded [`Patches`], so a joiner, a resume from an older checkpoint and a new scheduler all
//! compute it alike. No patch is part of a replica's state.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::{Interval, Length};
use crate::workload::Outline;
use crate::{Config, Revision};

/// The key of the base learning rate.
pub const RATE: &str = "lr";
/// The key of the limit on the gradient's norm.
pub const CLIP_NORM: &str = "clip-norm";
/// The key that switches to another workload.
pub const WORKLOAD: &str = "workload";
/// The keys that only the scheduler acts on.
pub const INTERVALS: [&str; 3] = ["checkpoint-every", "eval-every", "check-every"];

/// Values by key, as the user spelled them.
pub type Settings = BTreeMap<String, String>;

/// The value that `text` spells: typed as TOML would type it, or else a string.
pub fn typed(text: &str) -> toml::Value {
    text.parse().unwrap_or_else(|_| text.into())
}

/// New values for some settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Patch {
    /// The last step with the old values.
    pub step: u64,
    /// The new values.
    pub settings: Settings,
    /// The new workload, if [`WORKLOAD`] is among them. The next step then trains on nothing: its
    /// commit replaces the workload, so that each step's state belongs to exactly one.
    pub switch: Option<Switch>,
}

impl Patch {
    /// A patch that holds after `step`.
    pub fn new(step: u64, settings: Settings, switch: Option<Switch>) -> Self {
        Self { step, settings, switch }
    }
}

/// A workload that a run switches to, as the worker that checked the patch built it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Switch {
    /// Every other worker must build the same.
    pub revision: Revision,
    /// What the scheduler needs of it.
    pub outline: Outline,
    /// The run's length at that time, to whose end the workload's schedules are stretched.
    pub length: Length,
}

impl Switch {
    /// A switch with these fields.
    pub fn new(revision: Revision, outline: Outline, length: Length) -> Self {
        Self { revision, outline, length }
    }
}

/// A run's patches, by step and then in the order of their recording.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Patches(Arc<[Patch]>);

/// The patches that hold for one step.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct InForce {
    /// The patch that chose the workload, unless it is the run's first.
    pub origin: Option<Patch>,
    /// The latest values of that patch and those after it. Intervals outlast a switch.
    pub settings: Settings,
}

impl Patches {
    /// These patches and one more.
    #[must_use]
    pub fn with(&self, patch: Patch) -> Self {
        let mut all = self.0.to_vec();
        all.insert(all.partition_point(|earlier| earlier.step <= patch.step), patch);
        Self(all.into())
    }

    /// The workload of `step`, unless it is the run's first.
    pub fn switch_for(&self, step: u64) -> Option<&Switch> {
        self.0[..self.count_before(step)].iter().rev().find_map(|patch| patch.switch.as_ref())
    }

    /// Each patch, in order.
    pub fn iter(&self) -> std::slice::Iter<'_, Patch> {
        self.0.iter()
    }

    /// How many of them hold for `step`.
    pub fn count_before(&self, step: u64) -> usize {
        self.0.partition_point(|patch| patch.step < step)
    }

    /// Whether the step after `step` replaces the workload.
    pub fn switches_after(&self, step: u64) -> bool {
        let mut here = self.0[self.count_before(step)..].iter().take_while(|p| p.step == step);
        here.any(|patch| patch.settings.contains_key(WORKLOAD))
    }

    /// What holds for `step`, and for the state that it leads to.
    pub fn in_force(&self, step: u64) -> InForce {
        let mut all = InForce::default();
        for patch in &self.0[..self.count_before(step)] {
            if patch.settings.contains_key(WORKLOAD) {
                all.settings.retain(|key, _| INTERVALS.contains(&key.as_str()));
                all.origin = Some(patch.clone());
            }
            all.settings.extend(patch.settings.clone());
        }
        all
    }
}

impl InForce {
    /// The step whose commit brought the workload in, or 0 for the run's first.
    pub fn start(&self) -> u64 {
        self.origin.as_ref().map_or(0, |patch| patch.step + 1)
    }
}

/// `config` with the [`INTERVALS`] among `settings`, or what is wrong with one.
pub fn with_intervals(config: &Config, settings: &Settings) -> Result<Config, String> {
    let mut config = config.clone();
    let read = |key: &str, never: Option<&str>| match settings.get(key) {
        None => Ok(None),
        Some(text) if Some(text.as_str()) == never => Ok(Some(None)),
        Some(text) => match text.parse::<Interval>() {
            Ok(interval) => Ok(Some(Some(interval))),
            Err(expected) => Err(format!("{key}={text}: {expected}")),
        },
    };
    let [checkpoint, eval, check] = INTERVALS;
    config.checkpoint_every = read(checkpoint, None)?.flatten().unwrap_or(config.checkpoint_every);
    config.eval_every = read(eval, Some("end"))?.unwrap_or(config.eval_every);
    config.check_every = read(check, Some("auto"))?.unwrap_or(config.check_every);
    config.validate().map_err(|error| error.to_string())?;
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Settings {
        pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
    }

    fn patches(all: &[(u64, &[(&str, &str)])]) -> Patches {
        let add = |all: Patches, &(step, pairs)| all.with(Patch::new(step, settings(pairs), None));
        all.iter().fold(Patches::default(), add)
    }

    #[test]
    fn a_patch_holds_after_its_step_and_the_latest_wins() {
        let all = patches(&[(9, &[("lr", "3")]), (4, &[("lr", "1")]), (4, &[("lr", "2")])]);
        let rate = |step| all.in_force(step).settings.get(RATE).cloned();
        assert_eq!(
            [4, 5, 9, 10].map(rate),
            [None, Some("2".into()), Some("2".into()), Some("3".into())]
        );
    }

    #[test]
    fn a_switch_keeps_only_the_intervals() {
        let all = patches(&[(2, &[("lr", "1"), ("eval-every", "5")]), (6, &[("workload", "b")])]);
        assert_eq!([5, 6, 7].map(|step| all.switches_after(step)), [false, true, false]);
        assert_eq!((all.in_force(6).start(), all.in_force(7).start()), (0, 7));
        assert_eq!(all.in_force(7).settings, settings(&[("eval-every", "5"), ("workload", "b")]));
    }

    #[test]
    fn intervals_are_checked_as_flags_are() {
        let with = |key, text| with_intervals(&Config::default(), &settings(&[(key, text)]));
        assert_eq!(with("eval-every", "7").unwrap().eval_every, Some(Interval::Steps(7)));
        assert_eq!(with("eval-every", "end").unwrap().eval_every, None);
        assert!(with("checkpoint-every", "end").unwrap_err().contains("checkpoint-every=end"));
        assert!(with("check-every", "0").unwrap_err().contains("at least 1"));
    }
}
