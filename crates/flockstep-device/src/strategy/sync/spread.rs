//! This worker's part in [closing an open head](flockstep_core::message::spread).

use std::sync::Arc;

use flockstep_core::message::comm::{CommError, CommMsg, Operation, Priority, Tag, Task};
use flockstep_core::message::control::{Answer, Commit, Ending};
use flockstep_core::message::spread::{Handover, Spread};
use flockstep_core::tree::Node;
use flockstep_core::workload::UnitSet;
use flockstep_core::{Buffer, Round};

use super::form;
use crate::executor::{Instruction, Publication};
use crate::machine::{Action, Channel, Worker};

#[derive(Debug)]
pub(super) struct Attempt {
    round: Round,
    /// What the compute thread has yet to be asked for.
    instruction: Option<Instruction>,
    node: Option<Node>,
    /// The tasks that have not ended.
    tasks: Vec<Tag>,
    /// Those that it must wait for, and the word that it has published.
    lacking: usize,
    weights: Option<Arc<Buffer>>,
    given: Vec<Handover>,
    taken: Vec<(Handover, Option<Arc<Buffer>>)>,
}

impl Attempt {
    pub(super) fn begin(worker: &mut Worker, round: Round, spread: Spread) -> Self {
        let Spread { reduction, published, handovers } = spread;
        let (given, taken): (Vec<_>, Vec<_>) =
            handovers.into_iter().partition(|it| it.from == worker.identity.peer);
        let gifts = Vec::from_iter(given.iter().map(|it| it.units.clone()));
        let has_work = !(published.is_empty() && gifts.is_empty());
        let mut attempt = Self {
            round,
            instruction: has_work.then_some(Instruction::Publish { round, published, gifts }),
            node: reduction.as_ref().and_then(|it| it.nodes.first().copied()),
            tasks: Vec::new(),
            lacking: usize::from(has_work) + reduction.iter().len() + taken.len(),
            weights: None,
            given,
            taken: taken.iter().map(|it| (it.clone(), None)).collect(),
        };
        if let Some(mut reduction) = reduction {
            reduction.in_place = form::shares_memory(worker, &reduction);
            let below = Channel::Gradient.tag(round);
            worker.actions.push(Action::Comm(CommMsg::Retire { below }));
            attempt.submit(worker, Channel::Gradient, Operation::TreeReduce(reduction));
        }
        for Handover { number, from, .. } in taken {
            attempt.submit(worker, Channel::State(number), Operation::Receive { from });
        }
        attempt.report_if_whole(worker);
        attempt
    }

    fn submit(&mut self, worker: &mut Worker, channel: Channel, operation: Operation) {
        let tag = channel.tag(self.round);
        self.tasks.push(tag);
        worker.actions.push(Action::Submit(Task::new(tag, operation, Priority::High)));
    }

    fn report_if_whole(&self, worker: &mut Worker) {
        if self.lacking == 0 {
            worker.answer(self.round, Answer::Reduced);
        }
    }

    pub(super) fn next_instruction(&mut self) -> Option<Instruction> {
        self.instruction.take()
    }

    pub(super) fn published(&mut self, worker: &mut Worker, publication: Publication) {
        let Publication { round, weights, notes, gifts } = publication;
        if round != self.round {
            return;
        }
        if let Some((node, data)) = self.node.zip(weights) {
            let tag = Channel::Gradient.tag(round);
            worker.actions.push(Action::Comm(CommMsg::Contribute { tag, node, data }));
        }
        for (Handover { number, to, .. }, data) in
            std::mem::take(&mut self.given).into_iter().zip(gifts)
        {
            self.submit(worker, Channel::State(number), Operation::Send { to, data });
        }
        worker.answer(round, Answer::Published(notes));
        self.lacking -= 1;
        self.report_if_whole(worker);
    }

    pub(super) fn awaits(&self, tag: Tag) -> bool {
        self.tasks.contains(&tag)
    }

    pub(super) fn tasks(&self) -> u32 {
        self.tasks.len() as u32
    }

    pub(super) fn communicated(
        &mut self,
        worker: &mut Worker,
        tag: Tag,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        self.tasks.retain(|&task| task != tag);
        let data = match result {
            Ok(data) => Some(data),
            Err(error) => return worker.attempt_failed(self.round, error),
        };
        let is_its = |it: &Handover| Channel::State(it.number).tag(self.round) == tag;
        match self.taken.iter_mut().find(|taken| is_its(&taken.0)) {
            Some((_, state)) => *state = data,
            None if tag == Channel::Gradient.tag(self.round) => self.weights = data,
            None => return Ok(()),
        }
        self.lacking -= 1;
        self.report_if_whole(worker);
        Ok(())
    }

    /// The instruction that carries out `commit`, if that is of this attempt.
    pub(super) fn commit(
        &mut self,
        worker: &mut Worker,
        commit: Arc<Commit>,
    ) -> Option<Instruction> {
        (commit.attempt == Some(self.round) && self.lacking == 0).then_some(())?;
        let gains = self.taken.drain(..).map(|(handover, state)| Some((handover.units, state?)));
        let gains: Vec<(UnitSet, _)> = gains.collect::<Option<_>>()?;
        worker.held.extend(gains.iter().flat_map(|gain| &gain.0));
        Some(Instruction::Settle { commit, weights: self.weights.take(), gains })
    }

    pub(super) fn end(self, worker: &mut Worker) {
        self.tasks.into_iter().for_each(|tag| worker.cancel(tag));
    }
}
