//! The seam between the runtime and a gradient's arithmetic.
//!
//! The runtime decides what is added to what, and in which order. The workload does that where the
//! gradient lives, and the runtime holds only a [`Sum`]: a handle to it. So a worker that is alone
//! moves no gradient at all.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use super::{Measure, MicroBatch, Slot, Touched, Update, WorkloadError};
use crate::message::group::{GroupMsg, News};
use crate::{Buffer, Pool, Port, Prefix, Round};

/// Adds up subtrees and makes steps, on the workload's own device.
///
/// In host memory a sum is the layout's `f32` values. The parameters may be in any order that all
/// workers share, and the buffers come last. An entry with no gradient is `-0.0`, which is the one
/// value whose addition changes no bit.
pub trait Gradients {
    /// Called once after the build, with the run's first micro-batches. They are the same on every
    /// worker, so whatever is tuned or compiled for them is the same too.
    fn prepare(&mut self, batches: &[MicroBatch]) -> Result<(), WorkloadError> {
        let _ = batches;
        Ok(())
    }

    /// Runs one micro-batch of a subtree forward and backward, and makes the additions that follow
    /// it. Only the last pass has to wait for the device.
    ///
    /// If the last pass has an `outbox`, the sum goes to host memory. Earlier passes get one if that
    /// is likely.
    fn pass(&mut self, pass: &Pass, outbox: Option<Outbox<'_>>) -> Result<Passed, WorkloadError>;

    /// Called before the first pass of each subtree with all the micro-batches of its step, if the
    /// spec says that they are [coupled](super::Spec::coupled).
    fn couple(&mut self, step: &[MicroBatch]) {
        let _ = step;
    }

    /// Brings a `sum` that is on the device to host memory.
    fn unload(&mut self, sum: Sum, outbox: Outbox<'_>) -> Result<Arc<Buffer>, WorkloadError>;

    /// Turns the step's `sum` into means, clips them, and makes one optimizer step. It changes
    /// nothing, and returns false, if a value is not finite.
    fn step(&mut self, sum: Sum, means: Means, update: &Update) -> Result<bool, WorkloadError>;

    /// Gets ready to take part in [groups](crate::message::group), if it can. The port that it
    /// returns is served whatever the other methods are doing, and it tells `news` of each group.
    fn open_groups(
        &mut self,
        news: Port<(Round, News)>,
    ) -> Result<Option<Port<GroupMsg>>, WorkloadError> {
        let _ = news;
        Ok(None)
    }
}

/// One micro-batch, and its place in the sum of its subtree.
///
/// The slots are a stack, and the subtree's sum ends in slot 0. A pass that starts slot 0 starts a
/// new subtree, and ends the life of any earlier one.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Pass {
    /// What to compute.
    pub batch: MicroBatch,
    /// The top of the stack, which gets the gradient.
    pub slot: Slot,
    /// Whether the gradient is added to what the slot holds, and does not start it.
    pub chained: bool,
    /// How often the top slot is then added to the one below it, and removed.
    pub merges: usize,
    /// Whether the subtree is then complete.
    pub last: bool,
    /// Where the sum must end, if it is for a group. Each bucket is the group's once it is final.
    pub target: Option<DeviceSum>,
    /// Set, from another thread, once something waits that matters more, such as a last save. The
    /// workload may then give the subtree up, and answer [`Passed::Again`].
    pub interrupt: Arc<AtomicBool>,
}

impl Pass {
    /// The only pass of a subtree.
    pub fn only(batch: MicroBatch) -> Self {
        Self {
            batch,
            slot: Slot(0),
            chained: false,
            merges: 0,
            last: true,
            target: None,
            interrupt: Arc::default(),
        }
    }

    /// Whether it starts a subtree.
    pub fn is_first(&self) -> bool {
        self.slot == Slot(0) && !self.chained
    }
}

/// The way from a workload to the other workers.
#[derive(Clone, Copy)]
pub struct Outbox<'a> {
    /// Gives buffers that peers can read in place.
    pub pool: &'a Pool,
    /// Takes the start of a sum, which then travels while the rest is computed or copied.
    pub announce: &'a dyn Fn(Prefix),
}

/// What came of a [`Pass`].
#[derive(Debug)]
pub enum Passed {
    /// The subtree has more passes.
    Partway,
    /// The subtree is complete.
    Summed(Summed),
    /// The sum is wrong, and so is whatever was announced of it: the workload did not wait for
    /// something that turned out to matter, such as a count of 0. It will if the passes are repeated.
    Again,
}

/// A complete subtree.
#[derive(Debug)]
pub struct Summed {
    /// That of each pass. A micro-batch whose count is 0 has left no trace in the other fields.
    pub measures: Vec<Measure>,
    /// The parameters that got a gradient, and the buffers that changed.
    pub touched: Touched,
    /// The [integer buffers](super::Outcome::integer_buffers) of the first micro-batch that counts.
    pub integer_buffers: Vec<u8>,
    /// What else the step needs to know, such as a buffer's maximum. Where the step was cut into
    /// subtrees must not change what the workload makes of all their notes.
    pub notes: String,
    /// False if a kernel ran whose bits may differ from one run to the next.
    pub reproducible: bool,
    /// Whether every value of the sum is finite.
    pub finite: bool,
    /// The sum.
    pub sum: Sum,
    /// The most memory that the workload has used on its device, if it knows.
    pub peak_memory: Option<u64>,
}

/// A handle to the sum of a subtree, or of a whole step.
#[derive(Debug, Clone)]
pub enum Sum {
    /// It is the workload's latest, and is still in slot 0.
    Kept,
    /// It is in host memory.
    Host(Arc<Buffer>),
    /// It is on the device, in a place of its own.
    Device(DeviceSum),
}

/// Names a place for one sum in a device's memory. The workload makes the place when it first hears
/// the name, and may free it once the last clone is dropped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceSum(Arc<String>);

impl DeviceSum {
    /// The sum of this `number` in the attempt of `round`.
    pub fn new(round: Round, number: usize) -> Self {
        Self(Arc::new(format!("{}/{}/{number}", round.term, round.attempt)))
    }

    /// No other sum of its worker has the same.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// What shows whether any clone is left.
    pub fn watch(&self) -> Weak<String> {
        Arc::downgrade(&self.0)
    }
}

/// How a step's sums become what the optimizer is given.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Means {
    /// What the parameters' sums are divided by.
    pub weight: f64,
    /// What the buffers' sums are divided by.
    pub micro_batches: u32,
    /// The limit on the L2 norm of the mean gradient.
    pub clip_norm: Option<f32>,
}
