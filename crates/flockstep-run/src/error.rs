//! Why a run, or one of its processes, did not finish.

use std::io;

use flockstep_core::WorkloadError;
use flockstep_core::config::SECRET_VARIABLE;
use flockstep_core::message::admin::Refusal;
use flockstep_security::SecurityError;

/// Why a run did not finish. Its message is written for the user.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    kind: ErrorKind,
    cause: Box<dyn std::error::Error + Send + Sync>,
}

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
    /// An error with the message of `cause`.
    pub fn new(
        kind: ErrorKind,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self { kind, cause: cause.into() }
    }

    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the settings are at fault, so that trying again will not help.
    pub fn is_usage(&self) -> bool {
        self.kind == ErrorKind::Usage
    }

    /// Its cause, if that is an `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.cause.downcast_ref()
    }
}

/// The ends of a run or a process that belong to no one module.
#[derive(Debug, thiserror::Error)]
pub enum Cause {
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
    #[error("this rank has saved the run, and left it to the others")]
    HandedOver,
}

/// Names the `action` that an I/O error prevented.
pub fn os<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |cause| Cause::Os { action, cause: cause.into() }.into()
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        let kind = match cause {
            Cause::Os { .. } | Cause::Failed(_) => ErrorKind::Failed,
            Cause::Refused(_) => ErrorKind::Usage,
            Cause::Stopped { .. }
            | Cause::Unstarted
            | Cause::Left
            | Cause::StoodDown
            | Cause::HandedOver => ErrorKind::Stopped,
        };
        Self::new(kind, cause)
    }
}

impl From<WorkloadError> for Error {
    fn from(error: WorkloadError) -> Self {
        let is_usage = matches!(error, WorkloadError::Usage(_));
        Self::new(if is_usage { ErrorKind::Usage } else { ErrorKind::Failed }, error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::new(ErrorKind::Usage, refusal)
    }
}

impl From<SecurityError> for Error {
    fn from(error: SecurityError) -> Self {
        match error {
            SecurityError::Serve(_) | SecurityError::Generate(_) => {
                Self::new(ErrorKind::Failed, error)
            }
            SecurityError::Exposed(_) => Self::new(
                ErrorKind::Usage,
                format!(
                    "{error}. `credentials DIR` makes a secret and certificates for --credentials DIR; \
                 a secret alone goes in --secret-file or {SECRET_VARIABLE}"
                ),
            ),
            _ => Self::new(ErrorKind::Usage, error),
        }
    }
}
