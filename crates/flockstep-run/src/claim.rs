//! Takes a run directory: first every check, and only then any write.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use flockstep_checkpoint::Store;
use flockstep_core::config::{Length, Mode, Placement};
use flockstep_core::rewind::EVICTED;
use flockstep_core::{Config, Difference, Factory, Revision};

use crate::etcd::{self, Etcd, Tenure};
use crate::placement::{self, Kind};
use crate::run_dir::{
    CONFIG, Fence, Lock, OWN_NAMES, Record, RunDirError, Tenancy, failed_to, replace, sweep,
};
use crate::settings::{self, Layer, SettingsError};
use crate::{Error, Observer};

const SCHEDULE: &str = "schedule-length";
const STORE: &str = "store";
/// The one key that no leave can change under a checkpoint, which would not load.
const MODEL: &str = "model";
const WINDOW_KEYS: [&str; 5] =
    ["window", "micro-batches", "micro-batch-size", "train-data", "drop-last"];

/// A run directory that fits the settings so far, and that nothing has changed yet.
#[derive(Debug)]
pub struct Claim {
    /// The directory as the user named it.
    named: PathBuf,
    config: Config,
    /// The lock, if the directory is a run's already.
    lock: Option<Lock>,
    /// From the directory, or else from a checkpoint in the store.
    record: Option<Record>,
    /// The step of the newest checkpoint.
    saved: Option<u64>,
    /// Whether the workload's part of the revision is known to fit too.
    workload_checked: bool,
    /// Its holder's, if that was elected. It then shares the lock with standbys.
    tenure: Option<Tenure>,
    /// Whether the record is the directory's own, and not a newer one from etcd.
    has_journal: bool,
    /// That of the devices in `config`.
    kind: Option<Kind>,
}

impl Claim {
    /// Locks the run directory if there is one, and checks that it can be a run's.
    pub fn new(config: Config) -> Result<Self, Error> {
        Self::open(config, Lock::take, None)
    }

    /// The same for a scheduler that has been elected, with the record that it has `inherited` from
    /// etcd. Only the `first` under its key can be sure that no predecessor has the lock.
    pub fn elected(
        config: Config,
        inherited: Option<Record>,
        first: bool,
        tenure: Tenure,
    ) -> Result<Self, Error> {
        let claim = Self::open(config, if first { Lock::take } else { Lock::share }, inherited)?;
        Ok(Self { tenure: Some(tenure), ..claim })
    }

    /// Checks that a scheduler with `config` could take over the run that `etcd` has the `record`
    /// of. It writes nothing, and shares the lock of the run directory if this host has that.
    pub fn stand_by(
        config: &Config,
        record: &Record,
        etcd: &Etcd,
    ) -> Result<Option<Lock>, RunDirError> {
        let (named, etcd) = (config.run_dir.clone(), etcd.to_string());
        let own = Record::read(&named)?;
        if let Some(own) =
            own.as_ref().filter(|own| own.run != record.run && !own.revisions.is_empty())
        {
            return Err(RunDirError::OtherRun {
                path: named,
                etcd,
                ours: own.run,
                theirs: record.run,
            });
        }
        // A leader claims its store before it writes the record.
        if !Store::open(config)?.is_claimed()? {
            return Err(RunDirError::Unshared { etcd, store: config.store_location() });
        }
        let claim = Self::of(named, config.clone(), Some(record.clone()));
        claim.check_settings()?;
        own.map(|_| Lock::share(&claim.named)).transpose()
    }

    fn of(named: PathBuf, mut config: Config, record: Option<Record>) -> Self {
        if let Some(revision) = record.as_ref().and_then(|record| record.revisions.last()) {
            config.edition = revision.edition();
        }
        let (lock, saved, has_journal) = (None, None, true);
        Self {
            kind: Kind::of(&config.device),
            named,
            config,
            lock,
            record,
            saved,
            workload_checked: false,
            tenure: None,
            has_journal,
        }
    }

    fn open(
        mut config: Config,
        lock: fn(&Path) -> Result<Lock, RunDirError>,
        inherited: Option<Record>,
    ) -> Result<Self, Error> {
        config.validate().map_err(SettingsError::from)?;
        let named = config.run_dir.clone();
        let unusable = |cause| RunDirError::Unusable { path: named.clone(), cause };
        config.run_dir = std::path::absolute(&named).map_err(unusable)?;
        if config.run_dir.to_str().is_none() {
            return Err(unusable(io::Error::other("its full path is not UTF-8")).into());
        }
        if let Some(folder) = config.store.as_mut().filter(|store| !store.contains("://")) {
            *folder = std::path::absolute(&folder).map_err(unusable)?.display().to_string();
        }
        let (lock, mut record) = match Record::read(&named)? {
            // The record may have changed before the lock was ours, so it is read again.
            Some(seen) => (Some(lock(&named)?), Record::read(&named)?.or(Some(seen))),
            None => refuse_foreign_files(&named).map(|()| (None, None))?,
        };
        let (mut has_journal, is_elected) = (true, inherited.is_some());
        // The directory's is newer only if the run has gone on without etcd.
        if let Some(inherited) = inherited {
            let own = record.take().filter(|own| own.run == inherited.run);
            has_journal = own.as_ref().is_some_and(|own| own.term >= inherited.term);
            record = own.filter(|own| own.term > inherited.term).or(Some(inherited));
        }
        // A store that a newer release wrote is refused here, too.
        let store = Store::open(&config).map_err(RunDirError::from)?;
        Tenancy::read(&config, &store, record.as_ref(), is_elected)?.check(&store)?;
        let begun = record.as_ref().filter(|record| !record.revisions.is_empty());
        if let Some(record) = begun {
            if record.store != config.store {
                check_move(record, &config, &store, &named)?;
            }
            store.take_rescued().map_err(RunDirError::from)?;
        }
        let saved = store.latest_step().map_err(RunDirError::from)?;
        if begun.is_none() && saved.is_some() {
            let length = config.schedule_length.unwrap_or(config.length);
            let newest = store.latest().map_err(RunDirError::from)?;
            record = newest.map(|newest| Record::continuing(newest, length)).or(record);
        }
        if let (Length::Steps(steps), Some(saved)) = (config.length, saved)
            && steps < saved
            // In the other modes, a checkpoint's step counts merges.
            && config.mode == Mode::Sync
        {
            return Err(RunDirError::Beyond { path: named, steps, saved }.into());
        }
        if saved.is_some() && config.allow_change.iter().any(|key| key == MODEL) {
            return Err(RunDirError::OtherModel { path: named, differences: Vec::new() }.into());
        }
        if let (Some(record), Some(from)) = (&mut record, config.drop_patches_from) {
            let kept = record.patches.filter(|patch, evicts| evicts || patch.step < from);
            let step = saved.unwrap_or(0);
            if kept.switch_for(step) != record.patches.switch_for(step) {
                return Err(RunDirError::Switched { from, step }.into());
            }
            record.patches = kept;
        }
        if let Some(record) =
            record.as_mut().filter(|_| config.allow_change.iter().any(|key| key == EVICTED))
        {
            record.patches = record.patches.filter(|_, evicts| !evicts);
        }
        let mut claim = Self { lock, saved, has_journal, ..Self::of(named, config, record) };
        claim.settle_schedule()?;
        Ok(claim)
    }

    /// Chooses the devices if the user has named none, and gives what to say of that.
    pub fn place(&mut self, factory: &Factory) -> Result<Option<String>, Error> {
        if self.config.device != Placement::Unset {
            return Ok(None);
        }
        // A `run.json` may lack the kind, which its run's settings then have.
        let stored = || Kind::of(&stored_config(&self.named).ok()?.device);
        let had = self.begun().and_then(|record| record.kind.clone().or_else(stored));
        let kind = placement::choose(&mut self.config, had.as_ref(), |it| factory.hardware(it))?;
        Ok(placement::describe(self.kind.insert(kind), &self.config.device))
    }

    /// The settings, which may be changed in ways that do not affect the result.
    pub fn config(&mut self) -> &mut Config {
        &mut self.config
    }

    /// Builds the workload once, so that its errors come before any change.
    pub fn check_workload(&mut self, factory: &Factory) -> Result<Observer, Error> {
        let mut observer = Observer::start(factory, &self.config)?;
        let given = observer.revision()?;
        let recorded = self.begun().and_then(|record| record.revisions.last());
        let known = |key: &str| {
            [SCHEDULE, STORE, EVICTED].contains(&key)
                || given.has(key)
                || recorded.is_some_and(|r| r.has(key))
        };
        if let Some(key) = self.config.allow_change.iter().find(|key| !known(key)) {
            let known = given.keys().chain([SCHEDULE]).map(str::to_owned).collect();
            return Err(RunDirError::UnknownKey { key: key.clone(), known }.into());
        }
        self.check(&given, |_| true)?;
        self.workload_checked = true;
        Ok(observer)
    }

    /// Checks the settings that need no workload, and creates or updates the directory. The
    /// settings returned name it by its absolute path.
    pub fn commit(self) -> Result<(Lock, Config), RunDirError> {
        self.check_settings()?;
        let Self { named, config, lock, record, workload_checked, tenure, kind, .. } = self;
        let length = config.schedule_length.unwrap_or(config.length);
        let lock = lock.map_or_else(|| create(&named), Ok)?;
        if tenure.is_some() {
            lock.loosen(&named)?;
            sweep(&named)?;
        }
        let mut record = record.unwrap_or_else(|| Record::new(length));
        record.store.clone_from(&config.store);
        (record.schedule_length, record.kind) = (length, kind);
        record.address = None;
        // This host may have stalled for a whole lease since it took the lock.
        let fence = &*etcd::fence(&named, tenure);
        record.write(&named, fence)?;
        // Settings that a worker may yet be refused for must not replace the run's.
        if workload_checked || record.revisions.is_empty() {
            write_config(&config, fence)?;
        }
        Ok((lock, config))
    }

    /// Whether the directory's journal has the events of the last term.
    pub fn has_journal(&self) -> bool {
        self.has_journal
    }

    fn check_settings(&self) -> Result<(), RunDirError> {
        self.check(&Revision::of_config(&self.config), |found| found.given.is_some())
    }

    /// The record, once a worker has fixed the run's revision. Until then anything may change.
    fn begun(&self) -> Option<&Record> {
        self.record.as_ref().filter(|r| !r.revisions.is_empty())
    }

    fn check(&self, given: &Revision, counts: fn(&Difference) -> bool) -> Result<(), RunDirError> {
        let Some(recorded) = self.begun().and_then(|record| record.revisions.last()) else {
            return Ok(());
        };
        if self.saved.is_some() {
            // A checkpoint counts windows of micro-batches, which these keys would cut differently.
            let has_windows = recorded.has("window");
            let is_fixed = |key: &str| key == "mode" || (has_windows && WINDOW_KEYS.contains(&key));
            let mut changed = recorded.differences(given, &[]).into_iter().filter(counts);
            if let Some(difference) = changed.find(|difference| is_fixed(&difference.key)) {
                return Err(RunDirError::Fixed {
                    path: self.named.clone(),
                    difference: difference.to_string(),
                });
            }
        }
        let mut found = recorded.differences(given, &self.config.changes_at_launch());
        found.retain(counts);
        if found.is_empty() {
            return Ok(());
        }
        let (differences, keys): (_, Vec<_>) =
            found.into_iter().map(|d| (d.to_string(), d.key)).unzip();
        let path = self.named.clone();
        if self.saved.is_some() && keys.iter().any(|key| key == MODEL) {
            return Err(RunDirError::OtherModel { path, differences });
        }
        Err(RunDirError::Differs { path, differences, keys })
    }

    /// A schedule's length is fixed by the launch that saved the first checkpoint.
    fn settle_schedule(&mut self) -> Result<(), RunDirError> {
        let first = self.saved.and(self.begun()).map(|record| record.schedule_length);
        let config = &mut self.config;
        if let (Some(first), Some(given)) = (first, config.schedule_length)
            && first != given
            && !config.allow_change.iter().any(|key| key == SCHEDULE)
        {
            return Err(RunDirError::Differs {
                path: self.named.clone(),
                differences: vec![format!("{SCHEDULE} is {given}, but the run has {first}")],
                keys: vec![SCHEDULE.into()],
            });
        }
        config.schedule_length = config.schedule_length.or(first).filter(|l| *l != config.length);
        Ok(())
    }
}

/// The step of the run's newest checkpoint.
pub fn newest_checkpoint(config: &Config) -> Result<Option<u64>, RunDirError> {
    Ok(Store::open(config)?.latest_step()?)
}

/// The settings that a run was last launched with, for the tools that work on it.
pub fn stored_config(dir: &Path) -> Result<Config, Error> {
    let layer = Layer::from_file(&dir.join(CONFIG))?;
    let mut config = settings::resolve(Config::default(), [&layer])?;
    config.run_dir = dir.into();
    Ok(config)
}

/// A run may change its store for one that has its checkpoints. Any other would start it afresh, or
/// give it another run's state.
fn check_move(
    record: &Record,
    config: &Config,
    store: &Store,
    named: &Path,
) -> Result<(), RunDirError> {
    let ours = store.latest()?.is_some_and(|newest| record.revisions.contains(&newest.revision));
    let empty = store.latest_step()?.is_none();
    if ours || (empty && config.allow_change.iter().any(|key| key == STORE)) {
        return Ok(());
    }
    let own = || named.join("checkpoints").display().to_string();
    let [recorded, given] =
        [&record.store, &config.store].map(|store| store.clone().unwrap_or_else(own));
    Err(RunDirError::OtherStore { recorded, given })
}

fn refuse_foreign_files(dir: &Path) -> Result<(), RunDirError> {
    match OWN_NAMES.into_iter().find(|name| dir.join(name).symlink_metadata().is_ok()) {
        // Another launch may have made the directory a run's since it was first looked at.
        Some(_) if Record::read(dir)?.is_some() => Err(RunDirError::InUse { path: dir.into() }),
        Some(name) => Err(RunDirError::Foreign { path: dir.into(), name }),
        None => Ok(()),
    }
}

fn create(dir: &Path) -> Result<Lock, RunDirError> {
    fs::create_dir_all(dir).map_err(|cause| RunDirError::Unusable { path: dir.into(), cause })?;
    let lock = Lock::take(dir)?;
    refuse_foreign_files(dir)?;
    // The new directory's own name must be durable too, where its parent can be opened.
    if let Ok(parent) = File::open(dir.join("..")) {
        parent.sync_all().map_err(failed_to("create", dir))?;
    }
    Ok(lock)
}

/// Writes `config.toml`. `--allow-change` and `--drop-patches-from` are left out, as they are for
/// one launch only. So is `--run-dir`, or the file in a copy of the directory would lead back to the original.
pub(crate) fn write_config(config: &Config, fence: &dyn Fence) -> Result<(), RunDirError> {
    let mut stored = config.clone();
    (stored.allow_change, stored.drop_patches_from) = (Vec::new(), None);
    let text = settings::to_toml(&stored);
    let run_dir = text.split_inclusive('\n').find(|line| line.starts_with("run-dir ="));
    let text = text.replacen(run_dir.unwrap_or_default(), "", 1);
    if fs::read(config.run_dir.join(CONFIG)).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    replace(&config.run_dir, CONFIG, &text, fence)
}
