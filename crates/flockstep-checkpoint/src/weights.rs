//! Safetensors files: the header of one that is streamed out, and a user's file read in.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use flockstep_core::message::checkpoint::CheckpointError;
use flockstep_core::{DType, Tensor, Tensors};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Result, refused};

/// Every type that can be stored.
pub(crate) const DTYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

/// The limit that safetensors sets.
const LARGEST_HEADER: u64 = 100_000_000;

/// Refuses a tensor whose bytes do not fill its shape.
pub(crate) fn check(name: &str, tensor: &Tensor) -> Result<()> {
    let Tensor { dtype, shape, bytes } = tensor;
    if shape.iter().try_fold(dtype.size(), |size, &n| size.checked_mul(n)) == Some(bytes.len()) {
        return Ok(());
    }
    let cause = format!("{} bytes are not {shape:?} elements of {}", bytes.len(), dtype.name());
    Err(CheckpointError::BadTensor { name: name.into(), cause })
}

/// A tensor on its way to a file, whose size fits its type and shape.
pub(crate) struct Outgoing<'a, T> {
    pub(crate) name: &'a String,
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) source: T,
}

/// Sorts `slots` so that each is aligned, and returns what comes before their bytes.
pub(crate) fn header<T>(slots: &mut [Outgoing<'_, T>]) -> Result<Vec<u8>> {
    slots.sort_by_key(|slot| (Reverse(slot.dtype.size()), slot.name));
    let (mut infos, mut end) = (Vec::new(), 0);
    for &Outgoing { name, dtype, shape, .. } in slots.iter() {
        let bad =
            |cause: &str| CheckpointError::BadTensor { name: name.clone(), cause: cause.into() };
        if name == "__metadata__" {
            return Err(bad("safetensors reserves that name"));
        }
        let known = DTYPES.iter().find(|known| known.0 == dtype);
        let &(_, stored) = known.ok_or_else(|| bad("safetensors lacks its type"))?;
        let start = end;
        end += shape.iter().fold(dtype.size(), |size, n| size * n);
        infos.push((
            name.clone(),
            TensorInfo { dtype: stored, shape: shape.into(), data_offsets: (start, end) },
        ));
    }
    // Hugging Face's loaders ask for this key.
    let about = HashMap::from([("format".into(), "pt".into())]);
    let metadata = Metadata::new(Some(about), infos).map_err(refused)?;
    let mut json = serde_json::to_vec(&metadata).map_err(refused)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// Hands `sink` the file that holds `weights`, from its start to its end.
pub(crate) fn write(weights: &Tensors, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut slots = Vec::new();
    for (name, tensor) in weights {
        check(name, tensor)?;
        slots.push(Outgoing {
            name,
            dtype: tensor.dtype,
            shape: &tensor.shape,
            source: &tensor.bytes,
        });
    }
    sink(&header(&mut slots)?)?;
    slots.iter().try_for_each(|slot| sink(slot.source))
}

/// The tensors of the safetensors file at `path`.
pub(crate) fn read_file(path: &Path) -> Result<Tensors> {
    read(path).map_err(|cause| CheckpointError::BadWeights { path: path.into(), cause })
}

fn read(path: &Path) -> Result<Tensors, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    // A pipe has no size, and memory then grows with what comes.
    let size = file.metadata().map_or(0, |metadata| metadata.len());
    let next = |length: u64| {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length.min(size) as usize).map_err(|error| error.to_string())?;
        (&file).take(length).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        Ok::<_, String>(bytes)
    };

    let start = next(8)?;
    let length = start.first_chunk().copied().map(u64::from_le_bytes);
    let length = length.filter(|length| (2..=LARGEST_HEADER).contains(length));
    let length = length.ok_or_else(|| what_else(&start))?;
    let header = next(length)?;
    if (header.len() as u64) < length {
        return Err("it ends within its header, so it is cut short or not safetensors".into());
    }
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| format!("its safetensors header is malformed: {error}"))?;

    let mut infos = Vec::from_iter(metadata.tensors());
    infos.sort_by_key(|(_, info)| info.data_offsets);
    let mut tensors = Tensors::new();
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in infos {
        let known = DTYPES.iter().find(|known| known.1 == *dtype);
        let unknown =
            || format!("tensor {name} is {dtype}, which Flockstep does not train: convert it");
        let &(dtype, _) = known.ok_or_else(unknown)?;
        let bytes = next((end - start) as u64)?;
        if bytes.len() < end - start {
            return Err(format!("it is cut short: it ends within tensor {name}"));
        }
        tensors.insert(name, Tensor { dtype, shape: shape.clone(), bytes: bytes.into() });
    }
    if !next(1)?.is_empty() {
        return Err("it goes on after its last tensor, so it was changed after it was saved".into());
    }
    if tensors.is_empty() {
        return Err("it has no tensors".into());
    }
    Ok(tensors)
}

/// What a file is that starts like this, and not as safetensors.
fn what_else(start: &[u8]) -> String {
    let what = match start {
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "it is a zip or pickle file, as torch.save writes: convert it with safetensors.torch.save_file"
        }
        b"version " => "it is a Git LFS pointer: fetch the file with `git lfs pull`",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file, not safetensors",
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => "it is compressed: unpack it first",
        [b'{', ..] => "it is JSON, not safetensors: if it is an index of shards, name its folder",
        [b'<', ..] => "it is a web page, not safetensors: its download may have failed",
        _ => "it is not a safetensors file",
    };
    what.into()
}
