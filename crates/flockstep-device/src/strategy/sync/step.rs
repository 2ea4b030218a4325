//! The state of the step in flight: the lease, its subtrees, and their way into the exchange.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::comm::{
    CommError, CommMsg, Operation, Priority, Reduction, Tag, Task,
};
use flockstep_core::message::control::{Answer, Ending};
use flockstep_core::tree::{Leaves, Node};
use flockstep_core::workload::{DeviceSum, Outline, Sum};
use flockstep_core::{Batching, Buffer, Head, Prefix, Round};

use super::form::Form;
use super::member::Places;
use crate::executor::{Computed, Instruction, LeasedMicroBatch, Subtree};
use crate::machine::{Action, Channel, Worker};

#[derive(Debug, Default)]
pub(super) struct Step {
    attempt: Option<Attempt>,
    /// The complete subtrees. A later attempt contributes them again without computing.
    held: BTreeMap<Node, Subtree>,
    /// The subtree in progress, and the index of its next micro-batch.
    cursor: Option<(Node, u32)>,
    /// Where the latest group has written its sum. A subtree that was there is lost.
    overwritten: Option<DeviceSum>,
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

impl Attempt {
    fn new(
        worker: &Worker,
        round: Round,
        head: Head,
        form: Form,
        lease: Vec<Node>,
    ) -> Result<Self, Ending> {
        let batching = Batching::new(&worker.config, &outline(worker, round)?.train);
        Ok(Self {
            round,
            form,
            leaves: batching.leaves(batching.settle(head.position)),
            lease: lease[..].into(),
            missing: lease,
            streaming: false,
            contributed: worker.now,
            reduced: None,
        })
    }

    /// A group may have the sum before this worker knows that its own subtrees were right.
    fn report_if_reduced(&self, worker: &mut Worker) {
        if self.reduced.is_some() && self.missing.is_empty() {
            worker.answer(self.round, Answer::Reduced);
        }
    }

    fn reduced(&mut self, worker: &mut Worker, sum: Sum) {
        metrics::histogram!("flockstep_device_phase_seconds", "phase" => "reduce")
            .record(worker.now - self.contributed);
        self.reduced = Some(sum);
        self.report_if_reduced(worker);
    }
}

/// The model that the attempt of `round` trains.
fn outline(worker: &Worker, round: Round) -> Result<&Outline, Ending> {
    let switched = worker.patches.switch_for(round.step + 1).map(|switch| &switch.outline);
    let outline = switched.or(worker.built.as_ref().map(|built| &built.outline));
    outline.ok_or_else(|| Ending::Failed("a step came before a model".into()))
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
        (self.cursor, self.overwritten) = (None, None);
    }

    pub(super) fn forget_subtrees_on_device(&mut self) {
        self.held.retain(|_, subtree| matches!(subtree.sum, Sum::Host(_)));
    }

    /// The attempt and the subtree in progress, if it still wants that.
    fn wanted(&mut self) -> Option<(&mut Attempt, Node)> {
        let (attempt, (node, _)) = (self.attempt.as_mut()?, self.cursor?);
        attempt.missing.contains(&node).then_some((attempt, node))
    }

    pub(super) fn is_through_group(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.form.places().is_some())
    }

    pub(super) fn begin_attempt(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Head,
        mut reduction: Reduction,
        is_trial: bool,
    ) -> Result<(), Ending> {
        let (tag, form) = (Channel::Gradient.tag(round), Form::of(worker, &reduction, is_trial));
        let overwritten = self.overwritten.as_ref();
        self.held.retain(|node, it| reduction.nodes.contains(node) && !it.is_in(overwritten));
        let attempt = Attempt::new(worker, round, head, form, reduction.nodes.clone())?;
        let form = &self.attempt.insert(attempt).form;

        worker.actions.push(Action::Comm(CommMsg::Retire { below: tag }));
        if form.is_through_host() {
            reduction.in_place = *form == Form::HostInPlace;
            let mut task = Task::new(tag, Operation::TreeReduce(reduction), Priority::High);
            if *form != Form::HostForTrial {
                task.compression = worker.config.compression;
            }
            // Buffers are values, not gradients: a variance that is rounded to 0 never recovers.
            task.exact_tail = outline(worker, round)?.buffer_elements;
            worker.actions.push(Action::Submit(task));
        }
        for node in self.held.keys().copied().collect::<Vec<_>>() {
            metrics::counter!("flockstep_device_subtrees_reused_total").increment(1);
            self.contribute(worker, node);
        }
        Ok(())
    }

    /// A group takes only subtrees that are computed into its `places`.
    pub(super) fn begin_group_attempt(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Head,
        places: Places,
    ) -> Result<(), Ending> {
        self.forget_subtrees();
        worker.compute.disown_compute();
        self.overwritten = Some(places.sum.clone());
        let lease = places.subtrees.iter().map(|held| held.0).collect();
        self.attempt = Some(Attempt::new(worker, round, head, Form::Group(places), lease)?);
        Ok(())
    }

    pub(super) fn next_micro_batch(&mut self, worker: &mut Worker) -> Option<Instruction> {
        let (head, node) = (worker.head?, self.unfinished()?);
        let Attempt { leaves, lease, form, .. } = self.attempt.as_ref()?;
        let (leaves, lease, exports) = (*leaves, Arc::clone(lease), form.is_through_host());
        let target = form.places().and_then(|places| places.of(node)).cloned();
        // It was computed for an attempt in which it stayed on the device.
        if let Some(subtree) = self.held.get(&node) {
            self.cursor = Some((node, leaves.under(node).end));
            return Some(Instruction::Unload(subtree.sum.clone()));
        }
        let index = self.next_index(leaves, node);
        if index == leaves.under(node).start {
            // A workload keeps only its latest subtree.
            self.held.retain(|_, subtree| !matches!(subtree.sum, Sum::Kept));
            worker.compute.pace.restart();
        }
        self.cursor = Some((node, index + 1));
        let interrupt = Arc::default();
        let leased = LeasedMicroBatch { leaves, lease, node, index, exports, target, interrupt };
        Some(Instruction::Compute { head, leased })
    }

    /// Sends the start of the subtree in progress on its way.
    pub(super) fn exported(&mut self, worker: &mut Worker, data: Prefix) {
        let streams = |form: &Form| matches!(form, Form::Host | Form::HostForTrial);
        if let Some((attempt, node)) = self.wanted().filter(|it| streams(&it.0.form)) {
            attempt.streaming = true;
            let tag = Channel::Gradient.tag(attempt.round);
            worker.actions.push(Action::Comm(CommMsg::ContributePart { tag, node, data }));
        }
    }

    /// Takes a micro-batch's result, and says whether it is still part of the lease.
    pub(super) fn computed(&mut self, worker: &mut Worker, computed: Computed) -> bool {
        let in_group = self.is_through_group();
        let wanted =
            self.wanted().map(|(attempt, _)| (attempt.round, attempt.streaming || in_group));
        match computed {
            Computed::Partway => {}
            Computed::Whole(subtree) if !in_group && subtree.is_in(self.overwritten.as_ref()) => {
                self.cursor = None;
            }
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
        let Step { attempt: Some(attempt), held, cursor, .. } = self else { return };
        let unloading = cursor.is_some_and(|at| at.0 == node);
        let Some(subtree) = held.get(&node).filter(|_| attempt.missing.contains(&node)) else {
            return;
        };
        let (round, tally) = (attempt.round, subtree.tally.clone());
        let data = match (&attempt.form, subtree.sum.clone()) {
            // It is on its way to the host.
            (_, Sum::Kept | Sum::Device(_)) if unloading => return,
            (Form::Alone, sum) => {
                attempt.reduced = Some(sum);
                None
            }
            (Form::Group(_), _) => None,
            (_, Sum::Host(data)) => Some(data),
            (_, Sum::Kept | Sum::Device(_)) => return,
        };
        if attempt.form == Form::HostInPlace {
            held.remove(&node);
        }
        attempt.missing.retain(|&other| other != node);
        (attempt.contributed, attempt.streaming) = (worker.now, false);
        let pace = worker.compute.pace.usual().unwrap_or_default();
        worker.answer(round, Answer::Computed { node, tally, pace });
        let tag = Channel::Gradient.tag(round);
        worker
            .actions
            .extend(data.map(|data| Action::Comm(CommMsg::Contribute { tag, node, data })));
        attempt.report_if_reduced(worker);
    }

    pub(super) fn reduced(
        &mut self,
        worker: &mut Worker,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        let Some(attempt) = &mut self.attempt else { return Ok(()) };
        match result {
            Ok(sum) => attempt.reduced(worker, Sum::Host(sum)),
            Err(error) => worker.attempt_failed(attempt.round, error)?,
        }
        Ok(())
    }

    pub(super) fn reduced_by_group(&mut self, worker: &mut Worker) {
        if let Some(attempt) = &mut self.attempt
            && let Some(places) = attempt.form.places()
        {
            attempt.reduced(worker, Sum::Device(places.sum.clone()));
        }
    }

    /// This worker's subtrees and the step's sum, if the attempt is a group's trial.
    pub(super) fn trial(&self) -> Option<(Vec<Arc<Buffer>>, Arc<Buffer>)> {
        let attempt = self.attempt.as_ref().filter(|it| it.form == Form::HostForTrial)?;
        let on_host =
            |sum: &Sum| if let Sum::Host(sum) = sum { Some(Arc::clone(sum)) } else { None };
        let subtrees = attempt.lease.iter().map(|node| on_host(&self.held.get(node)?.sum));
        subtrees.collect::<Option<_>>().zip(on_host(attempt.reduced.as_ref()?))
    }

    /// The step's sum, if the attempt of `round` has got it.
    pub(super) fn take_sum(&mut self, round: Round) -> Option<Sum> {
        self.attempt.take_if(|attempt| attempt.round == round)?.reduced
    }

    pub(super) fn drop_attempt(&mut self, worker: &mut Worker) {
        if let Some(Attempt { round, reduced: None, form, .. }) = self.attempt.take()
            && form.places().is_none()
        {
            worker.cancel(Channel::Gradient.tag(round));
        }
    }
}
