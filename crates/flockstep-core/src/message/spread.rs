//! The second half of a step under `--shard optimizer`, in which the new weights reach everyone.
//!
//! The commit of a step leaves its head [open](crate::Head::is_open). One holder of each unit then
//! publishes its weights in a sum, and those are reduced as gradients are. Some units may change
//! hands beside that. A second commit closes the head once every follower has its part.

use serde::{Deserialize, Serialize};

use super::comm::{Peer, Reduction};
use crate::workload::UnitSet;

/// One worker's part in an attempt at that. It replaces any earlier attempt.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    /// There is none if every follower holds every unit.
    pub reduction: Option<Reduction>,
    /// The units whose weights it contributes.
    pub published: UnitSet,
    /// Those that it gives or takes.
    pub handovers: Vec<Handover>,
}

/// A holder sends a copy of the state of some units to a worker that is to hold them too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    /// No other of its attempt has the same.
    pub number: u32,
    /// The holder.
    pub from: Peer,
    /// The worker that holds them once the head is closed.
    pub to: Peer,
    /// The units.
    pub units: UnitSet,
}
