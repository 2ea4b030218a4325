//! The machine among scripted devices, in virtual time.

mod faults;
mod requests;
mod strategies;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use flockstep_core::job::{Assignment, Completed, Job, JobError, Limits};
use flockstep_core::message::admin::Request;
use flockstep_core::message::comm::Peer;
use flockstep_core::message::control::{
    Answer, Command, Ending, Order, Progress, Registration, Report,
};
use flockstep_core::message::job::{JobReply, JobRequest, Processed};
use flockstep_core::workload::{Dataset, Layout, Probe, Spec};
use flockstep_core::{Config, Head, Port, Revision, Round, RunId, SessionId, WorkerId};

use super::Machine;
use crate::io::{Action, Input, Start};

const RUN: RunId = RunId(7);
const FOREVER: Duration = Duration::MAX;

type Outcome = Result<Vec<Completed>, JobError>;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A scripted device. Its worker and its session have the same number.
#[derive(Debug, Clone, Default)]
struct Fake {
    item: Duration,
    /// Added to the first batch.
    warm_up: Duration,
    round_trip: Duration,
    probe: Option<Probe>,
    /// A batch with one of these items fails.
    fails: Range<u64>,
    silent: bool,
    /// When it will have done all that it was sent.
    free_at: Duration,
    /// What its store restores.
    stored: Option<Head>,
}

impl Fake {
    fn new(item: Duration) -> Self {
        Self { item, ..Self::default() }
    }

    fn probed(self, time: Duration, memory: u64) -> Self {
        let mut probe = Probe::new("fake", "test", time);
        probe.memory = Some(memory);
        Self { probe: Some(probe), ..self }
    }
}

struct World {
    machine: Machine,
    now: Duration,
    fakes: BTreeMap<u32, Fake>,
    joined: u32,
    /// Reports by their time. Those of a device that has gone still arrive.
    mail: BTreeMap<(Duration, Round), (u32, Answer)>,
    dismissed: BTreeMap<u32, Ending>,
    /// Every batch that was ordered.
    orders: Vec<(u32, Range<u64>)>,
}

impl World {
    fn new(fakes: impl IntoIterator<Item = Fake>) -> Self {
        Self::with(Limits::default(), None, fakes)
    }

    fn with(
        limits: Limits,
        checkpoint: Option<u64>,
        fakes: impl IntoIterator<Item = Fake>,
    ) -> Self {
        let start = Start { checkpoint, ..Start::new(RUN, 1) };
        let machine = Machine::new(&Config::default(), start, limits, Duration::ZERO);
        let (fakes_so_far, mail, dismissed, orders) = Default::default();
        let now = Duration::ZERO;
        let mut world =
            Self { machine, now, fakes: fakes_so_far, joined: 0, mail, dismissed, orders };
        fakes.into_iter().for_each(|fake| world.join(fake));
        world.pass(ms(500));
        world
    }

    fn join(&mut self, fake: Fake) {
        self.join_as(fake, |_| {});
    }

    fn join_as(&mut self, fake: Fake, change: impl FnOnce(&mut Registration)) {
        let peer = Peer { id: WorkerId(self.joined), address: ([127, 0, 0, 1], 1).into() };
        let outline = Spec::new(Layout::new([], []), Dataset::endless("")).outline();
        let mut registration = Registration::new(RUN, peer, 1, outline, Revision::default());
        registration.probe.clone_from(&fake.probe);
        change(&mut registration);
        self.fakes.insert(self.joined, fake);
        self.joined += 1;
        self.report(self.joined - 1, Report::Register(Box::new(registration)));
    }

    fn kill(&mut self, id: u32) {
        self.fakes.remove(&id);
        self.input(Input::Closed(SessionId(id.into())));
    }

    fn report(&mut self, id: u32, report: Report) {
        self.input(Input::Report(SessionId(id.into()), report));
    }

    fn input(&mut self, input: Input) {
        let mut alive = Vec::new();
        for action in self.machine.handle(input, self.now) {
            match action {
                Action::Send(session, command) => {
                    alive.extend(self.obey(session.0 as u32, *command))
                }
                Action::Close(session, _) => drop(self.fakes.remove(&(session.0 as u32))),
                Action::Reply(reply) => reply.send(),
                _ => {}
            }
        }
        alive.into_iter().for_each(|id| self.report(id, Report::Heartbeat(Progress::default())));
    }

    /// Returns the device if it answers a heartbeat.
    fn obey(&mut self, id: u32, Command { round, order, .. }: Command) -> Option<u32> {
        let fake = self.fakes.get_mut(&id).filter(|fake| !fake.silent)?;
        let (time, answer) = match order {
            Order::Heartbeat { .. } => return Some(id),
            Order::Dismiss(ending) => return self.dismissed.insert(id, ending).and(None),
            Order::Restore => {
                let head = fake.stored.unwrap_or(Head::START);
                (ms(1), Answer::Restored { head: head.into(), skipped: Vec::new() })
            }
            Order::Process(batch) => {
                let mut time = fake.item * batch.items.clone().count() as u32;
                if !batch.items.is_empty() {
                    time += std::mem::take(&mut fake.warm_up);
                    self.orders.push((id, batch.items.clone()));
                }
                let outputs = batch.items.clone().map(|item| output(&batch.input, item)).collect();
                let processed = match batch.items.clone().any(|item| fake.fails.contains(&item)) {
                    true => Processed::Failed { cause: "a scripted failure".into() },
                    false => Processed::Done { outputs, time },
                };
                (time, Answer::Processed(processed))
            }
            _ => return None,
        };
        fake.free_at = fake.free_at.max(self.now + fake.round_trip / 2) + time;
        self.mail.insert((fake.free_at + fake.round_trip / 2, round), (id, answer));
        None
    }

    /// Moves on to the next answer or tick, or to `limit`.
    fn step(&mut self, limit: Duration) {
        let tick = self.machine.deadline().min(limit);
        match self.mail.first_entry().filter(|first| first.key().0 <= tick) {
            Some(first) => {
                let ((at, round), (id, answer)) = first.remove_entry();
                self.now = self.now.max(at);
                self.report(id, Report::Answer { round, answer });
            }
            None => {
                self.now = self.now.max(tick);
                self.input(Input::Tick);
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step(end);
        }
    }

    fn ask<T: Send + 'static>(
        &mut self,
        request: impl FnOnce(JobReply<T>) -> JobRequest,
    ) -> Receiver<Result<T, JobError>> {
        let (answer, answered) = mpsc::channel();
        let reply = Port::new(move |value| answer.send(value).unwrap());
        self.input(Input::Request(Request::Job(request(reply))));
        answered
    }

    fn submit(&mut self, job: Job) -> Result<Vec<Assignment>, JobError> {
        self.ask(|reply| JobRequest::Submit { job: Box::new(job), reply }).try_recv().unwrap()
    }

    fn cancel(&mut self, id: &str) -> Result<(), JobError> {
        self.ask(|reply| JobRequest::Cancel { id: id.into(), reply }).try_recv().unwrap()
    }

    fn watch(&mut self, id: &str, timeout: Duration) -> Receiver<Outcome> {
        self.ask(|reply| JobRequest::Wait { id: id.into(), timeout, reply })
    }

    fn until(&mut self, answered: &Receiver<Outcome>) -> Outcome {
        loop {
            if let Ok(outcome) = answered.try_recv() {
                return outcome;
            }
            assert!(self.now < Duration::from_hours(3), "the job hangs: {:#?}", self.machine);
            self.step(FOREVER);
        }
    }

    fn wait(&mut self, id: &str, timeout: Duration) -> Outcome {
        let answered = self.watch(id, timeout);
        self.until(&answered)
    }

    /// Runs `job`, checks its outputs, and says how long it took.
    fn run(&mut self, job: Job) -> (Vec<Completed>, Duration) {
        let (started, plan) = (self.now, self.submit(job.clone()).unwrap());
        let results = self.wait(&job.id, FOREVER).unwrap();
        assert_exact(&job, &plan, &results);
        (results, self.now - started)
    }
}

fn output(input: &[u8], item: u64) -> Vec<u8> {
    [input, &item.to_le_bytes()].concat()
}

/// The results are in the order of the `plan`, and have each item of the `job` exactly once.
#[track_caller]
fn assert_exact(job: &Job, plan: &[Assignment], results: &[Completed]) {
    assert!(results.iter().map(|result| &result.assignment).eq(plan));
    let mut seen = Vec::new();
    for Completed { assignment, outputs, parts, .. } in results {
        let items = assignment.items.clone();
        assert_eq!(*outputs, Vec::from_iter(items.clone().map(|item| output(&job.input, item))));
        assert!(parts.iter().flat_map(|part| part.items.clone()).eq(items.clone()), "{parts:?}");
        seen.extend(items);
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq(job.items.clone()));
}

/// The device and the items of each part.
fn parts(results: &[Completed]) -> Vec<(u32, Range<u64>)> {
    let parts = results.iter().flat_map(|result| &result.parts);
    parts.map(|part| (part.device.0, part.items.clone())).collect()
}

fn shares(plan: &[Assignment]) -> Vec<(u32, Range<u64>)> {
    plan.iter().map(|assignment| (assignment.device.0, assignment.items.clone())).collect()
}
