//! A replica's state, in a form that no framework owns.

use std::collections::BTreeMap;

use bytes::Bytes;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::workload::{Hashes, Section, Selection};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the names say it all")]
pub enum DType {
    F64,
    F32,
    F16,
    Bf16,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// The name in lower case, such as `bf16`. Digests cover it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F64 => "f64",
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I64 => "i64",
            Self::I32 => "i32",
            Self::I16 => "i16",
            Self::I8 => "i8",
            Self::U64 => "u64",
            Self::U32 => "u32",
            Self::U16 => "u16",
            Self::U8 => "u8",
            Self::Bool => "bool",
        }
    }
}

/// A dense tensor in host memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tensor {
    /// The type of the elements.
    pub dtype: DType,
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// The elements, row-major and little-endian, at any alignment.
    pub bytes: Bytes,
}

impl Tensor {
    /// A copy of `values`, as a tensor of `shape`.
    pub fn from_f32(shape: impl Into<Vec<usize>>, values: &[f32]) -> Self {
        let bytes = Bytes::copy_from_slice(bytemuck::cast_slice(values));
        Self { dtype: DType::F32, shape: shape.into(), bytes }
    }

    /// Whether it has only a type and a shape here, as another worker holds its bytes.
    pub fn is_absent(&self) -> bool {
        self.bytes.is_empty() && !self.shape.contains(&0)
    }

    /// Whether it has the type and the shape of `other`.
    pub fn fits(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
    }

    /// The hash of its `name`, type, shape and bits.
    pub fn digest(&self, name: &str) -> Digest {
        let shape: Vec<u8> = self.shape.iter().flat_map(|&n| (n as u64).to_le_bytes()).collect();
        Digest::of_parts([name.as_bytes(), self.dtype.name().as_bytes(), &shape, &self.bytes])
    }

    /// The same with elements of type `to`. Only floats are converted.
    pub fn cast(self, to: DType) -> Option<Self> {
        fn read<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().copied().map(value).collect()
        }

        if self.dtype == to {
            return Some(self);
        }
        let values = match self.dtype {
            DType::F16 => read(&self.bytes, |bits| f16::from_le_bytes(bits).into()),
            DType::Bf16 => read(&self.bytes, |bits| bf16::from_le_bytes(bits).into()),
            DType::F32 => read(&self.bytes, |bits| f32::from_le_bytes(bits).into()),
            DType::F64 => read(&self.bytes, f64::from_le_bytes),
            _ => return None,
        };
        let values = values.into_iter();
        let bytes: Vec<u8> = match to {
            DType::F16 => values.flat_map(|value| f16::from_f64(value).to_le_bytes()).collect(),
            DType::Bf16 => values.flat_map(|value| bf16::from_f64(value).to_le_bytes()).collect(),
            DType::F32 => values.flat_map(|value| (value as f32).to_le_bytes()).collect(),
            DType::F64 => values.flat_map(f64::to_le_bytes).collect(),
            _ => return None,
        };
        Some(Self { dtype: to, shape: self.shape, bytes: bytes.into() })
    }

    /// The weight that this `f32` master stands for, with the bits that torch would give it. A
    /// [`cast`](Self::cast) drops the last bits first, and so may take a value for a tie that is none.
    #[must_use]
    pub fn rounded(self, to: DType) -> Self {
        let round = match (self.dtype, to) {
            (DType::F32, DType::F16) => |value| f16::from_f32(value).to_le_bytes(),
            (DType::F32, DType::Bf16) => |value| bf16::from_f32(value).to_le_bytes(),
            _ => return self,
        };
        let words = self.bytes.as_chunks().0.iter();
        let bytes = Vec::from_iter(words.map(|&word| round(f32::from_le_bytes(word))));
        Self { dtype: to, shape: self.shape, bytes: bytes.into_flattened().into() }
    }

    /// A copy of the elements, if they are `f32`.
    pub fn to_f32(&self) -> Option<Vec<f32>> {
        let (words, _) = self.bytes.as_chunks();
        (self.dtype == DType::F32).then(|| words.iter().copied().map(f32::from_le_bytes).collect())
    }
}

/// Tensors by name.
pub type Tensors = BTreeMap<String, Tensor>;

/// Everything that training changes. Frozen parameters are not in it: the factory rebuilds them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The model's trainable parameters and its buffers, under the framework's own names.
    pub model: Tensors,
    /// Every other tensor, such as the optimizer's moments.
    pub state: Tensors,
    /// Small values, such as counters, as text that the workload can read back exactly.
    pub values: BTreeMap<String, String>,
}

impl Snapshot {
    /// The hash of every name, type, shape and bit. Checkpoints store it, so it never changes.
    pub fn digest(&self) -> Digest {
        self.hashes().digest()
    }

    /// What that is made of.
    pub fn hashes(&self) -> Hashes {
        let hash = |(name, tensor): (&String, &Tensor)| {
            (name.clone(), (!tensor.is_absent()).then(|| tensor.digest(name)))
        };
        let tensors = [&self.model, &self.state].map(|all| all.iter().map(hash).collect());
        Hashes { tensors, ..Hashes::new(&self.values) }
    }

    /// Makes all but the `wanted` tensors absent, and rounds those that are wanted so.
    pub fn narrow(&mut self, wanted: &Selection) {
        let sections = [(Section::Model, &mut self.model), (Section::State, &mut self.state)];
        for (section, tensors) in sections {
            for (name, tensor) in tensors {
                if !wanted.has(section, name) {
                    tensor.bytes = Bytes::new();
                } else if let Some(to) = wanted.rounding(section, name) {
                    *tensor = tensor.clone().rounded(to);
                }
            }
        }
    }

    /// Takes the tensors that `other` has the bytes of.
    pub fn merge(&mut self, other: Self) {
        for (own, theirs) in [(&mut self.model, other.model), (&mut self.state, other.state)] {
            own.extend(theirs.into_iter().filter(|(_, tensor)| !tensor.is_absent()));
        }
    }
}

/// What `model.safetensors` holds beside [`Snapshot::model`]. Training never changes it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Constants {
    /// The frozen parameters.
    pub frozen: Tensors,
    /// The further names of tied tensors, each with the name that the tensor is stored under.
    pub aliases: BTreeMap<String, String>,
}

impl Constants {
    /// The whole model under all its names, given the part that trains.
    pub fn complete(self, mut model: Tensors) -> Tensors {
        model.extend(self.frozen);
        for (alias, name) in self.aliases {
            if let Some(tensor) = model.get(&name).cloned() {
                model.insert(alias, tensor);
            }
        }
        model
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_covers_names_shapes_types_bits_and_values() {
        let mut base = Snapshot::default();
        base.model.insert("w".into(), Tensor::from_f32([2], &[0.0, 1.0]));
        let changes: [fn(&mut Snapshot); 5] = [
            |s| s.state = std::mem::take(&mut s.model),
            |s| s.model.get_mut("w").unwrap().shape = vec![1, 2],
            |s| s.model.get_mut("w").unwrap().dtype = DType::I32,
            |s| drop(s.model.insert("w".into(), Tensor::from_f32([2], &[-0.0, 1.0]))),
            |s| drop(s.values.insert("time".into(), "1".into())),
        ];
        for change in changes {
            let mut changed = base.clone();
            change(&mut changed);
            assert_ne!(changed.digest(), base.digest());
        }
    }
}
