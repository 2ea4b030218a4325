//! Trains PyTorch models: a [`Workload`](flockstep_core::Workload) that lives in a child
//! interpreter.
//!
//! The Python package is embedded and sent to the interpreter, which needs only torch. Requests go
//! over a private socket, and tensors through the runtime's own shared buffers.
//!
//! ```no_run
//! let mut config = flockstep_core::Config::default();
//! config.python.target = Some("train.py:workload".into());
//! let built = flockstep_python::factory().build(&config)?;
//! # Ok::<(), flockstep_core::WorkloadError>(())
//! ```

mod additions;
mod build;
mod channel;
mod data;
mod error;
mod gradients;
mod groups;
mod interpreter;
mod lending;
mod protocol;
mod settings;
mod sharing;
mod state;
mod workload;

pub use data::serve_data;
use flockstep_core::Factory;
use flockstep_core::config::Python;

/// Builds the workload that a run's [`Python`] settings name.
///
/// An interpreter dies with the thread that built its workload.
pub fn factory() -> Factory {
    Factory::new(Python::FACTORY, workload::PythonWorkload::start)
        .with_defaults("run-dir = 'runs/default'")
}
