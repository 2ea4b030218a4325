//! The seam between the runtime and a framework.
//!
//! A [`Factory`] builds a [`Workload`] on its device's thread, from a [`Context`]. The runtime
//! decides which samples make a micro-batch and in which order gradients are added; the workload
//! does the arithmetic, wherever its tensors live.
//!
//! [`Workload`] has what every workload needs. Each further ability is a trait of its own, which a
//! workload may hand out: [`Gradients`], [`Prefetch`], [`Storage`], [`Sharing`] and [`Hooks`].
//!
//! # What a workload promises
//!
//! 1. Its factory builds the same state from the same context, in any process.
//! 2. [`compute`](Workload::compute) and [`evaluate`](Workload::evaluate) are pure functions of
//!    the state and their batch. They may be run twice, or their result thrown away.
//! 3. Only [`apply`](Workload::apply), [`load`](Workload::load) and [`Hooks::evaluated`] change
//!    the state.
//! 4. [`add`](Workload::add) is plain `f32` addition, so it gives the same bits as the runtime does
//!    when it adds the exported values on another worker.
//! 5. After `load(snapshot)`, it behaves as the workload that took the snapshot did.
//! 6. No setting is part of a snapshot: a patched or rebuilt workload has the digest that it had.

mod batch;
mod context;
mod error;
mod factory;
mod gradients;
mod hardware;
mod live;
mod parts;
mod shards;
mod sharing;
mod spec;

use std::ops::Range;

pub use batch::{EvalBatch, Measure, MicroBatch, Outcome, Remarks, Touched, Update};
pub use context::Context;
pub use error::WorkloadError;
pub use factory::{Built, Factory, build_for, building_for};
pub use gradients::{DeviceSum, Gradients, Means, Outbox, Pass, Passed, Sum, Summed};
pub use hardware::{Accelerator, Hardware, Probe};
pub use live::{Hot, Live};
pub use parts::{Hooks, PendingSnapshot, Prefetch, Storage};
pub use shards::Shards;
pub use sharing::{
    Hashes, PendingPart, Role, Roles, Section, Selection, Settlement, Sharing, Unit, UnitSet,
};
pub use spec::{Dataset, Entry, Layout, Outline, Spec, Split};

use crate::job::JobBatch;
use crate::{Buffer, Filler, Pool, Snapshot};

/// Names one of a workload's gradient slots. A slot holds a value for every entry of the
/// [`Layout`], and may live on the device. Slots are numbered from 0, and a lease of `n`
/// leaves uses at most `log2(n) + 2` of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub usize);

/// One replica of a model, with its optimizer and its data.
///
/// It lives on one thread and need not be `Send`. An error or a panic ends its worker.
///
/// It needs `compute`, `add`, `export` and `apply`, unless it has [`Gradients`] in their place.
pub trait Workload {
    /// What the runtime needs to know of the model and the data. It is asked once.
    fn spec(&self) -> Spec;

    /// Runs one micro-batch forward and backward, starting from the committed buffers, and
    /// replaces what `slot` held. Each parameter's entry gets the gradient of the *summed* loss,
    /// or zeros if it has none. Each buffer's entry gets its value after the micro-batch.
    fn compute(&mut self, batch: &MicroBatch, slot: Slot) -> Result<Outcome, WorkloadError> {
        let _ = (batch, slot);
        Err(lacks("compute"))
    }

    /// Adds `from` to `into`, element by element. `from` is not read again.
    fn add(&mut self, into: Slot, from: Slot) -> Result<(), WorkloadError> {
        let _ = (into, from);
        Err(lacks("add"))
    }

    /// Moves `slot` to host memory, as the layout's `f32` values in a buffer from `pool`. The slot
    /// is not read again, so one that already lives in such a buffer is handed over as it is.
    fn export(&mut self, slot: Slot, pool: &Pool) -> Result<Buffer, WorkloadError> {
        let _ = (slot, pool);
        Err(lacks("export"))
    }

    /// Takes the place of `export` if the spec says that slots are [on a device](Spec::on_device).
    /// It appends the values of the layout's `entries` to `into`, in one transfer. The calls for a
    /// slot cover its [buckets](Layout::buckets) in order, and each bucket is sent to the peers
    /// while the next is copied.
    fn export_part(
        &mut self,
        slot: Slot,
        entries: Range<usize>,
        into: &mut Filler,
    ) -> Result<(), WorkloadError> {
        let _ = (slot, entries, into);
        Err(lacks("export_part"))
    }

    /// Makes one optimizer step. `values` has the layout's `f32` values: each parameter's mean
    /// gradient, already clipped, and each buffer's new value. An entry that is not in
    /// [`Update::touched`] must keep its bits, and so must its optimizer state.
    fn apply(&mut self, values: &Buffer, update: &Update) -> Result<(), WorkloadError> {
        let _ = (values, update);
        Err(lacks("apply"))
    }

    /// A copy of the state, which later updates do not change.
    fn snapshot(&mut self) -> Result<Snapshot, WorkloadError>;

    /// Replaces the whole state with `snapshot`.
    fn load(&mut self, snapshot: Snapshot) -> Result<(), WorkloadError>;

    /// Measures one batch of one of the [`Spec::validation`] sets.
    fn evaluate(&mut self, batch: &EvalBatch) -> Result<Measure, WorkloadError>;

    /// Does one batch of a [job](crate::job), and returns an output for each item, in order. It
    /// must not change the state, and may be run twice or have its result thrown away.
    ///
    /// An error here does not end the worker. A [`Usage`](WorkloadError::Usage) error fails the
    /// job, and after any other the items go to another device. By default, jobs are refused.
    fn process(&mut self, batch: &JobBatch) -> Result<Vec<Vec<u8>>, WorkloadError> {
        let _ = batch;
        Err(WorkloadError::usage("this workload only trains: it has no Workload::process"))
    }

    /// The accelerators of this host that it could be built on. By default, none.
    fn hardware(context: &Context) -> Result<Hardware, WorkloadError>
    where
        Self: Sized,
    {
        let _ = context;
        Ok(Hardware::default())
    }

    /// Called once before the worker joins. A workload that answers gets a first lease that fits
    /// its speed. It may time `batch`, but must not change the state.
    fn probe(&mut self, batch: &MicroBatch) -> Result<Option<Probe>, WorkloadError> {
        let _ = batch;
        Ok(None)
    }

    /// Its way to keep a gradient on its device from the backward pass to the optimizer.
    fn gradients(&mut self) -> Option<&mut dyn Gradients> {
        None
    }

    /// Its way to load data ahead.
    fn prefetcher(&mut self) -> Option<&mut dyn Prefetch> {
        None
    }

    /// Its frozen and tied tensors, and its quicker ways to read its state.
    fn storage(&mut self) -> Option<&mut dyn Storage> {
        None
    }

    /// Its way to hold only a share of the optimizer's state.
    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        None
    }

    /// What it does at the run's end, and with the run's events.
    fn hooks(&mut self) -> Option<&mut dyn Hooks> {
        None
    }
}

fn lacks(method: &str) -> WorkloadError {
    WorkloadError::usage(format_args!("the workload has no Workload::{method}"))
}
