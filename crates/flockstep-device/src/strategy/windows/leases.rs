//! The windows that a worker trains, or has trained and keeps for a merge.

use flockstep_core::Round;
use flockstep_core::config::Mode;
use flockstep_core::message::control::Answer;
use flockstep_core::window::{Lease, WindowReport};

use super::merger::Slices;
use crate::executor::Instruction;
use crate::machine::Worker;

#[derive(Debug, Default)]
pub(super) struct Leases(Vec<Held>);

#[derive(Debug)]
struct Held {
    lease: Lease,
    /// The number of its next micro-batch.
    next: u64,
    /// What it has changed, once it is over. That stays as it is until the lease ends.
    delta: Option<Slices>,
    /// Whether a commit has recorded it.
    is_recorded: bool,
}

impl Leases {
    /// Makes `leases` all that it holds. It keeps the work done on those that it has already.
    pub(super) fn set(&mut self, worker: &mut Worker, leases: Vec<Lease>) {
        let mut old = std::mem::take(&mut self.0);
        for lease in leases {
            let kept = old.iter().position(|held| held.lease == lease).map(|at| old.remove(at));
            let next = lease.micro_batches.start;
            self.0.push(kept.unwrap_or(Held { lease, next, delta: None, is_recorded: false }));
        }
        old.retain(|held| !held.is_recorded && !held.lease.micro_batches.is_empty());
        old.into_iter().filter_map(|held| held.delta).for_each(|delta| take_back(worker, delta));
    }

    /// The next micro-batch to train, with the commit of step `head` applied.
    pub(super) fn next_micro_batch(&mut self, head: u64) -> Option<Instruction> {
        let held = self.0.iter_mut().find(|held| held.delta.is_none())?;
        held.next += 1;
        Some(Instruction::Train { lease: held.lease.clone(), number: held.next - 1, head })
    }

    pub(super) fn trained(
        &mut self,
        worker: &mut Worker,
        lease: Round,
        report: WindowReport,
        delta: Slices,
    ) {
        if let Some(held) = self.0.iter_mut().find(|held| held.lease.round == lease) {
            held.delta = Some(delta);
            worker.answer(lease, Answer::Trained(report));
        } else if report.samples > 0 {
            take_back(worker, delta);
        }
    }

    pub(super) fn note_recorded(&mut self, leases: &[Round]) {
        self.0.iter_mut().for_each(|held| held.is_recorded |= leases.contains(&held.lease.round));
    }

    pub(super) fn delta(&self, lease: Round) -> Option<&Slices> {
        self.0.iter().find(|held| held.lease.round == lease)?.delta.as_ref()
    }

    pub(super) fn is_training(&self) -> bool {
        self.0.iter().any(|held| held.delta.is_none())
    }

    pub(super) fn micro_batches_left(&self) -> u32 {
        let training = self.0.iter().filter(|held| held.delta.is_none());
        let left =
            training.map(|held| held.lease.micro_batches.end.saturating_sub(held.next) as u32);
        left.fold(0, u32::saturating_add)
    }
}

/// In `gossip` a window stays in its worker's model, so one that is leased again must be taken out.
fn take_back(worker: &mut Worker, delta: Slices) {
    if worker.config.mode == Mode::Gossip && !delta.is_empty() {
        worker.compute.push(Instruction::Undo { delta });
    }
}
