//! The lease on a run directory, which keeps hosts apart whatever their file system makes of `flock`.
//!
//! `.lease/` has one entry, the *token*, whose name says who holds the lease. Every change renames
//! the token. A rename fails once the old name is gone, so of two hosts that try, only one succeeds,
//! even if what they had read was out of date. No two hosts compare their clocks.
//!
//! Invariants:
//! - A holder renames the token at each *beat*. Another host takes it only after a whole lease in
//!   which it has seen no beat.
//! - A holder that was merely slow goes on, unless the token was taken meanwhile.
//! - A scheduler asks its [`Guard`] before it writes. An answer lasts for [`TRUSTED`], and whoever
//!   takes the token from another host waits that long.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use flockstep_core::derive_seed;

use super::{Fence, LEASE, RECORD, RunDirError, refresh};

/// The variable by which a launcher makes its scheduler the same [`Holder`] as itself.
pub const HOLDER_VARIABLE: &str = "FLOCKSTEP_LEASE_HOLDER";
/// The usual length of a lease, and the longest.
pub(super) const LENGTH: Duration = Duration::from_secs(10);
const SHORTEST: Duration = Duration::from_secs(2);
const BEATS_PER_LEASE: u32 = 10;
pub(super) const TRUSTED: Duration = Duration::from_millis(250);
/// How often a host that waits for a beat looks at the token.
const POLL: Duration = Duration::from_millis(200);
/// The token's name while nobody holds it.
const FREE: &str = "free";

/// This process, as the holder of leases.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Holder {
    pub id: u64,
    /// A hash of the job in which it may be succeeded, or 0.
    pub(super) job: u64,
    pub(super) length: Duration,
}

static THIS_PROCESS: OnceLock<Holder> = OnceLock::new();

impl Holder {
    pub fn this() -> Self {
        *THIS_PROCESS.get_or_init(|| {
            let given = std::env::var(HOLDER_VARIABLE).ok().and_then(|id| id.parse().ok());
            Self { id: given.unwrap_or_else(|| fastrand::u64(..)), job: 0, length: LENGTH }
        })
    }

    /// Makes this process a rank of `job`, which others wait for no longer than `patience`. It must
    /// come before any lease is taken.
    pub fn join(job: &str, patience: Duration) {
        let length = patience.clamp(SHORTEST, LENGTH);
        THIS_PROCESS.get_or_init(|| Self { id: fastrand::u64(..), job: hash(job), length });
    }
}

/// It is never 0.
pub(super) fn hash(text: &str) -> u64 {
    derive_seed(0, text, &[]).max(1)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Token {
    /// The directory has never had a lease, or is a copy that lacks it.
    Missing,
    Free,
    Held(Hold),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Hold {
    pub holder: Holder,
    pub beat: u64,
    /// The mount on which the holder has the `flock` too, or 0.
    pub mount: u64,
    /// Whether it was taken from a host that may yet wake up.
    pub is_seized: bool,
}

impl Token {
    pub(super) fn read(dir: &Path) -> io::Result<Self> {
        let lease = dir.join(LEASE);
        // A listing may miss an entry that is being renamed.
        for _ in 0..3 {
            let entries = match fs::read_dir(&lease) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    refresh(dir);
                    continue;
                }
                entries => entries?,
            };
            for entry in entries {
                if let Some(token) = entry?.file_name().to_str().and_then(Self::parse) {
                    return Ok(token);
                }
            }
        }
        Ok(Self::Missing)
    }

    /// Waits a lease of `length` for the token in `dir` to be another than this, and gives it as it
    /// then is. It stops early once `is_settled`.
    pub(super) fn watch(
        self,
        dir: &Path,
        length: Duration,
        is_settled: impl Fn() -> bool,
    ) -> io::Result<Self> {
        // It counts looks and not time, as a file system that stalls holds up the beats as well.
        let looks = length.min(LENGTH).as_millis().div_ceil(POLL.as_millis());
        for look in 0..looks {
            if look == looks / 3 {
                tracing::warn!(
                    "waiting for the lease on {} to end, as its holder is silent",
                    dir.display()
                );
            }
            thread::sleep(POLL);
            let now = Self::read(dir)?;
            if now != self || is_settled() {
                return Ok(now);
            }
        }
        Ok(self)
    }

    /// Makes the token in `dir` the `next`, if it is still this one, and says whether it was.
    pub(super) fn swap(self, dir: &Path, next: Self) -> io::Result<bool> {
        let lease = dir.join(LEASE);
        let renamed = if self == Self::Missing {
            // A folder cannot be renamed to one that has an entry.
            let draft = dir.join(format!("{LEASE}.{:016x}", fastrand::u64(..)));
            let made =
                fs::create_dir(&draft).and_then(|()| fs::create_dir(draft.join(next.name())));
            made.and_then(|()| fs::rename(&draft, &lease))
                .inspect_err(|_| drop(fs::remove_dir_all(&draft)))
        } else {
            fs::rename(lease.join(self.name()), lease.join(next.name()))
        };
        match renamed.as_ref().map_err(io::Error::kind) {
            // NFS says so too of a rename that it sent twice, and that worked the first time.
            Err(ErrorKind::NotFound | ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty) => {
                Ok(Self::read(dir)? == next)
            }
            _ => renamed.map(|()| true),
        }
    }

    /// Removes every other token from `dir`. A copy that was made again and again has many.
    pub(super) fn remove_others(self, dir: &Path) -> io::Result<()> {
        for entry in fs::read_dir(dir.join(LEASE))? {
            let entry = entry?;
            if entry.file_name().to_str().and_then(Self::parse).is_some_and(|it| it != self) {
                fs::remove_dir(entry.path())?;
            }
        }
        Ok(())
    }

    fn name(self) -> String {
        let Self::Held(Hold { holder: Holder { id, job, length }, beat, mount, is_seized }) = self
        else {
            return FREE.into();
        };
        let fields = [id, job, length.as_millis() as u64, beat, mount, is_seized.into()];
        fields.map(|field| format!("{field:x}")).join("-")
    }

    fn parse(name: &str) -> Option<Self> {
        if name == FREE {
            return Some(Self::Free);
        }
        let fields = name.split('-').map(|field| u64::from_str_radix(field, 16).ok());
        let [id, job, length, beat, mount, seized] = fields.collect::<Option<Vec<_>>>()?[..] else {
            return None;
        };
        let holder = Holder { id, job, length: Duration::from_millis(length) };
        Some(Self::Held(Hold { holder, beat, mount, is_seized: seized != 0 }))
    }
}

/// The latest beat of the lease on `dir`, if a rank of `job` holds it, alive or not. A host that sees
/// this change shares the directory with that rank.
pub fn beat_of(dir: &Path, job: &str) -> Option<u64> {
    match Token::read(dir) {
        Ok(Token::Held(hold)) if hold.holder.job == hash(job) => Some(hold.beat),
        _ => None,
    }
}

/// A lease that a thread renews. Dropping it frees the token.
#[derive(Debug)]
pub(super) struct Lease {
    dir: PathBuf,
    hold: Arc<Mutex<Option<Hold>>>,
    _stop: mpsc::Sender<()>,
}

impl Lease {
    /// Goes on from `hold`, which the token in `dir` has just become.
    pub(super) fn keep(dir: &Path, hold: Hold) -> io::Result<Self> {
        let ((_stop, stopped), pause) = (mpsc::channel(), hold.holder.length / BEATS_PER_LEASE);
        let lease =
            Self { dir: std::path::absolute(dir)?, hold: Arc::new(Some(hold).into()), _stop };
        let (dir, hold) = (lease.dir.clone(), Arc::clone(&lease.hold));
        thread::Builder::new().name("flockstep-lease".into()).spawn(move || {
            while stopped.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                let mut hold = hold.lock().unwrap_or_else(PoisonError::into_inner);
                let Some(last) = *hold else { return };
                // After an error it tries again, as the file system may be back by the next beat.
                *hold = beat(&dir, last).unwrap_or(Some(last));
            }
        })?;
        Ok(lease)
    }
}

/// Renews the lease, and gives `None` if it is lost.
fn beat(dir: &Path, last: Hold) -> io::Result<Option<Hold>> {
    let next = Hold { beat: last.beat.wrapping_add(1), ..last };
    if Token::Held(last).swap(dir, Token::Held(next))? {
        return Ok(Some(next));
    }
    if Token::read(dir)? != Token::Missing {
        return Ok(None);
    }
    // The directory was deleted, and its scheduler makes it anew.
    let is_back = dir.join(RECORD).exists() && Token::Missing.swap(dir, Token::Held(next))?;
    Ok(Some(if is_back { next } else { last }))
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(hold) = self.hold.lock().unwrap_or_else(PoisonError::into_inner).take() {
            drop(Token::Held(hold).swap(&self.dir, Token::Free));
        }
    }
}

/// Tells a scheduler whether its process, or its launcher, still holds the lease.
#[derive(Debug)]
pub struct Guard {
    dir: PathBuf,
    /// When it last found that so, and the holder as the token had it.
    confirmed: Mutex<Option<(Instant, Holder)>>,
}

impl Guard {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), confirmed: Mutex::new(None) }
    }
}

impl Fence for Guard {
    fn check(&self) -> Result<(), RunDirError> {
        let mut confirmed = self.confirmed.lock().unwrap_or_else(PoisonError::into_inner);
        if confirmed.is_some_and(|(at, _)| at.elapsed() < TRUSTED) {
            return Ok(());
        }
        let asked = Instant::now();
        match Token::read(&self.dir) {
            Ok(Token::Held(hold)) if hold.holder.id == Holder::this().id => {
                *confirmed = Some((asked, hold.holder))
            }
            Ok(Token::Held(_) | Token::Free) => {
                return Err(RunDirError::Taken { path: self.dir.clone() });
            }
            // By now another rank of its job may have taken over.
            Err(cause)
                if confirmed.is_some_and(|(at, by)| by.job != 0 && at.elapsed() > by.length) =>
            {
                return Err(RunDirError::Unusable { path: self.dir.clone(), cause });
            }
            // The directory is gone or broken, which the write that follows will show.
            Ok(Token::Missing) | Err(_) => {}
        }
        Ok(())
    }

    fn has_rivals(&self) -> bool {
        matches!(Token::read(&self.dir), Ok(Token::Held(Hold { is_seized: true, .. })))
    }
}
