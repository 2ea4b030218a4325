//! A store's operations as calls to the process that has it.
//!
//! A call and its answer are each a version, the length of a header, that header, and raw bytes.
//! Calls name files by [`Key`], so no path comes from a caller.

mod client;
mod server;

use bytes::Bytes;
use flockstep_core::{Digest, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use client::Relay;
pub(crate) use server::{Access, serve};

use crate::ArtifactId;
use crate::backend::{Area, Key};
use crate::draft::Nonce;
use crate::error::{Result, refused};

const VERSION: u8 = 1;
/// Before a call, it says that the store in the run directory is meant.
pub(crate) const RESCUE: u8 = u8::MAX;
/// The most raw bytes in a call or an answer.
const PAGE: usize = if cfg!(test) { 1 << 10 } else { crate::backend::LARGEST_CHUNK };
/// The most files in one answer to [`Call::List`].
const NAMES: usize = if cfg!(test) { 3 } else { 100_000 };

/// The header of a call. That of its answer is a `Result` of what each says, or a `Fault`.
#[derive(Debug, Serialize, Deserialize)]
enum Call {
    /// The file's size, and a page of it.
    Read {
        key: Key,
        offset: usize,
    },
    /// The next files in order, with their sizes.
    List {
        area: Area,
        after: Option<Key>,
    },
    /// The claims on the store.
    Claims,
    /// Whether the chunk is stored and has its hash.
    HasChunk(Digest),
    /// Stores the call's bytes.
    PutChunk(Digest),
    /// Adds the call's bytes to a draft of `model.safetensors`.
    PutModel {
        draft: Nonce,
        offset: u64,
    },
    /// Puts that draft in place if it has the hash, and deletes it if not.
    EndModel {
        draft: Nonce,
        hash: Option<[u8; 32]>,
    },
    Pin {
        id: ArtifactId,
        pinned: bool,
    },
    Derive(ArtifactId),
    /// What was collected.
    Gc {
        verified: Option<u64>,
    },
}

fn pack(header: &impl Serialize, bytes: &[u8]) -> Result<Vec<u8>> {
    let header = codec::encode(header).map_err(refused)?;
    Ok([&[VERSION][..], &(header.len() as u32).to_le_bytes(), &header, bytes].concat())
}

fn unpack<T: DeserializeOwned>(message: &[u8]) -> Result<(T, &[u8])> {
    let short = || refused("the message is cut short");
    let (&[version, length @ ..], rest) = message.split_first_chunk::<5>().ok_or_else(short)?;
    if version != VERSION {
        return Err(refused("the message is from another release of Flockstep"));
    }
    let (header, bytes) =
        rest.split_at_checked(u32::from_le_bytes(length) as usize).ok_or_else(short)?;
    if bytes.len() > PAGE {
        return Err(refused("the message is too large"));
    }
    Ok((codec::decode(header).map_err(refused)?, bytes))
}

/// The end of `message` that [`unpack`] found to be `length` raw bytes.
fn tail(message: Vec<u8>, length: usize) -> Bytes {
    let start = message.len() - length;
    Bytes::from(message).slice(start..)
}
