//! Reuse of large buffers, whose fresh pages cost more than any arithmetic on them.
//!
//! Invariants:
//! - At most [`MAX_IDLE_BLOCKS`] blocks are idle. Together they are no larger than the most that
//!   was ever in use at once, plus [`SLACK_BYTES`].
//! - A block that [`MAX_IDLE_TAKES`] requests in a row have passed over is freed.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::Buffer;
use crate::block::Block;

/// Up to this size, the allocator is as quick as a pool and a copy is as quick as sharing.
const MAX_HEAP_BYTES: usize = 32 << 10;
const MAX_IDLE_BLOCKS: usize = 128;
const MAX_IDLE_TAKES: u64 = 1024;
const SLACK_BYTES: usize = 64 << 20;

/// A buffer could not be allocated.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot allocate a buffer of {bytes} bytes: {cause}")]
pub struct BufferError {
    bytes: usize,
    cause: String,
}

/// What a pool has done with buffers of more than 32 KiB. Smaller ones come from the allocator.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Requests that needed new memory.
    pub allocated: u64,
    /// Requests that were served by an idle buffer.
    pub reused: u64,
    /// The bytes in use.
    pub live_bytes: usize,
    /// The most bytes that were in use at once.
    pub peak_bytes: usize,
    /// The bytes kept for reuse.
    pub idle_bytes: usize,
}

/// A source of buffers. Clones share one pool, and buffers may outlive it.
#[derive(Debug, Clone, Default)]
pub struct Pool(Arc<Mutex<Shelf>>);

impl Pool {
    /// An empty pool.
    pub fn new() -> Self {
        Self::default()
    }

    /// A buffer of exactly `bytes` bytes, with unspecified contents.
    pub fn take(&self, bytes: usize) -> Result<Buffer, BufferError> {
        if bytes <= MAX_HEAP_BYTES {
            return Ok(Buffer::on_heap(bytes));
        }
        let error = |cause| BufferError { bytes, cause };
        let size = Block::size_for(bytes).ok_or_else(|| error("no address is so large".into()))?;
        let idle = self.0.lock().reuse(size);
        let block = match idle {
            Some(block) => block,
            None => {
                let block = Block::new(size).map_err(|cause| error(cause.to_string()))?;
                let mut shelf = self.0.lock();
                shelf.stats.allocated += 1;
                shelf.lend(size);
                block
            }
        };
        Ok(Buffer::pooled(block, Arc::downgrade(&self.0), bytes))
    }

    /// A buffer that holds a copy of `values`.
    pub fn copy_of<T: Pod>(&self, values: &[T]) -> Result<Buffer, BufferError> {
        let bytes = bytemuck::cast_slice(values);
        let mut buffer = self.take(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The pool's counters.
    pub fn stats(&self) -> PoolStats {
        self.0.lock().stats
    }
}

#[derive(Debug, Default)]
pub(crate) struct Shelf {
    /// From the longest idle to the latest, each with the count of requests at its return.
    idle: VecDeque<(u64, Block)>,
    stats: PoolStats,
}

impl Shelf {
    /// The latest idle block of `size` bytes, which is the likeliest to be in a cache.
    fn reuse(&mut self, size: usize) -> Option<Block> {
        let index = self.idle.iter().rposition(|(_, block)| block.map.len() == size)?;
        let (_, block) = self.idle.remove(index)?;
        self.stats.reused += 1;
        self.stats.idle_bytes -= size;
        self.lend(size);
        Some(block)
    }

    fn lend(&mut self, size: usize) {
        self.stats.live_bytes += size;
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.live_bytes);
    }

    pub(crate) fn write_off(&mut self, size: usize) {
        self.stats.live_bytes -= size;
    }

    /// Takes a block back, and returns those that the invariants leave no room for.
    pub(crate) fn put(&mut self, block: Block) -> Vec<Block> {
        let takes = self.stats.allocated + self.stats.reused;
        self.stats.live_bytes -= block.map.len();
        self.stats.idle_bytes += block.map.len();
        self.idle.push_back((takes, block));

        let mut surplus = Vec::new();
        loop {
            let full = self.idle.len() > MAX_IDLE_BLOCKS
                || self.stats.idle_bytes > self.stats.peak_bytes + SLACK_BYTES;
            let unwanted = |(since, _): &mut (u64, Block)| full || takes - *since > MAX_IDLE_TAKES;
            let Some((_, block)) = self.idle.pop_front_if(unwanted) else { return surplus };
            self.stats.idle_bytes -= block.map.len();
            surplus.push(block);
        }
    }
}
