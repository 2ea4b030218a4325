//! The checkpoints and patches of a run directory, for its dashboard and its report.

use std::path::PathBuf;

use flockstep_checkpoint::{Artifact, Kind, Store, best_of};
use flockstep_core::config::Best;
use flockstep_observe::{Holdings, Stored};
use flockstep_run::run_dir::{Record, RunDirError};
use flockstep_run::{Error, stored_config};

#[derive(Debug)]
pub(super) struct RunDirectory {
    pub path: PathBuf,
    /// A scheduler's own store and `--keep-best`. Without them, the directory's settings count.
    pub live: Option<(Store, Option<Best>)>,
}

impl RunDirectory {
    fn list(&self) -> Result<Vec<Stored>, Error> {
        let (store, by) = match self.live.clone() {
            Some(live) => live,
            None => {
                let config = stored_config(&self.path)?;
                (Store::open(&config).map_err(RunDirError::from)?, config.keep_best)
            }
        };
        let artifacts = store.list().map_err(RunDirError::from)?;
        let best = by.as_ref().and_then(|by| Some(best_of(by, &artifacts)?.head.step));
        let metric = by.as_ref().map_or("loss", Best::metric);
        let stored = |Artifact { id, descriptor, pinned, bytes, damage, .. }: &Artifact| {
            let score = descriptor.as_ref().and_then(|it| it.metrics.get(metric));
            let is_abandoned = matches!(id.kind, Kind::Abandoned { .. });
            Stored {
                abandoned: is_abandoned.then(|| id.to_string()),
                step: id.step,
                bytes: *bytes,
                best: !is_abandoned && best == Some(id.step),
                pinned: *pinned,
                score: score.map(|&score| (metric.into(), score)),
                damage: damage.first().cloned(),
            }
        };
        let is_whole = |it: &&Artifact| matches!(it.id.kind, Kind::Full | Kind::Abandoned { .. });
        Ok(artifacts.iter().filter(is_whole).map(stored).collect())
    }
}

impl Holdings for RunDirectory {
    fn checkpoints(&self) -> Result<Vec<Stored>, String> {
        self.list().map_err(|error| error.to_string())
    }

    fn patches(&self) -> Option<Vec<u64>> {
        Some(Record::read(&self.path).ok()??.patches.iter().map(|patch| patch.step).collect())
    }
}
