//! The store, as its tools use it. All of them are safe beside a save.
//!
//! Chunks are read and hashed by the caller, so that no relayed call takes long.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::Path;

use flockstep_core::message::checkpoint::CheckpointError;

use crate::backend::{Area, Key};
use crate::catalog::{self, Catalog};
use crate::draft::Target;
use crate::error::{Fault, Result, cannot, split};
use crate::folders::{INDEX, Index, WHOLE};
use crate::manifest::Manifest;
use crate::store::Reach;
use crate::weights::{self, Outgoing};
use crate::{Artifact, ArtifactId, Collected, Store, parallel, read};

impl Store {
    /// Every artifact, oldest first. It reads no chunk, so the only damage that it finds is a bad
    /// manifest, or a chunk that is missing or short.
    pub fn list(&self) -> Result<Vec<Artifact>, CheckpointError> {
        self.inspect(None, false)
    }

    /// Like [`list`](Self::list), but it checks every hash: of `id`, or else of every artifact.
    pub fn verify(&self, id: Option<ArtifactId>) -> Result<Vec<Artifact>, CheckpointError> {
        let found = self.inspect(id, true)?;
        match id {
            Some(id) if found.is_empty() => Err(self.lacks(id)),
            _ => Ok(found),
        }
    }

    fn lacks(&self, id: ArtifactId) -> CheckpointError {
        CheckpointError::NotFound { path: self.location().into(), what: id.to_string() }
    }

    fn inspect(&self, only: Option<ArtifactId>, hash: bool) -> Result<Vec<Artifact>> {
        let files = self.files();
        let mut catalog = Catalog::read(files)?;
        catalog.ids.retain(|&id| only.is_none_or(|only| id == only));
        let (manifests, stored) = (catalog.manifests(files)?, files.list(Area::Chunks)?);
        let (mut hashed, mut damaged, mut artifacts) =
            (BTreeSet::new(), BTreeMap::new(), Vec::new());
        for (id, own) in manifests {
            let whole = match id.base() {
                Some(_) if own.is_ok() => split(catalog::resolved(files, id))?,
                _ => own.clone(),
            };
            if hash && let Ok(whole) = &whole {
                let chunks = whole.pieces().map(|(_, piece)| piece.chunk);
                let new: Vec<_> = chunks.filter(|&chunk| hashed.insert(chunk)).collect();
                let check = |&chunk: &_| {
                    split(read::chunk(files, chunk)).map(|read| Some((chunk, read.err()?)))
                };
                damaged.extend(parallel::map(&new, check)?.into_iter().flatten());
            }
            let (own, pinned) = (own.ok(), catalog.pins.contains(&id));
            let mut descriptor = own.as_ref().and_then(|own| own.descriptor().ok());
            descriptor.iter_mut().for_each(|descriptor| descriptor.pinned = pinned);
            let pieces = own.iter().flat_map(Manifest::pieces);
            let chunks: BTreeSet<_> = pieces.map(|(_, piece)| Key::Chunk(piece.chunk)).collect();
            artifacts.push(Artifact {
                id,
                path: files.path(Key::Manifest(id)),
                descriptor,
                base_head: own.and_then(|own| Some(own.base?.chain)),
                pinned,
                bytes: chunks.iter().filter_map(|key| stored.get(key)).sum(),
                damage: whole.map_or_else(
                    |damage| vec![damage],
                    |m| catalog::chunk_damage(&m, &stored, &damaged),
                ),
            });
        }
        // What a commit pruned meanwhile is gone, not damaged.
        let now = Catalog::read(files)?;
        artifacts.retain(|artifact| artifact.damage.is_empty() || now.ids.contains(&artifact.id));
        Ok(artifacts)
    }

    /// Writes the whole model of `id` as a safetensors file, whole or not at all. Only a few chunks
    /// are in memory at a time. A `path` that ends in a slash is a new folder. A large model becomes
    /// several files in it, and their index is written last.
    pub fn export(&self, id: ArtifactId, path: impl AsRef<Path>) -> Result<(), CheckpointError> {
        let (files, path) = (self.files(), path.as_ref());
        let is_folder = path.to_string_lossy().ends_with('/');
        // The rename would replace a device or a link, such as `/dev/stdout`, and not write to it.
        if !is_folder && fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(cannot("write", path)("it is not a regular file"));
        }
        if is_folder && fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(cannot("write", path)("it is not empty"));
        }
        let explain = |fault| match fault {
            Fault::Failed(error) => error,
            Fault::Damage(cause) => {
                match Catalog::read(files).and_then(|now| now.require(files, id)) {
                    Ok(()) => CheckpointError::Damaged { id: id.to_string(), cause },
                    Err(error) => error,
                }
            }
        };
        let Manifest { tensors, aliases, revision, .. } =
            catalog::resolved(files, id).map_err(explain)?;
        let mut model: BTreeMap<_, _> = tensors.model.iter().chain(&tensors.frozen).collect();
        // PyTorch's loader for safetensors refuses a tied tensor under a second name.
        for (alias, name) in aliases.iter().filter(|_| revision.get("python").is_none()) {
            model.extend(model.get(name).map(|&entry| (alias, entry)));
        }
        let sizes = model.iter().map(|(&name, entry)| (name, entry.size().unwrap_or(0)));
        let index = Index::of(sizes).filter(|_| is_folder);
        let mut targets = BTreeMap::<_, Vec<_>>::new();
        for (name, entry) in model {
            let dtype = entry.dtype().map_err(|damage| explain(damage.into()))?;
            let file = index.as_ref().map_or(WHOLE, |index| &index.weight_map[name]);
            let slots = targets.entry(if is_folder { path.join(file) } else { path.into() });
            slots.or_default().push(Outgoing { name, dtype, shape: &entry.shape, source: entry });
        }
        for (path, mut slots) in targets {
            let header = weights::header(&mut slots)?;
            let entries: Vec<_> = slots.iter().map(|slot| (slot.name, slot.source)).collect();
            Target { path: path.clone() }.write(|file| {
                let mut write =
                    |bytes: &[u8]| file.write_all(bytes).map_err(cannot("write", &path));
                write(&header)?;
                read::stream(files, &entries, |_, bytes| write(bytes)).map_err(explain)
            })?;
        }
        let (Some(index), path) = (index, path.join(INDEX)) else { return Ok(()) };
        Target { path: path.clone() }.write(|file| {
            serde_json::to_writer_pretty(file, &index).map_err(cannot("write", &path))
        })
    }

    /// Makes a serve or delta artifact from the checkpoint of its step, which is verified first.
    /// It copies no tensor. The artifact starts pinned, and is collected once it is unpinned.
    pub fn derive(&self, id: ArtifactId) -> Result<(), CheckpointError> {
        for source in [ArtifactId::full(id.step)].into_iter().chain(id.base()) {
            if let Some(cause) =
                self.verify(Some(source))?.into_iter().flat_map(|a| a.damage).next()
            {
                return Err(CheckpointError::Damaged { id: source.to_string(), cause });
            }
        }
        match &*self.reach {
            Reach::Direct(keeper) => keeper.derive(id),
            Reach::Relayed(relay) => relay.derive(id),
        }
    }

    /// Says whether `id` is kept however old it gets.
    pub fn pin(&self, id: ArtifactId, pinned: bool) -> Result<(), CheckpointError> {
        match &*self.reach {
            Reach::Direct(keeper) => keeper.pin(id, pinned),
            Reach::Relayed(relay) => relay.pin(id, pinned),
        }
    }

    /// Deletes the artifacts that are no longer kept, the chunks that none names, and what killed
    /// writers left. It drops no artifact unless it has verified a checkpoint that stays.
    pub fn gc(&self) -> Result<Collected, CheckpointError> {
        let mut verified = None;
        for id in Catalog::read(self.files())?.checkpoints() {
            if self.inspect(Some(id), true)?.iter().any(|artifact| artifact.damage.is_empty()) {
                verified = Some(id.step);
                break;
            }
        }
        match &*self.reach {
            Reach::Direct(keeper) => keeper.gc(verified),
            Reach::Relayed(relay) => relay.gc(verified),
        }
    }
}
