//! One synchronous step as a worker sees it, in order.
//!
//! 1. `obey` takes the lease, which is some subtrees of the step, and starts the reduction.
//! 2. `next_instruction` has the compute thread do the lease's micro-batches, one at a time
//!    (`executor/subtree.rs`).
//! 3. `exported` and `done` pass each subtree's sum on to the communication actor. A group takes
//!    it straight from the device.
//! 4. `communicated` or `group_news` keeps the sum of the whole step, and tells the scheduler.
//! 5. `commit` has the compute thread apply that sum (`executor/replica.rs`).
//! 6. If the optimizer is shared out, `spread` then brings the new weights of the other holders.
//!
//! The scheduler's side is `training/strategy/sync/mod.rs` in `flockstep-scheduler`.

mod form;
mod member;
mod spread;
mod step;

use std::sync::Arc;

use flockstep_core::message::comm::{CommError, Tag};
use flockstep_core::message::control::{Answer, Commit, Ending, Order};
use flockstep_core::message::group::{GroupMsg, GroupOrder, News};
use flockstep_core::{Buffer, Head, Prefix, Round};
use member::Member;
use step::Step;

use super::{Backlog, RunState, Strategy, wrong_mode};
use crate::executor::{Done, Instruction};
use crate::machine::{Action, Worker};

#[derive(Debug, Default)]
pub(super) struct Synchronous {
    step: Step,
    spread: Option<spread::Attempt>,
    member: Option<Member>,
    room: Room,
}

/// What groups have to do with the device's memory.
#[derive(Debug, Default, PartialEq, Eq)]
enum Room {
    #[default]
    Free,
    /// One may have some of it, even if it has ended.
    Shared,
    /// It has run out while this worker was in one, so the worker joins no other.
    TooSmall,
}

const TOO_SMALL: &str = "its device has no memory to spare for a group";

impl Strategy for Synchronous {
    fn obey(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Result<Head, Ending>,
        order: Order,
    ) -> Result<(), Ending> {
        match order {
            Order::Step(reduction) => {
                let is_trial =
                    self.member.as_mut().is_some_and(|it| std::mem::take(&mut it.trial_is_next));
                self.step.begin_attempt(worker, round, head?, reduction, is_trial)
            }
            Order::Spread(spread) => {
                head?;
                self.drop_attempt(worker);
                self.spread = Some(spread::Attempt::begin(worker, round, spread));
                Ok(())
            }
            Order::Group(order) => self.obey_as_member(worker, round, head, order),
            other => Err(wrong_mode(&other)),
        }
    }

    fn make_room(&mut self, worker: &mut Worker) -> bool {
        if self.room != Room::Shared {
            return false;
        }
        self.step.forget_subtrees_on_device();
        self.room = Room::Free;
        if let Some(member) = &self.member {
            self.room = Room::TooSmall;
            worker.answer(member.group, Answer::Group(News::Failed(TOO_SMALL.into())));
        }
        true
    }

    fn group_news(&mut self, worker: &mut Worker, group: Round, news: News) {
        match news {
            _ if self.member.as_ref().is_none_or(|member| member.group != group) => {}
            News::Reduced => self.step.reduced_by_group(worker),
            news => worker.answer(group, Answer::Group(news)),
        }
    }

    fn next_instruction(&mut self, worker: &mut Worker) -> Option<Instruction> {
        if let Some(spread) = &mut self.spread {
            return spread.next_instruction();
        }
        worker.compute.is_able().then(|| self.step.next_micro_batch(worker))?
    }

    fn exported(&mut self, worker: &mut Worker, start: Prefix) {
        self.step.exported(worker, start);
    }

    fn done(&mut self, worker: &mut Worker, done: Done, wanted: bool) -> bool {
        match done {
            Done::Computed(computed) => wanted && self.step.computed(worker, computed),
            Done::Unloaded(sum) => wanted && self.step.unloaded(worker, sum),
            Done::Published(publication) => {
                self.spread.as_mut().map(|it| it.published(worker, publication)).is_some()
            }
            other => unreachable!("a step does not ask for {other:?}"),
        }
    }

    fn awaits(&self, tag: Tag) -> bool {
        self.step.awaits(tag) || self.spread.as_ref().is_some_and(|spread| spread.awaits(tag))
    }

    fn communicated(
        &mut self,
        worker: &mut Worker,
        tag: Tag,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        match &mut self.spread {
            Some(spread) => spread.communicated(worker, tag, result),
            None => self.step.reduced(worker, result),
        }
    }

    fn commit(&mut self, worker: &mut Worker, commit: Arc<Commit>) -> Option<Instruction> {
        if commit.settles.is_some() {
            return self.spread.as_mut()?.commit(worker, commit);
        }
        if let Some((member, (subtrees, sum))) = self.member.as_ref().zip(self.step.trial()) {
            member.try_out(worker, subtrees, sum);
        }
        let sum = match commit.attempt {
            Some(round) => Some(self.step.take_sum(round)?),
            None => None,
        };
        Some(Instruction::Apply { commit, sum })
    }

    fn drop_attempt(&mut self, worker: &mut Worker) {
        self.step.drop_attempt(worker);
        self.spread.take().into_iter().for_each(|spread| spread.end(worker));
    }

    fn lose_scheduler(&mut self, worker: &mut Worker) {
        self.leave_group(worker);
    }

    fn forget_gradients(&mut self) {
        self.step.forget_subtrees();
    }

    fn backlog(&self) -> Backlog {
        let (micro_batches, tasks) = self.step.in_hand();
        let tasks = tasks + self.spread.as_ref().map_or(0, spread::Attempt::tasks);
        let answers_soon = self.step.unfinished().is_some();
        Backlog { micro_batches, tasks, answers_soon, trains_alone: false }
    }
}

impl Synchronous {
    fn obey_as_member(
        &mut self,
        worker: &mut Worker,
        round: Round,
        head: Result<Head, Ending>,
        order: GroupOrder,
    ) -> Result<(), Ending> {
        let no_group = || Ending::Failed("a step came before its group".into());
        match (order, &mut self.member) {
            (GroupOrder::Join(seat), member) => {
                let member = member.insert(Member::new(round, seat));
                if self.room == Room::TooSmall {
                    worker.answer(round, Answer::Group(News::Failed(TOO_SMALL.into())));
                } else {
                    self.room = Room::Shared;
                    member.join(worker);
                }
            }
            (GroupOrder::Leave, _) => self.leave_group(worker),
            (GroupOrder::Step, member) => {
                let places = member.as_ref().and_then(|member| member.reduce(worker, round));
                self.step.drop_attempt(worker);
                self.step.begin_group_attempt(
                    worker,
                    round,
                    head?,
                    places.ok_or_else(no_group)?,
                )?;
            }
            (_, None) => return Err(no_group()),
            (GroupOrder::Note(note), _) => worker.actions.push(Action::Group(GroupMsg::Note(note))),
            (GroupOrder::Plan(plan), Some(member)) => member.plan = Some(plan),
            (GroupOrder::Try, Some(member)) => member.trial_is_next = true,
        }
        Ok(())
    }

    fn leave_group(&mut self, worker: &mut Worker) {
        worker.actions.extend(self.member.take().map(|_| Action::Group(GroupMsg::Leave)));
    }
}

/// Every replica is the same, so the run's state is the workload's own.
pub(super) struct InWorkload;

impl RunState for InWorkload {}
