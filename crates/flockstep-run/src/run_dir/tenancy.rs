//! Keeps runs that are given one store from taking each other's checkpoints.
//!
//! A run directory may go on from the checkpoints of another that is not live. Those then stay, and
//! stay the other's, which can no longer go on in that store.

use std::path::{Path, PathBuf};

use flockstep_checkpoint::{Store, Tenant};
use flockstep_core::{Config, RunId};

use super::{Lock, Record, RunDirError};

/// A run directory, and those that its store has had.
pub struct Tenancy {
    own: Tenant,
    tenants: Vec<Tenant>,
    /// Whether it has trained, and so has a history of its own.
    has_begun: bool,
    /// Whether every directory with its run's id is the same run. That holds for the schedulers of
    /// one election, and for a store that is copied with its directory.
    goes_by_id: bool,
}

impl Tenancy {
    /// `record` is the directory's own, if it has one.
    pub fn read(
        config: &Config,
        store: &Store,
        record: Option<&Record>,
        is_elected: bool,
    ) -> Result<Self, RunDirError> {
        let run = record.map_or(String::new(), |record| record.run.to_string());
        let own =
            Tenant { run, dir: real(&config.run_dir), from: store.latest_step()?.unwrap_or(0) };
        let is_inside = config.store.is_none() && !config.run_dir.join("checkpoints").is_symlink();
        Ok(Self {
            own,
            tenants: store.tenants()?,
            has_begun: record.is_some_and(|it| !it.revisions.is_empty() && !it.is_continuing),
            goes_by_id: is_elected || is_inside,
        })
    }

    /// The step of this run's newest checkpoint, and who has saved later ones, if another has.
    pub fn overtaken(&self) -> Option<(u64, &Path)> {
        let same_run = |tenant: &Tenant| tenant.run == self.own.run;
        let same = |tenant: &Tenant| same_run(tenant) && tenant.dir == self.own.dir;
        let last = |is: &dyn Fn(&Tenant) -> bool| self.tenants.iter().rposition(is);
        let own = last(&same).filter(|_| !self.goes_by_id).or_else(|| last(&same_run));
        // A run that is not listed had the store before it kept a list.
        let next = self.tenants.get(own.map_or(0, |own| own + 1))?;
        (self.has_begun && self.own.from > next.from).then_some((next.from, &next.dir))
    }

    /// Fails if the store is a live run's, or has moved on from this one.
    pub fn check(&self, store: &Store) -> Result<(), RunDirError> {
        let store = store.location().into();
        if let Some(other) =
            self.other().filter(|other| Lock::is_held(&other.dir) && is_there(other))
        {
            return Err(RunDirError::StoreInUse { store, other: other.dir.clone() });
        }
        self.overtaken().map_or(Ok(()), |(step, other)| {
            Err(RunDirError::Overtaken { store, other: other.into(), step })
        })
    }

    /// Makes this directory the tenant of the `store`, which it has just claimed.
    pub fn enter(mut self, store: &Store) -> Result<(), RunDirError> {
        let is_first = self.tenants.is_empty();
        if self.other().is_some() || (is_first && !self.has_begun) {
            store.pin_all()?;
        } else if is_first {
            self.own.from = 0;
        }
        match self.tenants.last() {
            Some(last) if (&last.run, &last.dir) == (&self.own.run, &self.own.dir) => return Ok(()),
            Some(last) if last.run == self.own.run && self.other().is_none() => {
                self.own.from = last.from;
                self.tenants.pop();
            }
            _ => {}
        }
        self.tenants.push(self.own);
        Ok(store.set_tenants(&self.tenants)?)
    }

    /// The present tenant, unless that is this directory, moved or not.
    fn other(&self) -> Option<&Tenant> {
        let is_copied =
            |last: &Tenant| last.dir != self.own.dir && !self.goes_by_id && is_there(last);
        self.tenants.last().filter(|last| last.run != self.own.run || is_copied(last))
    }
}

fn is_there(tenant: &Tenant) -> bool {
    let has = |run: RunId| run.to_string() == tenant.run;
    Record::read(&tenant.dir).is_ok_and(|record| record.is_some_and(|record| has(record.run)))
}

/// `path` with no links, as far as it exists.
pub(crate) fn real(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve = |start: &Path| {
        let rest = path.strip_prefix(start).ok()?.components();
        Some(start.canonicalize().ok()?.components().chain(rest).collect())
    };
    path.ancestors().find_map(resolve).unwrap_or(path.clone())
}
