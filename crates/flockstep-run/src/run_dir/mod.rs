//! The run directory: its lock, its record, and the files that users read.
//!
//! Invariants:
//! - A launch that is refused leaves the directory as it was, or does not create it ([`Claim`](crate::Claim)).
//! - Only the holder of the [`Lock`], and the processes that it starts, write the directory. Under
//!   `--etcd` the schedulers share the lock, and only the one that leads writes. A holder that
//!   stalls may lose the lock to another host, and its [`Guard`] then stops it.
//! - A term is durable before its scheduler starts, and a revision before a worker trains under
//!   it ([`Recorder`](crate::Recorder)).
//! - Files are replaced whole, and the [`Journal`] holds only whole lines once it is written to.

mod journal;
mod lease;
mod lock;
mod record;
mod replace;
mod tenancy;

use std::io;
use std::path::{Path, PathBuf};

use flockstep_core::RunId;
use flockstep_core::message::checkpoint::CheckpointError;
pub use journal::Journal;
pub use lease::{Guard, HOLDER_VARIABLE, Holder, beat_of};
pub use lock::Lock;
pub use record::Record;
pub use replace::{Fence, replace};
pub(crate) use replace::{replace_json, sweep};
pub use tenancy::Tenancy;

use crate::{Error, ErrorKind};

pub(crate) const LOCK: &str = ".lock";
const LEASE: &str = ".lease";
pub(crate) const RECORD: &str = "run.json";
pub(crate) const CONFIG: &str = "config.toml";
pub const EVENTS: &str = "events.jsonl";
pub(crate) const SUMMARY: &str = "summary.json";
pub const LOGS: &str = "logs";
pub const USAGE: &str = "logs/usage.json";
pub const TENSORBOARD: &str = "tensorboard";
pub const TRACE: &str = "trace.json";
/// What a run writes over or deletes from.
pub(crate) const OWN_NAMES: [&str; 9] =
    [RECORD, CONFIG, EVENTS, SUMMARY, LOGS, TRACE, "checkpoints", "model.safetensors", "export"];

#[derive(Debug, thiserror::Error)]
pub enum RunDirError {
    #[error(
        "the run directory {0} is in use by a live run; stop that run, give another --run-dir, \
         or add a worker to it with `worker --join {0}`", path.display()
    )]
    InUse { path: PathBuf },
    #[error(
        "{} is not a run directory, and a run would overwrite its {name}; give another --run-dir",
        path.display()
    )]
    Foreign { path: PathBuf, name: &'static str },
    #[error(
        "the run in {} was made with other settings: {}. Give another --run-dir, or go on with \
         --allow-change {}", path.display(), differences.join("; "), keys.join(",")
    )]
    Differs { path: PathBuf, differences: Vec<String>, keys: Vec<String> },
    #[error(
        "the checkpoints in {} fit only the model that made them{}. Give another --run-dir",
        path.display(), String::from_iter(differences.iter().map(|text| format!("; {text}")))
    )]
    OtherModel { path: PathBuf, differences: Vec<String> },
    #[error(
        "the run's checkpoints are in {recorded}, and {given} has none of them. Give that --store, \
         copy them over, or start again in an empty store with --allow-change store"
    )]
    OtherStore { recorded: String, given: String },
    #[error(
        "the store {store} is in use by the live run in {}; give another --store", other.display()
    )]
    StoreInUse { store: String, other: PathBuf },
    #[error(
        "the checkpoints in {store} after step {step} are not this run's: the run in {} went on \
         from there. Copy the store without their manifests and tenants.json, and give that as \
         --store", other.display()
    )]
    Overtaken { store: String, other: PathBuf, step: u64 },
    #[error("{} belongs to the {what} in {}; give another -o", path.display(), owner.display())]
    NotAnOutput { path: PathBuf, what: &'static str, owner: PathBuf },
    #[error("the run directory {} was deleted during the run, and is now another run's", path.display())]
    Replaced { path: PathBuf },
    #[error("the run in {} {why}", path.display())]
    OutOfReach { path: PathBuf, why: &'static str },
    #[error(
        "the run in {} cannot go on so: {difference}. Start another from its model with --init",
        path.display()
    )]
    Fixed { path: PathBuf, difference: String },
    #[error(
        "--drop-patches-from {from} would drop the switch to the workload of the checkpoint of step {step}"
    )]
    Switched { from: u64, step: u64 },
    #[error("--steps is {steps}, but the run in {} is at step {saved} already", path.display())]
    Beyond { path: PathBuf, steps: u64, saved: u64 },
    #[error("--allow-change {key}: the run has no such key (it has {})", known.join(", "))]
    UnknownKey { key: String, known: Vec<String> },
    #[error("{} is not a run directory, as it has no {RECORD}", path.display())]
    NotARun { path: PathBuf },
    #[error("cannot use {} as the run directory: {cause}", path.display())]
    Unusable { path: PathBuf, cause: io::Error },
    #[error("{} is not a run's record ({cause}); restore it, or give another --run-dir", path.display())]
    Damaged { path: PathBuf, cause: serde_json::Error },
    #[error(
        "{} has format version {format}, and this release reads up to {}: upgrade Flockstep",
        path.display(), record::FORMAT
    )]
    Newer { path: PathBuf, format: u32 },
    #[error(
        "etcd at {etcd} has run {theirs}, but {} has run {ours}; give another --etcd-key or --run-dir",
        path.display()
    )]
    OtherRun { path: PathBuf, etcd: String, ours: RunId, theirs: RunId },
    #[error(
        "etcd at {etcd} has a run whose store is not {store}. Schedulers must share one: put \
         --run-dir or --store in a shared folder, or --store on S3. For a new run, give another \
         --etcd-key"
    )]
    Unshared { etcd: String, store: String },
    #[error("the run has as many patches as etcd can hold")]
    EtcdFull,
    #[error("this scheduler leads no more: {0}")]
    Deposed(String),
    #[error("another process has taken the run directory {} while this one was stalled", path.display())]
    Taken { path: PathBuf },
    #[error(transparent)]
    Store(#[from] CheckpointError),
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

impl From<RunDirError> for Error {
    fn from(error: RunDirError) -> Self {
        let has_failed = matches!(
            error,
            RunDirError::Io { .. }
                | RunDirError::Deposed(_)
                | RunDirError::Taken { .. }
                | RunDirError::Store(CheckpointError::Io { .. } | CheckpointError::Away { .. })
        );
        Self::new(if has_failed { ErrorKind::Failed } else { ErrorKind::Usage }, error)
    }
}

/// Fails if writing `output` would change a file of any run or store.
pub fn check_output(output: &Path) -> Result<(), RunDirError> {
    let path = tenancy::real(output);
    for (inside, folder) in path.ancestors().zip(path.ancestors().skip(1)) {
        let name = inside.file_name().unwrap_or_default().to_string_lossy();
        let is_of_run = OWN_NAMES.contains(&&*name) || [LOCK, LEASE, ".store-id"].contains(&&*name);
        let is_of_store = ["chunks", "drafts", "owner"].contains(&&*name)
            || [".json", ".pin"].iter().any(|ending| name.ends_with(ending));
        let has = |name| folder.join(name).exists();
        let what = match () {
            () if is_of_run && has(RECORD) => "run",
            () if is_of_store && has("chunks") && (has("owner") || has("drafts")) => "store",
            () => continue,
        };
        return Err(RunDirError::NotAnOutput { path: output.into(), what, owner: folder.into() });
    }
    Ok(())
}

/// Has this host see what others have made in `dir`. An NFS client remembers for up to a minute that
/// a name was not found, unless it learns that the folder has changed, and it asks on each open.
fn refresh(dir: &Path) {
    let dir = std::path::absolute(dir).unwrap_or_default();
    let folders = Vec::from_iter(dir.ancestors());
    let nearest = folders.iter().position(|folder| std::fs::read_dir(folder).is_ok());
    // The folders below that one may have been made since they were last looked for.
    folders[..nearest.unwrap_or(0)].iter().rev().for_each(|folder| drop(std::fs::read_dir(folder)));
}

pub(crate) fn failed_to(action: &'static str, path: &Path) -> impl Fn(io::Error) -> RunDirError {
    move |cause| RunDirError::Io { action, path: path.into(), cause }
}
