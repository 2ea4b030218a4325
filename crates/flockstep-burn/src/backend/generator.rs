//! Burn's random generators, of which each backend has one for the whole process.
//!
//! Code that draws numbers has them to itself, in [`seeded`]. Code that has never drawn any runs
//! beside that of other devices, in [`Sharing::run`]. The CPU's generator then follows a known
//! sequence, the *trail*, and a draw by anyone shows as a gap in it.

use std::cell::Cell;
use std::sync::OnceLock;

use burn::tensor::{DType, Device, Distribution, Tensor};
use parking_lot::{Mutex, RwLock};

const TRAIL_SEED: u64 = 0x7472_6169_6c00;
const TRAIL_LENGTH: usize = 1024;

static TURN: RwLock<()> = RwLock::new(());
static TRAIL: Mutex<Trail> = Mutex::new(Trail { next: None, starts: 0 });
static EXPECTED: OnceLock<Vec<f64>> = OnceLock::new();

thread_local! {
    /// The user's code runs within a turn, and may build another model.
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

struct Trail {
    /// The generator's place on it, unless it has left it.
    next: Option<usize>,
    starts: u64,
}

/// Runs `work` with the generators of the CPU and of `gpu` to itself, starting from `seed`.
pub(super) fn seeded<T>(seed: u64, gpu: Option<&Device>, work: impl FnOnce() -> T) -> T {
    let _turn = Turn::take(|| TURN.write());
    TRAIL.lock().next = None;
    Device::flex().seed(seed);
    gpu.inspect(|gpu| gpu.seed(seed));
    work()
}

/// Remembers whether one function on the CPU has been seen to draw.
#[derive(Debug, Default)]
pub(crate) struct Sharing {
    draws: Cell<bool>,
}

impl Sharing {
    pub(super) fn has_drawn(&self) -> bool {
        self.draws.get()
    }

    /// Runs `work` at the same time as other devices run theirs. `None` if a number was drawn: the
    /// work must then be undone, and done again with a seed.
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        if TRAIL.lock().next > Some(TRAIL_LENGTH / 2) {
            seeded(TRAIL_SEED, None, || ());
        }
        let _turn = Turn::take(|| TURN.read());
        let start = TRAIL.lock().enter();
        let result = work();
        self.draws.set(!TRAIL.lock().is_unbroken_since(start));
        (!self.draws.get()).then_some(result)
    }
}

impl Trail {
    fn enter(&mut self) -> u64 {
        if self.next.is_none() {
            EXPECTED.get_or_init(|| {
                Device::flex().seed(TRAIL_SEED);
                (0..TRAIL_LENGTH).map(|_| draw()).collect()
            });
            Device::flex().seed(TRAIL_SEED);
            (self.next, self.starts) = (Some(0), self.starts + 1);
        }
        self.starts
    }

    fn is_unbroken_since(&mut self, start: u64) -> bool {
        let is_next = |&next: &usize| EXPECTED.get().and_then(|all| all.get(next)) == Some(&draw());
        self.next = self.next.filter(is_next).map(|next| next + 1);
        self.next.is_some() && self.starts == start
    }
}

fn draw() -> f64 {
    Tensor::<1>::random([1], Distribution::Default, (&Device::flex(), DType::F64)).into_scalar()
}

/// A hold on [`TURN`], unless this thread has one already.
struct Turn<Guard>(Option<Guard>);

impl<Guard> Turn<Guard> {
    fn take(lock: impl FnOnce() -> Guard) -> Self {
        Self((!HAS_TURN.replace(true)).then(lock))
    }
}

impl<Guard> Drop for Turn<Guard> {
    fn drop(&mut self) {
        HAS_TURN.set(self.0.is_none());
    }
}
