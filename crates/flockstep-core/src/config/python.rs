//! The settings that only a PyTorch workload has.

use std::path::PathBuf;

use super::Deterministic;

/// Which PyTorch workload to train, and how.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Python {
    /// The function that builds the workload, as `FILE:FUNCTION` or `module:function`.
    pub target: Option<String>,
    /// The interpreter. By default it is the active virtual environment's, or else `python3`.
    pub exe: Option<PathBuf>,
    /// What a nondeterministic kernel does.
    pub deterministic: Deterministic,
    /// Whether the loss, and with it the model, goes through `torch.compile`.
    pub compile: bool,
    /// The processes that load batches for each worker. They never change the result.
    pub loader_workers: u32,
    /// Whether the interpreter has the terminal, and its tracebacks only the user's frames. It is
    /// for a worker in the foreground, and is neither stored nor sent.
    pub debug: bool,
}

impl Python {
    /// The name of the one [`Factory`](crate::Factory) that takes these settings.
    pub const FACTORY: &str = "PyTorch";
}

impl Default for Python {
    fn default() -> Self {
        Self {
            target: None,
            exe: None,
            deterministic: Deterministic::Warn,
            compile: false,
            loader_workers: 0,
            debug: false,
        }
    }
}
