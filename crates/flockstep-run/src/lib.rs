//! What a run keeps on disk and in etcd, and the settings that it is checked against.
//!
//! A launch first makes a [`Claim`] on its directory, which checks everything before it writes
//! anything. Each scheduler then has a [`Recorder`], which makes its events durable.
//!
//! Programs use it through the `flockstep` crate. Its own interface changes freely.

#![allow(missing_docs, reason = "only Flockstep's own crates use this one")]

mod claim;
mod error;
pub mod etcd;
mod notice;
mod observer;
pub mod placement;
mod recorder;
pub mod run_dir;
pub mod settings;
#[cfg(test)]
mod tests;

pub use claim::{Claim, newest_checkpoint, stored_config};
pub use error::{Cause, Error, ErrorKind, os};
pub use notice::{Notice, outcome, step_of};
pub use observer::Observer;
pub use recorder::Recorder;
