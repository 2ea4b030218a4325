//! Pooled buffers that other processes on the host can read in place.
//!
//! A [`Pool`] hands out [`Buffer`]s. A large one lives in a [`Segment`], a file in memory with no
//! name, whose descriptor another process turns into a read-only [`Mapping`]. Nothing is put in
//! `/dev/shm`, so its size does not matter and nothing outlives the processes.
//!
//! ```
//! let pool = flockstep_buffer::Pool::new();
//! let mut buffer = pool.copy_of(&[1.0_f32, 2.0])?;
//! buffer.as_mut_slice::<f32>()[1] += 1.0;
//! assert_eq!(buffer.as_slice::<f32>(), [1.0, 3.0]);
//! # Ok::<(), flockstep_buffer::BufferError>(())
//! ```

mod block;
mod buffer;
mod filler;
mod host;
mod pool;
mod segment;

pub use buffer::Buffer;
pub use filler::{Filler, Prefix};
pub use host::{free_memory, host_memory, peak_memory};
pub use pool::{BufferError, Pool, PoolStats};
pub use segment::{Mapping, Segment};
