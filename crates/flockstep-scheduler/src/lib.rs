//! Flockstep's scheduler actor: membership, leases and commits.
//!
//! The scheduler never sees a tensor, and keeps nothing that it cannot learn again from the
//! workers. It may be killed at any moment, and started again with a greater term.
//!
//! `actor` is a thin shell around `machine`, which decides everything and has no I/O and no clock.
//! `entry` judges a registration, `plan` shares micro-batches out, `vote` compares digests and `gate`
//! judges a window's report; all are pure functions. `jobs` takes the place of `machine` in a
//! scheduler that serves jobs.

mod actor;
mod entry;
mod gate;
mod jobs;
mod machine;
mod plan;
mod vote;

pub use actor::{SchedulerActor, SchedulerArgs, SchedulerInput};

/// The parts that the simulator drives. They are not part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::machine::{Action, Input, Machine, Reply, Start, StoreRequest};
}
