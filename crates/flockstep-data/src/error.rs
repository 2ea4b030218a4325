//! What can go wrong between a file and a sample.

use std::fmt::Display;

use flockstep_core::WorkloadError;

/// Data cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DataError {
    /// A location, an option or a plan cannot work as it was given.
    #[error("{0}")]
    Setup(String),
    /// A file is not in the format that it was said to be in.
    #[error("{file}{}: {cause}", line.map(|line| format!(", line {line}")).unwrap_or_default())]
    #[non_exhaustive]
    Malformed {
        /// Its location.
        file: String,
        /// The line, from 1, if one is to blame.
        line: Option<u64>,
        /// What is wrong, and what to do about it.
        cause: String,
    },
    /// A file is not what its registration says.
    #[error("{file} has changed since it was registered: {cause}; restore it or register it again")]
    #[non_exhaustive]
    Changed {
        /// Its location.
        file: String,
        /// How it differs.
        cause: String,
    },
    /// An upstream did not deliver. It may for another worker.
    #[error("cannot fetch {what}: {cause}")]
    #[non_exhaustive]
    Unavailable {
        /// The file, or the microshard with its file and its bytes.
        what: String,
        /// How the last attempt failed.
        cause: String,
    },
    /// A sample that does not exist was asked for.
    #[error("sample {index} is past the end of a dataset of {len}")]
    #[non_exhaustive]
    NoSample {
        /// The sample.
        index: u64,
        /// The number of samples.
        len: u64,
    },
    /// A function of the user's failed, in its own words.
    #[error(transparent)]
    Workload(#[from] WorkloadError),
}

impl DataError {
    pub(crate) fn setup(message: impl Display) -> Self {
        Self::Setup(message.to_string())
    }
}

impl From<DataError> for WorkloadError {
    fn from(error: DataError) -> Self {
        match error {
            DataError::Workload(error) => error,
            DataError::Unavailable { .. } | DataError::NoSample { .. } => Self::failed(error),
            _ => Self::usage(error),
        }
    }
}

/// A reader's failure. Readers do not know which file they read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Flaw {
    #[error("{cause}")]
    Content { line: Option<u64>, cause: String },
    #[error(transparent)]
    Input(DataError),
}

impl Flaw {
    pub(crate) fn at(line: u64, cause: impl Display) -> Self {
        Self::Content { line: Some(line), cause: cause.to_string() }
    }

    pub(crate) fn whole(cause: impl Display) -> Self {
        Self::Content { line: None, cause: cause.to_string() }
    }

    pub(crate) fn too_large(line: u64) -> Self {
        Self::at(
            line,
            format_args!("it is longer than {} MiB", crate::format::LARGEST_SAMPLE >> 20),
        )
    }

    pub(crate) fn unregistered() -> Self {
        Self::whole("its registration is damaged: register it again")
    }

    pub(crate) fn of(self, file: &str) -> DataError {
        match self {
            Self::Content { line, cause } => {
                DataError::Malformed { file: file.into(), line, cause }
            }
            Self::Input(error) => error,
        }
    }
}

/// The start of `text`, quoted for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
