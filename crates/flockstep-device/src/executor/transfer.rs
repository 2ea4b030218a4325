//! Some of a snapshot's tensors as one stream of bytes.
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

/// The stream of `snapshot`, whose tensors are freed as they are copied.
pub(super) fn encode(snapshot: Snapshot) -> Result<Buffer, WorkloadError> {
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
    let tensors = snapshot.model.into_values().chain(snapshot.state.into_values());
    let starts = [Bytes::copy_from_slice(&length), header.into()];
    let mut end = 0;
    let place = |piece: Bytes| {
        let offset = end;
        end += piece.len();
        (piece, offset)
    };
    let pieces = Vec::from_iter(starts.into_iter().chain(tensors.map(|it| it.bytes)).map(place));
    // It is rare and has no usual size, so no lasting pool is made to keep its memory.
    let mut buffer = Pool::new().take(end)?;
    buffer.absorb(pieces);
    Ok(buffer)
}

/// The snapshot that the streams of its `parts` make together.
pub(super) fn decode(
    parts: impl IntoIterator<Item = Arc<Buffer>>,
) -> Result<Snapshot, WorkloadError> {
    let mut whole: Option<Snapshot> = None;
    for part in parts {
        let stream = Arc::try_unwrap(part).map_or_else(
            |shared| shared.to_vec().into(),
            |mut own| {
                own.leave_pool();
                Bytes::from_owner(own)
            },
        );
        let part =
            parse(stream).ok_or_else(|| WorkloadError::failed("a donor's part is malformed"))?;
        match &mut whole {
            Some(whole) => whole.merge(part),
            None => whole = Some(part),
        }
    }
    Ok(whole.unwrap_or_default())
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
    use flockstep_core::workload::Roles;

    use super::*;

    fn example() -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.model.insert("w".into(), Tensor::from_f32([2, 2], &[1.0, 2.0, 3.0, 4.0]));
        snapshot.model.insert("empty".into(), Tensor::from_f32([0], &[]));
        snapshot.state.insert("w.moment".into(), Tensor::from_f32([1], &[5.0]));
        snapshot.values.insert("time".into(), "7".into());
        snapshot
    }

    #[test]
    fn the_parts_make_the_snapshot_again() {
        let parts = [true, false].map(|first| {
            let mut part = example();
            part.narrow(&Roles::default().select(move |_, name| (name == "w") == first));
            Arc::new(encode(part).unwrap())
        });
        assert!(decode([parts[0].clone()]).unwrap().state["w.moment"].is_absent());
        assert_eq!(decode(parts).unwrap(), example());
    }

    #[test]
    fn a_stream_that_is_cut_short_is_an_error() {
        let stream = encode(example()).unwrap();
        assert!(
            decode([Arc::new(Pool::new().copy_of(&stream[..stream.len() - 1]).unwrap())]).is_err()
        );
    }
}
