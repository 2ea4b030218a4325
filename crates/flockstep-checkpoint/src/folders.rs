//! A model in several safetensors files, with Hugging Face's index of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use flockstep_core::Tensors;
use flockstep_core::message::checkpoint::CheckpointError;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::weights::read_file;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const WHOLE: &str = "model.safetensors";
/// The most bytes in one of the files, unless a tensor is larger.
const SHARD: usize = if cfg!(test) { 4 << 10 } else { 5_000_000_000 };

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Index {
    #[serde(default, skip_deserializing)]
    metadata: BTreeMap<&'static str, usize>,
    /// The file of each tensor.
    pub(crate) weight_map: BTreeMap<String, String>,
}

impl Index {
    /// That of the tensors with these names and `sizes`. One file needs none.
    pub(crate) fn of<'a>(sizes: impl Iterator<Item = (&'a String, usize)>) -> Option<Self> {
        let (mut numbers, mut count, mut room, mut total) = (Vec::new(), 0, 0, 0);
        for (name, size) in sizes {
            if size > room || count == 0 {
                (count, room) = (count + 1, SHARD);
            }
            (room, total) = (room.saturating_sub(size), total + size);
            numbers.push((name.clone(), count));
        }
        let file = |(name, number)| (name, format!("model-{number:05}-of-{count:05}.safetensors"));
        let weight_map = numbers.into_iter().map(file).collect();
        (count > 1).then(|| Self { metadata: [("total_size", total)].into(), weight_map })
    }
}

/// The tensors of a safetensors file, or of a model's folder, or of the index in that.
pub fn read_weights(path: impl AsRef<Path>) -> Result<Tensors, CheckpointError> {
    let path = path.as_ref();
    match path.is_dir() {
        true if path.join(WHOLE).exists() => read_file(&path.join(WHOLE)),
        true if path.join(INDEX).exists() => read_indexed(&path.join(INDEX)),
        true => Err(bad(path, format!("it is a folder with neither {WHOLE} nor {INDEX}"))),
        false if path.to_string_lossy().ends_with(".index.json") => read_indexed(path),
        false => read_file(path),
    }
}

fn read_indexed(path: &Path) -> Result<Tensors> {
    let text = fs::read_to_string(path).map_err(|error| bad(path, error))?;
    let Index { weight_map, .. } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| bad(path, format!("it is no index of shards: {error}")))?;
    let mut tensors = Tensors::new();
    for file in BTreeSet::from_iter(weight_map.values()) {
        if Path::new(file).file_name() != Some(file.as_ref()) {
            return Err(bad(path, format!("it names {file:?}, which is no file beside it")));
        }
        let own = read_file(&path.with_file_name(file))?.into_iter();
        tensors.extend(own.filter(|(name, _)| weight_map.get(name).is_none_or(|it| it == file)));
    }
    match weight_map.iter().find(|(name, _)| !tensors.contains_key(*name)) {
        Some((name, file)) => Err(bad(path, format!("it puts {name} in {file}, which lacks it"))),
        None => Ok(tensors),
    }
}

fn bad(path: &Path, cause: impl ToString) -> CheckpointError {
    CheckpointError::BadWeights { path: path.into(), cause: cause.to_string() }
}
