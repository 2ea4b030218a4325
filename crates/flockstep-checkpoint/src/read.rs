//! Chunks back to tensors.

use std::collections::BTreeMap;

use bytes::Bytes;
use flockstep_core::message::checkpoint::{Checkpoint, CheckpointError, Restored};
use flockstep_core::workload::{Section, Selection};
use flockstep_core::{Digest, Snapshot, Tensor, Tensors};

use crate::ArtifactId;
use crate::backend::{Files, Key};
use crate::catalog::{self, Catalog, about_chunk};
use crate::error::{Fault, Result, split};
use crate::manifest::{Entries, Entry};
use crate::parallel::{self, LANES};

/// How often a restore starts again because checkpoints came or went while it read.
const ATTEMPTS: usize = 4;

/// A chunk that has its hash (invariant 2).
pub(crate) fn chunk(files: &dyn Files, hash: Digest) -> Result<Bytes, Fault> {
    let bytes = files.get(Key::Chunk(hash))?;
    if Digest::of(&bytes) != hash {
        return Err(Fault::Damage("does not match its hash".into()));
    }
    metrics::counter!("flockstep_checkpoint_read_bytes_total").increment(bytes.len() as u64);
    Ok(bytes)
}

/// Hands `sink` the bytes of `tensors` in order, each run with its tensor's index. It holds at most
/// twice [`LANES`] chunks.
pub(crate) fn stream(
    files: &dyn Files,
    tensors: &[(&String, &Entry)],
    mut sink: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<(), Fault> {
    let pieces =
        tensors.iter().enumerate().flat_map(|(i, (_, e))| e.pieces.iter().map(move |p| (i, p)));
    let pieces: Vec<_> = pieces.collect();
    let last_use: BTreeMap<_, _> =
        pieces.iter().enumerate().map(|(at, (_, p))| (p.chunk, at)).collect();
    let mut held = BTreeMap::<Digest, Bytes>::new();
    for (at, &(tensor, piece)) in pieces.iter().enumerate() {
        if !held.contains_key(&piece.chunk) {
            // A chunk of small tensors is needed again after each large one between them.
            held = held.into_iter().filter(|(hash, _)| last_use[hash] > at).take(LANES).collect();
            let mut wanted = Vec::<(Digest, usize)>::new();
            for &(tensor, next) in &pieces[at..] {
                if wanted.len() == LANES {
                    break;
                }
                if !held.contains_key(&next.chunk) && wanted.iter().all(|w| w.0 != next.chunk) {
                    wanted.push((next.chunk, tensor));
                }
            }
            held.extend(parallel::map(&wanted, |&(hash, tensor)| {
                let named = |damage: String| about_chunk(tensors[tensor].0, hash, &damage);
                Ok::<_, Fault>((hash, split(chunk(files, hash))?.map_err(named)?))
            })?);
        }
        let bytes = held[&piece.chunk].get(piece.offset..piece.offset + piece.length);
        sink(
            tensor,
            bytes.ok_or_else(|| about_chunk(tensors[tensor].0, piece.chunk, "is cut short"))?,
        )?;
    }
    Ok(())
}

/// Those that are not `wanted` are absent.
fn tensors(
    files: &dyn Files,
    entries: &Entries,
    wanted: impl Fn(&str) -> bool,
) -> Result<Tensors, Fault> {
    let (entries, absent): (Vec<_>, Vec<_>) = entries.iter().partition(|(name, _)| wanted(name));
    let mut contents = Vec::new();
    for (name, entry) in &entries {
        let mut bytes = Vec::new();
        let bad = |cause| CheckpointError::Refused { cause: format!("tensor {name}: {cause}") };
        bytes.try_reserve_exact(entry.size()?).map_err(bad)?;
        contents.push(bytes);
    }
    stream(files, &entries, |index, bytes| {
        contents[index].extend_from_slice(bytes);
        Ok(())
    })?;
    let tensor = |((name, entry), bytes): ((&String, &Entry), Vec<u8>)| {
        Ok((
            name.clone(),
            Tensor { dtype: entry.dtype()?, shape: entry.shape.clone(), bytes: bytes.into() },
        ))
    };
    let absent = absent.into_iter().map(|entry| (entry, Vec::new()));
    entries.into_iter().zip(contents).chain(absent).map(tensor).collect()
}

/// The state of `id`. Frozen tensors are not read: the factory rebuilds them.
pub(crate) fn checkpoint(
    files: &dyn Files,
    id: ArtifactId,
    wanted: &Selection,
) -> Result<Checkpoint, Fault> {
    let manifest = catalog::manifest(files, id)?;
    let head = manifest.descriptor()?.head;
    let mut snapshot = Snapshot::default();
    snapshot.model = tensors(files, &manifest.tensors.model, |it| wanted.has(Section::Model, it))?;
    snapshot.state = tensors(files, &manifest.tensors.state, |it| wanted.has(Section::State, it))?;
    snapshot.values = manifest.values;
    let mut hashes = manifest.tensors.hashes(&snapshot.values);
    if !hashes.merge(&snapshot.hashes()) || hashes.digest() != manifest.digest {
        return Err(Fault::Damage("its state does not match its digest".into()));
    }
    Ok(Checkpoint::new(head, manifest.digest, snapshot))
}

pub(crate) fn restore(
    files: &dyn Files,
    wanted: &Selection,
    latest: u64,
) -> Result<Option<Restored>> {
    let is_early = |id: &ArtifactId| id.step <= latest;
    let list = || Ok(Vec::from_iter(Catalog::read(files)?.checkpoints().filter(is_early)));
    let mut ids = list()?;
    for _ in 1..ATTEMPTS {
        let restored = newest_intact(files, &ids, wanted);
        if matches!(&restored, Ok(Some(Restored { skipped, .. })) if skipped.is_empty()) {
            return restored;
        }
        // What looked like damage may have been a commit that pruned as we read.
        let listed = std::mem::replace(&mut ids, list()?);
        if listed == ids {
            return restored;
        }
    }
    newest_intact(files, &ids, wanted)
}

fn newest_intact(
    files: &dyn Files,
    ids: &[ArtifactId],
    wanted: &Selection,
) -> Result<Option<Restored>> {
    let mut skipped = Vec::new();
    for &id in ids {
        match split(checkpoint(files, id, wanted))? {
            Ok(checkpoint) => {
                let mut restored = Restored::new(checkpoint);
                restored.skipped = skipped;
                return Ok(Some(restored));
            }
            Err(damage) => skipped.push(format!("step {}: {damage}", id.step)),
        }
        metrics::counter!("flockstep_checkpoint_skipped_total").increment(1);
    }
    if skipped.is_empty() {
        return Ok(None);
    }
    // Invariant 3.
    Err(CheckpointError::NoneIntact { path: files.location().into(), problems: skipped })
}
