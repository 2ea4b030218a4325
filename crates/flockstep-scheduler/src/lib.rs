//! Flockstep's scheduler actor: membership, leases and commits.
//!
//! The scheduler never sees a tensor, and keeps nothing that it cannot learn again from the
//! workers. It may be killed at any moment, and started again with a greater term.
//!
//! `actor` is a thin shell around a state machine that has no I/O and no clock. That machine is
//! `training`, or `jobs` in a scheduler that serves jobs. Both keep their workers in a `cluster`.
//! To follow one training step, read `training/strategy/sync/mod.rs`.

mod actor;
mod cluster;
mod io;
mod jobs;
mod training;

pub use actor::{SchedulerActor, SchedulerArgs, SchedulerInput};

/// The training state machine without its actor, for a simulator that supplies the clock and the
/// network. It changes from release to release.
pub mod machine {
    pub use crate::io::{Action, Input, Reply, Start, StoreRequest};
    pub use crate::training::Machine;
}
