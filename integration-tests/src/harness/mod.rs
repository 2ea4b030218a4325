//! Starts real processes on one run directory, and watches what they do.
//!
//! Invariants:
//! - Every wait is for something that happened, and panics at a deadline.
//! - No process outlives its [`Cluster`], and none but the cluster's own is ever signalled.
//! - A cluster that is dropped in a panic prints its events and its output.

mod capture;
mod cluster;
mod director;
mod etcd;
mod journal;
mod kubernetes;
mod network;
mod oracle;
mod process;
mod slurm;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use capture::Capture;
pub use cluster::Cluster;
pub use director::{Director, Gate, Pace};
pub use etcd::{Etcd, own_loopback};
pub use journal::{Journal, Member};
pub use kubernetes::Kubernetes;
pub use network::{Host, Network};
pub use oracle::store_in;
pub use process::{Exit, Process, die_with_harness};
pub use rustix::process::Signal;
pub use slurm::Slurm;

/// The `--steps` of a run that goes on until it is stopped, so that no fault can come too late.
pub const ENDLESS: u64 = 1_000_000_000;

/// Far longer than any wait takes on a busy machine.
const DEADLINE: Duration = Duration::from_secs(30);

/// The toy binary, for another binary of this package.
pub fn toy_beside_this_program() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("toy")
}

/// Polls until `look` finds something. Panics at the deadline, and says `what` never came.
#[track_caller]
pub fn eventually<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll(what, DEADLINE, Duration::from_millis(2), look)
}

/// The same for what waits on another system's timers, and is costly to ask about.
#[track_caller]
pub fn in_due_course<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll(what, 5 * DEADLINE, Duration::from_millis(400), look)
}

#[track_caller]
fn poll<T>(
    what: &str,
    deadline: Duration,
    pause: Duration,
    mut look: impl FnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < deadline, "waited {deadline:?} for {what}");
        std::thread::sleep(pause);
    }
}

/// Waits for the next event of a [`Cluster`] that matches a pattern, and returns what follows `=>`.
/// It starts to look after the event that it found last.
#[macro_export]
macro_rules! next {
    ($cluster:expr, $pattern:pat $(if $guard:expr)? $(=> $value:expr)?) => {
        $cluster.journal.next(stringify!($pattern $(if $guard)?), |event| match event.clone() {
            $pattern $(if $guard)? => Some(($($value,)? (),).0),
            _ => None,
        })
    };
}

/// Collects what follows `=>` for each event so far that matches a pattern.
#[macro_export]
macro_rules! all {
    ($cluster:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        $cluster.journal.select(|event| match event.clone() {
            $pattern $(if $guard)? => Some($value),
            _ => None,
        })
    };
}
