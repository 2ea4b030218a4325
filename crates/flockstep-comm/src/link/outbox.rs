//! What a link has yet to write.
//!
//! Invariants:
//! - A large payload is written from its task's buffer, and is copied only if the task ends first.
//! - Data is queued only on a link that is not [full](Outbox::is_full). So at most one chunk and a
//!   batch of small ones stand before a heartbeat or an urgent chunk.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use flockstep_buffer::Segment;
use flockstep_core::message::comm::Tag;

use super::Connection;
use super::wire::Frame;

/// How many bytes of small frames are gathered for one write.
const BATCH_BYTES: usize = 64 << 10;

/// Bytes in a task's buffer.
#[derive(Debug)]
pub(crate) struct Body {
    pub(crate) tag: Tag,
    pub(crate) slot: usize,
    pub(crate) range: Range<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    /// With its position among `bytes`.
    body: Option<(usize, Body)>,
    /// Each with the position of its frame.
    segments: VecDeque<(usize, Arc<Segment>)>,
    /// The socket took less than it was offered.
    pub(crate) blocked: bool,
    /// It holds frames of a task that has succeeded here, which must not be lost at a stop.
    pub(crate) owed: bool,
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.body.is_none()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.blocked || self.body.is_some() || self.bytes.len() >= BATCH_BYTES
    }

    /// The bytes that it holds itself.
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn push(&mut self, frame: &Frame, payload: &[u8]) {
        frame.write(&mut self.bytes);
        self.bytes.extend(payload);
    }

    pub(crate) fn push_body(&mut self, frame: &Frame, body: Body) {
        frame.write(&mut self.bytes);
        self.body = Some((self.bytes.len(), body));
    }

    pub(crate) fn push_segment(&mut self, segment: &Arc<Segment>) {
        self.segments.push_back((self.bytes.len(), Arc::clone(segment)));
        Frame::Map { segment: segment.id() }.write(&mut self.bytes);
    }

    /// Copies what is left of a body of the task `tag`, whose buffers are about to go.
    pub(crate) fn detach<'a>(&mut self, tag: Tag, resolve: impl FnOnce(&Body) -> &'a [u8]) {
        if let Some((at, body)) = self.body.take_if(|(_, body)| body.tag == tag) {
            self.bytes.splice(at..at, resolve(&body).iter().copied());
            for (position, _) in self.segments.iter_mut().filter(|(position, _)| *position >= at) {
                *position += body.range.len();
            }
        }
    }

    /// Writes what the socket takes, and returns how many bytes that was.
    pub(crate) fn flush<'a>(
        &mut self,
        connection: &mut Connection,
        resolve: impl Fn(&Body) -> &'a [u8],
    ) -> io::Result<usize> {
        let mut total = 0;
        self.blocked = false;
        while !self.is_empty() && !self.blocked {
            // One write carries at most one descriptor, with the first byte of its frame.
            let body_at = self.body.as_ref().map(|(at, _)| *at);
            let segment = self.segments.front().filter(|(at, _)| *at == 0 && body_at != Some(0));
            let next = self.segments.get(usize::from(segment.is_some()));
            let end = next.map_or(self.bytes.len(), |(at, _)| *at);
            let (at, body) = match &self.body {
                Some((at, body)) if *at <= end => (*at, resolve(body)),
                _ => (end, [].as_slice()),
            };
            let mut parts = [&self.bytes[..at], body, &self.bytes[at..end]].map(IoSlice::new);
            // Without `/proc` the peer gets the segment's own descriptor, and still only reads it.
            let read_only = segment.and_then(|(_, it)| it.read_only().ok());
            let file = read_only.as_ref().map(AsFd::as_fd).or(segment.map(|(_, it)| it.as_fd()));
            let written = match connection.write(&mut parts, file) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                result => result?,
            };
            if written > 0 && segment.is_some() {
                self.segments.pop_front();
            }
            let of_body = written.saturating_sub(at).min(body.len());
            self.advance(written - of_body, of_body);
            self.blocked = written < end + body.len();
            total += written;
        }
        self.owed &= self.blocked;
        Ok(total)
    }

    fn advance(&mut self, of_bytes: usize, of_body: usize) {
        self.bytes.drain(..of_bytes);
        for (at, _) in &mut self.segments {
            *at -= of_bytes;
        }
        if let Some((at, body)) = &mut self.body {
            *at = at.saturating_sub(of_bytes);
            body.range.start += of_body;
        }
        self.body.take_if(|(_, body)| body.range.is_empty());
    }
}
