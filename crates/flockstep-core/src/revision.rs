//! Everything that a run's result depends on, by name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Config;
use crate::config::Mode;

/// The settings, model and data that decide a run's result. Joins and resumes must match it.
///
/// The keys are the names that `--allow-change` takes: flags such as `seed`; `workload`, `model`,
/// `train-data` and `clip-norm`; and the workload's own settings as `set.KEY`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Revision(BTreeMap<String, String>);

/// One key on which two revisions disagree.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The key.
    pub key: String,
    /// The run's value.
    pub recorded: Option<String>,
    /// The newcomer's value.
    pub given: Option<String>,
}

impl Revision {
    /// The key of the workload's source files: each one's name, a space and its hash, with commas
    /// between. It may differ between launches, and not between the workers of one.
    pub const CODE: &str = "code";

    /// The part of a revision that is known without building the workload.
    pub fn of_config(config: &Config) -> Self {
        let mut revision = Self::default();
        revision.record("seed", config.seed);
        revision.record("micro-batches", config.micro_batches);
        revision.record("micro-batch-size", config.micro_batch_size);
        revision.record("threads", config.threads);
        revision.record("mode", config.mode);
        revision.record("compression", config.compression);
        if config.edition != 1 {
            revision.record("edition", config.edition);
        }
        if config.accumulate != 1 {
            revision.record("accumulate", config.accumulate);
        }
        if config.mode != Mode::Sync {
            revision.record("window", config.windows.steps);
            revision.record("merge", config.windows.merge);
            revision.record("root-ema", config.windows.root_ema);
        }
        if config.mode == Mode::Diloco {
            revision.record("outer-lr", config.windows.outer_lr);
            revision.record("outer-momentum", config.windows.outer_momentum);
        }
        revision
    }

    pub(crate) fn record(&mut self, key: impl Into<String>, value: impl ToString) {
        self.0.insert(key.into(), value.to_string());
    }

    /// The [edition](Config::edition) of its run.
    pub fn edition(&self) -> u32 {
        self.0.get("edition").and_then(|edition| edition.parse().ok()).unwrap_or(1)
    }

    /// The names of the source files that differ in `other`, if both list theirs and any does.
    pub fn edited(&self, other: &Self) -> Option<String> {
        let [old, new] = [self.0.get(Self::CODE)?, other.0.get(Self::CODE)?]
            .map(|code| BTreeSet::from_iter(code.split(", ")));
        let changed = old.symmetric_difference(&new).filter_map(|file| file.rsplit_once(' '));
        let names = Vec::from_iter(BTreeSet::from_iter(changed.map(|(name, _)| name)));
        (!names.is_empty()).then(|| names.join(", "))
    }

    /// Its keys, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Whether it has the key `name`. A workload's setting needs no `set.` prefix.
    pub fn has(&self, name: &str) -> bool {
        self.keys().any(|key| is_named(key, name))
    }

    /// The keys on which `given` disagrees with this recorded revision, other than the `allowed`
    /// ones. A workload's setting may be allowed with or without its `set.` prefix.
    pub fn differences(&self, given: &Self, allowed: &[String]) -> Vec<Difference> {
        let keys: BTreeSet<_> = self.0.keys().chain(given.0.keys()).collect();
        keys.into_iter()
            .filter(|&key| !allowed.iter().any(|name| is_named(key, name)))
            .map(|key| Difference {
                key: key.clone(),
                recorded: self.0.get(key).cloned(),
                given: given.0.get(key).cloned(),
            })
            .filter(|difference| difference.recorded != difference.given)
            .collect()
    }
}

fn is_named(key: &str, name: &str) -> bool {
    key == name || key.strip_prefix("set.") == Some(name)
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [recorded, given] =
            [&self.recorded, &self.given].map(|v| v.as_deref().unwrap_or("unset"));
        write!(f, "{} is {given}, but the run has {recorded}", self.key)
    }
}
