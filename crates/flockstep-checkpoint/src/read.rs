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
const MISMATCH: &str = "its state does not match its digest";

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

/// Those that are not `wanted` are absent. Each of the others is checked against its digest, and
/// rounded if it is wanted so, before the next is read.
fn tensors(
    files: &dyn Files,
    (section, entries): (Section, &Entries),
    wanted: &Selection,
) -> Result<Tensors, Fault> {
    let mut tensors = Tensors::new();
    for (name, entry) in entries {
        let (dtype, shape, bytes) = (entry.dtype()?, entry.shape.clone(), Bytes::new());
        tensors.insert(name.clone(), Tensor { dtype, shape, bytes });
    }
    let entries = Vec::from_iter(entries.iter().filter(|(name, _)| wanted.has(section, name)));
    let mut contents = Vec::new();
    for (name, entry) in &entries {
        let (mut bytes, size) = (Vec::new(), entry.size()?);
        let bad = |cause| CheckpointError::Refused { cause: format!("tensor {name}: {cause}") };
        bytes.try_reserve_exact(size).map_err(bad)?;
        contents.push((bytes, size));
    }
    let mut intact = 0;
    let mut finish = |(name, entry): (&String, &Entry), bytes: Vec<u8>| {
        tensors.entry(name.clone()).and_modify(|tensor| {
            tensor.bytes = bytes.into();
            intact += usize::from(entry.digest == Some(tensor.digest(name)));
            wanted.rounding(section, name).inspect(|&to| *tensor = tensor.clone().rounded(to));
        });
    };
    let empty = entries.iter().zip(&contents).filter(|(_, content)| content.1 == 0);
    empty.for_each(|(&entry, _)| finish(entry, Vec::new()));
    stream(files, &entries, |index, piece| {
        let (bytes, size) = &mut contents[index];
        bytes.extend_from_slice(piece);
        if bytes.len() == *size && !piece.is_empty() {
            finish(entries[index], std::mem::take(bytes));
        }
        Ok(())
    })?;
    if intact == entries.len() { Ok(tensors) } else { Err(Fault::Damage(MISMATCH.into())) }
}

/// The state of `id`. Frozen tensors are not read: the factory rebuilds them.
pub(crate) fn checkpoint(
    files: &dyn Files,
    id: ArtifactId,
    wanted: &Selection,
) -> Result<Checkpoint, Fault> {
    let manifest = catalog::manifest(files, id)?;
    let head = manifest.descriptor()?.head;
    if manifest.tensors.digest(&manifest.values) != manifest.digest {
        return Err(Fault::Damage(MISMATCH.into()));
    }
    let mut snapshot = Snapshot::default();
    snapshot.model = tensors(files, (Section::Model, &manifest.tensors.model), wanted)?;
    snapshot.state = tensors(files, (Section::State, &manifest.tensors.state), wanted)?;
    snapshot.values = manifest.values;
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
