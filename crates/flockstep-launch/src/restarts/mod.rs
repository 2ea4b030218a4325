//! When a local cluster replaces a process, and when it gives up. No I/O and no clock.
//!
//! Invariants:
//! - Each worker seat, and the scheduler, may be restarted `--max-restarts` times in a row. Only a
//!   commit beyond the highest step so far refills the budget, so a run that keeps falling back to a
//!   checkpoint and failing at the same step ends. Steps that a rewind or an audit undid do not count.
//! - A worker that drained or was refused is not replaced, and nothing is during a drain.
//! - No id is used twice.
//! - The run does not wait for workers that were given up.

mod budget;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

pub use budget::RestartBudget;
use budget::Spent;
pub(crate) use budget::{FIRST_PAUSE, LONGEST_PAUSE};
use flockstep_core::{Config, Event, WorkerId};
use flockstep_run::Cause;

/// Workers that number themselves pick ids from here up. Those below are a launcher's.
pub const FIRST_OUTSIDE_ID: u32 = 1_000_001;

/// How a worker ended while its run went on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Exit {
    Drained,
    Refused(String),
    /// It gave up by itself.
    Failed(String),
    /// A signal ended it.
    Killed(String),
}

#[derive(Debug)]
pub enum Action {
    Start(WorkerId),
    Warn(String),
    /// Every worker was asked to stop, so the run should too.
    Drain,
    Fail(Cause),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Occupant {
    Due(Option<Instant>),
    Running { id: WorkerId, stage: Stage },
    Nobody,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    Ready,
    /// A step was committed while it was ready.
    Proven,
}

#[derive(Debug, Clone)]
struct Seat {
    occupant: Occupant,
    budget: RestartBudget,
}

#[derive(Debug)]
pub struct Restarts {
    min_workers: usize,
    seats: Vec<Seat>,
    scheduler: RestartBudget,
    next_id: u32,
    highest_step: u64,
    /// The members that someone else started. They still count while a scheduler is restarted.
    outsiders: BTreeSet<WorkerId>,
    /// Why a seat was last given up.
    failure: Option<Cause>,
    warnings: VecDeque<String>,
    ending: bool,
}

impl Restarts {
    pub fn new(config: &Config) -> Self {
        Self::of(config, config.workers)
    }

    /// The same for so many `workers`. With none, only the scheduler is replaced.
    pub(crate) fn of(config: &Config, workers: u32) -> Self {
        let mut restarts = Self {
            min_workers: config.min_workers as usize,
            seats: Vec::new(),
            scheduler: RestartBudget::new(config),
            next_id: 0,
            highest_step: 0,
            outsiders: BTreeSet::new(),
            failure: None,
            warnings: VecDeque::new(),
            ending: false,
        };
        restarts.grow(config, workers);
        restarts
    }

    /// Starts more workers, up to so many in all.
    pub(crate) fn grow(&mut self, config: &Config, workers: u32) {
        let seat = Seat { occupant: Occupant::Due(None), budget: RestartBudget::new(config) };
        self.seats.resize(self.seats.len().max(workers as usize), seat);
    }

    /// The workers that are running, or will be.
    pub fn expected_workers(&self) -> u32 {
        self.seats.iter().filter(|seat| seat.occupant != Occupant::Nobody).count() as u32
    }

    /// Whether any member was started by someone else.
    pub(crate) fn has_outsiders(&self) -> bool {
        !self.outsiders.is_empty()
    }

    /// The seat of worker `id`, which its replacements share, and with it their device.
    pub(crate) fn seat(&self, id: WorkerId) -> usize {
        let holds =
            |seat: &Seat| matches!(seat.occupant, Occupant::Running { id: its, .. } if its == id);
        self.seats.iter().position(holds).unwrap_or(0)
    }

    /// The run is draining or over, so nobody is replaced or missed any more.
    pub fn end(&mut self) {
        self.ending = true;
    }

    pub fn observe(&mut self, event: &Event) {
        if let Event::StepCommitted { .. } = event {
            for seat in &mut self.seats {
                if let Occupant::Running { stage: stage @ Stage::Ready, .. } = &mut seat.occupant {
                    *stage = Stage::Proven;
                }
            }
        }
        match *event {
            Event::StepCommitted { step, .. } if step > self.highest_step => {
                self.highest_step = step;
                self.scheduler.refill();
                self.seats.iter_mut().for_each(|seat| seat.budget.refill());
            }
            Event::Rewound { to: step, .. } | Event::DeviceEvicted { sound_until: step, .. } => {
                self.highest_step = self.highest_step.min(step);
            }
            Event::WorkerJoined { worker, .. } if worker.0 >= FIRST_OUTSIDE_ID => {
                self.outsiders.insert(worker);
            }
            Event::WorkerLeft { worker, .. } => drop(self.outsiders.remove(&worker)),
            Event::WorkerReady { worker, .. } => {
                let starting = Occupant::Running { id: worker, stage: Stage::Starting };
                if let Some(seat) = self.seats.iter_mut().find(|seat| seat.occupant == starting) {
                    seat.occupant = Occupant::Running { id: worker, stage: Stage::Ready };
                }
            }
            Event::RunFinished { .. } | Event::RunStopped { .. } | Event::RunFailed { .. } => {
                self.end();
            }
            _ => {}
        }
    }

    pub(crate) fn worker_exited(&mut self, id: WorkerId, exit: Exit, now: Instant) {
        let Some(seat) = seat_of(&mut self.seats, id) else { return };
        let unready = seat.occupant == Occupant::Running { id, stage: Stage::Starting };
        let proven = seat.occupant == Occupant::Running { id, stage: Stage::Proven };
        seat.occupant = Occupant::Nobody;
        let failure = match exit {
            Exit::Drained => return,
            _ if self.ending => return,
            Exit::Refused(cause) => Cause::Refused(format!("{id} was refused: {cause}")),
            Exit::Failed(cause) | Exit::Killed(cause) => match seat.budget.spend() {
                Err(spent) => given_up(&id.to_string(), &spent, &cause),
                Ok(()) => {
                    seat.occupant = Occupant::Due(Some(now + seat.budget.pause(proven)));
                    // The scheduler says why a member left, and cannot know of these.
                    if unready {
                        self.warnings.push_back(format!("{id} failed, and is replaced: {cause}"));
                    }
                    return;
                }
            },
        };
        let warning = format!("the run goes on with one worker less: {failure}");
        self.failure = Some(failure);
        if !self.is_stranded() {
            self.warnings.push_back(warning);
        }
    }

    /// Allows another scheduler after one that ended for `cause`, or says why the run ends.
    pub(crate) fn scheduler_exited(&mut self, cause: &str) -> Result<(), Cause> {
        self.scheduler.spend().map_err(|spent| given_up("the scheduler", &spent, cause))?;
        self.warnings.push_back(format!("the scheduler failed, and is restarted: {cause}"));
        Ok(())
    }

    /// The next thing to do. Call it until it gives `None`.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if let Some(warning) = self.warnings.pop_front() {
            return Some(Action::Warn(warning));
        }
        if self.ending {
            return None;
        }
        if self.is_stranded() {
            self.end();
            return Some(self.failure.take().map_or(Action::Drain, Action::Fail));
        }
        let due = |seat: &&mut Seat| matches!(seat.occupant, Occupant::Due(at) if at <= Some(now));
        let id = WorkerId(self.next_id);
        self.seats.iter_mut().find(due)?.occupant =
            Occupant::Running { id, stage: Stage::Starting };
        self.next_id += 1;
        Some(Action::Start(id))
    }

    /// When [`poll`](Self::poll) has something new even if nothing happens.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let due = |seat: &Seat| if let Occupant::Due(at) = seat.occupant { at } else { None };
        self.seats.iter().filter_map(due).min().filter(|_| !self.ending)
    }

    fn is_stranded(&self) -> bool {
        let needed = if self.failure.is_some() { self.min_workers } else { 1 };
        !self.seats.is_empty() && self.expected_workers() as usize + self.outsiders.len() < needed
    }
}

fn given_up(who: &str, spent: &Spent, cause: &str) -> Cause {
    Cause::Failed(format!("{who} failed, with {spent}: {cause}"))
}

fn seat_of(seats: &mut [Seat], worker: WorkerId) -> Option<&mut Seat> {
    seats.iter_mut().find(|s| matches!(s.occupant, Occupant::Running { id, .. } if id == worker))
}

/// Sleeps until `deadline`, or for ever if there is none.
pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
