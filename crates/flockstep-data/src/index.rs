//! Keeps what a scan has learned, so that one process scans and the others read its result.
//!
//! An index lies in the host's cache, and in the run directory for the other hosts.
//!
//! # Invariants
//!
//! 1. An index is named by the plan and by each file's name, size and time of change. One that is
//!    stale all the same is found out by a hash, and is then removed.
//! 2. A folder that cannot be used, or an index that is damaged, costs a scan and nothing more.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use flockstep_core::Digest;

use crate::DataError;
use crate::manifest::Manifest;

/// A scan that has shown no progress for this long is taken to be frozen.
const PATIENCE: Duration = Duration::from_mins(6);
/// The indexes that a folder keeps.
const KEPT: usize = 64;

/// The places of one index, the most widely shared first.
#[derive(Debug, Default)]
pub(crate) struct Index(Vec<PathBuf>);

impl Index {
    pub(crate) fn new(key: Digest, cache: &Path) -> Self {
        let run_dir = flockstep_core::workload::building_for().filter(|folder| folder.is_dir());
        let folders = run_dir.into_iter().chain([cache.into()]);
        Self(folders.map(|folder| folder.join(format!(".indexes/{key:.32}.index"))).collect())
    }

    /// The stored index, or else that of `scan`, which calls its argument as it goes.
    pub(crate) fn get(
        &self,
        scan: impl FnOnce(&dyn Fn()) -> Result<Manifest, DataError>,
    ) -> Result<Manifest, DataError> {
        let turns = Vec::from_iter(self.0.iter().filter_map(|path| take_turn(path)));
        let show_progress =
            || turns.iter().for_each(|turn| _ = turn.set_modified(SystemTime::now()));
        let (manifest, text) = match self.0.iter().find_map(|path| read(path)) {
            Some(found) => found,
            None => {
                let manifest = scan(&show_progress)?;
                let text = serde_json::to_string(&manifest).map_err(DataError::setup)?;
                (manifest, format!("{}\n{text}", Digest::of(text.as_bytes())))
            }
        };
        for path in &self.0 {
            if fs::read_to_string(path).ok().as_ref() != Some(&text) {
                _ = fs::write(path, &text);
                prune(path);
            }
        }
        Ok(manifest)
    }

    pub(crate) fn remove(&self) {
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

fn read(path: &Path) -> Option<(Manifest, String)> {
    let whole = fs::read_to_string(path).ok()?;
    let (hash, text) = whole.split_once('\n')?;
    (hash.parse::<Digest>().ok()? == Digest::of(text.as_bytes())).then_some(())?;
    Some((Manifest::parse(text.as_bytes()).ok()?, whole))
}

fn take_turn(index: &Path) -> Option<File> {
    fs::create_dir_all(index.parent()?).ok()?;
    let path = index.with_extension("lock");
    let lock = File::options().append(true).create(true).open(&path).ok()?;
    let mut progress = (None, Instant::now());
    while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
        let shown = fs::metadata(&path).and_then(|found| found.modified()).ok();
        if shown != progress.0 {
            progress = (shown, Instant::now());
        } else if progress.1.elapsed() > PATIENCE {
            return None;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    _ = lock.set_modified(SystemTime::now());
    Some(lock)
}

/// Removes the indexes beside `index` that were used longest ago.
fn prune(index: &Path) -> Option<()> {
    let paths = fs::read_dir(index.parent()?).ok()?.flatten().map(|entry| entry.path());
    let locks = paths.filter(|path| path.extension().is_some_and(|ending| ending == "lock"));
    let mut locks = Vec::from_iter(
        locks.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))),
    );
    locks.sort_unstable();
    for (_, lock) in locks.iter().rev().skip(KEPT) {
        _ = (fs::remove_file(lock.with_extension("index")), fs::remove_file(lock));
    }
    Some(())
}
