//! The state of the step in flight: the lease, its subtrees, and their way into the exchange.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::{Exchange, Transport};
use flockstep_core::message::comm::{
    CommError, CommMsg, Operation, Priority, Reduction, Tag, Task,
};
use flockstep_core::message::control::{Answer, Ending};
use flockstep_core::tree::{Leaves, Node};
use flockstep_core::workload::Sum;
use flockstep_core::{Batching, Buffer, Head, Prefix, Round};

use crate::executor::{Computed, Instruction, LeasedMicroBatch, Subtree};
use crate::machine::{Action, Channel, Worker};

#[derive(Debug, Default)]
pub(super) struct Step {
    attempt: Option<Attempt>,
    /// The complete subtrees. A later attempt contributes them again without computing.
    held: BTreeMap<Node, Subtree>,
    /// The subtree in progress, and the index of its next micro-batch.
    cursor: Option<(Node, u32)>,
}

/// How the subtrees of an attempt become the step's sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Form {
    /// This worker has the whole tree, and nobody else needs its sum.
    Alone,
    /// The communication actors add them up in host memory, as their buckets arrive there.
    Host,
    /// The same for whole subtrees, which the sum then replaces. That saves a gradient's memory,
    /// and a later attempt must compute them again.
    HostInPlace,
}

#[derive(Debug)]
struct Attempt {
    round: Round,
    form: Form,
    leaves: Leaves,
    lease: Arc<[Node]>,
    /// The subtrees of the lease that it has yet to be given.
    missing: Vec<Node>,
    /// Whether it was given the start of the subtree in progress.
    streaming: bool,
    /// When this worker last contributed, or else when the attempt began.
    contributed: Duration,
    reduced: Option<Sum>,
}

impl Step {
    pub(super) fn awaits(&self, tag: Tag) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| Channel::Gradient.tag(attempt.round) == tag)
    }

    /// The leased subtree to work on: the one in progress, or else the first that is missing.
    pub(super) fn unfinished(&self) -> Option<Node> {
        let missing = &self.attempt.as_ref()?.missing;
        let in_progress = self.cursor.map(|(node, _)| node).filter(|node| missing.contains(node));
        in_progress.or(missing.first().copied())
    }

    /// The next micro-batch of `node`.
    fn next_index(&self, leaves: Leaves, node: Node) -> u32 {
        self.cursor.filter(|at| at.0 == node).map_or(leaves.under(node).start, |at| at.1)
    }

    /// The micro-batches that have yet to start, and the reductions that have yet to end.
    pub(super) fn in_hand(&self) -> (u32, u32) {
        let Some(Attempt { leaves, missing, reduced, .. }) = &self.attempt else { return (0, 0) };
        let left = |&node: &Node| leaves.under(node).end - self.next_index(*leaves, node);
        (missing.iter().map(left).sum(), reduced.is_none().into())
    }

    pub(super) fn forget_subtrees(&mut self) {
        self.held.clear();
        self.cursor = None;
    }

    /// The attempt and the subtree in progress, if it still wants that.
    fn wanted(&mut self) -> Option<(&mut Attempt, Node)> {
        let (attempt, (node, _)) = (self.attempt.as_mut()?, self.cursor?);
        attempt.missing.contains(&node).then_some((attempt, node))
    }

    pub(super) fn begin_attempt(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Head,
        mut reduction: Reduction,
    ) -> Result<(), Ending> {
        let switched = worker.patches.switch_for(round.step + 1).map(|switch| &switch.outline);
        let outline = switched.or(worker.built.as_ref().map(|built| &built.outline));
        let outline = outline.ok_or_else(|| Ending::Failed("a step came before a model".into()))?;
        let batching = Batching::new(&worker.config, &outline.train);
        let (tag, form) = (Channel::Gradient.tag(round), Self::form_of(worker, &reduction));
        self.held.retain(|node, _| reduction.nodes.contains(node));
        self.attempt = Some(Attempt {
            round,
            form,
            leaves: batching.leaves(batching.settle(head.position)),
            lease: reduction.nodes[..].into(),
            missing: reduction.nodes.clone(),
            streaming: false,
            contributed: worker.now,
            reduced: None,
        });

        worker.actions.push(Action::Comm(CommMsg::Retire { below: tag }));
        if form != Form::Alone {
            reduction.in_place = form == Form::HostInPlace;
            let mut task = Task::new(tag, Operation::TreeReduce(reduction), Priority::High);
            task.compression = worker.config.compression;
            // Buffers are values, not gradients: a variance that is rounded to 0 never recovers.
            task.exact_tail = outline.buffer_elements;
            worker.actions.push(Action::Submit(task));
        }
        for node in self.held.keys().copied().collect::<Vec<_>>() {
            metrics::counter!("flockstep_device_subtrees_reused_total").increment(1);
            self.contribute(worker, node);
        }
        Ok(())
    }

    fn form_of(worker: &Worker, Reduction { nodes, roster, owners, .. }: &Reduction) -> Form {
        let alone = nodes.len() == 1 && roster.as_ref().is_some_and(|it| it.members.len() == 1);
        // Only then is the host's memory the scarce kind, and no time is lost by sending late.
        let shares_memory = worker.built.as_ref().is_some_and(|built| !built.on_device)
            && worker.config.transport != Transport::Tcp
            && owners.iter().all(|owner| owner.address.ip() == worker.identity.peer.address.ip());
        if alone && worker.config.exchange == Exchange::Auto {
            Form::Alone
        } else if worker.config.accumulate > 1 && shares_memory {
            Form::HostInPlace
        } else {
            Form::Host
        }
    }

    pub(super) fn next_micro_batch(&mut self, worker: &mut Worker) -> Option<Instruction> {
        let (head, node) = (worker.head?, self.unfinished()?);
        let Attempt { leaves, lease, form, .. } = self.attempt.as_ref()?;
        let (leaves, lease, exports) = (*leaves, Arc::clone(lease), *form != Form::Alone);
        // It was computed for an attempt in which this worker was alone.
        if self.held.contains_key(&node) {
            self.cursor = Some((node, leaves.under(node).end));
            return Some(Instruction::Unload);
        }
        let index = self.next_index(leaves, node);
        if index == leaves.under(node).start {
            // A workload keeps only its latest subtree.
            self.held.retain(|_, subtree| !matches!(subtree.sum, Sum::Kept));
            worker.compute.pace.restart();
        }
        self.cursor = Some((node, index + 1));
        Some(Instruction::Compute {
            head,
            leased: LeasedMicroBatch {
                leaves,
                lease,
                node,
                index,
                exports,
                interrupt: Arc::default(),
            },
        })
    }

    /// Sends the start of the subtree in progress on its way.
    pub(super) fn exported(&mut self, worker: &mut Worker, data: Prefix) {
        if let Some((attempt, node)) = self.wanted().filter(|it| it.0.form == Form::Host) {
            attempt.streaming = true;
            let tag = Channel::Gradient.tag(attempt.round);
            worker.actions.push(Action::Comm(CommMsg::ContributePart { tag, node, data }));
        }
    }

    /// Takes a micro-batch's result, and says whether it is still part of the lease.
    pub(super) fn computed(&mut self, worker: &mut Worker, computed: Computed) -> bool {
        let wanted = self.wanted().map(|(attempt, _)| (attempt.round, attempt.streaming));
        match computed {
            Computed::Partway => {}
            Computed::Whole(subtree) => {
                let node = subtree.node;
                let exported = if let Sum::Host(sum) = &subtree.sum { sum.len() } else { 0 };
                metrics::counter!("flockstep_device_exported_bytes_total")
                    .increment(exported as u64);
                self.cursor = None;
                self.held.insert(node, subtree);
                self.contribute(worker, node);
            }
            Computed::Again => {
                metrics::counter!("flockstep_device_subtrees_repeated_total").increment(1);
                self.cursor = None;
                if let Some((round, true)) = wanted {
                    self.drop_attempt(worker);
                    worker.answer(round, Answer::Retracted);
                }
            }
        }
        wanted.is_some()
    }

    /// The same for a subtree that was kept on the device, and is now in host memory.
    pub(super) fn unloaded(&mut self, worker: &mut Worker, sum: Arc<Buffer>) -> bool {
        let Some(subtree) = self.cursor.and_then(|(node, _)| self.held.remove(&node)) else {
            // An attempt that does not lease it has come meanwhile.
            self.cursor = None;
            return false;
        };
        self.computed(worker, Computed::Whole(Subtree { sum: Sum::Host(sum), ..subtree }))
    }

    /// Gives the attempt a subtree that is held, if it lacks that and can take it where it is.
    fn contribute(&mut self, worker: &mut Worker, node: Node) {
        let Step { attempt: Some(attempt), held, cursor } = self else { return };
        let unloading = cursor.is_some_and(|at| at.0 == node);
        let Some(subtree) = held.get(&node).filter(|_| attempt.missing.contains(&node)) else {
            return;
        };
        let (round, form, tally) = (attempt.round, attempt.form, subtree.tally.clone());
        let data = match (form, subtree.sum.clone()) {
            // It is on its way to the host.
            (_, Sum::Kept) if unloading => return,
            (Form::Alone, sum) => {
                attempt.reduced = Some(sum);
                None
            }
            (_, Sum::Host(data)) => Some(data),
            (_, Sum::Kept) => return,
        };
        if form == Form::HostInPlace {
            held.remove(&node);
        }
        attempt.missing.retain(|&other| other != node);
        (attempt.contributed, attempt.streaming) = (worker.now, false);
        let pace = worker.compute.pace.usual().unwrap_or_default();
        worker.answer(round, Answer::Computed { node, tally, pace });
        let tag = Channel::Gradient.tag(round);
        match data {
            Some(data) => {
                worker.actions.push(Action::Comm(CommMsg::Contribute { tag, node, data }))
            }
            None => worker.answer(round, Answer::Reduced),
        }
    }

    pub(super) fn reduced(
        &mut self,
        worker: &mut Worker,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        let Some(attempt) = &mut self.attempt else { return Ok(()) };
        let round = attempt.round;
        match result {
            Ok(sum) => attempt.reduced = Some(Sum::Host(sum)),
            Err(error) => return worker.attempt_failed(round, error),
        }
        metrics::histogram!("flockstep_device_phase_seconds", "phase" => "reduce")
            .record(worker.now - attempt.contributed);
        worker.answer(round, Answer::Reduced);
        Ok(())
    }

    /// The step's sum, if the attempt of `round` has got it.
    pub(super) fn take_sum(&mut self, round: Round) -> Option<Sum> {
        self.attempt.take_if(|attempt| attempt.round == round)?.reduced
    }

    pub(super) fn drop_attempt(&mut self, worker: &mut Worker) {
        if let Some(Attempt { round, reduced: None, .. }) = self.attempt.take() {
            worker.cancel(Channel::Gradient.tag(round));
        }
    }
}
