//! Microshards on the local disk, under a cap.
//!
//! # Invariants
//!
//! 1. An entry is named by the hash of its bytes, and is checked whenever it is read. So nothing
//!    needs to be synced, and datasets and processes may share the folder.
//! 2. Entries are added only under the folder's lock, after room is made. The lock file holds an
//!    upper bound on their total size, so that the folder is listed only when it is nearly full.
//! 3. The cache never fails a read, and no wait for another process is without an end.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::{Duration, Instant, SystemTime};

use flockstep_core::Digest;

use crate::DataError;

/// How long to wait for a lock. Its holder may be frozen.
const PATIENCE: Duration = Duration::from_secs(5);

/// A folder that keeps the microshards that were used last. Processes may share it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cache {
    folder: PathBuf,
    cap: u64,
}

impl Cache {
    /// A cache of at most `cap` bytes in `folder`. It removes no file but its own.
    pub fn new(folder: impl Into<PathBuf>, cap: u64) -> Self {
        Self { folder: folder.into(), cap }
    }

    /// A cache of at most `cap` bytes in `flockstep/data`, under `$XDG_CACHE_HOME` or `~/.cache`.
    pub fn for_user(cap: u64) -> Self {
        let named = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
        let base = named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
        Self::new(base.unwrap_or_else(std::env::temp_dir).join("flockstep/data"), cap)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The bytes whose hash is `hash`: from here, or else from `fetch`, which checks them.
    pub(crate) fn get(
        &self,
        hash: Digest,
        fetch: impl FnOnce() -> Result<Vec<u8>, DataError>,
    ) -> Result<Vec<u8>, DataError> {
        let entry = self.folder.join(format!("{hash}.shard"));
        if let Some(bytes) = read(&entry, hash) {
            return Ok(bytes);
        }
        // The workers of a host want the same shard at once. One fetches it, and the rest wait.
        let _turn = self.lock(&format!("{hash:.2}"));
        if let Some(bytes) = read(&entry, hash) {
            return Ok(bytes);
        }
        if entry.exists() {
            tracing::warn!("{} is damaged, so it is fetched again", entry.display());
        }
        let bytes = fetch()?;
        if let Err(error) = self.put(&entry, &bytes) {
            static WARNED: Once = Once::new();
            let folder = self.folder.display();
            WARNED.call_once(|| tracing::warn!("cannot keep microshards in {folder}: {error}"));
        }
        Ok(bytes)
    }

    fn put(&self, entry: &Path, bytes: &[u8]) -> io::Result<()> {
        let len = bytes.len() as u64;
        let Some(room) = self.cap.checked_sub(len) else {
            let cap = self.cap;
            return Err(io::Error::other(format!("one has {len} bytes, but the cap is {cap}")));
        };
        let ledger = self.lock("size")?;
        let mut bound = [0; 8];
        let known = ledger.read_exact_at(&mut bound, 0).map(|()| u64::from_le_bytes(bound));
        let used = match known {
            Ok(used) if used <= room => used,
            _ => self.evict(room.min(self.cap - self.cap / 16))?,
        };
        ledger.write_all_at(&(used + len).to_le_bytes(), 0)?;
        fs::write(entry, bytes).inspect_err(|_| _ = fs::remove_file(entry))
    }

    /// Removes the entries that were used longest ago until at most `target` bytes are left, and
    /// returns how many are.
    fn evict(&self, target: u64) -> io::Result<u64> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let name = entry.file_name();
            let hash = name.to_str().and_then(|name| name.strip_suffix(".shard"));
            if hash.is_some_and(|hash| hash.parse::<Digest>().is_ok()) {
                let metadata = entry.metadata()?;
                entries.push((metadata.modified()?, metadata.len(), entry.path()));
            }
        }
        entries.sort_unstable();
        let mut used: u64 = entries.iter().map(|(_, len, _)| len).sum();
        for (_, len, path) in entries {
            if used <= target {
                break;
            }
            fs::remove_file(path)?;
            used -= len;
        }
        Ok(used)
    }

    fn lock(&self, name: &str) -> io::Result<File> {
        let folder = self.folder.join("locks");
        fs::create_dir_all(&folder)?;
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(folder.join(name))?;
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) if start.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn read(entry: &Path, hash: Digest) -> Option<Vec<u8>> {
    let bytes = fs::read(entry).ok().filter(|bytes| Digest::of(bytes) == hash)?;
    _ = File::open(entry).and_then(|file| file.set_modified(SystemTime::now()));
    Some(bytes)
}
