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
//!
//! ```no_run
//! # fn train(config: flockstep::Config, factory: flockstep::Factory) {
//! let run = flockstep::Run::new(config, factory).on_event(|event| println!("{event:?}"));
//! let drainer = run.drainer(); // for another thread, or a signal handler's task
//! let summary = run.finish();
//! # }
//! ```

pub mod jobs;

/// What a merge policy of your own is given.
pub mod window {
    pub use flockstep_core::window::{Contribution, Delta};
}

pub use flockstep_cli::main;
pub use flockstep_core::{
    Buffer, Config, Constants, Context, DType, Digest, Event, Factory, Filler, Pool, Revision,
    Snapshot, Summary, Tensor, Tensors, WorkerId, Workload, WorkloadError, config, workload,
};
pub use flockstep_launch::{Drainer, Run, default_config, run};
pub use flockstep_run::{Error, ErrorKind};
pub use flockstep_security::{Credentials, Secret, Security, SecurityError, Tls};
