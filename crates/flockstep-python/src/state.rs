//! Moves a replica's state between Python and the runtime, through shared buffers.

use std::os::fd::AsFd;
use std::time::Duration;

use bytes::Bytes;
use flockstep_core::workload::{Hashes, PendingPart, Section, Selection, UnitSet};
use flockstep_core::{Buffer, Digest, Pool, Snapshot, Tensor, Tensors};

use crate::channel::{Channel, TICK};
use crate::error::BridgeError;
use crate::interpreter::Interpreter;
use crate::lending::{self, Term};
use crate::protocol::{Answer, Contents, Header, Part, Remarked, Request};

/// Each tensor starts on a cache line, which suits every element type.
const ALIGNMENT: usize = 64;
/// A tensor of `LARGE` bytes or more starts on a page, from where a disk can take it with no copy.
/// They follow `BLOCK` and `SMALL` in `flockstep-checkpoint`.
const PAGE: usize = 4096;
const LARGE: usize = 1 << 20;
/// The most bytes that a digest reads at a time, unless one tensor is larger.
const WINDOW_BYTES: usize = 4 << 20;
/// A large snapshot has about so many buffers, which its reader can free one by one.
const PIECES: usize = 16;

/// What `part` has, with all but the `wanted` tensors absent. Python then lists only the others.
fn describe(
    python: &mut Interpreter,
    part: Part,
    wanted: &Selection,
) -> Result<Contents, BridgeError> {
    let mut contents: Contents = python.call(&Request::Describe { part }, None)?;
    let Contents { model, state, .. } = &mut contents;
    for (section, headers) in [(Section::Model, &mut *model), (Section::State, &mut *state)] {
        for Header { name, shape, absent, .. } in headers {
            // One with no elements has all its bytes anywhere.
            *absent = (*absent || !wanted.has(section, name)) && !shape.contains(&0);
        }
    }
    let all = model.iter().chain(&*state).enumerate();
    let kept = Vec::from_iter(all.filter(|(_, header)| !header.absent).map(|(number, _)| number));
    if kept.len() < model.len() + state.len() {
        python.call::<()>(&Request::Narrow { kept }, None)?;
    }
    Ok(contents)
}

pub(crate) fn snapshot(
    python: &mut Interpreter,
    part: Part,
    wanted: &Selection,
) -> Result<Snapshot, BridgeError> {
    let contents = describe(python, part, wanted)?;
    let (headers, mut tensors) = (contents.headers(), Vec::new());
    let total: usize = headers.iter().copied().map(bytes).sum();
    for piece in pieces(&headers, WINDOW_BYTES.max(total / PIECES)) {
        // A pool of its own frees the copy with the snapshot, where a lasting one would keep it.
        tensors.extend(read(python, tensors.len(), piece, (&Pool::new(), 0), Term::Once)?);
    }
    Ok(assemble(contents, tensors))
}

/// Runs of `headers` that have at most `window` bytes, unless one tensor is larger.
fn pieces<'a>(
    mut headers: &'a [&'a Header],
    window: usize,
) -> impl Iterator<Item = &'a [&'a Header]> {
    std::iter::from_fn(move || {
        let mut room = window;
        let fits = |header: &&&Header| room.checked_sub(bytes(header)).map(|r| room = r).is_some();
        let count = headers.iter().take_while(fits).count().max(1);
        headers.split_off(..count)
    })
}

/// Keeps the memory of a checkpoint's copy for the next of its size, as fresh pages cost more than
/// the copy.
#[derive(Default)]
pub(crate) struct Copies {
    pool: Pool,
    size: usize,
}

/// Has Python copy the state on a thread of its own. If the result is dropped, that thread stops.
///
/// It may still write to its buffer until then, so nothing else uses its pool. The next copy is
/// safe, because Python describes its state only once the last has ended.
pub(crate) fn begin_snapshot(
    python: &mut Interpreter,
    Copies { pool, size }: &mut Copies,
    wanted: &Selection,
    compared: bool,
) -> Result<PendingPart, BridgeError> {
    let contents = describe(python, Part::State, wanted)?;
    let (offsets, total) = place(contents.headers().into_iter().map(bytes));
    if std::mem::replace(size, total) != total {
        *pool = Pool::new();
    }
    let buffer = lending::take(pool, total)?;
    let file = buffer.segment().ok_or(BridgeError::NotShared)?.as_fd();
    let (report, theirs) = Channel::pair()?;
    report.send(b"{}", Some(file), &mut || Ok(()))?;
    let request = Request::Copy { offsets: &offsets, compared };
    python.request_with(&request, theirs.as_fd())?;
    drop(theirs);
    python.answer::<()>()?.done()?;

    let timeout = python.timeout();
    Ok(Box::new(move || {
        let sum = await_copy(&report, timeout)?;
        let values = Hashes::new(&contents.values).values;
        let tensors = cut(buffer, &contents.headers(), offsets);
        Ok((assemble(contents, tensors), Digest::of_parts([sum.as_bytes(), values.as_bytes()])))
    }))
}

/// Gives the checksum that Python has made of all its tensors, if they are to be compared.
fn await_copy(report: &Channel, timeout: Duration) -> Result<String, BridgeError> {
    let mut waited = Duration::ZERO;
    let answer = report.receive(&mut || {
        waited += TICK;
        if waited > timeout { Err(BridgeError::CopyLate(timeout)) } else { Ok(()) }
    });
    match answer {
        Err(BridgeError::Io(_)) => Err(BridgeError::CopyLost),
        answer => serde_json::from_slice::<Answer<String>>(&answer?)?.done(),
    }
}

fn assemble(contents: Contents, tensors: Vec<Tensor>) -> Snapshot {
    let mut tensors = tensors.into_iter();
    let mut tensor = |Header { name, dtype, shape, absent }| {
        let own = if absent { None } else { tensors.next() };
        (name, own.unwrap_or(Tensor { dtype, shape, bytes: Bytes::new() }))
    };
    let mut named = |headers: Vec<Header>| headers.into_iter().map(&mut tensor).collect();
    let mut snapshot = Snapshot::default();
    snapshot.model = named(contents.model);
    snapshot.state = named(contents.state);
    snapshot.values = contents.values;
    snapshot
}

/// The hashes of [`snapshot`], read a piece at a time through a buffer of a pool. Asking it for the
/// usual bytes gets one that is idle.
pub(crate) fn hash(
    python: &mut Interpreter,
    pool: (&Pool, usize),
    wanted: &Selection,
) -> Result<Hashes, BridgeError> {
    let contents = describe(python, Part::State, wanted)?;
    let (headers, mut digests) = (contents.headers(), Vec::new());
    for piece in pieces(&headers, WINDOW_BYTES) {
        let tensors = read(python, digests.len(), piece, pool, Term::Lasting)?;
        digests.extend(piece.iter().zip(tensors).map(|(header, it)| it.digest(&header.name)));
    }
    let mut digests = digests.into_iter();
    let mut hash = |it: &Header| (it.name.clone(), if it.absent { None } else { digests.next() });
    let tensors = [&contents.model, &contents.state].map(|all| all.iter().map(&mut hash).collect());
    Ok(Hashes { tensors, ..Hashes::new(&contents.values) })
}

pub(crate) fn take(
    python: &mut Interpreter,
    units: &UnitSet,
    state: Snapshot,
) -> Result<(), BridgeError> {
    let (contents, offsets, buffer) = pack(state)?;
    let request = Request::Take { units, contents: &contents, offsets: &offsets };
    python.call(&request, Some((&buffer, Term::Once)))
}

pub(crate) fn load(python: &mut Interpreter, snapshot: Snapshot) -> Result<Remarked, BridgeError> {
    let (contents, offsets, buffer) = pack(snapshot)?;
    let request = Request::Load { contents: &contents, offsets: &offsets };
    python.call(&request, Some((&buffer, Term::Once)))
}

/// Returns the new hash of the frozen parameters.
pub(crate) fn load_frozen(
    python: &mut Interpreter,
    frozen: Tensors,
) -> Result<Option<Digest>, BridgeError> {
    let mut snapshot = Snapshot::default();
    snapshot.model = frozen;
    let (contents, offsets, buffer) = pack(snapshot)?;
    let request = Request::LoadFrozen { contents: &contents, offsets: &offsets };
    python.call(&request, Some((&buffer, Term::Once)))
}

/// `snapshot` in one buffer, with the offsets of its tensors.
fn pack(snapshot: Snapshot) -> Result<(Contents, Vec<usize>, Buffer), BridgeError> {
    let headers = |tensors: &Tensors| {
        let header = |(name, tensor): (&String, &Tensor)| Header {
            name: name.clone(),
            dtype: tensor.dtype,
            shape: tensor.shape.clone(),
            absent: tensor.is_absent(),
        };
        tensors.iter().map(header).collect()
    };
    let Snapshot { model, state, values, .. } = snapshot;
    let contents = Contents { model: headers(&model), state: headers(&state), values };
    let tensors: Vec<_> =
        model.into_values().chain(state.into_values()).filter(|it| !it.is_absent()).collect();
    let (offsets, total) = place(tensors.iter().map(|tensor| tensor.bytes.len()));
    let mut buffer = lending::take(&Pool::new(), total)?;
    buffer.absorb(tensors.into_iter().map(|tensor| tensor.bytes).zip(offsets.iter().copied()));
    Ok((contents, offsets, buffer))
}

/// The tensors of `headers`, of which the first has number `first`. They share one buffer of at
/// least `least` bytes.
fn read(
    python: &mut Interpreter,
    first: usize,
    headers: &[&Header],
    (pool, least): (&Pool, usize),
    term: Term,
) -> Result<Vec<Tensor>, BridgeError> {
    let (offsets, total) = place(headers.iter().map(|header| bytes(header)));
    let buffer = lending::take(pool, total.max(least))?;
    python.call::<()>(&Request::Read { first, offsets: &offsets }, Some((&buffer, term)))?;
    Ok(cut(buffer, headers, offsets))
}

fn cut(buffer: Buffer, headers: &[&Header], offsets: Vec<usize>) -> Vec<Tensor> {
    let all = Bytes::from_owner(buffer);
    let tensor = |(header, offset): (&&Header, usize)| Tensor {
        dtype: header.dtype,
        shape: header.shape.clone(),
        bytes: all.slice(offset..offset + bytes(header)),
    };
    headers.iter().zip(offsets).map(tensor).collect()
}

fn bytes(header: &Header) -> usize {
    header.shape.iter().product::<usize>() * header.dtype.size()
}

/// Aligned offsets for tensors of these `sizes`, and the bytes that they take together.
fn place(sizes: impl Iterator<Item = usize>) -> (Vec<usize>, usize) {
    let mut end = 0_usize;
    let offsets = sizes.map(|size| {
        let start = end.next_multiple_of(if size >= LARGE { PAGE } else { ALIGNMENT });
        end = start + size;
        start
    });
    (offsets.collect(), end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_for_a_copy_ends_if_python_is_silent_or_gone() {
        let (report, theirs) = Channel::pair().unwrap();
        assert!(matches!(await_copy(&report, Duration::ZERO), Err(BridgeError::CopyLate(_))));
        drop(theirs);
        assert!(matches!(await_copy(&report, Duration::MAX), Err(BridgeError::CopyLost)));
    }
}
