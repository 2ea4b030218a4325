//! Aligned bytes that go back to their pool when dropped.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::Segment;
use crate::block::Block;
use crate::pool::Shelf;

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;

/// Bytes that start at a multiple of 64. The default is empty.
#[derive(Default)]
pub struct Buffer {
    memory: Memory,
    bytes: usize,
}

#[derive(Default)]
enum Memory {
    #[default]
    Empty,
    Heap {
        padded: Vec<u8>,
        start: usize,
    },
    Pooled {
        block: Block,
        home: Weak<Mutex<Shelf>>,
    },
}

/// Gives an empty buffer an aligned address.
#[repr(align(64))]
struct Nothing([u8; 0]);

impl Buffer {
    pub(crate) fn on_heap(bytes: usize) -> Self {
        if bytes == 0 {
            return Self::default();
        }
        let padded = vec![0; bytes + ALIGNMENT - 1];
        let start = padded.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Self { memory: Memory::Heap { padded, start }, bytes }
    }

    pub(crate) fn pooled(block: Block, home: Weak<Mutex<Shelf>>, bytes: usize) -> Self {
        Self { memory: Memory::Pooled { block, home }, bytes }
    }

    /// The whole elements of type `T` that the buffer holds.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self[..self.bytes - self.bytes % size_of::<T>()])
    }

    /// The whole elements of type `T` that the buffer holds, for writing.
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        let whole = self.bytes - self.bytes % size_of::<T>();
        bytemuck::cast_slice_mut(&mut self[..whole])
    }

    /// Copies each of the `pieces` to its offset. They are taken in the order of their addresses and
    /// dropped one by one, so that memory which several share is freed before the next is read.
    pub fn absorb<T: AsRef<[u8]>>(&mut self, pieces: impl IntoIterator<Item = (T, usize)>) {
        let mut pieces = Vec::from_iter(pieces);
        pieces.sort_by_key(|(piece, _)| piece.as_ref().as_ptr());
        for (piece, offset) in pieces {
            self[offset..][..piece.as_ref().len()].copy_from_slice(piece.as_ref());
        }
    }

    /// Has its memory freed when it is dropped, as suits a size that no later request will have.
    pub fn leave_pool(&mut self) {
        if let Memory::Pooled { block, home } = &mut self.memory
            && let Some(shelf) = std::mem::take(home).upgrade()
        {
            shelf.lock().write_off(block.map.len());
        }
    }

    /// The segment through which another process can read this buffer. A buffer of 32 KiB or less
    /// has none, and nor has one that was made while the process had 256 segments.
    pub fn segment(&self) -> Option<&Arc<Segment>> {
        match &self.memory {
            Memory::Pooled { block, .. } => block.segment.as_ref(),
            Memory::Empty | Memory::Heap { .. } => None,
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.memory {
            Memory::Empty => &const { Nothing([]) }.0,
            Memory::Heap { padded, start } => &padded[*start..][..self.bytes],
            Memory::Pooled { block, .. } => &block.map[..self.bytes],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            // A value of no size is not allocated, so nothing leaks.
            Memory::Empty => &mut Box::leak(Box::new(Nothing([]))).0,
            Memory::Heap { padded, start } => &mut padded[*start..][..self.bytes],
            Memory::Pooled { block, .. } => &mut block.map[..self.bytes],
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Memory::Pooled { block, home } = std::mem::take(&mut self.memory)
            && let Some(shelf) = home.upgrade()
        {
            // Unmapping is slow, so it waits until the lock is released.
            let surplus = shelf.lock().put(block);
            drop(surplus);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.bytes)
    }
}
