//! The side that has the store. It believes nothing that a call says.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};

use bytes::Bytes;
use flockstep_core::Digest;
use flockstep_core::message::checkpoint::CheckpointError;
use serde::Serialize;

use super::{Call, NAMES, PAGE, pack, unpack};
use crate::draft::{Nonce, Target};
use crate::error::{Fault, Result, cannot, refused, split};
use crate::keeper::Keeper;
use crate::read;

/// What callers may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The answer to `call`, which may be an error.
pub(crate) fn serve(keeper: Result<&Keeper>, access: Access, call: &[u8]) -> Vec<u8> {
    let failure = |fault| pack(&Err::<(), Fault>(fault), &[]);
    let answer = keeper.map_err(Fault::from).and_then(|keeper| answer(keeper, access, call));
    // An error cannot be encoded if its path is not Unicode.
    answer.or_else(failure).or_else(|error| failure(error.into())).unwrap_or_default()
}

fn answer(keeper: &Keeper, access: Access, call: &[u8]) -> Result<Vec<u8>, Fault> {
    fn done(value: impl Serialize, bytes: &[u8]) -> Result<Vec<u8>, Fault> {
        Ok(pack(&Ok::<_, Fault>(value), bytes)?)
    }

    let (files, (call, bytes)) = (&*keeper.backend, unpack(call)?);
    match call {
        Call::Read { key, offset } => {
            let whole = files.get(key)?;
            let rest = whole.get(offset..).unwrap_or_default();
            return done(whole.len(), &rest[..rest.len().min(PAGE)]);
        }
        Call::List { area, after } => {
            let later = files.list(area)?.into_iter().filter(|&(key, _)| Some(key) > after);
            return done(Vec::from_iter(later.take(NAMES)), &[]);
        }
        // A caller that sees a claim writes a chunk, to find out whether it has the same store.
        Call::Claims if access == Access::Read => return done(Vec::<String>::new(), &[]),
        Call::Claims => return done(files.claims()?, &[]),
        Call::HasChunk(hash) => return done(split(read::chunk(files, hash))?.is_ok(), &[]),
        _ if access == Access::Read => Err(refused("this process only reads the store")),
        Call::Gc { verified } => return done(keeper.gc(verified)?, &[]),
        Call::PutChunk(hash) if Digest::of(bytes) == hash => {
            files.put_chunk(hash, &Bytes::copy_from_slice(bytes))
        }
        Call::PutChunk(hash) => {
            Err(refused(format_args!("chunk {hash:.16} does not match its hash")))
        }
        Call::PutModel { draft, offset } => {
            on_model(keeper, draft, |model| append(model, draft, offset, bytes))
        }
        Call::EndModel { draft, hash } => {
            on_model(keeper, draft, |model| finish(model, draft, hash))
        }
        Call::Pin { id, pinned } => keeper.pin(id, pinned),
        Call::Derive(id) => keeper.derive(id),
    }?;
    done((), &[])
}

/// Does `work` on a draft of the model, and deletes the draft if that fails.
fn on_model(
    keeper: &Keeper,
    draft: Nonce,
    work: impl FnOnce(&Target) -> io::Result<()>,
) -> Result<()> {
    let model = keeper.model();
    work(&model).map_err(|error| {
        let _ = fs::remove_file(model.draft(draft));
        match error.kind() {
            io::ErrorKind::NotFound => {
                CheckpointError::NotFound { path: model.path, what: "draft".into() }
            }
            _ => cannot("write", model.path)(error),
        }
    })
}

fn append(model: &Target, draft: Nonce, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let mut file = match offset {
        0 => model.create(draft)?,
        _ => File::options().write(true).open(model.draft(draft))?,
    };
    if offset > file.metadata()?.len() {
        return Err(io::Error::other("a part of it was not sent"));
    }
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)?;
    // Page by page, so that the last call does not wait for the whole model.
    file.sync_data()
}

fn finish(model: &Target, draft: Nonce, hash: Option<[u8; 32]>) -> io::Result<()> {
    let file = File::open(model.draft(draft))?;
    match hash {
        Some(hash) if blake3::Hasher::new().update_reader(&file)?.finalize() == hash => {
            model.finish(draft, &file)
        }
        Some(_) => Err(io::Error::other("what arrived does not match its hash")),
        None => fs::remove_file(model.draft(draft)),
    }
}
