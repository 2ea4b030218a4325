//! A last checkpoint that was kept in the run directory, on its way to the store.

use std::collections::BTreeSet;
use std::fs;

use flockstep_core::message::checkpoint::CheckpointError;

use crate::catalog::{self, Catalog};
use crate::error::{Fault, cannot, if_found, split};
use crate::{Store, parallel, read, share};

impl Store {
    /// Moves a checkpoint that was rescued into the run directory here, and gives its step. It
    /// [claims](Self::claim) the store for that. What fails to move stays where it is.
    pub fn take_rescued(&self) -> Result<Option<u64>, CheckpointError> {
        let Ok(rescue) = self.rescue() else { return Ok(None) };
        let (from, catalog) = (rescue.files(), Catalog::read(rescue.files())?);
        let Some(id) = catalog.checkpoints().next() else { return Ok(None) };
        if self.latest_step()? > Some(id.step) {
            self.drop_rescued();
            return Ok(None);
        }
        let copy = || {
            let manifest = catalog::manifest(from, id)?;
            let chunks = BTreeSet::from_iter(manifest.pieces().map(|(_, piece)| piece.chunk));
            parallel::map(&Vec::from_iter(chunks), |&hash| {
                let bytes = read::chunk(from, hash)?;
                Ok::<_, Fault>(self.patiently(|| share::store(self.files(), &bytes))?)
            })?;
            Ok(self.patiently(|| self.keeper()?.add(id, &manifest, catalog.pins.contains(&id)))?)
        };
        self.claim()?;
        split(copy())?.map_err(|damage| {
            let cause = format!("{damage}. To go on from the store, delete that folder");
            CheckpointError::Damaged { id: format!("{id} in {}", from.location()), cause }
        })?;
        self.drop_rescued();
        Ok(Some(id.step))
    }

    /// Deletes what was rescued, now that the store has as much.
    pub(crate) fn drop_rescued(&self) {
        let Ok(rescue) = self.rescue() else { return };
        if let Err(error) = if_found(fs::remove_dir_all(rescue.location())) {
            tracing::warn!("{}", cannot("remove", rescue.location())(error));
        }
    }
}
