//! A worker's part in a *mix*, in which a few workers average their models under `--mode gossip`.

use std::sync::Arc;

use flockstep_core::message::comm::{
    Collective, CommError, Operation, Pattern, Peer, Priority, ReduceOp, Tag, Task,
};
use flockstep_core::message::control::Answer;
use flockstep_core::{Buffer, DType, Round};

use crate::executor::Instruction;
use crate::machine::{Action, Channel, Worker};

#[derive(Debug, Default)]
pub(super) struct Gossip(Option<Mix>);

#[derive(Debug)]
struct Mix {
    round: Round,
    group: Arc<[Peer]>,
    /// The copy of its model that this worker has given to the group.
    offered: Option<Arc<Buffer>>,
}

impl Gossip {
    pub(super) fn awaits(&self, tag: Tag) -> bool {
        self.0.as_ref().is_some_and(|mix| Channel::Gossip.tag(mix.round) == tag)
    }

    pub(super) fn in_hand(&self) -> u32 {
        self.0.is_some().into()
    }

    pub(super) fn mix(&mut self, worker: &mut Worker, round: Round, group: Arc<[Peer]>) {
        self.unmix(worker);
        self.0 = Some(Mix { round, group, offered: None });
        worker.compute.push(Instruction::Offer { round });
    }

    pub(super) fn offered(&mut self, worker: &mut Worker, round: Round, values: Arc<Buffer>) {
        let Some(mix) = self.0.as_mut().filter(|mix| mix.round == round) else { return };
        let (pattern, elements) =
            (Pattern::AllReduce(ReduceOp::Mean), values.len() / size_of::<f32>());
        let mut mean = Collective::new(pattern, Arc::clone(&mix.group), DType::F32, elements);
        mean.data = Some(Arc::clone(&values));
        mix.offered = Some(values);
        let task =
            Task::new(Channel::Gossip.tag(round), Operation::Collective(mean), Priority::High);
        worker.actions.push(Action::Submit(task));
    }

    /// A mix that fails is left out. The next is with other peers.
    pub(super) fn exchanged(
        &mut self,
        worker: &mut Worker,
        result: Result<Arc<Buffer>, CommError>,
    ) {
        let Some(Mix { round, offered, .. }) = self.0.take() else { return };
        match offered.zip(result.inspect_err(|error| tracing::debug!(%error, "no exchange")).ok()) {
            Some((offered, mean)) => worker.compute.push(Instruction::Mix { round, offered, mean }),
            None => worker.answer(round, Answer::Mixed),
        }
    }

    pub(super) fn unmix(&mut self, worker: &mut Worker) {
        if let Some(Mix { round, .. }) = self.0.take() {
            worker.compute.retain(|instruction| !matches!(instruction, Instruction::Offer { .. }));
            // Its peers may have announced the task, so it is cancelled even if it was never submitted.
            worker.cancel(Channel::Gossip.tag(round));
        }
    }
}
