//! Flockstep's device actor: one for each GPU or CPU slot.
//!
//! It registers with the scheduler, computes its leases, hands the sums to the communication
//! actor, and applies commits. The workload runs on a thread of its own, so heartbeats and
//! reductions never wait on compute.
//!
//! `actor` is a thin shell around `machine`, which decides everything and has no I/O and no clock.
//! The machine gives one job at a time to the `executor`, which owns the workload.

mod actor;
mod executor;
mod machine;
mod thread;

pub use actor::{DeviceActor, DeviceArgs, DeviceInput, Ports};

/// What the simulator and the `flockstep` crate need. It is not part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::executor::{Done, Executor, Gathered, Job, Merger, time_a_micro_batch};
    pub use crate::machine::{Action, Identity, Input, Machine, StoreReply, StoreRequest};
    pub use crate::thread::STACK_BYTES;
}
