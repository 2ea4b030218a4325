//! A packed file's own bytes, which are fetched, checked and cached a piece at a time.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use flockstep_core::Digest;
use parking_lot::Mutex;

use crate::DataError;
use crate::error::Flaw;
use crate::upstream::Client;

/// The bytes in a piece. Registrations depend on it, so it never changes.
const PIECE: u64 = 1 << 20;
/// The pieces that a scan asks for at once.
const IN_A_SCAN: u64 = 4;

pub(crate) struct Pieces {
    link: Arc<Client>,
    path: String,
    pub(super) size: u64,
    /// Their hashes, unless this is the scan.
    known: Option<Arc<[Option<Digest>]>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The one that was read last is at the back.
    held: VecDeque<(u64, Bytes)>,
    /// The places at which the file is read at once, beyond one.
    further_places: usize,
    learned: Vec<Option<Digest>>,
    used: u64,
    failure: Option<DataError>,
}

impl Pieces {
    pub(crate) fn new(
        link: Arc<Client>,
        path: String,
        size: u64,
        known: Option<Arc<[Option<Digest>]>>,
    ) -> Self {
        Self { link, path, size, known, state: Mutex::default() }
    }

    /// For a scan, which has read the file's `head` already.
    pub(crate) fn starting_with(self, head: Vec<u8>) -> Self {
        self.keep(&mut self.state.lock(), 0, &head.into());
        self
    }

    pub(super) fn reader(self: &Arc<Self>, position: u64) -> Reader {
        Reader { pieces: self.clone(), position, ahead: Bytes::new() }
    }

    /// Keeps a piece in memory for each of so many more places.
    #[cfg(feature = "arrow")]
    pub(super) fn hold(&self, places: usize) {
        self.state.lock().further_places = places;
    }

    /// The bytes that readers have consumed.
    pub(super) fn used(&self) -> u64 {
        self.state.lock().used
    }

    pub(super) fn hashes(&self) -> Arc<[Option<Digest>]> {
        self.state.lock().learned[..].into()
    }

    pub(super) fn take_failure(&self) -> Option<DataError> {
        self.state.lock().failure.take()
    }

    fn piece(&self, number: u64) -> io::Result<Bytes> {
        let state = &mut *self.state.lock();
        if let Some(at) = state.held.iter().position(|(held, _)| *held == number) {
            let piece = state.held.remove(at).expect("it was just found");
            state.held.push_back(piece.clone());
            return Ok(piece.1);
        }
        let count = if self.known.is_some() { 1 } else { IN_A_SCAN };
        let bytes = Bytes::from(self.fetch(number, count).map_err(|failure| {
            state.failure = Some(failure);
            io::Error::other("a fetch failed")
        })?);
        self.keep(state, number, &bytes);
        let room = (1 + state.further_places) * count as usize;
        state.held.drain(..state.held.len().saturating_sub(room));
        Ok(bytes.slice(..bytes.len().min(PIECE as usize)))
    }

    fn keep(&self, state: &mut State, first: u64, bytes: &Bytes) {
        for (number, piece) in (first..).zip(bytes.chunks(PIECE as usize)) {
            if self.known.is_none() {
                state.learned.resize(self.size.div_ceil(PIECE) as usize, None);
                state.learned[number as usize] = Some(Digest::of(piece));
            }
            state.held.push_back((number, bytes.slice_ref(piece)));
        }
    }

    fn fetch(&self, number: u64, count: u64) -> Result<Vec<u8>, DataError> {
        let range = number * PIECE..self.size.min((number + count) * PIECE);
        match self.known.as_ref().map(|known| known.get(number as usize).copied().flatten()) {
            None => self.link.read(&self.path, range),
            Some(Some(hash)) => self.link.fetch("a piece", &self.path, range, hash),
            Some(None) => Err(Flaw::unregistered().of(&self.link.show(&self.path))),
        }
    }
}

pub(super) struct Reader {
    pieces: Arc<Pieces>,
    pub(super) position: u64,
    ahead: Bytes,
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.ahead.is_empty() && self.position < self.pieces.size {
            let piece = self.pieces.piece(self.position / PIECE)?;
            self.ahead = piece.slice((self.position % PIECE) as usize..);
        }
        Ok(&self.ahead)
    }

    fn consume(&mut self, amount: usize) {
        self.ahead.advance(amount);
        self.position += amount as u64;
        self.pieces.state.lock().used += amount as u64;
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = if into.is_empty() { 0 } else { self.fill_buf()?.read(into)? };
        self.consume(count);
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(by) => self.pieces.size.checked_add_signed(by),
            SeekFrom::Current(by) => self.position.checked_add_signed(by),
        };
        (self.position, self.ahead) = (position.ok_or(io::ErrorKind::UnexpectedEof)?, Bytes::new());
        Ok(self.position)
    }
}
