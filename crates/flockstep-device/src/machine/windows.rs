//! The windows that a device trains, and its exchanges with peers in `gossip`.

use std::sync::Arc;

use flockstep_core::config::Mode;
use flockstep_core::message::comm::{
    Collective, CommError, Operation, Pattern, Peer, Priority, ReduceOp, Tag, Task,
};
use flockstep_core::message::control::Answer;
use flockstep_core::window::{Lease, WindowReport};
use flockstep_core::{Buffer, DType, Round};

use super::io::Channel;
use super::{Action, Machine};
use crate::executor::{Job, Slices};

#[derive(Debug, Default)]
pub(super) struct Windows {
    held: Vec<Held>,
    mix: Option<Mix>,
}

#[derive(Debug)]
struct Held {
    lease: Lease,
    next: u64,
    /// Its delta, once it is over. That stays unchanged until the lease ends.
    delta: Option<Slices>,
    /// Whether a commit has recorded it.
    is_recorded: bool,
}

#[derive(Debug)]
struct Mix {
    round: Round,
    group: Arc<[Peer]>,
    offered: Option<Arc<Buffer>>,
}

impl Windows {
    /// Keeps the work done on those of `leases` that it has already, and returns the others.
    fn set(&mut self, leases: Vec<Lease>) -> Vec<Held> {
        let mut old = std::mem::take(&mut self.held);
        for lease in leases {
            let kept = old.iter().position(|held| held.lease == lease).map(|at| old.remove(at));
            self.held.push(kept.unwrap_or(Held {
                next: lease.micro_batches.start,
                lease,
                delta: None,
                is_recorded: false,
            }));
        }
        old
    }

    pub(super) fn note_recorded(&mut self, leases: &[Round]) {
        self.held
            .iter_mut()
            .for_each(|held| held.is_recorded |= leases.contains(&held.lease.round));
    }

    pub(super) fn delta(&self, lease: Round) -> Option<&Slices> {
        self.held.iter().find(|held| held.lease.round == lease)?.delta.as_ref()
    }

    pub(super) fn is_training(&self) -> bool {
        self.held.iter().any(|held| held.delta.is_none())
    }

    /// The micro-batches that have yet to start, and the exchanges that have yet to end.
    pub(super) fn in_hand(&self) -> (u32, u32) {
        let training = self.held.iter().filter(|held| held.delta.is_none());
        let left =
            training.map(|held| held.lease.micro_batches.end.saturating_sub(held.next) as u32);
        (left.fold(0, u32::saturating_add), self.mix.is_some().into())
    }

    pub(super) fn awaits(&self, tag: Tag) -> bool {
        self.mix.as_ref().is_some_and(|mix| Channel::Gossip.tag(mix.round) == tag)
    }
}

impl Machine {
    pub(super) fn next_window_step(&mut self) -> Option<Job> {
        let head = self.head?.step;
        let held = self.windows.held.iter_mut().find(|held| held.delta.is_none())?;
        held.next += 1;
        Some(Job::Train { lease: held.lease.clone(), number: held.next - 1, head })
    }

    pub(super) fn trained(&mut self, lease: Round, report: WindowReport, delta: Slices) {
        if let Some(held) = self.windows.held.iter_mut().find(|held| held.lease.round == lease) {
            held.delta = Some(delta);
            self.answer(lease, Answer::Trained(report));
        } else if report.samples > 0 {
            self.take_back(delta);
        }
    }

    pub(super) fn set_leases(&mut self, leases: Vec<Lease>) {
        let ended = self.windows.set(leases).into_iter();
        let lost = ended.filter(|held| !held.is_recorded && !held.lease.micro_batches.is_empty());
        lost.filter_map(|held| held.delta).for_each(|delta| self.take_back(delta));
    }

    /// In `gossip` a window stays in its worker's model, so one that is leased again must go.
    fn take_back(&mut self, delta: Slices) {
        if self.config.mode == Mode::Gossip && !delta.is_empty() {
            self.work.push(Job::Undo { delta });
        }
    }

    pub(super) fn mix(&mut self, round: Round, group: Arc<[Peer]>) {
        self.unmix();
        self.windows.mix = Some(Mix { round, group, offered: None });
        self.work.push(Job::Offer { round });
    }

    pub(super) fn offered(&mut self, round: Round, values: Arc<Buffer>) {
        let Some(mix) = self.windows.mix.as_mut().filter(|mix| mix.round == round) else { return };
        let (pattern, elements) =
            (Pattern::AllReduce(ReduceOp::Mean), values.len() / size_of::<f32>());
        let mut mean = Collective::new(pattern, Arc::clone(&mix.group), DType::F32, elements);
        mean.data = Some(Arc::clone(&values));
        mix.offered = Some(values);
        let task =
            Task::new(Channel::Gossip.tag(round), Operation::Collective(mean), Priority::High);
        self.actions.push(Action::Submit(task));
    }

    /// An exchange that fails is left out. The next is with other peers.
    pub(super) fn exchanged(&mut self, result: Result<Arc<Buffer>, CommError>) {
        let Some(Mix { round, offered, .. }) = self.windows.mix.take() else { return };
        match offered.zip(result.inspect_err(|error| tracing::debug!(%error, "no exchange")).ok()) {
            Some((offered, mean)) => self.work.push(Job::Mix { round, offered, mean }),
            None => self.answer(round, Answer::Mixed),
        }
    }

    pub(super) fn unmix(&mut self) {
        if let Some(Mix { round, .. }) = self.windows.mix.take() {
            self.work.retain(|job| !matches!(job, Job::Offer { .. }));
            // Even if it was never submitted, as its peers may have announced it.
            self.cancel(Channel::Gossip.tag(round));
        }
    }
}
