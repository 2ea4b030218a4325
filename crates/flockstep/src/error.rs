//! Why a run, or one of its processes, did not finish.

use std::io;

use flockstep_core::WorkloadError;
use flockstep_core::message::admin::Refusal;
use flockstep_security::SecurityError;

use crate::etcd::EtcdError;
use crate::network::NetworkError;
use crate::rank::RankError;
use crate::rpc::RpcError;
use crate::run_dir::RunDirError;
use crate::settings::SettingsError;

/// Why a run did not finish. Its message is written for the user.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

/// What a caller can do about an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The run failed. Trying again may help.
    Failed,
    /// The settings cannot work, or do not fit the run directory.
    Usage,
    /// The run was asked to stop, and is ready to resume.
    Stopped,
}

impl ErrorKind {
    /// The exit status that the command line gives for it: 1, 2 or 75.
    pub const fn exit_status(self) -> u8 {
        match self {
            Self::Failed => 1,
            Self::Usage => 2,
            Self::Stopped => 75,
        }
    }
}

impl Error {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match &*self.0 {
            Cause::Stopped { .. } | Cause::Unstarted | Cause::Left | Cause::StoodDown => {
                ErrorKind::Stopped
            }
            Cause::Security(SecurityError::Serve(_) | SecurityError::Generate(_))
            | Cause::Etcd(EtcdError::Unreachable { .. }) => ErrorKind::Failed,
            Cause::Settings(_)
            | Cause::Security(_)
            | Cause::Network(_)
            | Cause::Rank(_)
            | Cause::Etcd(_)
            | Cause::Refused(_)
            | Cause::Patch(_)
            | Cause::Workload(WorkloadError::Usage(_)) => ErrorKind::Usage,
            Cause::RunDir(error) if error.is_usage() => ErrorKind::Usage,
            Cause::Rpc(error) if error.is_usage() => ErrorKind::Usage,
            _ => ErrorKind::Failed,
        }
    }

    /// Whether the settings are at fault, so that trying again will not help.
    pub fn is_usage(&self) -> bool {
        self.kind() == ErrorKind::Usage
    }

    pub(crate) fn is_deposed(&self) -> bool {
        matches!(*self.0, Cause::RunDir(RunDirError::Deposed(_)))
    }

    pub(crate) fn into_cause(self) -> Cause {
        *self.0
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    RunDir(#[from] RunDirError),
    #[error(transparent)]
    Rpc(#[from] RpcError),
    #[error("{}", crate::cli::explain(.0))]
    Security(#[from] SecurityError),
    #[error(transparent)]
    Network(#[from] NetworkError),
    #[error(transparent)]
    Rank(#[from] RankError),
    #[error(transparent)]
    Etcd(#[from] EtcdError),
    #[error(transparent)]
    Workload(#[from] WorkloadError),
    #[error(transparent)]
    Patch(#[from] Refusal),
    #[error("cannot {action}: {cause}")]
    Os { action: &'static str, cause: io::Error },
    /// A worker was turned away, in the scheduler's words or its workload's.
    #[error("{0}")]
    Refused(String),
    /// A worker or the run failed, in the words of the actor that saw it.
    #[error("{0}")]
    Failed(String),
    #[error("stopped after step {step}; {}", match checkpoint {
        Some(saved) => format!("the run resumes from the checkpoint of step {saved}"),
        None => "no checkpoint was saved, so the run will start again".into(),
    })]
    Stopped { step: u64, checkpoint: Option<u64> },
    #[error("stopped before training began; nothing was changed")]
    Unstarted,
    #[error("this worker has left the run")]
    Left,
    #[error("this standby scheduler has left the run")]
    StoodDown,
}

/// Names the `action` that an I/O error prevented.
pub(crate) fn os<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |cause| Cause::Os { action, cause: cause.into() }.into()
}

macro_rules! from_cause {
    ($($layer:ty),+) => {$(
        #[doc(hidden)]
        impl From<$layer> for Error {
            fn from(error: $layer) -> Self {
                Self(Box::new(error.into()))
            }
        }
    )+};
}

from_cause!(Cause, SettingsError, RunDirError, RpcError, WorkloadError, Refusal);
from_cause!(SecurityError, NetworkError, RankError, EtcdError);
