//! How the bridge fails.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use flockstep_buffer::BufferError;
use flockstep_core::WorkloadError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BridgeError {
    #[error("no workload is named: add --python FILE:FUNCTION, such as --python train.py:workload")]
    NoTarget,
    #[error(
        "cannot start {} ({origin}): {cause}; activate an environment that has torch, \
         or name its interpreter with --python-exe",
        exe.display()
    )]
    Start { exe: PathBuf, origin: &'static str, cause: io::Error },
    /// Python's own words: a traceback, or what the user must change.
    #[error("{text}")]
    Python { text: String, usage: bool },
    #[error("out of memory. {0}")]
    OutOfMemory(String),
    #[error("Python ({}) ended with {status}", exe.display())]
    Ended { exe: PathBuf, status: ExitStatus },
    #[error("Python gave no answer for {0:?} (--compute-timeout), and was ended")]
    Silent(Duration),
    #[error("Python ended before it had copied the state")]
    CopyLost,
    #[error("Python has not copied the state in {0:?} (--compute-timeout)")]
    CopyLate(Duration),
    #[error("Python's answer makes no sense: {0}")]
    Protocol(String),
    #[error("cannot share memory with Python, as too many files are open (ulimit -n)")]
    NotShared,
    #[error(transparent)]
    Buffer(#[from] BufferError),
    #[error("cannot talk to Python: {0}")]
    Io(#[from] io::Error),
}

impl From<serde_json::Error> for BridgeError {
    fn from(error: serde_json::Error) -> Self {
        Self::Protocol(error.to_string())
    }
}

impl From<BridgeError> for WorkloadError {
    fn from(error: BridgeError) -> Self {
        use BridgeError::{NoTarget, Python, Start};
        match error {
            NoTarget | Start { .. } | Python { usage: true, .. } => Self::usage(error),
            _ => Self::failed(error),
        }
    }
}
