//! The threads that the CPU's kernels run on.
//!
//! Each device has a pool of exactly `--threads` threads. Its own thread is one of them, so a single
//! thread hands no work over.

use std::cell::OnceCell;
use std::sync::Barrier;

use parking_lot::RwLock;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::SetupError;

/// From this many elements on, Burn's `sum` and `mean` of a whole tensor add in an order that depends
/// on which threads were idle. No other kernel of the CPU does.
pub(crate) const UNORDERED_FROM: usize = 4 << 20;

thread_local! {
    /// A thread cannot leave a pool, so the pool lives for as long as the thread does.
    static POOL: OnceCell<ThreadPool> = const { OnceCell::new() };
}

pub(super) fn join_pool(wanted: usize) -> Result<(), SetupError> {
    if rayon::current_thread_index().is_some() {
        let found = rayon::current_num_threads();
        return if found == wanted { Ok(()) } else { Err(SetupError::OtherPool { wanted, found }) };
    }
    let pool = ThreadPoolBuilder::new()
        .num_threads(wanted)
        .use_current_thread()
        .thread_name(|index| format!("burn-{index}"))
        .build()
        .map_err(|cause| SetupError::NoThreads { wanted, cause })?;
    POOL.with(|kept| {
        kept.get_or_init(|| pool);
    });
    Ok(())
}

/// Runs `work`. If it is to be `alone`, the pool's other threads stand still, which fixes its order.
pub(crate) fn run<T>(alone: bool, work: impl FnOnce() -> T) -> T {
    let own = rayon::current_thread_index();
    if !alone || own.is_none() {
        return work();
    }
    let (arrived, gate) = (Barrier::new(rayon::current_num_threads()), RwLock::new(()));
    rayon::in_place_scope(|scope| {
        let _closed = gate.write();
        scope.spawn_broadcast(|_, thread| {
            if Some(thread.index()) != own {
                arrived.wait();
                drop(gate.read());
            }
        });
        arrived.wait();
        work()
    })
}
