//! Hashes, and the seeds that are derived from them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::config::ValueError;

/// A BLAKE3 hash. It is 64 hex digits in text formats, and 32 bytes in binary ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub(crate) const ZERO: Self = Self([0; 32]);

    /// The plain BLAKE3 hash of `bytes`, as `b3sum` prints it.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The hash of a sequence. Each part follows its length as a little-endian `u64`, so that
    /// different sequences never hash the same bytes.
    pub fn of_parts<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            let part = part.as_ref();
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    /// The hash's bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

/// A seed that is a pure function of the run's `seed`, a `purpose`, and a place such as
/// `[step, index]`. Results depend on it, so it never changes.
pub fn derive_seed(seed: u64, purpose: &str, place: &[u64]) -> u64 {
    let numbers: Vec<u8> = [seed].iter().chain(place).flat_map(|n| n.to_le_bytes()).collect();
    let digest = Digest::of_parts([purpose.as_bytes(), &numbers]);
    u64::from_le_bytes(std::array::from_fn(|i| digest.0[i]))
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:.12}")
    }
}

impl FromStr for Digest {
    type Err = ValueError;

    fn from_str(hex: &str) -> Result<Self, Self::Err> {
        let expected = |_| ValueError { expected: "64 hex digits".into() };
        blake3::Hash::from_hex(hex).map(|hash| Self(hash.into())).map_err(expected)
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(Self)
        }
    }
}
