//! Flockstep's device actor: one for each GPU or CPU slot.
//!
//! It registers with the scheduler, computes its leases, hands the sums to the communication
//! actor, and applies commits. The workload runs on a thread of its own, so heartbeats and
//! reductions never wait on compute.
//!
//! `actor` is a thin shell around `machine`, which decides everything and has no I/O and no clock.
//! The machine gives one instruction at a time to the `executor`, which owns the workload. To follow
//! one training step, read `strategy/sync/mod.rs`.

mod actor;
mod executor;
pub mod machine;
mod strategy;
mod thread;

pub use actor::{DeviceActor, DeviceArgs, DeviceInput, Ports};
pub use executor::{Inspected, Replay, time_a_micro_batch};
pub use thread::STACK_BYTES;
