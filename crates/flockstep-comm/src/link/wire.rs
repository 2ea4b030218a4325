//! The frames on a link, and their decoder.
//!
//! A frame is a little-endian `u32`, a header of that many bytes in bincode, and for
//! [`Frame::Data`] the raw bytes that the header counts.
//!
//! Invariant: the decoder's memory is fixed, whatever it is fed.

use flockstep_core::codec::{self, CodecError};
use flockstep_core::message::comm::{CommError, Tag};
use flockstep_core::{RunId, WorkerId};
use flockstep_security::Protocol;
use serde::{Deserialize, Serialize};

use crate::plan::{Signature, StreamId};

/// Checked in the handshake, before any frame.
pub(crate) const PROTOCOL: Protocol = Protocol::new("data", "1");
const MAX_HEADER_BYTES: usize = 4 << 10;
pub(crate) const MAX_PAYLOAD_BYTES: usize = 1 << 20;
const PREFIX_BYTES: usize = size_of::<u32>();
const BUFFER_BYTES: usize = 12 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// The dialler's first frame. It sends no other until it is welcome.
    Hello {
        run: RunId,
        from: WorkerId,
        to: WorkerId,
    },
    Refuse {
        cause: String,
    },
    Welcome,
    /// The two have a link already, or will have the one that the other end is dialling.
    Busy,
    Ping(u64),
    Pong(u64),
    /// The sender has submitted a task.
    Open {
        tag: Tag,
        offer: Offer,
    },
    /// The sender has started a task that it had to queue, and now takes data for it.
    Admit {
        tag: Tag,
    },
    /// The next bytes of a stream follow.
    Data {
        tag: Tag,
        stream: StreamId,
        bytes: usize,
    },
    /// A stream is at `offset` in a segment, where its first `ready` bytes may be read.
    Lend {
        tag: Tag,
        stream: StreamId,
        segment: u64,
        offset: usize,
        ready: usize,
    },
    /// The sender wants nothing more for a task, and reads nothing that was lent for it.
    Done {
        tag: Tag,
        /// How long it spent reading that, if the task ran.
        nanos: u64,
    },
    /// A task has failed on the sender. It is always answered with `Done`.
    Abort {
        tag: Tag,
        error: Box<CommError>,
    },
    /// The descriptor of a segment comes with this frame.
    Map {
        segment: u64,
    },
    Unmap {
        segment: u64,
    },
    /// Follows a chunk that is being timed. It is always answered with `Reached`.
    Mark,
    Reached,
}

/// What a worker tells a peer of a task.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) signature: Signature,
    /// The sum of the fingerprints of the streams that it will send to that peer.
    pub(crate) streams: u32,
    /// Whether it has started the task, so that no `Admit` will follow.
    pub(crate) admitted: bool,
}

impl Frame {
    /// Appends the frame, without any payload.
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let header = codec::encode(self).expect("a frame is small, and made of plain data");
        out.extend((header.len() as u32).to_le_bytes());
        out.extend(header);
    }
}

/// What a peer did that the protocol forbids. It costs the peer its link.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("it sent a header of {0} bytes, over the limit of {MAX_HEADER_BYTES}")]
    LongHeader(usize),
    #[error("it sent a chunk of {0} bytes, over the limit of {MAX_PAYLOAD_BYTES}")]
    LongPayload(usize),
    #[error("it sent a {0}")]
    Malformed(#[from] CodecError),
    #[error("it sent {0}")]
    Unexpected(&'static str),
}

/// A piece of what a peer sent.
#[derive(Debug, PartialEq)]
pub(crate) enum Piece<'a> {
    Frame(Frame),
    /// The next bytes of the latest `Data` frame.
    Payload(&'a [u8]),
}

/// Cuts bytes into pieces, however they were split on the way.
#[derive(Debug)]
pub(crate) struct Decoder {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    payload: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES].into(), start: 0, end: 0, payload: 0 }
    }
}

impl Decoder {
    /// Room for more bytes. There is some whenever [`next`](Self::next) has returned `None`.
    pub(crate) fn space(&mut self) -> &mut [u8] {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        &mut self.buffer[self.end..]
    }

    /// Records that `bytes` were put in [`space`](Self::space).
    pub(crate) fn filled(&mut self, bytes: usize) {
        self.end += bytes;
    }

    /// The payload that is still to come.
    pub(crate) fn payload(&self) -> usize {
        self.payload
    }

    /// Records that `bytes` of payload were read straight to where they belong.
    pub(crate) fn bypassed(&mut self, bytes: usize) {
        self.payload -= bytes;
    }

    pub(crate) fn next(&mut self) -> Result<Option<Piece<'_>>, Violation> {
        let bytes = &self.buffer[self.start..self.end];
        if self.payload > 0 {
            let piece = &bytes[..bytes.len().min(self.payload)];
            self.payload -= piece.len();
            self.start += piece.len();
            return Ok((!piece.is_empty()).then_some(Piece::Payload(piece)));
        }
        let Some((prefix, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*prefix) as usize;
        if length > MAX_HEADER_BYTES {
            return Err(Violation::LongHeader(length));
        }
        let Some(header) = rest.get(..length) else { return Ok(None) };
        let frame = codec::decode(header)?;
        if let Frame::Data { bytes, .. } = frame {
            if bytes > MAX_PAYLOAD_BYTES {
                return Err(Violation::LongPayload(bytes));
            }
            self.payload = bytes;
        }
        self.start += PREFIX_BYTES + length;
        Ok(Some(Piece::Frame(frame)))
    }
}

/// Decodes `bytes` in reads of the first byte's size, and again in the largest reads.
///
/// # Panics
///
/// If the two give different frames, payloads or errors.
pub fn check_decoder(bytes: &[u8]) {
    fn decode(mut bytes: &[u8], read: usize) -> (Vec<u8>, Option<Violation>) {
        let (mut decoder, mut seen) = (Decoder::default(), Vec::new());
        loop {
            match decoder.next() {
                Ok(Some(Piece::Frame(frame))) => frame.write(&mut seen),
                Ok(Some(Piece::Payload(payload))) => seen.extend(payload),
                Ok(None) if bytes.is_empty() => return (seen, None),
                Ok(None) => {
                    let space = decoder.space();
                    let (now, later) = bytes.split_at(read.min(space.len()).min(bytes.len()));
                    assert!(!now.is_empty(), "the decoder wants bytes, but has no room for them");
                    space[..now.len()].copy_from_slice(now);
                    decoder.filled(now.len());
                    bytes = later;
                }
                Err(violation) => return (seen, Some(violation)),
            }
        }
    }
    if let Some((&read, bytes)) = bytes.split_first() {
        assert_eq!(decode(bytes, usize::from(read) + 1), decode(bytes, usize::MAX));
    }
}
