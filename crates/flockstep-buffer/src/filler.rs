//! A buffer whose first bytes are read while its later ones are still being written.
//!
//! # Invariants
//!
//! 1. `filled` only grows, and the [`Filler`] writes only behind it.
//! 2. A [`Prefix`] reads only bytes that were filled when it was made.
//! 3. Nothing makes a slice of the whole buffer until the filler is gone.

use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;

use crate::{Buffer, Segment};

/// Writes a buffer from its start to its end.
#[derive(Debug)]
pub struct Filler {
    filled: Prefix,
    bytes: usize,
}

/// The part of a buffer that was written so far. It never changes.
#[derive(Debug, Clone)]
pub struct Prefix {
    buffer: Arc<Buffer>,
    /// The buffer's memory, which stays where it is when the buffer moves.
    start: *mut u8,
    bytes: usize,
}

// SAFETY: `start` is owned by `buffer`, and a prefix only reads what nobody writes.
#[expect(unsafe_code, reason = "shared memory")]
unsafe impl Send for Prefix {}
// SAFETY: as above.
#[expect(unsafe_code, reason = "shared memory")]
unsafe impl Sync for Prefix {}

impl Filler {
    /// Starts at the first byte of `buffer`.
    pub fn new(mut buffer: Buffer) -> Self {
        let (bytes, start) = (buffer.len(), buffer.as_mut_ptr());
        Self { filled: Prefix { buffer: Arc::new(buffer), start, bytes: 0 }, bytes }
    }

    /// What is written so far.
    pub fn filled(&self) -> &Prefix {
        &self.filled
    }

    /// Adds `values`, and says whether there was room. If not, nothing changes.
    #[must_use]
    pub fn append<T: Pod>(&mut self, values: &[T]) -> bool {
        let values: &[u8] = bytemuck::cast_slice(values);
        let place = self.unfilled().get_mut(..values.len());
        place.map(|place| place.copy_from_slice(values)).is_some() && self.advance(values.len())
    }

    /// Counts the next `bytes` as written, such as by another process through the buffer's
    /// [segment](Prefix::segment), and says whether there are as many.
    #[must_use]
    pub fn advance(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.bytes - self.filled.bytes;
        self.filled.bytes += if fits { bytes } else { 0 };
        fits
    }

    /// The whole buffer. Bytes that were not written are whatever it held before.
    pub fn finish(self) -> Arc<Buffer> {
        self.filled.buffer
    }

    #[expect(unsafe_code, reason = "shared memory")]
    fn unfilled(&mut self) -> &mut [u8] {
        let Prefix { start, bytes: filled, .. } = self.filled;
        // SAFETY: the range lies in the buffer, and by invariants 2 and 3 nothing else refers to it.
        unsafe { std::slice::from_raw_parts_mut(start.add(filled), self.bytes - filled) }
    }
}

impl Prefix {
    /// The buffer's [segment](Buffer::segment).
    pub fn segment(&self) -> Option<&Arc<Segment>> {
        self.buffer.segment()
    }

    /// Whether it is the start of `buffer`.
    pub fn is_of(&self, buffer: &Arc<Buffer>) -> bool {
        Arc::ptr_eq(&self.buffer, buffer)
    }

    /// Whether it is `earlier` and perhaps more.
    pub fn extends(&self, earlier: &Self) -> bool {
        self.is_of(&earlier.buffer) && self.bytes >= earlier.bytes
    }
}

impl Deref for Prefix {
    type Target = [u8];

    #[expect(unsafe_code, reason = "shared memory")]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the buffer. By invariant 1 the filler does not write it, and
        // nobody else can while this holds the `Arc`.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pool;

    #[test]
    fn a_prefix_keeps_its_bytes_while_the_rest_is_written() {
        for bytes in [8, 1 << 20] {
            let mut filler = Filler::new(Pool::new().take(bytes).unwrap());
            assert!(filler.append(&[1_u8, 2, 3]));
            let early = filler.filled().clone();
            assert!(!filler.append(&vec![9_u8; bytes]) && !filler.advance(bytes));
            assert!(filler.append(&vec![7_u8; bytes - 3]));
            assert!(filler.filled().extends(&early) && !early.extends(filler.filled()));

            let whole = filler.finish();
            assert_eq!((&early[..], &whole[..4]), (&[1, 2, 3][..], &[1, 2, 3, 7][..]));
            assert!(early.is_of(&whole) && !early.is_of(&Arc::default()));
        }
    }
}
