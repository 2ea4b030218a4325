//! The lock that says that a run is live.
//!
//! It is a [lease](super::lease) and an `flock`. The lease alone decides who has the directory, as
//! `flock` may be local to a host, absent, or left behind by a host that died. But between processes
//! on one mount, `flock` tells at once whether a holder lives, which spares them the wait for a beat.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::fs::FlockOperation;

use super::lease::{self, Hold, Holder, Lease, Token};
use super::{LOCK, RunDirError, sweep};

/// [`Lock::is_held`] has the `flock` for an instant, so one refusal does not show a live run.
const TRIES: u32 = 10;
const PAUSE: Duration = Duration::from_millis(5);
/// An NFS server frees a dead host's `flock` after 90 s by default.
const STALE_FLOCK: Duration = Duration::from_mins(2);
/// What stands for the job of the schedulers that etcd elects.
const ELECTED: &str = "etcd";

/// The right to write a run directory, held until it is dropped or the process dies.
#[derive(Debug)]
pub struct Lock {
    /// It comes first, so that it is free by the time that the `flock` is.
    lease: OnceLock<Lease>,
    file: LockFile,
    has_flock: bool,
}

impl Lock {
    /// Fails if a live run has the directory. After a holder on another host has died, it takes a
    /// whole lease to find that out.
    pub fn take(dir: &Path) -> Result<Self, RunDirError> {
        let file = LockFile::create(dir)?;
        file.outwait_bare_flock(dir).map_err(unusable(dir))?;
        for _ in 0..TRIES {
            let token = Token::read(dir).map_err(unusable(dir))?;
            file.refuse_if_live(dir, token)?;
            let flock = file.try_to(File::try_lock);
            let is_seized = matches!(token, Token::Held(old) if !file.shares_mount_with(old));
            let hold = file.hold(Holder::this(), flock == Flock::Got, is_seized);
            let lease = match token.swap(dir, Token::Held(hold)) {
                Ok(true) => {
                    let tidied = Token::Held(hold).remove_others(dir);
                    tidied.and_then(|()| Lease::keep(dir, hold)).map_err(unusable(dir))?.into()
                }
                Ok(false) => {
                    drop(file.0.unlock());
                    continue;
                }
                // A mounted bucket cannot rename a folder. No other host can stand by there.
                Err(_) if token == Token::Missing && flock == Flock::Got => OnceLock::new(),
                Err(cause) => return Err(unusable(dir)(cause)),
            };
            if is_seized {
                std::thread::sleep(lease::TRUSTED);
                sweep(dir)?;
            }
            return Ok(Self { lease, file, has_flock: flock == Flock::Got });
        }
        Err(RunDirError::InUse { path: dir.into() })
    }

    /// The lock as the schedulers of one election hold it. A leader that is frozen, or whose host
    /// has vanished, cannot hand it on.
    pub fn share(dir: &Path) -> Result<Self, RunDirError> {
        let file = LockFile::create(dir)?;
        match Token::read(dir).map_err(unusable(dir))? {
            token @ Token::Held(hold) if hold.holder.job != lease::hash(ELECTED) => {
                file.refuse_if_live(dir, token)?;
            }
            _ => {}
        }
        let has_flock = file.try_to(File::try_lock_shared) == Flock::Got;
        Ok(Self { lease: OnceLock::new(), file, has_flock })
    }

    /// For an elected leader: takes the lease from its predecessor, and lets standbys
    /// [`share`](Self::share) this lock of `dir`.
    pub(crate) fn loosen(&self, dir: &Path) -> Result<(), RunDirError> {
        if self.has_flock {
            let loosened = rustix::fs::flock(&self.file.0, FlockOperation::NonBlockingLockShared);
            loosened.map_err(|cause| unusable(dir)(cause.into()))?;
        }
        let hold = self.file.hold(Holder::this(), self.has_flock, true);
        for _ in 0..TRIES {
            let token = Token::read(dir).map_err(unusable(dir))?;
            // etcd keeps leaders apart, so they need no lease where there can be none.
            if self.lease.get().is_some() || token.swap(dir, Token::Held(hold)).unwrap_or(true) {
                break;
            }
        }
        if self.lease.get().is_none() {
            drop(self.lease.set(Lease::keep(dir, hold).map_err(unusable(dir))?));
        }
        Ok(())
    }

    /// Makes this process one of the schedulers that etcd elects, before it takes any lock.
    pub fn stand_for_election() {
        Holder::join(ELECTED, lease::LENGTH);
    }

    /// Whether a live process holds the lock of `dir`. It needs no right to write, but on NFS it
    /// sees a shared `flock` only with that.
    pub fn is_held(dir: &Path) -> bool {
        let path = dir.join(LOCK);
        let file =
            File::options().read(true).append(true).open(&path).or_else(|_| File::open(&path));
        let is_live = |file| LockFile(file).is_live(dir, Token::read(dir)?);
        file.and_then(is_live).unwrap_or(false)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Flock {
    Got,
    Refused,
    /// The file system has none.
    Absent,
}

#[derive(Debug)]
struct LockFile(File);

impl LockFile {
    fn create(dir: &Path) -> Result<Self, RunDirError> {
        let file = File::options().read(true).append(true).create(true).open(dir.join(LOCK));
        file.map(Self).map_err(unusable(dir))
    }

    fn try_to(&self, lock: fn(&File) -> Result<(), TryLockError>) -> Flock {
        for _ in 0..TRIES {
            match lock(&self.0) {
                Ok(()) => return Flock::Got,
                Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
                Err(TryLockError::Error(_)) => return Flock::Absent,
            }
        }
        Flock::Refused
    }

    fn is_locked_by_another(&self) -> bool {
        let flock = self.try_to(File::try_lock);
        drop(self.0.unlock());
        flock == Flock::Refused
    }

    /// With no lease beside it, an `flock` may be a live run's or a dead host's, and only time tells.
    fn outwait_bare_flock(&self, dir: &Path) -> io::Result<()> {
        let (began, mut is_told) = (Instant::now(), false);
        while Token::read(dir)? == Token::Missing
            && self.is_locked_by_another()
            && began.elapsed() < STALE_FLOCK
        {
            if began.elapsed() > lease::TRUSTED && !std::mem::replace(&mut is_told, true) {
                tracing::warn!(
                    "waiting for the lock on {}, in case its host is dead",
                    dir.display()
                );
            }
        }
        Ok(())
    }

    fn refuse_if_live(&self, dir: &Path, token: Token) -> Result<(), RunDirError> {
        match self.is_live(dir, token).map_err(unusable(dir))? {
            true => Err(RunDirError::InUse { path: dir.into() }),
            false => Ok(()),
        }
    }

    /// Whether a live process has `dir`, in which `token` was just read.
    fn is_live(&self, dir: &Path, token: Token) -> io::Result<bool> {
        let later = match token {
            Token::Missing => return Ok(self.is_locked_by_another()),
            Token::Held(hold) if self.shares_mount_with(hold) => {
                return Ok(self.is_locked_by_another());
            }
            Token::Held(hold) => token.watch(dir, hold.holder.length, || false)?,
            Token::Free if !self.is_locked_by_another() => return Ok(false),
            // Its holder is about to take the token, or else is a host that died long ago.
            Token::Free => token.watch(dir, lease::LENGTH, || !self.is_locked_by_another())?,
        };
        Ok(later != token && matches!(later, Token::Held(_)))
    }

    fn hold(&self, holder: Holder, has_flock: bool, is_seized: bool) -> Hold {
        let mount = self.mount().filter(|_| has_flock).unwrap_or(0);
        Hold { holder, beat: fastrand::u32(..).into(), mount, is_seized }
    }

    fn shares_mount_with(&self, hold: Hold) -> bool {
        self.mount() == Some(hold.mount)
    }

    /// Equal for processes that reach the file through one kernel and one mounted file system.
    fn mount(&self) -> Option<u64> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(lease::hash(&format!("{boot} {}", self.0.metadata().ok()?.dev())))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child is between fork and exec.
        drop(self.0.unlock());
    }
}

fn unusable(dir: &Path) -> impl Fn(io::Error) -> RunDirError {
    move |cause| RunDirError::Unusable { path: dir.into(), cause }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::run_dir::{Fence, Guard};

    /// The token of a process on another host.
    fn foreign(id: u64) -> Token {
        let holder = Holder { id, job: 0, length: Duration::from_millis(200) };
        Token::Held(Hold { holder, beat: 0, mount: 1, is_seized: false })
    }

    #[test]
    fn of_many_hosts_that_saw_the_same_token_one_gets_it() {
        let dir = tempfile::tempdir().unwrap();
        let (dir, start) = (dir.path(), &Barrier::new(8));
        for round in 0..50 {
            let seen = Token::read(dir).unwrap();
            let won = std::thread::scope(|scope| {
                let hosts = Vec::from_iter((0..8).map(|host| {
                    scope.spawn(move || {
                        start.wait();
                        seen.swap(dir, foreign(round * 8 + host)).unwrap()
                    })
                }));
                hosts.into_iter().filter_map(|host| host.join().unwrap().then_some(())).count()
            });
            assert_eq!(won, 1, "from {seen:?}");
        }
        assert_eq!(fs::read_dir(dir).unwrap().count(), 1);
    }

    #[test]
    fn a_dead_hosts_lease_and_flock_do_not_keep_the_directory() {
        let dir = tempfile::tempdir().unwrap();
        let stale = LockFile::create(dir.path()).unwrap();
        assert_eq!(stale.try_to(File::try_lock), Flock::Got);
        assert!(Token::Missing.swap(dir.path(), foreign(1)).unwrap());
        assert!(!Lock::is_held(dir.path()));

        let (lock, guard) = (Lock::take(dir.path()).unwrap(), Guard::new(dir.path()));
        assert!(guard.check().is_ok() && guard.has_rivals());
        assert!(!foreign(1).swap(dir.path(), foreign(2)).unwrap(), "the old holder has lost it");
        drop(stale);
        assert!(Lock::is_held(dir.path()), "by its beats, as it has no flock");
        drop(lock);
        assert_eq!(Token::read(dir.path()).unwrap(), Token::Free);
    }

    #[test]
    fn a_copy_with_many_tokens_is_left_with_one() {
        let dir = tempfile::tempdir().unwrap();
        let tokens = dir.path().join(crate::run_dir::LEASE);
        for beat in 0..5 {
            fs::create_dir_all(tokens.join(format!("7-0-c8-{beat}-1-0"))).unwrap();
        }
        drop(Lock::take(dir.path()).unwrap());
        assert_eq!(fs::read_dir(tokens).unwrap().count(), 1);
        assert_eq!(Token::read(dir.path()).unwrap(), Token::Free);
    }

    #[test]
    fn a_holder_whose_token_was_taken_may_not_write_and_frees_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let lock = Lock::take(dir.path()).unwrap();
        while !Token::read(dir.path()).unwrap().swap(dir.path(), foreign(1)).unwrap() {}
        assert!(matches!(Guard::new(dir.path()).check(), Err(RunDirError::Taken { .. })));
        drop(lock);
        assert_eq!(Token::read(dir.path()).unwrap(), foreign(1));
    }
}
