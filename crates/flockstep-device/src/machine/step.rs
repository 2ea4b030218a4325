//! One step on one device: lease, subtrees, reduction, commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::comm::{
    CommError, CommMsg, Operation, Priority, Reduction, Tag, Task,
};
use flockstep_core::message::control::{Answer, Commit, Ending};
use flockstep_core::tree::Node;
use flockstep_core::{Buffer, Round};

use super::io::Channel;
use super::{Action, Machine, link_failure};
use crate::executor::{Job, Landed, Subtree};

#[derive(Debug, Default)]
pub(super) struct Step {
    attempt: Option<Attempt>,
    /// The complete subtrees. A later attempt contributes them again without computing.
    held: BTreeMap<Node, Subtree>,
    /// The subtree in progress, and the index of its next micro-batch. At the subtree's end, its
    /// sum is leaving the device.
    cursor: Option<(Node, u32)>,
}

#[derive(Debug)]
struct Attempt {
    round: Round,
    leaves: u32,
    lease: Arc<[Node]>,
    /// When this worker last contributed, or else when the attempt began.
    contributed: Duration,
    reduced: Option<Arc<Buffer>>,
}

impl Step {
    pub(super) fn awaits(&self, tag: Tag) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| Channel::Gradient.tag(attempt.round) == tag)
    }

    /// The leased subtree to work on: the one in progress, or else the first that is not held.
    pub(super) fn unfinished(&self) -> Option<Node> {
        let mut missing = self
            .attempt
            .as_ref()?
            .lease
            .iter()
            .copied()
            .filter(|node| !self.held.contains_key(node));
        let in_progress = self.cursor.map(|(node, _)| node);
        missing.clone().find(|&node| Some(node) == in_progress).or(missing.next())
    }

    /// The micro-batches that have yet to start, and the reductions that have yet to end.
    pub(super) fn in_hand(&self) -> (u32, u32) {
        let Some(attempt) = &self.attempt else { return (0, 0) };
        let left = attempt.lease.iter().filter(|node| !self.held.contains_key(node)).map(|node| {
            node.end - self.cursor.filter(|at| at.0 == *node).map_or(node.start, |at| at.1)
        });
        (left.sum(), attempt.reduced.is_none().into())
    }

    pub(super) fn forget_subtrees(&mut self) {
        self.held.clear();
        self.cursor = None;
    }
}

impl Machine {
    pub(super) fn begin_attempt(
        &mut self,
        round: Round,
        reduction: Reduction,
    ) -> Result<(), Ending> {
        self.head_at(round)?;
        let (tag, lease) =
            (Channel::Gradient.tag(round), Arc::<[Node]>::from(&reduction.nodes[..]));
        self.step.held.retain(|node, _| lease.contains(node));
        self.step.attempt = Some(Attempt {
            round,
            leaves: reduction.leaves,
            lease,
            contributed: self.now,
            reduced: None,
        });

        let mut task = Task::new(tag, Operation::TreeReduce(reduction), Priority::High);
        task.compression = self.config.compression;
        // Buffers are values, not gradients: a variance that is rounded to 0 never recovers.
        let switched = self.patches.switch_for(round.step + 1).map(|switch| &switch.outline);
        let outline = switched.or(self.built.as_ref().map(|built| &built.outline));
        task.exact_tail = outline.map_or(0, |outline| outline.buffer_elements);
        self.actions.push(Action::Comm(CommMsg::Retire { below: tag }));
        self.actions.push(Action::Submit(task));
        for node in self.step.held.keys().copied().collect::<Vec<_>>() {
            metrics::counter!("flockstep_device_subtrees_reused_total").increment(1);
            self.contribute(node);
        }
        Ok(())
    }

    pub(super) fn next_micro_batch(&mut self) -> Option<Job> {
        let (head, node) = (self.head?, self.step.unfinished()?);
        let index = self
            .step
            .cursor
            .filter(|cursor| cursor.0 == node)
            .map_or(node.start, |cursor| cursor.1);
        let Attempt { leaves, lease, .. } = self.step.attempt.as_ref()?;
        if index == node.end {
            return Some(Job::Land { head, leaves: *leaves, node });
        }
        self.step.cursor = Some((node, index + 1));
        Some(Job::Compute { head, leaves: *leaves, lease: Arc::clone(lease), node, index })
    }

    /// Takes a micro-batch's result, and says whether it is still part of the lease.
    pub(super) fn computed(&mut self, subtree: Option<Subtree>) -> bool {
        let Some((node, _)) = self.step.cursor else { return false };
        let leased =
            self.step.attempt.as_ref().is_some_and(|attempt| attempt.lease.contains(&node));
        if let Some(subtree) = subtree {
            self.step.cursor = None;
            self.step.held.insert(subtree.node, subtree);
            if leased {
                self.contribute(node);
            }
        }
        leased
    }

    /// The same for a bucket, which starts its way to the peers while the next one is copied.
    pub(super) fn landed(&mut self, landed: Landed) -> bool {
        let data = match landed {
            Landed::Whole(subtree) => return self.computed(Some(subtree)),
            Landed::Part(data) => data,
        };
        let leased = self.computed(None);
        if let (true, Some(attempt), Some((node, _))) =
            (leased, &self.step.attempt, self.step.cursor)
        {
            let tag = Channel::Gradient.tag(attempt.round);
            self.actions.push(Action::Comm(CommMsg::ContributePart { tag, node, data }));
        }
        leased
    }

    fn contribute(&mut self, node: Node) {
        let (Some(attempt), Some(subtree)) = (&mut self.step.attempt, self.step.held.get(&node))
        else {
            return;
        };
        attempt.contributed = self.now;
        let (round, tally, data) = (attempt.round, subtree.tally.clone(), Arc::clone(&subtree.sum));
        self.answer(
            round,
            Answer::Computed { node, tally, pace: self.work.pace().unwrap_or_default() },
        );
        self.actions.push(Action::Comm(CommMsg::Contribute {
            tag: Channel::Gradient.tag(round),
            node,
            data,
        }));
    }

    pub(super) fn reduced(&mut self, result: Result<Arc<Buffer>, CommError>) -> Result<(), Ending> {
        let Some(attempt) = &mut self.step.attempt else { return Ok(()) };
        let round = attempt.round;
        match result {
            Ok(sum) => attempt.reduced = Some(sum),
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
