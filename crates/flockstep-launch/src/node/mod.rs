//! The two supervision trees: a worker's, and a scheduler's.
//!
//! Neither knows whether the other is in this process, because each only gets a port to it.
//!
//! Invariants:
//! - A node is never half alive. When one of its actors ends unasked, all do, and the node's result
//!   names the actor and the cause.
//! - A node that was asked to drain ends within `--drain-timeout`.

mod scheduler;
mod supervisor;
#[cfg(test)]
mod tests;
mod worker;

use flockstep_run::{Error, os};
pub use scheduler::{Leadership, Scheduler};
pub use worker::Worker;

/// Runs `work` with all of its actors on this thread. They only pass messages, so one thread is
/// enough, and a message then wakes no other.
pub fn block_on(work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(os("start the async runtime"))?;
    let result = runtime.block_on(work);
    // A write that is stuck must not keep the process alive.
    runtime.shutdown_background();
    result
}
