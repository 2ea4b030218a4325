//! A TLS session on a non-blocking socket, for callers that poll.
//!
//! Invariants:
//! - A byte is reported as written only once the socket has its record. So a caller whose own
//!   queue is empty owes nothing.
//! - Its memory is bounded by a batch in each direction, and a record.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::ops::Range;

use rustls::Connection;

/// What one system call moves at most.
const BATCH_BYTES: usize = 128 << 10;
/// The same, until the other end has proven itself.
const HANDSHAKE_BATCH_BYTES: usize = 4 << 10;

/// Encrypts a connection that a [`Handshake`](crate::Handshake) has opened.
pub struct Cipher {
    pub(crate) session: Connection,
    inbox: Vec<u8>,
    /// The part of `inbox` that the session has yet to take.
    unread: Range<usize>,
    /// The bytes that have been encrypted, and not yet reported as written.
    sealed: usize,
}

impl Cipher {
    /// `read` has been taken from the socket already.
    pub(crate) fn new(mut session: Connection, read: &[u8]) -> Self {
        session.set_buffer_limit(Some(BATCH_BYTES));
        let mut inbox = read.to_vec();
        inbox.resize(HANDSHAKE_BATCH_BYTES, 0);
        Self { session, inbox, unread: 0..read.len(), sealed: 0 }
    }

    pub(crate) fn grow(&mut self) {
        self.inbox.resize(BATCH_BYTES, 0);
    }

    /// Writes what `socket` takes of `parts`, and returns how many bytes that was. If it is not
    /// all, the socket is full, and the next call must start with the rest.
    pub fn write(
        &mut self,
        socket: &mut impl Write,
        mut parts: &mut [IoSlice<'_>],
    ) -> io::Result<usize> {
        let mut written = 0;
        loop {
            match self.flush(socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(written),
                outcome => outcome?,
            }
            written += self.sealed;
            IoSlice::advance_slices(&mut parts, std::mem::take(&mut self.sealed));
            if parts.is_empty() {
                return Ok(written);
            }
            self.sealed = self.session.writer().write_vectored(parts)?;
            if self.sealed == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
    }

    /// Reads into `parts` as a socket would. Go on while [`has_more`](Self::has_more), because no
    /// poller knows of those bytes.
    pub fn read(
        &mut self,
        socket: &mut impl Read,
        mut parts: &mut [IoSliceMut<'_>],
    ) -> io::Result<usize> {
        let mut total = 0;
        IoSliceMut::advance_slices(&mut parts, 0);
        while let Some(part) = parts.first_mut() {
            match self.session.reader().read(part) {
                Ok(0) => break,
                Ok(bytes) => {
                    total += bytes;
                    IoSliceMut::advance_slices(&mut parts, bytes);
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if total > 0 && self.unread.is_empty() => break,
                Err(_) if self.pull(socket)? => {}
                Err(_) => break,
            }
        }
        Ok(total)
    }

    /// Whether it holds bytes that it has taken from the socket and not yet given out.
    pub fn has_more(&self) -> bool {
        !self.unread.is_empty() || !self.session.wants_read()
    }

    /// Gives the session some bytes, and returns false at the end of the stream.
    pub(crate) fn pull(&mut self, socket: &mut impl Read) -> io::Result<bool> {
        if self.unread.is_empty() {
            self.unread = 0..socket.read(&mut self.inbox)?;
            if self.unread.is_empty() {
                return Ok(false);
            }
        }
        let taken = self.session.read_tls(&mut &self.inbox[self.unread.clone()])?;
        self.unread.start += taken;
        let outcome = self.session.process_new_packets();
        outcome.map(|_| taken > 0).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    pub(crate) fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.session.wants_write() {
            if self.session.write_tls(socket)? == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cipher(..)")
    }
}
