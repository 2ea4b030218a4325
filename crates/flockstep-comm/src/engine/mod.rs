//! Moves every task of one endpoint forward, on whichever thread calls [`Engine::turn`].
//!
//! Invariants:
//! - A turn never blocks, and does about a chunk of arithmetic and a chunk for each link. So
//!   heartbeats and urgent tasks wait for no more than that.
//! - Every task that is submitted gets exactly one answer, after the turn's writes and after the
//!   engine has let go of its buffers.
//! - With no task and no link in trouble, no timer is set.

mod closing;
mod connect;
mod failures;
mod frames;
mod lifecycle;
mod liveness;
mod meter;
mod poller;
mod serve;
mod strangers;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use flockstep_core::Port;
use flockstep_core::message::comm::{CommError, CommMsg, Priority, Tag};
use rustix::event::epoll::EventFlags;
use tokio::sync::OwnedSemaphorePermit;

use crate::link::{Link, Links, Listener, Phase};
use crate::policy::Arbiter;
use crate::task::{ActiveTask, Answer, Scratch};
use crate::throttle::Throttle;
use crate::{CommConfig, Endpoint};
use meter::Meter;
pub(crate) use poller::Poller;
use poller::Token;

#[derive(Debug)]
pub(crate) enum Command {
    /// With its place in the queue, if it is a `Submit`.
    Message(CommMsg, Option<OwnedSemaphorePermit>),
    /// A task has failed before it could be submitted, and its peers are not to wait for it.
    Abandon(Tag, CommError),
}

/// Where a task's answer goes.
#[derive(Debug)]
struct Reply {
    port: Port<Answer>,
    place: Option<OwnedSemaphorePermit>,
}

#[derive(Debug)]
pub(crate) struct Engine {
    config: CommConfig,
    poller: Arc<Poller>,
    events: Vec<(Token, EventFlags)>,
    listeners: Vec<Listener>,
    /// Accepting failed, and is put off until the next tick.
    accepting_is_paused: bool,
    strangers: strangers::Strangers,
    /// Before `active_tasks`, so that sockets are shut down before lent buffers are released.
    links: Links,
    active_tasks: BTreeMap<Tag, Box<ActiveTask>>,
    replies: BTreeMap<Tag, Reply>,
    /// The tasks that may be able to go on.
    awake: BTreeSet<Tag>,
    /// The tasks that wait for nothing but a turn under the concurrency limit.
    candidates: BTreeSet<Tag>,
    turns_held: usize,
    deadlines: BTreeSet<(Instant, Tag)>,
    /// The least tag of use on each channel that has had a `Retire`.
    floors: BTreeMap<u32, Tag>,
    failures: failures::Failures,
    answers: VecDeque<(Reply, Answer)>,
    arbiter: Arbiter,
    throttle: Throttle,
    scratch: Scratch,
    meter: Meter,
    now: Instant,
    next_tick: Option<Instant>,
    turns: u64,
    submissions: u64,
}

impl Engine {
    pub(crate) fn new(endpoint: Endpoint, poller: Arc<Poller>) -> io::Result<Self> {
        let (pool, now) = (endpoint.pool(), Instant::now());
        let Endpoint { config, listeners, .. } = endpoint;
        for (number, listener) in (0..).zip(&listeners) {
            poller.add(listener, Token::Listener(number), EventFlags::IN)?;
        }
        Ok(Self {
            poller,
            events: Vec::new(),
            listeners,
            accepting_is_paused: false,
            strangers: strangers::Strangers::default(),
            links: Links::new(),
            active_tasks: BTreeMap::new(),
            replies: BTreeMap::new(),
            awake: BTreeSet::new(),
            candidates: BTreeSet::new(),
            turns_held: 0,
            deadlines: BTreeSet::new(),
            floors: BTreeMap::new(),
            failures: failures::Failures::default(),
            answers: VecDeque::new(),
            arbiter: Arbiter::new(config.policy),
            throttle: Throttle::new(config.bandwidth_limit, now),
            scratch: Scratch::new(pool, config.max_residual_bytes),
            meter: Meter::new(),
            now,
            next_tick: None,
            turns: 0,
            submissions: 0,
            config,
        })
    }

    /// Reads the sockets, obeys `commands`, and serves the tasks. Returns whether anything happened;
    /// if not, nothing will until the poller is ready or it is time to [wake](Self::wakes_at).
    pub(crate) fn turn(&mut self, mut commands: impl FnMut() -> Option<Command>) -> bool {
        self.now = Instant::now();
        self.turns += 1;

        let mut events = std::mem::take(&mut self.events);
        self.poller.collect(&mut events);
        let mut busy = !events.is_empty();
        for &(token, flags) in &events {
            match token {
                Token::Bell => self.poller.silence(),
                Token::Listener(number) => self.accept(number),
                Token::Stranger(number) => self.hear_stranger(number),
                Token::Link(peer) => self.on_ready(peer, flags),
            }
        }
        self.events = events;

        while let Some(command) = commands() {
            self.obey(command);
            busy = true;
        }
        self.check_timers();
        busy |= self.serve();
        busy |= self.flush_all();

        if !self.answers.is_empty() {
            self.meter.publish(&self.links);
            self.deliver();
            busy = true;
        }
        if self.next_tick.is_none() && self.has_work() {
            self.next_tick = self.now.checked_add(self.tick());
        }
        busy
    }

    fn obey(&mut self, command: Command) {
        let (message, place) = match command {
            Command::Message(message, place) => (message, place),
            Command::Abandon(tag, error) => {
                self.meter.count(false);
                return self.abandon(tag, &error);
            }
        };
        match message {
            CommMsg::Submit { task, reply } => self.submit(task, Reply { port: reply, place }),
            CommMsg::Contribute { tag, node, data } => {
                let pool = self.scratch.pool.clone();
                self.supply(tag, |active| active.contribute(node, data, &pool));
            }
            CommMsg::ContributePart { tag, node, data } => {
                self.supply(tag, |active| active.contribute_part(node, data));
            }
            CommMsg::Cancel { tag } => self.cancel(tag),
            CommMsg::Retire { below } => self.retire(below),
            CommMsg::Stats(reply) => reply.send(self.meter.snapshot(&self.links)),
        }
    }

    /// Gives a task more of its input, unless it has ended.
    fn supply(&mut self, tag: Tag, give: impl FnOnce(&mut ActiveTask) -> Result<(), String>) {
        match self.active_tasks.get_mut(&tag).map(|active| give(active)) {
            Some(Ok(())) => drop(self.awake.insert(tag)),
            Some(Err(cause)) => self.fail(tag, CommError::Invalid { on: self.config.id, cause }),
            None => {}
        }
    }

    fn deliver(&mut self) {
        while let Some((Reply { port, place }, answer)) = self.answers.pop_front() {
            drop(place);
            port.send(answer);
        }
    }

    /// Whether something is unfinished, so that some thread must go on turning.
    pub(crate) fn has_work(&self) -> bool {
        !self.active_tasks.is_empty()
            || !self.strangers.is_empty()
            || self.accepting_is_paused
            || self.links.values().any(Link::is_unsettled)
    }

    /// Whether a task of `High` priority or more may be able to go on.
    pub(crate) fn is_urgent(&self) -> bool {
        self.awake.iter().any(|tag| self.active_tasks[tag].ticket.priority >= Priority::High)
    }

    /// When the next turn is due, if nothing happens before.
    pub(crate) fn wakes_at(&self) -> Option<Instant> {
        let dials = self.links.values().filter_map(|link| match link.phase {
            Phase::Waiting(at) => Some(at),
            _ => None,
        });
        let deadline = self.deadlines.first().map(|&(at, _)| at);
        let throttled = self.throttle.reopens().filter(|_| !self.awake.is_empty());
        let timers = [deadline, throttled, self.strangers.deadline(), self.next_tick];
        dials.chain(timers.into_iter().flatten()).min()
    }

    /// Closes every link, and then answers every task. It must work after a panic in any turn.
    pub(crate) fn stop(mut self) {
        self.listeners.clear();
        self.links.clear();
        self.active_tasks.clear();
        for reply in std::mem::take(&mut self.replies).into_values() {
            self.answers.push_back((reply, Err(CommError::Stopped { on: self.config.id })));
        }
        self.deliver();
    }
}
