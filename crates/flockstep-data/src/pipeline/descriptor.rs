//! What a pipeline says of itself.

use flockstep_core::workload::Dataset;
use serde::Serialize;

/// Where a pipeline's samples come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Files, cut into microshards.
    Sharded,
    /// A function that can read any sample at any time.
    Indexed,
    /// A recipe that makes each sample from its index.
    Generated,
    /// The user's own shards.
    MicroEpoch,
}

/// A pipeline's kind, its upstream, and what the runtime must know to order its samples.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Descriptor {
    /// Its kind.
    pub kind: Kind,
    /// The location of its files, if it has a registration.
    pub upstream: Option<String>,
    /// Its length, identity and shards, as a workload's spec takes them.
    pub dataset: Dataset,
}
