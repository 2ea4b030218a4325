//! Where a store's files are: a folder, or S3. Files with other names than these are never touched.

mod direct;
pub(crate) mod folder;
mod s3;

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use flockstep_core::message::checkpoint::CheckpointError;
use flockstep_core::{Config, Digest};
use serde::{Deserialize, Serialize};

use crate::ArtifactId;
use crate::draft::Nonce;
use crate::error::{Fault, Result, split};

/// The format's limit on a chunk.
pub(crate) const LARGEST_CHUNK: usize = 8 << 20;
/// And on a manifest.
const LARGEST_MANIFEST: usize = 1 << 30;

/// A file of the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Key {
    Manifest(ArtifactId),
    /// An empty file.
    Pin(ArtifactId),
    Chunk(Digest),
    /// A chunk that is being written, or whose writer was killed.
    Draft(Nonce),
    Tenants,
}

/// A folder of the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Area {
    Root,
    Chunks,
    Drafts,
}

/// Files, with their sizes.
pub(crate) type Listing = BTreeMap<Key, u64>;

impl Area {
    fn prefix(self) -> &'static str {
        match self {
            Self::Root => "",
            Self::Chunks => "chunks/",
            Self::Drafts => "drafts/",
        }
    }

    /// The file that has exactly this `name` here.
    fn key(self, name: &str) -> Option<Key> {
        let key = match (self, name.rsplit_once('.')) {
            (Self::Root, Some(("tenants", "json"))) => Key::Tenants,
            (Self::Root, Some((id, "json"))) => Key::Manifest(id.parse().ok()?),
            (Self::Root, Some((id, "pin"))) => Key::Pin(id.parse().ok()?),
            (Self::Root, _) => return None,
            (Self::Chunks, _) => Key::Chunk(name.parse().ok()?),
            (Self::Drafts, _) => Key::Draft(Nonce::parse(name)?),
        };
        (key.to_string().strip_prefix(self.prefix()) == Some(name)).then_some(key)
    }
}

impl Key {
    /// The most bytes that the file may have.
    pub(crate) fn limit(self) -> usize {
        if matches!(self, Self::Manifest(_)) { LARGEST_MANIFEST } else { LARGEST_CHUNK }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest(id) => write!(f, "{id}.json"),
            Self::Tenants => f.write_str("tenants.json"),
            Self::Pin(id) => write!(f, "{id}.pin"),
            Self::Chunk(hash) => write!(f, "{}{hash}", Area::Chunks.prefix()),
            Self::Draft(nonce) => write!(f, "{}{nonce}", Area::Drafts.prefix()),
        }
    }
}

/// What every process may do to a store (invariant 4).
pub(crate) trait Files: Send + Sync {
    /// The folder or URL.
    fn location(&self) -> &str;

    /// A whole file. Damage is worded to follow its name, as in "is missing".
    fn get(&self, key: Key) -> Result<Bytes, Fault>;

    fn list(&self, area: Area) -> Result<Listing>;

    /// Whether the chunk `hash` is stored, with these `bytes` (invariant 2).
    fn has_chunk(&self, hash: Digest, bytes: &[u8]) -> Result<bool> {
        Ok(split(self.get(Key::Chunk(hash)))?.is_ok_and(|stored| stored == bytes))
    }

    /// Stores a chunk in one step, in place of any other file of its name.
    fn put_chunk(&self, hash: Digest, bytes: &Bytes) -> Result<()>;

    fn path(&self, key: Key) -> String {
        format!("{}/{key}", self.location().trim_end_matches('/'))
    }
}

/// What only the claimant may do (invariant 5). A change fails if `claim` has been replaced.
pub(crate) trait Backend: Files {
    /// The claim on the store. There are several only while one replaces another.
    fn claims(&self) -> Result<Vec<String>>;

    /// Replaces every other claim.
    fn claim(&self, claim: &str) -> Result<()>;

    /// Writes a file of the root in one step, durably.
    fn publish(&self, claim: &str, key: Key, bytes: Bytes) -> Result<()>;

    /// Deletes `keys`, if they exist, for as long as `go_on` says so. Returns how many it got to.
    fn remove(&self, claim: &str, keys: &[Key], go_on: &dyn Fn() -> bool) -> Result<usize>;

    /// Makes the names in `area` durable.
    fn sync(&self, area: Area) -> Result<()>;

    fn check_claim(&self, claim: &str) -> Result<()> {
        if self.claims()?.iter().any(|held| held == claim) {
            return Ok(());
        }
        Err(CheckpointError::Claimed { path: self.location().into() })
    }
}

/// The backend that `config` names. It does no I/O.
pub(crate) fn open(config: &Config) -> Result<Box<dyn Backend>> {
    let Some(location) = &config.store else {
        return Ok(Box::new(folder::Folder::new(config.run_dir.join("checkpoints"))));
    };
    let bad = |cause: String| CheckpointError::BadLocation { location: location.clone(), cause };
    let expected = || bad("expected a folder, or s3://BUCKET/PREFIX".into());
    if let Some(rest) = location.strip_prefix("s3://") {
        let variables = flockstep_remote::s3::environment();
        return Ok(Box::new(s3::S3::open(rest, variables).map_err(bad)?));
    }
    // A mistyped URL must not become a folder on one host.
    if location.is_empty() || location.contains("://") || location.to_lowercase().starts_with("s3:")
    {
        return Err(expected());
    }
    Ok(Box::new(folder::Folder::new(location.into())))
}

fn missing() -> Fault {
    Fault::Damage("is missing".into())
}

fn too_large() -> Fault {
    Fault::Damage("is larger than the format allows".into())
}
