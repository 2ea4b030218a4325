//! Train one model on many devices that come, go, stall and die, and get the same bits.
//!
//! This crate wires Flockstep's four actors into a program. Give it a [`Factory`], which builds a
//! [`Workload`], in one of two ways:
//!
//! - [`main`] gives a binary the whole command line, with a process for each worker.
//! - [`run`] and [`Run`] train inside this process, for programs with a command line of their own.
//!
//! [`jobs`] spreads other work over the same devices, such as inference with a trained model.
//!
//! ```no_run
//! # fn factory() -> flockstep::Factory { unreachable!() }
//! fn main() -> std::process::ExitCode {
//!     flockstep::main(factory())
//! }
//! ```

mod cli;
mod error;
mod etcd;
mod in_process;
mod init;
pub mod jobs;
mod launcher;
mod network;
mod node;
mod observer;
mod placement;
mod rank;
mod restarts;
mod rpc;
mod run_dir;
mod settings;
#[cfg(test)]
mod testing;

pub use cli::main;
pub use error::{Error, ErrorKind};
pub use flockstep_core::{
    Buffer, Config, Constants, Context, DType, Difference, Digest, Event, Factory, Filler, Pool,
    Revision, Snapshot, Summary, Tensor, Tensors, WorkerId, Workload, WorkloadError, config,
    derive_seed, patch, window, workload,
};
pub use flockstep_security::{Credentials, Secret, Security, SecurityError, Tls};
pub use in_process::{Drainer, Run, default_config, run};
