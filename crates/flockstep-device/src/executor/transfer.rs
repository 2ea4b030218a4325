//! A snapshot as one stream of bytes, of which each donor sends an equal part.
//!
//! The stream is the header's length as a little-endian `u64`, the header, and the raw tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use flockstep_core::{Buffer, DType, Pool, Snapshot, Tensor, Tensors, WorkloadError, codec};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Header {
    model: Vec<Entry>,
    state: Vec<Entry>,
    values: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

/// Part `part` of `parts` of the stream.
pub(super) fn encode(
    snapshot: &Snapshot,
    part: u32,
    parts: u32,
    pool: &Pool,
) -> Result<Buffer, WorkloadError> {
    let entries = |tensors: &Tensors| {
        let entry = |(name, Tensor { dtype, shape, bytes }): (&String, &Tensor)| Entry {
            name: name.clone(),
            dtype: *dtype,
            shape: shape.clone(),
            bytes: bytes.len(),
        };
        tensors.iter().map(entry).collect()
    };
    let header = Header {
        model: entries(&snapshot.model),
        state: entries(&snapshot.state),
        values: snapshot.values.clone(),
    };
    let header = codec::encode(&header).map_err(WorkloadError::failed)?;
    let length = (header.len() as u64).to_le_bytes();
    let tensors = snapshot.model.values().chain(snapshot.state.values());
    let pieces: Vec<&[u8]> =
        [&length[..], &header].into_iter().chain(tensors.map(|t| &t.bytes[..])).collect();

    let total: usize = pieces.iter().map(|piece| piece.len()).sum();
    let [mut skip, end] = [part, part + 1].map(|edge| total * edge as usize / parts as usize);
    let mut buffer = pool.take(end - skip)?;
    let mut room = &mut buffer[..];
    for piece in pieces {
        let wanted = &piece[skip.min(piece.len())..];
        skip = skip.saturating_sub(piece.len());
        let (filled, rest) = room.split_at_mut(wanted.len().min(room.len()));
        filled.copy_from_slice(&wanted[..filled.len()]);
        room = rest;
    }
    Ok(buffer)
}

/// The snapshot whose stream is `parts`, in order.
pub(super) fn decode(parts: Vec<Arc<Buffer>>) -> Result<Snapshot, WorkloadError> {
    let stream = match <[_; 1]>::try_from(parts) {
        Ok([whole]) => {
            Arc::try_unwrap(whole).map_or_else(|it| it.to_vec().into(), Bytes::from_owner)
        }
        Err(parts) => {
            let mut stream = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
            parts.into_iter().for_each(|part| stream.extend_from_slice(&part));
            stream.into()
        }
    };
    parse(stream).ok_or_else(|| WorkloadError::failed("the donors' parts do not make one state"))
}

fn parse(mut stream: Bytes) -> Option<Snapshot> {
    let mut take = |bytes: usize| (bytes <= stream.len()).then(|| stream.split_to(bytes));
    let length = u64::from_le_bytes(*take(8)?.first_chunk()?);
    let header: Header = codec::decode(&take(length.try_into().ok()?)?).ok()?;
    let mut tensor = |Entry { name, dtype, shape, bytes }| {
        Some((name, Tensor { dtype, shape, bytes: take(bytes)? }))
    };

    let mut snapshot = Snapshot::default();
    snapshot.model = header.model.into_iter().map(&mut tensor).collect::<Option<_>>()?;
    snapshot.state = header.state.into_iter().map(&mut tensor).collect::<Option<_>>()?;
    snapshot.values = header.values;
    stream.is_empty().then_some(snapshot)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts_of(snapshot: &Snapshot, parts: u32) -> Vec<Arc<Buffer>> {
        let pool = Pool::new();
        (0..parts).map(|part| Arc::new(encode(snapshot, part, parts, &pool).unwrap())).collect()
    }

    fn example() -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.model.insert("w".into(), Tensor::from_f32([2, 2], &[1.0, 2.0, 3.0, 4.0]));
        snapshot.model.insert("empty".into(), Tensor::from_f32([0], &[]));
        snapshot.state.insert("w.moment".into(), Tensor::from_f32([1], &[5.0]));
        snapshot.values.insert("time".into(), "7".into());
        snapshot
    }

    #[test]
    fn any_number_of_parts_makes_the_snapshot_again() {
        for parts in [1, 2, 3, 4, 200] {
            assert_eq!(decode(parts_of(&example(), parts)).unwrap(), example());
        }
    }

    #[test]
    fn a_missing_part_is_an_error() {
        for missing in 0..4 {
            let mut parts = parts_of(&example(), 4);
            parts.remove(missing);
            assert!(decode(parts).is_err());
        }
    }
}
