//! Deletes the artifacts that are not kept, and then the files that none names.
//!
//! Safety comes from the mutex: a commit checks its chunks and names them with no collection
//! between. The flag `saving` only spares a save from failing that check.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use flockstep_core::Digest;
use flockstep_core::message::checkpoint::CheckpointError;

use super::retention::Holdings;
use super::{Keeper, Ownership, first_damage};
use crate::backend::{Area, Key, Listing};
use crate::catalog::{self, Catalog};
use crate::error::{Result, cannot, split};
use crate::{ArtifactId, Collected, parallel};

/// Files that no manifest names. That holds for as long as the ownership stays locked.
#[derive(Default)]
pub(super) struct Garbage {
    claim: String,
    files: Listing,
    /// The artifacts that were dropped to make it.
    artifacts: u64,
}

impl Keeper {
    /// Collects on request. No artifact is dropped unless a checkpoint is `verified`.
    pub(crate) fn gc(&self, verified: Option<u64>) -> Result<Collected> {
        let mut ownership = self.ownership.lock();
        let mut collected = self.delete(self.prune(&mut ownership, verified)?)?;
        for size in self.model().clear() {
            collected.files += 1;
            collected.bytes += size;
        }
        Ok(collected)
    }

    /// Frees what a save wrote that was given up.
    pub(crate) fn sweep(&self) {
        let mut ownership = self.ownership.lock();
        self.tidy(self.prune(&mut ownership, None));
    }

    pub(super) fn tidy(&self, garbage: Result<Garbage>) {
        match garbage.and_then(|garbage| self.delete(garbage)) {
            // A save reports these.
            Ok(_)
            | Err(
                CheckpointError::Claimed { .. }
                | CheckpointError::NewerFormat { .. }
                | CheckpointError::Away { .. },
            ) => {}
            Err(error) => tracing::warn!(%error, "garbage stays in the store until the next save"),
        }
    }

    /// Drops the artifacts that are not kept, if a checkpoint is `verified`.
    pub(super) fn prune(
        &self,
        ownership: &mut Ownership,
        verified: Option<u64>,
    ) -> Result<Garbage> {
        let files = &*self.backend;
        let catalog = Catalog::read(files)?;
        let manifests = parallel::map(&Vec::from_iter(catalog.ids.iter().copied()), |&id| {
            // Nothing is deleted if a manifest cannot be read: even an I/O error may pass.
            let key = Key::Manifest(id);
            let unread = |damage| cannot("read", files.path(key))(format!("it {damage}"));
            let bytes = split(files.get(key))?.map_err(unread)?;
            split(catalog::decode(files, id, &bytes)).map(|read| (id, read.map_err(|_| bytes)))
        })?;
        let mut manifests = BTreeMap::from_iter(manifests);
        let claim = self.hold(ownership)?;
        if Catalog::read(files)?.ids != catalog.ids {
            // An earlier claimant made a last commit.
            return Ok(Garbage::default());
        }
        let mut stored = files.list(Area::Chunks)?;

        let mut dropped = Vec::new();
        if let Some(verified) =
            verified.filter(|&step| manifests.contains_key(&ArtifactId::full(step)))
        {
            let mut holdings = Holdings::new();
            for (&id, manifest) in &manifests {
                let whole = manifest.as_ref().ok().filter(|m| first_damage(m, &stored).is_none());
                holdings.insert(id, whole.and_then(|manifest| manifest.descriptor().ok()));
            }
            let kept = self.policy.kept(&holdings, &catalog.pins, verified);
            // The newest first, so that a delta goes before its base.
            dropped.extend(
                holdings.keys().rev().filter(|id| !kept.contains(id)).map(|&id| Key::Manifest(id)),
            );
            manifests.retain(|id, _| kept.contains(id));
        }
        let artifacts = dropped.len() as u64;
        dropped.extend(catalog.pins.difference(&catalog.ids).map(|&id| Key::Pin(id)));
        files.remove(&claim, &dropped, &|| true)?;
        metrics::counter!("flockstep_checkpoint_pruned_total").increment(artifacts);

        let mut used = BTreeSet::new();
        for manifest in manifests.values() {
            match manifest {
                Ok(manifest) => used.extend(manifest.pieces().map(|(_, piece)| piece.chunk)),
                // Whoever mends it by hand will need its chunks.
                Err(bytes) => used.extend(hashes_in(bytes)),
            }
        }
        stored.retain(|key, _| !matches!(key, Key::Chunk(hash) if used.contains(hash)));
        stored.append(&mut files.list(Area::Drafts)?);
        Ok(Garbage { claim, files: stored, artifacts })
    }

    fn delete(&self, Garbage { claim, files: stored, artifacts }: Garbage) -> Result<Collected> {
        let (files, idle) = (&*self.backend, || !self.saving.load(Ordering::SeqCst));
        if !stored.is_empty() {
            // Invariant 1: no power cut may bring back a manifest whose chunks are gone.
            files.sync(Area::Root)?;
        }
        let removed = files.remove(&claim, &Vec::from_iter(stored.keys().copied()), &idle)?;
        let bytes = stored.values().take(removed).sum();
        Ok(Collected { artifacts, files: removed as u64, bytes, deferred: removed < stored.len() })
    }
}

fn hashes_in(bytes: &[u8]) -> impl Iterator<Item = Digest> {
    let words = bytes.split(|byte| !byte.is_ascii_hexdigit());
    words.filter_map(|word| str::from_utf8(word).ok()?.parse().ok())
}
