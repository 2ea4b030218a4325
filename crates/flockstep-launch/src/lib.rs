//! Starts a run's actors, and starts them again when they die.
//!
//! `node` has the supervision trees of one worker and one scheduler. [`Run`] keeps those in this
//! process, and `launcher` gives each a process of its own. `restarts` decides for both when to
//! replace one and when to give up.
//!
//! Programs use it through the `flockstep` crate. Its own interface changes freely.

#![allow(missing_docs, reason = "only Flockstep's own crates use this one")]

mod in_process;
pub mod init;
pub mod launcher;
pub mod log_format;
pub mod node;
pub mod rank;
pub mod restarts;
pub mod serving;
pub mod signals;
pub mod site;
pub mod watcher;
pub mod wording;

pub use in_process::{Drainer, Run, default_config, run};
