//! The simulated cluster, and its one queue of what happens next.

mod control;
mod fabric;
mod faults;
mod groups;
mod scheduler;
mod store;
mod worker;

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::message::checkpoint::{Descriptor, Receipt};
use flockstep_core::message::comm::Tag;
use flockstep_core::patch::Patches;
use flockstep_core::{Event, Pool, Round, RunId, SessionId, WorkerId};
use flockstep_device::machine as device;
use flockstep_scheduler::machine::Input;

use crate::Trace;
use crate::oracle::{Oracle, Reference, Violation};
use crate::scenario::Scenario;

const RUN: RunId = RunId(1);
/// A run that commits nothing new for this long hangs. It is many times every timeout and fault.
const PATIENCE: Duration = Duration::from_mins(10);
/// A run that does this much without time passing spins.
const MOST_AT_ONCE: u32 = 100_000;

/// What a run that kept the guarantees did.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) events: Vec<Event>,
    /// The run directory's record of patches.
    pub(crate) patches: Patches,
    /// How often each kind of fault and event occurred.
    pub(crate) seen: BTreeMap<String, u64>,
    /// The median real time that the scheduler's machine took for a step.
    pub(crate) scheduler_step: Duration,
}

#[derive(Debug)]
enum Happening {
    Worker(WorkerId, ToWorker),
    /// For the scheduler of a term.
    Scheduler(u64, ToScheduler),
    /// Time to see whether the tasks of a tag can end.
    Settle(Tag),
    /// The same for the collective of a group.
    PollGroup(Round),
    /// The scenario's fault of this index.
    Fault(usize),
    StartWorker,
    StartScheduler,
    KillScheduler(u64),
}

#[derive(Debug)]
enum ToWorker {
    Input(device::Input),
    Tick,
    InstructionEnds(device::Instruction, Patches),
    StoreAnswers(Round, device::StoreRequest),
}

#[derive(Debug)]
enum ToScheduler {
    Input(Input),
    Tick,
    StoreCommits(Round, Box<Descriptor>, Vec<Receipt>),
    StoreSetsAside(Round, Patches),
}

pub(crate) struct World<'a> {
    scenario: &'a Scenario,
    oracle: Oracle<'a>,
    trace: Trace,
    random: fastrand::Rng,
    now: Duration,
    /// By time, and then in the order of scheduling.
    queue: BTreeMap<(Duration, u64), Happening>,
    scheduled: u64,
    pool: Pool,

    workers: BTreeMap<WorkerId, worker::Worker>,
    next_worker: u32,
    schedulers: BTreeMap<u64, scheduler::Scheduler>,
    term: u64,
    sessions: BTreeMap<SessionId, control::Session>,
    fabric: fabric::Fabric,
    groups: groups::Groups,
    store: store::Store,

    /// The furthest step committed, and when the run last got anywhere.
    furthest: u64,
    progressed: Duration,
    finished: bool,
    outcome: Outcome,
    /// The real time that the scheduler took for each step, the one in flight last.
    step_times: Vec<Duration>,
}

impl<'a> World<'a> {
    /// Plays `scenario` to its end. With no `reference`, results are not compared.
    pub(crate) fn play(
        scenario: &'a Scenario,
        reference: Option<Reference>,
        trace: Trace,
    ) -> Result<Outcome, Violation> {
        let mut world = Self {
            scenario,
            oracle: Oracle::new(scenario, reference),
            trace,
            random: fastrand::Rng::with_seed(scenario.seed),
            now: Duration::ZERO,
            queue: BTreeMap::new(),
            scheduled: 0,
            pool: Pool::new(),
            workers: BTreeMap::new(),
            next_worker: 0,
            schedulers: BTreeMap::new(),
            term: 0,
            sessions: BTreeMap::new(),
            fabric: fabric::Fabric::default(),
            groups: groups::Groups::default(),
            store: store::Store::default(),
            furthest: 0,
            progressed: Duration::ZERO,
            finished: false,
            outcome: Outcome { patches: scenario.patches.clone(), ..Outcome::default() },
            step_times: vec![Duration::ZERO],
        };
        world.start_scheduler();
        (0..scenario.config.workers).for_each(|_| world.start_worker());
        world.run()?;
        world.outcome.seen.insert("simulated seconds".into(), world.now.as_secs());
        world.step_times.sort_unstable();
        world.outcome.scheduler_step = world.step_times[world.step_times.len() / 2];
        Ok(world.outcome)
    }

    fn run(&mut self) -> Result<(), Violation> {
        let mut at_once = 0;
        while !self.finished {
            let ((time, order), happening) = self.queue.pop_first().ok_or(Violation::Hangs)?;
            at_once = if time > self.now { 0 } else { at_once + 1 };
            self.now = time;
            if time > self.progressed + PATIENCE || at_once > MOST_AT_ONCE {
                return Err(Violation::Hangs);
            }
            let frozen_until = match &happening {
                Happening::Worker(id, _) => self.workers.get(id).map(|worker| worker.frozen_until),
                Happening::Scheduler(term, _) => {
                    self.schedulers.get(term).map(|scheduler| scheduler.frozen_until)
                }
                _ => None,
            };
            match frozen_until.filter(|&thaw| thaw > time) {
                Some(thaw) => drop(self.queue.insert((thaw, order), happening)),
                None => self.happen(happening)?,
            }
        }
        Ok(())
    }

    fn happen(&mut self, happening: Happening) -> Result<(), Violation> {
        if self.trace >= Trace::Messages {
            println!("{:10.6} {:.400}", self.now.as_secs_f64(), format!("{happening:?}"));
        }
        match happening {
            Happening::Worker(id, what) => return self.wake_worker(id, what),
            Happening::Scheduler(term, what) => return self.wake_scheduler(term, what),
            Happening::Settle(tag) => self.settle(tag),
            Happening::PollGroup(id) => self.poll_group(id),
            Happening::Fault(index) => self.inject(index),
            Happening::StartWorker => self.start_worker(),
            Happening::StartScheduler => self.start_scheduler(),
            Happening::KillScheduler(term) => self.kill_scheduler(term),
        }
        Ok(())
    }

    fn at(&mut self, time: Duration, happening: Happening) {
        self.scheduled += 1;
        self.queue.insert((time.max(self.now), self.scheduled), happening);
    }

    /// Schedules `happening` after about `usual`.
    fn after(&mut self, usual: Duration, happening: Happening) {
        let time = self.now + self.jitter(usual);
        self.at(time, happening);
    }

    /// A time near `usual`, and now and then several times as long.
    fn jitter(&mut self, usual: Duration) -> Duration {
        let spike =
            if self.random.u8(..30) == 0 && !self.scenario.faults.is_empty() { 8.0 } else { 1.0 };
        usual.mul_f64(spike * (0.95 + self.random.f64() / 10.0))
    }

    fn count(&mut self, what: &str) {
        *self.outcome.seen.entry(what.into()).or_default() += 1;
    }

    /// Counts a fault or an event under its variant's name, and prints it if asked to.
    fn note(&mut self, text: &str) {
        self.count(text.split(|c: char| !c.is_alphabetic()).next().unwrap_or(text));
        if self.trace >= Trace::Events {
            println!("{:10.6} {text}", self.now.as_secs_f64());
        }
    }
}
