//! The side that has no way to the store but calls.

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use flockstep_core::message::checkpoint::CheckpointError;
use flockstep_core::{Digest, Tensors};
use serde::de::DeserializeOwned;

use super::{Call, NAMES, PAGE, RESCUE, pack, tail, unpack};
use crate::backend::{Area, Backend, Files, Key, Listing};
use crate::draft::Nonce;
use crate::error::{Fault, Result, cannot, refused, split};
use crate::{ArtifactId, Collected, weights};

type Carrier = Arc<dyn Fn(Vec<u8>) -> io::Result<Vec<u8>> + Send + Sync>;

pub(crate) struct Relay {
    location: String,
    carrier: Carrier,
    /// What may be the same store, as this process sees it.
    near: Option<Box<dyn Backend>>,
    is_same: OnceLock<bool>,
}

impl Relay {
    pub(crate) fn new(location: String, carrier: Carrier) -> Self {
        Self { location, carrier, near: None, is_same: OnceLock::new() }
    }

    pub(crate) fn to_rescue(&self) -> Self {
        let carrier = self.carrier.clone();
        let marked = move |call: Vec<u8>| carrier([&[RESCUE][..], &call].concat());
        Self::new(self.location.clone(), Arc::new(marked))
    }

    pub(crate) fn beside(&self, near: Option<Box<dyn Backend>>) -> Self {
        Self { near, ..Self::new(self.location.clone(), self.carrier.clone()) }
    }

    /// The shortest way to the files.
    pub(crate) fn files(&self) -> &dyn Files {
        let Some(near) = &self.near else { return self };
        if self.is_same.get().is_none()
            && let Ok(is_same) = self.probe(&**near)
        {
            let _ = self.is_same.set(is_same);
        }
        if self.is_same.get() == Some(&true) { &**near } else { self }
    }

    /// Whether what is written to `near` arrives in the store. It is an error if the relay fails.
    ///
    /// The claim rules out other stores with nothing written to them. A copy has the claim too, and
    /// so has a store that can only be read. The probe's chunk is garbage, and is collected.
    fn probe(&self, near: &dyn Backend) -> Result<bool> {
        let theirs: Vec<String> = self.call(Call::Claims, &[])?;
        let bytes = Bytes::from(format!("probe {}", Nonce::new()));
        let hash = Digest::of(&bytes);
        let written = near.claims().and_then(|seen| {
            let is_claimed = seen.iter().any(|claim| theirs.contains(claim));
            is_claimed.then(|| near.put_chunk(hash, &bytes)).transpose()
        });
        match written {
            Ok(Some(())) => self.has_chunk(hash, &bytes),
            Ok(None) => Ok(false),
            Err(error) => {
                tracing::warn!(%error, "checkpoints go through the scheduler");
                Ok(false)
            }
        }
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        call: &Call,
        bytes: &[u8],
    ) -> Result<(T, Bytes), Fault> {
        let answer = (self.carrier)(pack(call, bytes)?).map_err(cannot("reach", &self.location))?;
        let (result, bytes): (Result<T, Fault>, _) = unpack(&answer)?;
        let length = bytes.len();
        Ok((result?, tail(answer, length)))
    }

    fn call<T: DeserializeOwned>(&self, call: Call, bytes: &[u8]) -> Result<T> {
        Ok(split(self.exchange(&call, bytes))?.map_err(refused)?.0)
    }

    pub(crate) fn pin(&self, id: ArtifactId, pinned: bool) -> Result<()> {
        self.call(Call::Pin { id, pinned }, &[])
    }

    pub(crate) fn derive(&self, id: ArtifactId) -> Result<()> {
        self.call(Call::Derive(id), &[])
    }

    pub(crate) fn gc(&self, verified: Option<u64>) -> Result<Collected> {
        self.call(Call::Gc { verified }, &[])
    }

    /// Sends the file again if a collection or another writer clears its draft away.
    pub(crate) fn export_model(&self, weights: &Tensors) -> Result<()> {
        self.upload(weights).or_else(|error| match error {
            CheckpointError::NotFound { .. } => self.upload(weights),
            error => Err(error),
        })
    }

    fn upload(&self, weights: &Tensors) -> Result<()> {
        let (draft, mut hasher, mut page) = (Nonce::new(), blake3::Hasher::new(), Vec::new());
        let mut flush = |page: &mut Vec<u8>| {
            self.call::<()>(Call::PutModel { draft, offset: hasher.count() }, page)?;
            hasher.update(page);
            page.clear();
            Ok(())
        };
        let written = weights::write(weights, &mut |mut bytes| {
            while !bytes.is_empty() {
                if page.len() == PAGE {
                    flush(&mut page)?;
                }
                let (now, later) = bytes.split_at(bytes.len().min(PAGE - page.len()));
                page.extend_from_slice(now);
                bytes = later;
            }
            Ok(())
        });
        let sent = written.and_then(|()| flush(&mut page));
        let hash = sent.is_ok().then(|| hasher.finalize().into());
        sent.and(self.call(Call::EndModel { draft, hash }, &[]))
    }
}

impl Files for Relay {
    fn location(&self) -> &str {
        &self.location
    }

    fn get(&self, key: Key) -> Result<Bytes, Fault> {
        let (size, first): (usize, _) = self.exchange(&Call::Read { key, offset: 0 }, &[])?;
        if first.len() >= size {
            return Ok(first);
        }
        let mut bytes = first.to_vec();
        while bytes.len() < size.min(key.limit()) {
            let (now, page): (usize, _) =
                self.exchange(&Call::Read { key, offset: bytes.len() }, &[])?;
            if now != size || page.is_empty() {
                return Err(cannot("read", self.path(key))("it changed meanwhile").into());
            }
            bytes.extend_from_slice(&page);
        }
        Ok(bytes.into())
    }

    fn list(&self, area: Area) -> Result<Listing> {
        let mut listing = Listing::new();
        loop {
            let (after, before) = (listing.keys().next_back().copied(), listing.len());
            listing.extend(self.call::<Vec<(Key, u64)>>(Call::List { area, after }, &[])?);
            if listing.len() - before < NAMES {
                return Ok(listing);
            }
        }
    }

    fn has_chunk(&self, hash: Digest, _: &[u8]) -> Result<bool> {
        self.call(Call::HasChunk(hash), &[])
    }

    fn put_chunk(&self, hash: Digest, bytes: &Bytes) -> Result<()> {
        self.call(Call::PutChunk(hash), bytes)
    }
}
