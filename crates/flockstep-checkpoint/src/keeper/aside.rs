//! Sets aside the checkpoints that a run has gone back from. None is deleted.

use flockstep_core::patch::Patches;
use flockstep_core::rewind::SetAside;

use super::Keeper;
use crate::backend::{Area, Key};
use crate::catalog::{self, Catalog};
use crate::error::{Result, split};
use crate::{ArtifactId, Kind};

impl Keeper {
    /// Each becomes a pinned artifact of its own before it stops being a checkpoint, and so does a
    /// delta on it. Those up to step `inherited` are an earlier run directory's, and stay.
    pub(crate) fn set_aside(&self, patches: &Patches, inherited: u64) -> Result<SetAside> {
        let (mut ownership, files) = (self.ownership.lock(), &*self.backend);
        let (mut ids, mut kept) = (Catalog::read(files)?.ids, Vec::new());
        let is_at_risk = |id: &ArtifactId| {
            id.kind == Kind::Full && id.step > inherited
                || id.base().is_some_and(|base| base.step > inherited)
        };
        // The newest first, so that a delta goes before its base.
        for id in Vec::from_iter(ids.iter().rev().copied().filter(is_at_risk)) {
            // No restore takes one that is damaged.
            let Ok(mut manifest) = split(catalog::resolved(files, id))? else { continue };
            if !manifest.descriptor().is_ok_and(|it| patches.abandon(&it.head)) {
                continue;
            }
            let mut aside = ArtifactId { kind: Kind::Abandoned { number: 1 }, ..id };
            while let (true, Kind::Abandoned { number }) = (ids.contains(&aside), &mut aside.kind) {
                *number += 1;
            }
            (manifest.id, manifest.base) = (aside.to_string(), None);
            let claim = self.hold(&mut ownership)?;
            self.publish(&claim, aside, &manifest, true)?;
            files.remove(&claim, &[Key::Manifest(id), Key::Pin(id)], &|| true)?;
            files.sync(Area::Root)?;
            ids.insert(aside);
            kept.insert(0, id.step);
        }
        kept.dedup();
        Ok(SetAside { kept, latest: Catalog::read(files)?.checkpoints().next().map(|id| id.step) })
    }
}
