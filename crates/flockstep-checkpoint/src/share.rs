//! A worker's part of a save, and how the receipts of all of them make a manifest.

use std::collections::BTreeMap;

use bytes::Bytes;
use flockstep_core::message::checkpoint::{Capture, CheckpointError, Receipt, Share};
use flockstep_core::{Digest, Tensor, Tensors, codec};
use serde::{Deserialize, Serialize};

use crate::backend::Files;
use crate::error::{Damage, Result, refused};
use crate::layout::{self, CHUNK, Cut, Part};
use crate::manifest::{Entries, Entry, Piece, Sections};
use crate::{parallel, union, weights};

/// What a receipt holds.
#[derive(Serialize, Deserialize)]
enum Contents {
    Chunks(Chunks),
    /// Whole tensors, with their pieces.
    Part(Outline),
}

/// One share of a state of which its writer has all.
#[derive(Serialize, Deserialize)]
struct Chunks {
    share: Share,
    /// The hash of the outline, on which all writers must agree.
    outline_hash: Digest,
    /// Only the first share brings it.
    outline: Option<Outline>,
    chunks: Vec<Digest>,
}

/// All of a state but its bytes. Its entries get their pieces at the commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outline {
    pub(crate) tensors: Sections<Entries>,
    pub(crate) values: BTreeMap<String, String>,
    /// `None` if the capture has no constants.
    pub(crate) aliases: Option<BTreeMap<String, String>>,
}

/// Stores the chunks of `share`.
pub(crate) fn write(files: &dyn Files, state: &Capture, share: Share) -> Result<Receipt> {
    let wanted = || if state.is_abandoned() { Err(CheckpointError::Abandoned) } else { Ok(()) };
    if share.index >= share.count {
        return Err(refused(format_args!("there is no share {} of {}", share.index, share.count)));
    }
    wanted()?;
    let (snapshot, none) = (state.snapshot()?, Tensors::new());
    let frozen = state.constants().map_or(&none, |constants| &constants.frozen);
    let sections = [&snapshot.model, &snapshot.state, frozen];
    let aliases = state.constants().map(|constants| constants.aliases.clone());
    if let Some(checksum) = state.checksum() {
        let tensors = union::write(files, sections, &wanted)?;
        let part = tensors.hashes(&snapshot.values);
        let values = if share.index == 0 { snapshot.values.clone() } else { BTreeMap::new() };
        let contents = encode(&Contents::Part(Outline { tensors, values, aliases }))?;
        let mut receipt = Receipt::new(checksum, contents);
        receipt.part = Some(part);
        return Ok(receipt);
    }
    sections.into_iter().flatten().try_for_each(|(name, tensor)| weights::check(name, tensor))?;
    let tensors: Vec<_> = sections.into_iter().flat_map(Tensors::values).collect();
    let cuts = layout::cut(sections.map(|all| all.values().map(|t| t.bytes.len()).collect()));

    let entries = |tensors: &Tensors, hashed: bool| {
        let entry = |(name, tensor): (&String, &Tensor)| {
            wanted().map(|()| (name.clone(), entry(name, tensor, hashed)))
        };
        tensors.iter().map(entry).collect::<Result<Entries>>()
    };
    // The whole state is hashed while the chunks are on their way to the disk.
    let (chunks, entries) = parallel::map_beside(
        layout::of_share(&cuts, share),
        |cut| wanted().and_then(|()| store(files, &gather(cut, &tensors))),
        || {
            let (model, state) = (entries(&snapshot.model, true)?, entries(&snapshot.state, true)?);
            Ok(Sections { model, state, frozen: entries(frozen, false)? })
        },
    );
    let (chunks, tensors): (_, Sections<Entries>) = (chunks?, entries?);

    let (digest, values) = (tensors.digest(&snapshot.values), snapshot.values.clone());
    let outline = Outline { tensors, values, aliases };
    let outline_hash = Digest::of(&encode(&outline)?);
    let outline = (share.index == 0).then_some(outline);
    let contents = Contents::Chunks(Chunks { share, outline_hash, outline, chunks });
    Ok(Receipt::new(digest, encode(&contents)?))
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    codec::encode(value)
        .map_err(|error| refused(format_args!("the state has too many tensors or values: {error}")))
}

/// As yet with no pieces.
pub(crate) fn entry(name: &str, tensor: &Tensor, hashed: bool) -> Entry {
    let (dtype, shape) = (tensor.dtype.name().into(), tensor.shape.clone());
    Entry { dtype, shape, digest: hashed.then(|| tensor.digest(name)), pieces: Vec::new() }
}

/// A chunk's bytes. Only small tensors are copied.
pub(crate) fn gather(cut: &Cut, tensors: &[&Tensor]) -> Bytes {
    let slice = |part: &Part| tensors[part.tensor].bytes.slice(part.bytes.clone());
    match &cut[..] {
        [part] => slice(part),
        parts => parts.iter().map(slice).collect::<Vec<_>>().concat().into(),
    }
}

pub(crate) fn store(files: &dyn Files, bytes: &Bytes) -> Result<Digest> {
    let hash = Digest::of(bytes);
    // Invariant 2: a name proves nothing. Rewriting a bad chunk also mends older checkpoints.
    let counter = if files.has_chunk(hash, bytes)? {
        "flockstep_checkpoint_reused_bytes_total"
    } else {
        files.put_chunk(hash, bytes)?;
        "flockstep_checkpoint_written_bytes_total"
    };
    metrics::counter!(counter).increment(bytes.len() as u64);
    Ok(hash)
}

/// The state that `receipts` cover, with every tensor's pieces, if they are the shares of one.
pub(crate) fn assemble(digest: Digest, receipts: &[Receipt]) -> Result<Outline, Damage> {
    let (mut shares, mut parts) = (Vec::new(), Vec::new());
    for (receipt, index) in receipts.iter().zip(0..) {
        let contents = codec::decode(&receipt.contents)
            .map_err(|error| format!("the receipt of share {index} is a {error}"))?;
        let contents = match contents {
            Contents::Chunks(contents) => contents,
            Contents::Part(part) => {
                parts.push(part);
                continue;
            }
        };
        let Share { index: found, count } = contents.share;
        if (found, count as usize) != (index, receipts.len()) {
            return Err(format!(
                "receipt {index} of {} is for share {found} of {count}",
                receipts.len()
            ));
        }
        if receipt.digest != digest {
            return Err(format!(
                "share {index} has the digest {:.12}, not {digest:.12}",
                receipt.digest
            ));
        }
        shares.push(contents);
    }
    if !parts.is_empty() {
        return union::assemble(parts);
    }
    if shares.windows(2).any(|pair| pair[0].outline_hash != pair[1].outline_hash) {
        return Err("its writers disagree on the frozen tensors".into());
    }
    let outline = shares.first_mut().and_then(|first| first.outline.take());
    let mut outline = outline.ok_or("no receipt lists its tensors")?;

    let sizes =
        |entries: &Entries| entries.values().map(Entry::size).collect::<Result<Vec<_>, _>>();
    let [model, state, frozen] = outline.tensors.each().map(sizes);
    let sections = [model?, state?, frozen?];
    // Receipts come over the network, so sizes are believed only as far as there are chunks.
    let chunks: usize = shares.iter().map(|share| share.chunks.len()).sum();
    if sections.iter().flatten().map(|&size| size as u128).sum::<u128>() > (chunks * CHUNK) as u128
    {
        return Err("its chunks cannot hold its tensors".into());
    }
    let cuts = layout::cut(sections);
    if let Some(short) =
        shares.iter().find(|s| s.chunks.len() != layout::of_share(&cuts, s.share).len())
    {
        return Err(format!("share {} has other chunks than its own", short.share.index));
    }
    place(&mut outline.tensors, &cuts, shares.iter().flat_map(|share| &share.chunks));
    Ok(outline)
}

/// Gives the `tensors` their pieces, from the hash of each of their `cuts`.
pub(crate) fn place<'a>(
    tensors: &mut Sections<Entries>,
    cuts: &[Cut],
    chunks: impl IntoIterator<Item = &'a Digest>,
) {
    let mut entries = Vec::from_iter(tensors.each_mut().into_iter().flat_map(Entries::values_mut));
    entries.iter_mut().for_each(|entry| entry.pieces.clear());
    for (cut, &chunk) in cuts.iter().zip(chunks) {
        let mut offset = 0;
        for Part { tensor, bytes } in cut {
            entries[*tensor].pieces.push(Piece { chunk, offset, length: bytes.len() });
            offset += bytes.len();
        }
    }
}
