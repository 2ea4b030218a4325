//! What a store holds, as its tools name and describe it.

use std::fmt;
use std::str::FromStr;

use flockstep_core::Digest;
use flockstep_core::message::checkpoint::Descriptor;
use serde::{Deserialize, Serialize};

/// How much of a state an artifact holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    /// All of it. This is a checkpoint, from which a run resumes.
    Full,
    /// The weights.
    Serve,
    /// The tensors that differ from those of a checkpoint.
    Delta {
        /// That checkpoint's step.
        base: u64,
    },
    /// All of a state that its run has gone back from. No run resumes from it.
    Abandoned {
        /// From 1. A run may go back from one step several times.
        number: u32,
    },
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Full => "full",
            Self::Serve => "serve",
            Self::Delta { .. } => "delta",
            Self::Abandoned { .. } => "abandoned",
        })
    }
}

/// Names an artifact in its store: `step-500`, `serve-500`, `delta-500-from-400` or `abandoned-500-1`.
///
/// It prints its steps with ten digits. A bare step reads as that step's checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ArtifactId {
    /// The step whose state it holds.
    pub step: u64,
    /// How much of that state.
    pub kind: Kind,
}

impl ArtifactId {
    /// The checkpoint of `step`.
    pub fn full(step: u64) -> Self {
        Self { step, kind: Kind::Full }
    }

    /// The checkpoint that this one needs, if it is a delta.
    pub fn base(self) -> Option<Self> {
        let Kind::Delta { base } = self.kind else { return None };
        Some(Self::full(base))
    }
}

impl fmt::Display for ArtifactId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = self.step;
        f.pad(&match self.kind {
            Kind::Full => format!("step-{step:010}"),
            Kind::Serve => format!("serve-{step:010}"),
            Kind::Delta { base } => format!("delta-{step:010}-from-{base:010}"),
            Kind::Abandoned { number } => format!("abandoned-{step:010}-{number}"),
        })
    }
}

impl FromStr for ArtifactId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str =
            "expected a step, or an id such as step-500, serve-500 or delta-500-from-400";
        let number = |text: &str| text.parse().map_err(|_| EXPECTED);
        let (step, kind) = match text.split('-').collect::<Vec<_>>()[..] {
            [step] | ["step", step] => (step, Kind::Full),
            ["serve", step] => (step, Kind::Serve),
            ["delta", step, "from", base] => (step, Kind::Delta { base: number(base)? }),
            ["abandoned", step, number] => {
                (step, Kind::Abandoned { number: number.parse().map_err(|_| EXPECTED)? })
            }
            _ => return Err(EXPECTED),
        };
        Ok(Self { step: number(step)?, kind })
    }
}

/// One artifact, as [`Store::list`](crate::Store::list) finds it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Artifact {
    /// Its step and kind.
    pub id: ArtifactId,
    /// The path or URL of its manifest.
    pub path: String,
    /// What it is of, unless its manifest is damaged. The head's `chain` is its head id.
    pub descriptor: Option<Descriptor>,
    /// The head id of a delta's base.
    pub base_head: Option<Digest>,
    /// Whether it is kept however old it gets.
    pub pinned: bool,
    /// The size of the chunks that its manifest names. Other artifacts may share them.
    pub bytes: u64,
    /// What was found wrong with it.
    pub damage: Vec<String>,
}

/// What [`Store::gc`](crate::Store::gc) deleted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Collected {
    /// The artifacts that were no longer kept.
    pub artifacts: u64,
    /// The chunks that no artifact names, and the files that killed writers left.
    pub files: u64,
    /// The size of those.
    pub bytes: u64,
    /// Whether a save was under way, whose end collects the rest.
    pub deferred: bool,
}
