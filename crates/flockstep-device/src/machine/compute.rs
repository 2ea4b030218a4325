//! The queue in front of the compute thread.
//!
//! The scheduler bounds it: it has one order of each kind out at a time, and stops committing for a
//! worker that is too many commits behind.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flockstep_core::message::control::{Ending, Report};

use super::pace::Pace;
use crate::executor::{Activity, Instruction};

#[derive(Debug)]
pub(crate) struct ComputeQueue {
    pub(super) queue: VecDeque<Instruction>,
    pub(super) running: Option<Running>,
    pub(super) applied: u64,
    pub(crate) pace: Pace,
    /// The peak of the device's memory that was last reported.
    pub(super) peak_memory: u64,
    /// What it has found that it cannot do, though its state is intact.
    pub(super) unable: Option<Report>,
    /// The micro-batch that ends this worker, if one does.
    pub(crate) failed_micro_batch: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Running {
    pub(super) activity: Activity,
    pub(super) started: Duration,
    pub(super) reaches: Option<u64>,
    /// False for a micro-batch of a state that has since been replaced.
    pub(super) wanted: bool,
    /// That of a micro-batch.
    pub(super) interrupt: Option<Arc<AtomicBool>>,
}

impl ComputeQueue {
    pub(crate) fn starting_with(instruction: Instruction) -> Self {
        Self {
            queue: [instruction].into(),
            running: None,
            applied: 0,
            pace: Pace::default(),
            peak_memory: 0,
            unable: None,
            failed_micro_batch: None,
        }
    }

    pub(crate) fn push(&mut self, instruction: Instruction) {
        // They come between steps, so the micro-batch in hand is of one that was given up.
        if let (Instruction::Check { .. } | Instruction::Save { .. }, Some(running)) =
            (&instruction, &self.running)
        {
            running.interrupt.iter().for_each(|flag| flag.store(true, Ordering::Relaxed));
        }
        self.queue.push_back(instruction);
    }

    pub(crate) fn retain(&mut self, keep: impl FnMut(&Instruction) -> bool) {
        self.queue.retain(keep);
    }

    pub(crate) fn disown_compute(&mut self) {
        self.running.iter_mut().for_each(|running| running.wanted = false);
    }

    /// Whether it can compute micro-batches.
    pub(crate) fn is_able(&self) -> bool {
        self.unable.is_none()
    }

    pub(super) fn blame(&mut self, activity: Activity, fault: std::fmt::Arguments<'_>) -> Ending {
        match activity {
            Activity::Compute { index, .. } => self.failed_micro_batch = Some(index.into()),
            Activity::Train { number } => self.failed_micro_batch = Some(number),
            _ => {}
        }
        Ending::Failed(format!("{activity} {fault}"))
    }
}
