//! The lock that says that a run is live.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use rustix::fs::FlockOperation;

use super::{LOCK, RunDirError};

/// [`Lock::is_held`] has the lock for an instant, so one refusal does not show a live run.
const TRIES: u32 = 10;
const PAUSE: Duration = Duration::from_millis(5);

/// The right to write a run directory, held until it is dropped or the process dies.
#[derive(Debug)]
pub struct Lock(File);

impl Lock {
    pub fn take(dir: &Path) -> Result<Self, RunDirError> {
        Self::acquire(dir, File::try_lock)
    }

    /// The lock as the schedulers of one election hold it. A leader that is frozen, or whose host
    /// has vanished, cannot hand it on.
    pub fn share(dir: &Path) -> Result<Self, RunDirError> {
        Self::acquire(dir, File::try_lock_shared)
    }

    /// Lets others [`share`](Self::share) this lock of `dir`.
    pub(crate) fn loosen(&self, dir: &Path) -> Result<(), RunDirError> {
        let loosened = rustix::fs::flock(&self.0, FlockOperation::NonBlockingLockShared);
        loosened.map_err(|cause| RunDirError::Unusable { path: dir.into(), cause: cause.into() })
    }

    fn acquire(
        dir: &Path,
        lock: fn(&File) -> Result<(), TryLockError>,
    ) -> Result<Self, RunDirError> {
        let unusable = |cause| RunDirError::Unusable { path: dir.into(), cause };
        let file = File::options().read(true).append(true).create(true).open(dir.join(LOCK));
        let file = file.map_err(unusable)?;
        for _ in 0..TRIES {
            match lock(&file) {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
                Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
            }
        }
        Err(RunDirError::InUse { path: dir.into() })
    }

    /// Whether a process holds the lock of `dir`. It needs no right to write, but on NFS it sees a
    /// shared lock only with that.
    pub fn is_held(dir: &Path) -> bool {
        let path = dir.join(LOCK);
        let file =
            File::options().read(true).append(true).open(&path).or_else(|_| File::open(&path));
        let Ok(lock) = file.map(Self) else { return false };
        let is_refused = |_| {
            let refused = matches!(lock.0.try_lock(), Err(TryLockError::WouldBlock));
            // Another caller may have it for an instant.
            refused.then(|| std::thread::sleep(PAUSE)).is_some()
        };
        (0..3).all(is_refused)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child is between fork and exec.
        drop(self.0.unlock());
    }
}
