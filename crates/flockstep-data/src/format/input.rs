//! A file's bytes, as they arrive.

use std::io::{self, Read};

use crate::error::Flaw;

/// Gives the next piece of a file, or nothing at its end.
type More<'a> = Box<dyn FnMut() -> Result<Vec<u8>, Flaw> + 'a>;

/// The bytes that have arrived and are not yet consumed, with their place in the file.
pub(crate) struct Input<'a> {
    more: More<'a>,
    buffer: Vec<u8>,
    consumed: usize,
    offset: u64,
    is_whole: bool,
}

impl<'a> Input<'a> {
    /// All of a file from `offset` on, in the pieces that `more` gives.
    pub(crate) fn new(offset: u64, more: impl FnMut() -> Result<Vec<u8>, Flaw> + 'a) -> Self {
        Self { more: Box::new(more), buffer: Vec::new(), consumed: 0, offset, is_whole: true }
    }

    /// Only `bytes`, which lie at `offset`.
    pub(crate) fn of(offset: u64, bytes: Vec<u8>) -> Self {
        Self { buffer: bytes, is_whole: false, ..Self::new(offset, || Ok(Vec::new())) }
    }

    /// Whether it has what stands around a file's samples, as a microshard has not.
    pub(super) fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Where the unconsumed bytes start in the file.
    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    /// The unconsumed bytes: at least `wanted`, unless the file ends first.
    pub(super) fn peek(&mut self, wanted: usize) -> Result<&[u8], Flaw> {
        while self.buffer.len() - self.consumed < wanted {
            let piece = (self.more)()?;
            if piece.is_empty() {
                break;
            }
            self.buffer.drain(..std::mem::take(&mut self.consumed));
            self.buffer.extend_from_slice(&piece);
        }
        Ok(&self.buffer[self.consumed..])
    }

    pub(super) fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
        self.offset += bytes as u64;
    }
}

impl Read for Input<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.peek(1).map_err(io::Error::other)?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}
