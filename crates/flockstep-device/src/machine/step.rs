//! One step on one device: lease, subtrees, exchange, commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::{Exchange, Transport};
use flockstep_core::message::comm::{
    CommError, CommMsg, Operation, Priority, Reduction, Tag, Task,
};
use flockstep_core::message::control::{Answer, Commit, Ending};
use flockstep_core::tree::{Leaves, Node};
use flockstep_core::workload::Sum;
use flockstep_core::{Batching, Buffer, Prefix, Round};

use super::io::Channel;
use super::{Action, Machine, link_failure};
use crate::executor::{Assignment, Computed, Job, Subtree};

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
}

impl Machine {
    pub(super) fn begin_attempt(
        &mut self,
        round: Round,
        mut reduction: Reduction,
    ) -> Result<(), Ending> {
        let head = self.head_at(round)?;
        let switched = self.patches.switch_for(round.step + 1).map(|switch| &switch.outline);
        let outline = switched.or(self.built.as_ref().map(|built| &built.outline));
        let outline = outline.ok_or_else(|| Ending::Failed("a step came before a model".into()))?;
        let batching = Batching::new(&self.config, &outline.train);
        let (tag, form) = (Channel::Gradient.tag(round), self.form_of(&reduction));
        self.step.held.retain(|node, _| reduction.nodes.contains(node));
        self.step.attempt = Some(Attempt {
            round,
            form,
            leaves: batching.leaves(batching.settle(head.position)),
            lease: reduction.nodes[..].into(),
            missing: reduction.nodes.clone(),
            streaming: false,
            contributed: self.now,
            reduced: None,
        });

        self.actions.push(Action::Comm(CommMsg::Retire { below: tag }));
        if form != Form::Alone {
            reduction.in_place = form == Form::HostInPlace;
            let mut task = Task::new(tag, Operation::TreeReduce(reduction), Priority::High);
            task.compression = self.config.compression;
            // Buffers are values, not gradients: a variance that is rounded to 0 never recovers.
            task.exact_tail = outline.buffer_elements;
            self.actions.push(Action::Submit(task));
        }
        for node in self.step.held.keys().copied().collect::<Vec<_>>() {
            metrics::counter!("flockstep_device_subtrees_reused_total").increment(1);
            self.contribute(node);
        }
        Ok(())
    }

    fn form_of(&self, Reduction { nodes, roster, owners, .. }: &Reduction) -> Form {
        let alone = nodes.len() == 1 && roster.as_ref().is_some_and(|it| it.members.len() == 1);
        // Only then is the host's memory the scarce kind, and no time is lost by sending late.
        let shares_memory = self.built.as_ref().is_some_and(|built| !built.on_device)
            && self.config.transport != Transport::Tcp
            && owners.iter().all(|owner| owner.address.ip() == self.identity.peer.address.ip());
        if alone && self.config.exchange == Exchange::Auto {
            Form::Alone
        } else if self.config.accumulate > 1 && shares_memory {
            Form::HostInPlace
        } else {
            Form::Host
        }
    }

    pub(super) fn next_micro_batch(&mut self) -> Option<Job> {
        let (head, node) = (self.head?, self.step.unfinished()?);
        let Attempt { leaves, lease, form, .. } = self.step.attempt.as_ref()?;
        let (leaves, lease, exports) = (*leaves, Arc::clone(lease), *form != Form::Alone);
        // It was computed for an attempt in which this worker was alone.
        if self.step.held.contains_key(&node) {
            self.step.cursor = Some((node, leaves.under(node).end));
            return Some(Job::Unload);
        }
        let index = self.step.next_index(leaves, node);
        if index == leaves.under(node).start {
            // A workload keeps only its latest subtree.
            self.step.held.retain(|_, subtree| !matches!(subtree.sum, Sum::Kept));
            self.work.pace.restart();
        }
        self.step.cursor = Some((node, index + 1));
        Some(Job::Compute {
            head,
            assignment: Assignment {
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
    pub(super) fn exported(&mut self, data: Prefix) {
        if let Some((attempt, node)) = self.step.wanted().filter(|it| it.0.form == Form::Host) {
            attempt.streaming = true;
            let tag = Channel::Gradient.tag(attempt.round);
            self.actions.push(Action::Comm(CommMsg::ContributePart { tag, node, data }));
        }
    }

    /// Takes a micro-batch's result, and says whether it is still part of the lease.
    pub(super) fn computed(&mut self, computed: Computed) -> bool {
        let wanted = self.step.wanted().map(|(attempt, _)| (attempt.round, attempt.streaming));
        match computed {
            Computed::Partway => {}
            Computed::Whole(subtree) => {
                let node = subtree.node;
                let exported = if let Sum::Host(sum) = &subtree.sum { sum.len() } else { 0 };
                metrics::counter!("flockstep_device_exported_bytes_total")
                    .increment(exported as u64);
                self.step.cursor = None;
                self.step.held.insert(node, subtree);
                self.contribute(node);
            }
            Computed::Again => {
                metrics::counter!("flockstep_device_subtrees_repeated_total").increment(1);
                self.step.cursor = None;
                if let Some((round, true)) = wanted {
                    self.drop_attempt();
                    self.answer(round, Answer::Retracted);
                }
            }
        }
        wanted.is_some()
    }

    /// The same for a subtree that was kept on the device, and is now in host memory.
    pub(super) fn unloaded(&mut self, sum: Arc<Buffer>) -> bool {
        let Some(subtree) = self.step.cursor.and_then(|(node, _)| self.step.held.remove(&node))
        else {
            // An attempt that does not lease it has come meanwhile.
            self.step.cursor = None;
            return false;
        };
        self.computed(Computed::Whole(Subtree { sum: Sum::Host(sum), ..subtree }))
    }

    /// Gives the attempt a subtree that is held, if it lacks that and can take it where it is.
    fn contribute(&mut self, node: Node) {
        let Step { attempt: Some(attempt), held, cursor } = &mut self.step else { return };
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
        (attempt.contributed, attempt.streaming) = (self.now, false);
        let pace = self.work.pace.usual().unwrap_or_default();
        self.answer(round, Answer::Computed { node, tally, pace });
        let tag = Channel::Gradient.tag(round);
        match data {
            Some(data) => self.actions.push(Action::Comm(CommMsg::Contribute { tag, node, data })),
            None => self.answer(round, Answer::Reduced),
        }
    }

    pub(super) fn reduced(&mut self, result: Result<Arc<Buffer>, CommError>) -> Result<(), Ending> {
        let Some(attempt) = &mut self.step.attempt else { return Ok(()) };
        let round = attempt.round;
        match result {
            Ok(sum) => attempt.reduced = Some(Sum::Host(sum)),
            Err(error) => return self.attempt_failed(round, error),
        }
        metrics::histogram!("flockstep_device_phase_seconds", "phase" => "reduce")
            .record(self.now - attempt.contributed);
        self.answer(round, Answer::Reduced);
        Ok(())
    }

    pub(super) fn attempt_failed(&mut self, round: Round, error: CommError) -> Result<(), Ending> {
        match link_failure(error) {
            Ok(unreachable) => self.answer(round, unreachable),
            // That peer has a newer attempt, or has lost the scheduler. Either way one is coming.
            Err(CommError::Cancelled { .. }) => {}
            Err(error) => {
                return Err(Ending::Failed(format!(
                    "step {} cannot be reduced: {error}",
                    round.step + 1
                )));
            }
        }
        Ok(())
    }

    pub(super) fn commit(&mut self, commit: Arc<Commit>) -> Result<(), Ending> {
        let held = self.step.attempt.take_if(|attempt| Some(attempt.round) == commit.attempt);
        let sum = held.and_then(|attempt| attempt.reduced);
        let merge =
            self.merge.as_ref().and_then(|merge| merge.job(commit.attempt, commit.head.step));
        if commit.attempt.is_some() && sum.is_none() && merge.is_none() {
            return Err(Ending::Failed(format!(
                "step {} was committed, but this worker lacks its gradient",
                commit.head.step
            )));
        }
        self.drop_attempt();
        self.windows.note_recorded(&commit.leases);
        let (head, job) = (commit.head, merge.unwrap_or(Job::Apply { commit, sum }));
        if let Some(job) = self.heal.defer(head, job) {
            self.set_head(Some(head));
            self.work.push(job);
        }
        Ok(())
    }

    pub(super) fn drop_attempt(&mut self) {
        self.drop_merge();
        if let Some(Attempt { round, reduced: None, .. }) = self.step.attempt.take() {
            self.cancel(Channel::Gradient.tag(round));
        }
    }
}
