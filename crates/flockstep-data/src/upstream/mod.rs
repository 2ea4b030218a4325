//! Where a dataset's files are.
//!
//! # Invariants
//!
//! 1. Every request has a timeout and a bounded number of attempts. Reads of a local folder are
//!    the kernel's to end.
//! 2. Nothing is ever written to an upstream.

mod client;
mod local;
mod remote;
mod select;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use client::Store;
pub(crate) use client::{Client, Stat};
pub(crate) use select::{Selection, unpacked};

use crate::{Cache, DataError};

const DEFAULT_CAP: u64 = 10 << 30;

/// A file, a folder, or a pattern such as `data/train-*.jsonl`: on this host, or under `http://`,
/// `https://` or `s3://`. It converts from a string or a path.
///
/// Nothing here affects a run's result, so each worker may have its own.
#[derive(Clone)]
#[must_use]
pub struct Upstream {
    location: String,
    cache: Option<Cache>,
    options: BTreeMap<String, String>,
    timeout: Duration,
    attempts: u32,
}

impl Upstream {
    /// The files at `location`. Nothing is read yet.
    pub fn new(location: impl Into<String>) -> Self {
        let (location, timeout) = (location.into(), Duration::from_secs(60));
        Self { location, cache: None, options: BTreeMap::new(), timeout, attempts: 5 }
    }

    /// Keeps microshards in `cache`. Without this, local files are read in place, and remote ones
    /// go to [`Cache::for_user`] with a cap of 10 GiB.
    pub fn cache(self, cache: Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// Sets an S3 option, such as `endpoint`, `region`, `access_key_id` or `secret_access_key`, in
    /// place of its `AWS_*` variable.
    pub fn option(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.insert(name.into(), value.into());
        self
    }

    /// Limits each remote request. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Limits how often a request is made. The default is 5.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    pub(crate) fn connect(self) -> Result<Client, DataError> {
        let Self { location, cache, options, timeout, attempts } = self;
        let scheme = location.split_once("://").map_or("file", |(scheme, _)| scheme);
        if let Some(name) = options.keys().next().filter(|_| scheme != "s3") {
            return Err(DataError::setup(format_args!("the option {name:?} is only for s3://")));
        }
        let (store, root, path): (Box<dyn Store>, _, _) = match scheme {
            _ if location.is_empty() => return Err(DataError::setup("the data's path is empty")),
            "file" => {
                let path = location.strip_prefix("file://").unwrap_or(&location);
                let home = path.strip_prefix("~/").zip(std::env::home_dir());
                let path = home.map_or(path.into(), |(rest, home)| home.join(rest));
                (Box::new(local::Local), String::new(), path.to_string_lossy().into())
            }
            "http" | "https" | "s3" => {
                let (store, root, path) = remote::Remote::open(&location, &options, timeout)
                    .map_err(|cause| DataError::setup(format_args!("{location}: {cause}")))?;
                (Box::new(store), root, path)
            }
            _ => {
                return Err(DataError::setup(format_args!(
                    "{scheme}:// is not an upstream: give a path, http://, https:// or s3://"
                )));
            }
        };
        let cache = cache.or_else(|| (scheme != "file").then(|| Cache::for_user(DEFAULT_CAP)));
        Ok(Client { store, root, path, cache, attempts, index: OnceLock::new() })
    }
}

impl From<&str> for Upstream {
    fn from(location: &str) -> Self {
        Self::new(location)
    }
}

impl From<String> for Upstream {
    fn from(location: String) -> Self {
        Self::new(location)
    }
}

impl From<&Path> for Upstream {
    fn from(path: &Path) -> Self {
        Self::new(path.to_string_lossy())
    }
}

impl From<PathBuf> for Upstream {
    fn from(path: PathBuf) -> Self {
        path.as_path().into()
    }
}

impl fmt::Debug for Upstream {
    /// Leaves out the options, which may hold a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").field("location", &self.location).finish_non_exhaustive()
    }
}

/// Whether `name` is one that editors, Office, macOS or Spark leave beside data.
fn is_hidden(name: &str) -> bool {
    name.starts_with(['.', '_']) || name.starts_with("~$")
}
