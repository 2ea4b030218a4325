//! Sends each attempt through a group or through the host, and forms groups in the background.
//!
//! Invariants:
//! - A group has exactly the followers. It ends as soon as those change.
//! - A group carries only the first attempt at a step, and ends if that is given up. So its members
//!   never disagree about how far they are, and a redo goes through the host.

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::message::group::News;
use flockstep_core::{Event, WorkerId};

use super::form::{self, Form};
use super::group::Group;
use super::{Attempt, Leases, Run, orders};
use crate::cluster::OrderId;
use crate::training::replica::Member;

/// The first and the longest pause before the same workers form a group again, after one has failed.
const PAUSE_AFTER_FAILURE: [Duration; 2] = [Duration::from_mins(1), Duration::from_hours(1)];
/// The same after groups that were given up before they were of use.
const PAUSE_AFTER_WASTE: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(30)];
/// A group that has carried so many steps was worth forming.
const USEFUL_STEPS: u64 = 20;

#[derive(Debug, Default)]
pub(super) struct Exchange {
    group: Option<Group>,
    /// What the group was formed for: the followers' ranks, and the number of patches in force.
    circumstances: (Vec<u32>, usize),
    /// While an attempt goes through the group, this has the time of its latest progress.
    in_flight: Option<Duration>,
    last_step: Duration,
    /// When the latest group ended, and how many in a row were wasted.
    ended: Duration,
    wasted: u32,
    /// How many groups in a row have failed in these circumstances, and why the latest has.
    failed: Option<(u32, String)>,
    /// The form and the reason, as the user was last told.
    told: Option<(Form, String)>,
}

impl Exchange {
    /// Between two steps: forms a group if one is wanted, and tells the user of any change.
    pub(super) fn start_step(&mut self, run: &mut Run) {
        self.give_up(run);
        self.follow_circumstances(run);
        if let Some(worker) = self.group.as_ref().and_then(|group| group.overdue(run)) {
            self.fail(run, &format!("to connect {worker} in time"));
        }
        let followers = Vec::from_iter(run.cluster.members.iter().filter(|it| it.follows()));
        let (mut form, mut reason) = form::choose(run.config(), &followers);
        if let Form::Group(library) = form {
            if self.group.is_none() && self.may_form(run, &followers) {
                self.group = Some(Group::form(run, &by_host(&followers), library));
            }
            if !self.group.as_ref().is_some_and(Group::is_ready) {
                let failure = self.failed.as_ref().map(|(_, cause)| cause.clone());
                (form, reason) =
                    (Form::Host, failure.unwrap_or(format!("until {library} is ready")));
            }
        }
        if self.told.replace((form, reason.clone())).is_none_or(|it| it.0 != form || it.1 != reason)
        {
            let step = run.history.step() + 1;
            run.cluster.emit(Event::ExchangeChosen { step, form: form.to_string(), reason });
        }
    }

    /// Orders an attempt at the step that was `started` then.
    pub(super) fn attempt(
        &mut self,
        run: &mut Run,
        leases: &Leases,
        able: &[WorkerId],
        started: Duration,
        is_first: bool,
    ) -> Attempt {
        if !is_first {
            self.give_up(run);
            self.follow_circumstances(run);
        }
        let all_are_prompt = run.cluster.members.iter().all(|it| it.is_prompt() || !it.follows());
        match &mut self.group {
            Some(group) if group.is_ready() && is_first && all_are_prompt => {
                self.in_flight = Some(run.now());
                return group.attempt(&mut run.cluster, leases, started);
            }
            Some(group) => group.prepare_trial(&mut run.cluster, leases),
            None => {}
        }
        orders::send(run, leases, able, started)
    }

    pub(super) fn computed(&mut self, now: Duration) {
        self.in_flight = self.in_flight.and(Some(now));
    }

    /// Whether the attempt in flight has lost its group. A library waits for ever on a link that has
    /// gone silent, so a group that takes far longer than a step has failed.
    pub(super) fn has_broken(&mut self, run: &mut Run, leases: &Leases) -> bool {
        let Some(progressed) = self.in_flight else { return false };
        let patience = 2 * run.config().heartbeat_timeout + 4 * self.last_step;
        if run.now() - progressed > patience && leases.unfinished().next().is_none() {
            self.fail(run, &format!("to exchange a gradient within {patience:.0?}"));
        }
        self.group.is_none()
    }

    pub(super) fn committed(&mut self, now: Duration, started: Duration) {
        self.last_step = now - started;
        let carried = self.in_flight.take().is_some();
        if let Some(group) = &mut self.group {
            group.steps += u64::from(carried);
            group.after_commit(now);
            self.failed.take_if(|_| group.steps >= USEFUL_STEPS);
        }
    }

    /// Takes a member's news, and says whether the attempt in flight may have to be redone.
    pub(super) fn hear(&mut self, run: &mut Run, from: OrderId, news: News) -> bool {
        let Some(group) = self.group.as_mut().filter(|it| it.id == from.round) else {
            return false;
        };
        let failure = group.hear(&mut run.cluster, from.worker, news).err();
        failure.map(|cause| self.fail(run, &cause)).is_some()
    }

    /// `worker` is no longer current.
    pub(super) fn lose(&mut self, run: &mut Run, worker: WorkerId) {
        if self.group.as_ref().is_some_and(|group| group.has(worker)) {
            self.disband(run, Group::is_ready);
        }
    }

    /// The attempt in flight, if there is one, will not be committed.
    pub(super) fn give_up(&mut self, run: &mut Run) {
        if self.in_flight.take().is_some() {
            self.disband(run, |group| group.steps >= USEFUL_STEPS);
        }
    }

    fn follow_circumstances(&mut self, run: &mut Run) {
        let followers = run.cluster.members.iter().filter(|it| it.follows());
        let patches = run.history.patches().count_before(run.history.step() + 1);
        let circumstances = (followers.map(|member| member.rank).collect(), patches);
        if self.circumstances != circumstances {
            self.disband(run, Group::is_ready);
            (self.circumstances, self.failed) = (circumstances, None);
        }
    }

    fn may_form(&self, run: &Run, followers: &[&Member]) -> bool {
        let pause = match self.failed {
            Some((failures, _)) => doubled(PAUSE_AFTER_FAILURE, failures),
            None => doubled(PAUSE_AFTER_WASTE, self.wasted),
        };
        // A patch may rebuild a workload, whose side of the group would go with it.
        let is_patched = |member: &Member| {
            run.history.patches().count_before(member.progress.applied) == self.circumstances.1
        };
        run.now() >= self.ended + pause
            && followers.iter().all(|it| it.is_current() && is_patched(it))
    }

    fn fail(&mut self, run: &mut Run, how: &str) {
        if let Some(Group { library, .. }) = self.group {
            let failures = self.failed.take().map_or(0, |(failures, _)| failures) + 1;
            self.failed = Some((failures, format!("{library} failed {how}")));
            self.disband(run, Group::is_ready);
        }
    }

    fn disband(&mut self, run: &mut Run, was_useful: fn(&Group) -> bool) {
        if let Some(group) = self.group.take() {
            group.disband(&mut run.cluster);
            self.wasted = if was_useful(&group) { 0 } else { self.wasted.saturating_add(1) };
            self.ended = run.now();
        }
    }
}

/// The pause after so many `setbacks`.
fn doubled([first, longest]: [Duration; 2], setbacks: u32) -> Duration {
    let factor = setbacks.checked_sub(1).map_or(0, |doublings| 2_u32.saturating_pow(doublings));
    first.saturating_mul(factor).min(longest)
}

/// The members in the order in which leases are dealt: those of a host are side by side.
fn by_host(members: &[&Member]) -> Vec<WorkerId> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    members.iter().for_each(|it| hosts.entry(it.peer.address.ip()).or_default().push(*it));
    let mut hosts = Vec::from_iter(hosts.into_values());
    hosts.sort_by_key(|members| members[0].rank);
    hosts.concat().iter().map(|member| member.id()).collect()
}
