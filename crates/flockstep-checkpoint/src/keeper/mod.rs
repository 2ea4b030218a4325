//! The one writer of manifests, and the one that deletes (invariant 5).

mod aside;
mod collect;
mod retention;

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use flockstep_core::Config;
use flockstep_core::message::checkpoint::{CheckpointError, Descriptor, Receipt};
use parking_lot::Mutex;

use crate::backend::{self, Area, Backend, Key, Listing};
use crate::catalog::{self, Catalog};
use crate::draft::{Nonce, Target};
use crate::error::{Result, cannot, if_found, refused, split};
use crate::manifest::{Entries, Manifest};
use crate::{ArtifactId, Kind, share};

/// The file in a run directory that holds the first half of its claims, and where it was written.
const IDENTITY: &str = ".store-id";

pub(crate) struct Keeper {
    pub(crate) backend: Box<dyn Backend>,
    run_dir: PathBuf,
    policy: retention::Policy,
    /// Whether workers may be writing chunks that no manifest names yet.
    saving: AtomicBool,
    ownership: Mutex<Ownership>,
}

#[derive(Default)]
struct Ownership {
    claim: Option<String>,
    /// Whether an elected claimant still has the right to be one.
    leads: Option<Box<dyn Fn() -> bool + Send>>,
    /// The frozen tensors and the aliases of the last commit.
    constants: Option<(Entries, BTreeMap<String, String>)>,
}

impl Keeper {
    pub(crate) fn open(config: &Config) -> Result<Self> {
        Ok(Self {
            backend: backend::open(config)?,
            run_dir: config.run_dir.clone(),
            policy: retention::Policy {
                last: config.keep_checkpoints,
                best: config.keep_best.clone(),
            },
            saving: AtomicBool::new(false),
            ownership: Mutex::default(),
        })
    }

    pub(crate) fn model(&self) -> Target {
        Target { path: self.run_dir.join("model.safetensors") }
    }

    pub(crate) fn claim(&self) -> Result<()> {
        self.take(&mut self.ownership.lock()).map(drop)
    }

    pub(crate) fn elect(&self, leads: Box<dyn Fn() -> bool + Send>) {
        self.ownership.lock().leads = Some(leads);
    }

    fn take(&self, ownership: &mut Ownership) -> Result<String> {
        let check_lead =
            |ownership: &Ownership| match ownership.leads.as_ref().is_none_or(|leads| leads()) {
                true => Ok(()),
                false => Err(CheckpointError::Claimed { path: self.backend.location().into() }),
            };
        check_lead(ownership)?;
        let identity = match self.identity()? {
            Some(identity) => identity,
            None => {
                let (identity, file) = (Nonce::new(), Target { path: self.run_dir.join(IDENTITY) });
                file.write(|draft| {
                    let line = format!("{identity} {}\n", self.place()?);
                    draft.write_all(line.as_bytes()).map_err(cannot("write", &file.path))
                })?;
                identity
            }
        };
        let claim = format!("{identity}-{}", Nonce::new());
        self.backend.claim(&claim)?;
        // If it leads even now, any successor's claim comes after this one and replaces it.
        check_lead(ownership)?;
        Ok(ownership.claim.insert(claim).clone())
    }

    /// The run directory's device and inode, which a copy of it does not share.
    fn place(&self) -> Result<String> {
        let folder = self.run_dir.join(".");
        let found = fs::metadata(&folder).map_err(cannot("read", folder))?;
        Ok(format!("{}:{}", found.dev(), found.ino()))
    }

    /// A copy of the run directory has no identity, unless the store was copied with it.
    fn identity(&self) -> Result<Option<Nonce>> {
        let path = self.run_dir.join(IDENTITY);
        let bytes = if_found(fs::read(&path)).map_err(cannot("read", path))?.unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let Some((identity, place)) = text.trim().split_once(' ') else { return Ok(None) };
        let store = Path::new(self.backend.location());
        let is_inside = store == self.run_dir.join("checkpoints") && !store.is_symlink();
        let is_ours = is_inside || place == self.place()?;
        Ok(Nonce::parse(identity).filter(|_| is_ours))
    }

    /// The claim under which to make a change. Without one, it takes a store that is nobody's, or
    /// that this run directory had last: the directory's lock keeps that claimant's successors apart.
    fn hold(&self, ownership: &mut Ownership) -> Result<String> {
        let claims = self.backend.claims()?;
        let may_take = match &ownership.claim {
            Some(claim) if claims.contains(claim) => return Ok(claim.clone()),
            Some(_) => claims.is_empty() || ownership.leads.is_some(),
            None => {
                let own = self.identity()?.map(|identity| format!("{identity}-"));
                claims.iter().all(|claim| own.as_ref().is_some_and(|own| claim.starts_with(own)))
            }
        };
        if !may_take {
            return Err(CheckpointError::Claimed { path: self.backend.location().into() });
        }
        self.take(ownership)
    }

    /// Opens or closes a save. It takes no lock, so that it ends a collection in progress.
    pub(crate) fn set_saving(&self, saving: bool) {
        self.saving.store(saving, Ordering::SeqCst);
    }

    /// Calls `durable` once the checkpoint is, and before the slow work of deleting old chunks.
    /// Those are chosen by then, so they include none that the next save writes anew.
    pub(crate) fn commit(
        &self,
        descriptor: &Descriptor,
        receipts: &[Receipt],
        durable: impl FnOnce(),
    ) -> Result<()> {
        let mut ownership = self.ownership.lock();
        let committed = self.complete(&mut ownership, descriptor, receipts);
        self.set_saving(false);
        if matches!(committed, Err(CheckpointError::Away { .. })) {
            return committed;
        }
        // After a failure, this frees only the space that the save took.
        let garbage = self.prune(&mut ownership, committed.is_ok().then_some(descriptor.head.step));
        let committed = committed.map(|()| durable());
        self.tidy(garbage);
        committed
    }

    fn complete(
        &self,
        ownership: &mut Ownership,
        descriptor: &Descriptor,
        receipts: &[Receipt],
    ) -> Result<()> {
        let (files, step) = (&*self.backend, descriptor.head.step);
        let incomplete = |cause| CheckpointError::Incomplete { step, cause };
        let outline = share::assemble(descriptor.digest, receipts).map_err(incomplete)?;
        let mut manifest = Manifest::new(descriptor)?;
        (manifest.tensors, manifest.values) = (outline.tensors, outline.values);
        match (outline.aliases, &ownership.constants) {
            (Some(aliases), _) => manifest.aliases = aliases,
            (None, Some(last)) => (manifest.tensors.frozen, manifest.aliases) = last.clone(),
            (None, None) => {
                return Err(incomplete("a first save must bring the frozen tensors".into()));
            }
        }
        manifest.check_digest().map_err(incomplete)?;

        // A newer release's store is left as it is.
        if let Some(newest) = Catalog::read(files)?.checkpoints().next() {
            drop(split(catalog::manifest(files, newest))?);
        }
        let claim = self.hold(ownership)?;
        if let Some(damage) = first_damage(&manifest, &files.list(Area::Chunks)?) {
            return Err(incomplete(format!("{damage} in {}", files.location())));
        }
        // Invariant 1: writers sync each chunk's bytes, and this all their names.
        files.sync(Area::Chunks)?;
        self.publish(&claim, ArtifactId::full(step), &manifest, descriptor.pinned)?;
        ownership.constants = Some((manifest.tensors.frozen, manifest.aliases));
        Ok(())
    }

    /// The pin comes first, so that no crash leaves the artifact without it.
    fn publish(
        &self,
        claim: &str,
        id: ArtifactId,
        manifest: &Manifest,
        pinned: bool,
    ) -> Result<()> {
        if pinned {
            self.backend.publish(claim, Key::Pin(id), Bytes::new())?;
        }
        self.backend.publish(claim, Key::Manifest(id), manifest.encode()?.into())
    }

    /// Adds an artifact whose chunks were all just written.
    pub(crate) fn add(&self, id: ArtifactId, manifest: &Manifest, pinned: bool) -> Result<()> {
        let claim = self.hold(&mut self.ownership.lock())?;
        self.backend.sync(Area::Chunks)?;
        self.publish(&claim, id, manifest, pinned)
    }

    pub(crate) fn put(&self, key: Key, bytes: Bytes) -> Result<()> {
        let mut ownership = self.ownership.lock();
        self.backend.publish(&self.hold(&mut ownership)?, key, bytes)
    }

    pub(crate) fn pin(&self, id: ArtifactId, pinned: bool) -> Result<()> {
        let (mut ownership, files) = (self.ownership.lock(), &*self.backend);
        Catalog::read(files)?.require(files, id)?;
        drop(split(catalog::manifest(files, id))?);
        let claim = self.hold(&mut ownership)?;
        if pinned {
            return files.publish(&claim, Key::Pin(id), Bytes::new());
        }
        files.remove(&claim, &[Key::Pin(id)], &|| true)?;
        files.sync(Area::Root)
    }

    /// Makes `id` from the checkpoint of its step. It names chunks that are already there.
    pub(crate) fn derive(&self, id: ArtifactId) -> Result<()> {
        let (mut ownership, files) = (self.ownership.lock(), &*self.backend);
        let (catalog, stored) = (Catalog::read(files)?, files.list(Area::Chunks)?);
        let source = |step| {
            let id = ArtifactId::full(step);
            catalog.require(files, id)?;
            let whole = |manifest| first_damage(&manifest, &stored).map_or(Ok(manifest), Err);
            let manifest = split(catalog::manifest(files, id))?.and_then(whole);
            manifest.map_err(|cause| CheckpointError::Damaged { id: id.to_string(), cause })
        };
        let mut manifest = source(id.step)?;
        match id.kind {
            Kind::Serve => {
                manifest.tensors.state.clear();
                manifest.values.clear();
            }
            Kind::Delta { base } if base < id.step => {
                manifest = catalog::subtract(manifest, &source(base)?)
            }
            Kind::Delta { .. } => return Err(refused("a delta's base must be an earlier step")),
            Kind::Full | Kind::Abandoned { .. } => {
                return Err(refused("only a save makes a full checkpoint"));
            }
        }
        manifest.id = id.to_string();
        self.publish(&self.hold(&mut ownership)?, id, &manifest, true)
    }
}

fn first_damage(manifest: &Manifest, stored: &Listing) -> Option<String> {
    catalog::chunk_damage(manifest, stored, &BTreeMap::new()).into_iter().next()
}
