//! The typed messages between the four actors.
//!
//! ```text
//!              SchedulerMsg (reports)                 CommMsg
//!  scheduler <------------------------- device ---------------------> communication <-> peers
//!            ------------------------->        ---------------------> checkpoint
//!               DeviceMsg (commands)               CheckpointMsg
//! ```
//!
//! [`control`] messages may cross processes, so what they carry is plain data, matched by
//! [`Round`](crate::Round). The others stay within a worker, and carry buffers and reply ports.

pub mod admin;
pub mod checkpoint;
pub mod comm;
pub mod control;
pub mod group;
pub mod job;
pub mod spread;
