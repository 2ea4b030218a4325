//! What Flockstep's actors share: ids, settings, the messages between them, and the [`Workload`]
//! trait that is the one seam between the runtime and a framework.
//!
//! This crate does no I/O. Actor crates depend on it and never on each other, so any actor can be
//! replaced by one that accepts the same [`message`]s.
//!
//! A later release may add variants to the enums and fields to the structs. Make a struct that is
//! `#[non_exhaustive]` with its `new` or `default`, and assign to its fields. The messages' enums
//! are closed, so that a new variant is a compile error wherever Flockstep must handle it.

pub mod audit;
mod batching;
pub mod codec;
pub mod config;
mod digest;
mod event;
mod id;
pub mod job;
pub mod message;
pub mod panic;
pub mod patch;
mod port;
mod revision;
pub mod rewind;
mod snapshot;
mod tally;
pub mod time;
pub mod tree;
pub mod window;
pub mod workload;

pub use batching::{Batching, Position};
pub use config::Config;
pub use digest::{Digest, derive_seed};
pub use event::{BestStep, Event, Summary};
pub use flockstep_buffer::{Buffer, BufferError, Filler, Pool, Prefix};
pub use id::{Head, Lead, Round, RunId, SessionId, WorkerId};
pub use port::Port;
pub use revision::{Difference, Revision};
pub use snapshot::{Constants, DType, Snapshot, Tensor, Tensors};
pub use tally::{Culprit, Tally};
pub use workload::{Context, Factory, Workload, WorkloadError};
