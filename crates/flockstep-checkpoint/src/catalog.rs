//! Which artifacts a store has, and what their manifests say.

use std::collections::{BTreeMap, BTreeSet};

use flockstep_core::Digest;
use flockstep_core::message::checkpoint::CheckpointError;

use crate::backend::{Area, Files, Key, Listing};
use crate::error::{Damage, Fault, Result, split};
use crate::manifest::{Base, Manifest};
use crate::{ArtifactId, Kind, parallel};

/// The store's root at one moment.
pub(crate) struct Catalog {
    pub(crate) ids: BTreeSet<ArtifactId>,
    pub(crate) pins: BTreeSet<ArtifactId>,
}

/// A manifest, or what is wrong with it.
pub(crate) type Manifests = BTreeMap<ArtifactId, Result<Manifest, Damage>>;

impl Catalog {
    pub(crate) fn read(files: &dyn Files) -> Result<Self> {
        let mut catalog = Self { ids: BTreeSet::new(), pins: BTreeSet::new() };
        for key in files.list(Area::Root)?.into_keys() {
            match key {
                Key::Manifest(id) => drop(catalog.ids.insert(id)),
                Key::Pin(id) => drop(catalog.pins.insert(id)),
                Key::Chunk(_) | Key::Draft(_) | Key::Tenants => {}
            }
        }
        Ok(catalog)
    }

    /// The checkpoints, intact or not, newest first.
    pub(crate) fn checkpoints(&self) -> impl Iterator<Item = ArtifactId> {
        self.ids.iter().rev().copied().filter(|id| id.kind == Kind::Full)
    }

    pub(crate) fn require(&self, files: &dyn Files, id: ArtifactId) -> Result<()> {
        if self.ids.contains(&id) {
            return Ok(());
        }
        Err(CheckpointError::NotFound { path: files.location().into(), what: id.to_string() })
    }

    /// Every manifest. It is an error if a newer release wrote one.
    pub(crate) fn manifests(&self, files: &dyn Files) -> Result<Manifests> {
        let ids = Vec::from_iter(self.ids.iter().copied());
        Ok(parallel::map(&ids, |&id| split(manifest(files, id)).map(|read| (id, read)))?
            .into_iter()
            .collect())
    }
}

/// The manifest of `id`, as it is stored.
pub(crate) fn manifest(files: &dyn Files, id: ArtifactId) -> Result<Manifest, Fault> {
    let key = Key::Manifest(id);
    let bytes = split(files.get(key))?.map_err(|damage| format!("its manifest {damage}"))?;
    decode(files, id, &bytes)
}

/// The same from its `bytes`.
pub(crate) fn decode(files: &dyn Files, id: ArtifactId, bytes: &[u8]) -> Result<Manifest, Fault> {
    let manifest = Manifest::decode(bytes, id, files.path(Key::Manifest(id)))?;
    if id.kind == Kind::Full {
        manifest.check_digest()?;
    }
    Ok(manifest)
}

/// The manifest of `id`, with what a delta takes from its base.
pub(crate) fn resolved(files: &dyn Files, id: ArtifactId) -> Result<Manifest, Fault> {
    let own = manifest(files, id)?;
    let Some(base) = id.base() else { return Ok(own) };
    let base =
        split(manifest(files, base))?.map_err(|damage| format!("its base {base}: {damage}"))?;
    Ok(apply(own, base)?)
}

/// What `manifest` has that `base` has not.
pub(crate) fn subtract(mut manifest: Manifest, base: &Manifest) -> Manifest {
    let mut link =
        Base { chain: base.commit.chain, digest: base.digest, removed: Default::default() };
    let sections = manifest.tensors.each_mut().into_iter().zip(base.tensors.each());
    for ((own, old), removed) in sections.zip(link.removed.each_mut()) {
        removed.extend(old.keys().filter(|&name| !own.contains_key(name)).cloned());
        // A small tensor's pieces change with its neighbours, but its digest does not.
        own.retain(|name, new| {
            !old.get(name)
                .is_some_and(|old| old == new || (old.digest.is_some() && old.digest == new.digest))
        });
    }
    manifest.base = Some(link);
    manifest
}

fn apply(mut delta: Manifest, mut base: Manifest) -> Result<Manifest, Damage> {
    let link = delta
        .base
        .as_ref()
        .filter(|link| (link.chain, link.digest) == (base.commit.chain, base.digest));
    let link = link.ok_or_else(|| format!("its base {} has been replaced by another", base.id))?;
    let sections = delta.tensors.each_mut().into_iter().zip(base.tensors.each_mut());
    for ((own, old), removed) in sections.zip(link.removed.each()) {
        removed.iter().for_each(|name| drop(old.remove(name)));
        old.append(own);
    }
    delta.tensors = base.tensors;
    delta.check_digest().map(|()| delta)
}

/// What is wrong with the chunks of `manifest`, once for each, as far as their sizes tell and
/// `damaged` knows.
pub(crate) fn chunk_damage(
    manifest: &Manifest,
    stored: &Listing,
    damaged: &BTreeMap<Digest, Damage>,
) -> Vec<Damage> {
    let mut found = BTreeMap::new();
    for (name, piece) in manifest.pieces() {
        let damage = match (damaged.get(&piece.chunk), stored.get(&Key::Chunk(piece.chunk))) {
            (Some(damage), _) => damage,
            (_, None) => "is missing",
            (_, Some(&size)) if size < (piece.offset + piece.length) as u64 => "is cut short",
            _ => continue,
        };
        found.entry(piece.chunk).or_insert_with(|| about_chunk(name, piece.chunk, damage));
    }
    found.into_values().collect()
}

pub(crate) fn about_chunk(tensor: &str, hash: Digest, damage: &str) -> Damage {
    format!("tensor {tensor}: chunk {hash:.16} {damage}")
}
