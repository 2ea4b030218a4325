//! Requests to an upstream, with their attempts, their checks and the cache.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use flockstep_core::Digest;

use crate::index::Index;
use crate::{Cache, DataError};

/// What is known of a file without reading it.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stat {
    pub(crate) size: u64,
    /// It changes when the file does.
    pub(crate) version: String,
}

/// One kind of upstream. Each call is one attempt.
pub(super) trait Store: Send + Sync {
    /// It is `None` for a folder.
    fn stat(&self, path: &str) -> io::Result<Option<Stat>>;
    /// The files at any depth below `folder`, named from there.
    fn list(&self, folder: &str) -> io::Result<Vec<(String, Stat)>>;
    fn read(&self, path: &str, range: Range<u64>) -> io::Result<Vec<u8>>;
}

/// An upstream that is ready for requests.
pub(crate) struct Client {
    pub(super) store: Box<dyn Store>,
    /// What a message puts before a path.
    pub(super) root: String,
    pub(super) path: String,
    pub(crate) cache: Option<Cache>,
    pub(super) attempts: u32,
    /// The stored index that gave the hashes.
    pub(crate) index: OnceLock<Index>,
}

impl Client {
    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    /// The path, taken as a folder: it is empty, or ends in a slash.
    pub(crate) fn folder(&self) -> String {
        let slash = if self.path.is_empty() || self.path.ends_with('/') { "" } else { "/" };
        format!("{}{slash}", self.path)
    }

    pub(crate) fn location(&self) -> String {
        self.show(&self.path)
    }

    pub(crate) fn show(&self, path: &str) -> String {
        format!("{}{path}", self.root)
    }

    pub(crate) fn size(&self, path: &str) -> Result<Option<u64>, DataError> {
        Ok(self.stat(path)?.map(|stat| stat.size))
    }

    pub(super) fn stat(&self, path: &str) -> Result<Option<Stat>, DataError> {
        self.open_step(path, || self.store.stat(path))
    }

    /// Bytes whose hash is not yet known.
    pub(crate) fn read(&self, path: &str, range: Range<u64>) -> Result<Vec<u8>, DataError> {
        self.open_step(path, || self.read_once(path, range.clone()))
    }

    /// Bytes that have `hash`, from the cache or the upstream. A message calls them `what`.
    pub(crate) fn fetch(
        &self,
        what: &str,
        path: &str,
        range: Range<u64>,
        hash: Digest,
    ) -> Result<Vec<u8>, DataError> {
        let attempt = || {
            let bytes = self.read_once(path, range.clone())?;
            match Digest::of(&bytes) {
                found if found == hash => Ok(bytes),
                found => Err(io::Error::new(
                    ErrorKind::InvalidData,
                    format!(
                        "its hash is {found:.16}, but was registered as {hash:.16}, so the file is \
                     damaged or has changed"
                    ),
                )),
            }
        };
        let fetch = || {
            self.persist(attempt).map_err(|error| {
                if error.kind() == ErrorKind::InvalidData {
                    self.index.get().inspect(|index| index.remove());
                }
                let what = format!("{what} (bytes {range:?} of {})", self.show(path));
                DataError::Unavailable { what, cause: error.to_string() }
            })
        };
        self.cache.as_ref().map_or_else(fetch, |cache| cache.get(hash, fetch))
    }

    fn read_once(&self, path: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        match self.store.read(path, range.clone()) {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
            _ => Err(io::Error::other(format!("the file ends before byte {}", range.end))),
        }
    }

    /// A request made while a dataset is opened, when a lasting failure is a mistake in the setup.
    pub(super) fn open_step<T>(
        &self,
        path: &str,
        step: impl Fn() -> io::Result<T>,
    ) -> Result<T, DataError> {
        self.persist(step).map_err(|error| match self.show(path) {
            what if lasts(&error) => DataError::setup(format_args!("cannot read {what}: {error}")),
            what => DataError::Unavailable { what, cause: error.to_string() },
        })
    }

    fn persist<T>(&self, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let (mut made, mut pause) = (1, Duration::from_millis(100));
        loop {
            match attempt() {
                Err(error) if !lasts(&error) && made < self.attempts => {
                    tracing::warn!("{}: {error}; trying again", self.location());
                    std::thread::sleep(pause);
                    (made, pause) = (made + 1, (pause * 3).min(Duration::from_secs(30)));
                }
                Err(error) if made > 1 && !lasts(&error) => {
                    return Err(io::Error::new(error.kind(), format!("{error} ({made} attempts)")));
                }
                result => return result,
            }
        }
    }
}

/// Whether another attempt would end the same way.
fn lasts(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, NotADirectory, NotFound, PermissionDenied, Unsupported};
    matches!(error.kind(), NotFound | NotADirectory | PermissionDenied | Unsupported | InvalidInput)
}
