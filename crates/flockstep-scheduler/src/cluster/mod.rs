//! Membership and liveness, which are the same whether a scheduler trains or serves jobs.
//!
//! A [`Cluster`] admits workers, notices those that fall silent, and numbers every order with a new
//! [`Round`]. It also collects the actions that the machine returns for the input in hand.

mod members;

use std::time::Duration;

use flockstep_core::message::control::{Command, Ending, Order, Registration};
use flockstep_core::time::AwakeTime;
use flockstep_core::{Config, Event, Port, Revision, Round, RunId, SessionId, WorkerId};
pub(crate) use members::{Member, Members};

use crate::io::{Action, Start};

/// Names one order to one worker. An answer counts only if it has the id that is awaited.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OrderId {
    pub(crate) worker: WorkerId,
    pub(crate) round: Round,
}

#[derive(Debug)]
pub(crate) struct Cluster<S> {
    pub(crate) members: Members<S>,
    run: RunId,
    /// The revision that every member has.
    revision: Option<Revision>,
    /// The latest round that was given out.
    round: Round,
    clock: AwakeTime,
    now: Duration,
    heartbeat_interval: Duration,
    heartbeat_timeout: Duration,
    next_heartbeat: Duration,
    actions: Vec<Action>,
}

impl<S> Cluster<S> {
    pub(crate) fn new(config: &Config, start: &Start, reading: Duration) -> Self {
        Self {
            members: Members::new(),
            run: start.run,
            revision: start.revision.clone(),
            round: Round { term: start.term, attempt: 0, step: 0 },
            clock: AwakeTime::new(reading, config.heartbeat_interval()),
            now: Duration::ZERO,
            heartbeat_interval: config.heartbeat_interval(),
            heartbeat_timeout: config.heartbeat_timeout,
            next_heartbeat: Duration::ZERO,
            actions: Vec::new(),
        }
    }

    pub(crate) fn term(&self) -> u64 {
        self.round.term
    }

    pub(crate) fn revision(&self) -> Option<&Revision> {
        self.revision.as_ref()
    }

    /// The time for which this scheduler has been awake.
    pub(crate) fn now(&self) -> Duration {
        self.now
    }

    pub(crate) fn set_clock(&mut self, reading: Duration) {
        self.now = self.clock.advance(reading);
    }

    /// The clock's reading at the next heartbeat, or at `deadline` if that comes first.
    pub(crate) fn wake_by(&self, deadline: Option<Duration>) -> Duration {
        self.clock.reading_at(deadline.unwrap_or(Duration::MAX).min(self.next_heartbeat))
    }

    /// Records how long a `phase` of the run took that was `started` then and ends now.
    pub(crate) fn record_time(&self, phase: &'static str, started: Duration) {
        metrics::histogram!("flockstep_scheduler_phase_seconds", "phase" => phase)
            .record(self.now - started);
    }

    /// Why `new` is no worker of this run, if it is not.
    pub(crate) fn why_foreign(&self, new: &Registration) -> Option<String> {
        if new.run != self.run {
            return Some(format!("it belongs to run {}, and this is run {}", new.run, self.run));
        }
        let old = self.members.get(new.peer.id);
        let Member { peer, pid, .. } =
            old.filter(|old| (old.peer, old.pid) != (new.peer, new.pid))?;
        Some(format!("{} is already process {pid} at {}", peer.id, peer.address))
    }

    /// How the revision of `new` differs from the run's. The first worker to join may differ in
    /// the `allowed` keys, and all later ones must be like it.
    pub(crate) fn differences(&self, new: &Registration, allowed: &[String]) -> Vec<String> {
        let allowed = if self.members.joins == 0 { allowed } else { &[] };
        let found = self.revision.iter().flat_map(|ours| ours.differences(&new.revision, allowed));
        found.map(|difference| difference.to_string()).collect()
    }

    pub(crate) fn refuse(&mut self, session: SessionId, worker: WorkerId, reason: String) {
        self.emit(Event::WorkerRefused { worker, reason: reason.clone() });
        self.turn_away(session, Ending::Refused(reason));
    }

    /// Dismisses a worker that has not become a member.
    pub(crate) fn turn_away(&mut self, session: SessionId, ending: Ending) {
        let command = Command::new(self.next_round(), Order::Dismiss(ending));
        self.act(Action::Send(session, Box::new(command)));
        self.act(Action::Close(session, "the worker was turned away".into()));
    }

    /// Makes `new` a member, and says whether its revision is a new one for the run.
    pub(crate) fn admit(&mut self, session: SessionId, new: &Registration, state: S) -> bool {
        self.members.insert(session, new, state, self.now);
        self.revision.replace(new.revision.clone()).as_ref() != Some(&new.revision)
    }

    pub(crate) fn announce(&mut self, worker: WorkerId) {
        let Member { pid, rank, .. } = self.members[worker];
        self.emit(Event::WorkerJoined { worker, pid, rank });
    }

    /// Forgets a member and closes its session. If the worker lives, it may register again.
    pub(crate) fn close(&mut self, worker: WorkerId, reason: String) -> Option<Member<S>> {
        let member = self.members.remove(worker)?;
        self.act(Action::Close(member.session, reason));
        Some(member)
    }

    /// Notes a report on `session`, and returns the member that sent it.
    pub(crate) fn hear(&mut self, session: SessionId) -> Option<WorkerId> {
        let worker = self.members.of_session(session)?;
        self.members[worker].heard = self.now;
        Some(worker)
    }

    /// Says whether it is time for heartbeats, and if so sets the time of the next.
    pub(crate) fn heartbeat_is_due(&mut self) -> bool {
        let is_due = self.now >= self.next_heartbeat;
        if is_due {
            self.next_heartbeat = self.now + self.heartbeat_interval;
        }
        is_due
    }

    pub(crate) fn send_heartbeats(&mut self, to: impl Fn(&Member<S>) -> bool) {
        for worker in self.members.ids(to) {
            self.order(worker, Order::Heartbeat { members: self.members.len() });
        }
    }

    /// Whether a member has missed two heartbeats.
    pub(crate) fn is_quiet(&self, member: &Member<S>) -> bool {
        self.now - member.heard > 2 * self.heartbeat_interval
    }

    /// The members that are to be evicted for their silence, each with that reason in words.
    pub(crate) fn silent(&self) -> Vec<(WorkerId, String)> {
        let timeout = self.heartbeat_timeout;
        let silent = self.members.ids(|member| self.now - member.heard > timeout).into_iter();
        silent
            .map(|id| (id, format!("it was silent for {timeout:?} (--heartbeat-timeout)")))
            .collect()
    }

    /// Makes later rounds name `step` as the latest commit.
    pub(crate) fn set_step(&mut self, step: u64) {
        self.round.step = step;
    }

    pub(crate) fn next_round(&mut self) -> Round {
        self.round.attempt += 1;
        self.round
    }

    /// Sends an order in a `round` that other workers may share.
    pub(crate) fn send(&mut self, worker: WorkerId, round: Round, order: Order) {
        let (member, mut command) = (&mut self.members[worker], Command::new(round, order));
        command.commit = member.unsent_commit.take();
        self.actions.push(Action::Send(member.session, Box::new(command)));
    }

    /// Sends an order in a round of its own.
    pub(crate) fn order(&mut self, worker: WorkerId, order: Order) -> OrderId {
        let round = self.next_round();
        self.send(worker, round, order);
        OrderId { worker, round }
    }

    pub(crate) fn order_all(&mut self, order: &Order) {
        for worker in self.members.ids(|_| true) {
            self.order(worker, order.clone());
        }
    }

    pub(crate) fn emit(&mut self, event: Event) {
        self.act(Action::Emit(event));
    }

    pub(crate) fn reply<T: Send + 'static>(&mut self, port: Port<T>, answer: T) {
        self.act(Action::reply(port, answer));
    }

    pub(crate) fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub(crate) fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }
}
