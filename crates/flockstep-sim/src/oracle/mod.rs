//! Holds what happens in a run to the guarantees.

mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use flockstep_core::config::{Interval, Length, Mode};
use flockstep_core::message::checkpoint::Checkpoint;
use flockstep_core::message::control::Ending;
use flockstep_core::patch::Patches;
use flockstep_core::{Config, Digest, Event, Round, WorkerId};
use flockstep_scheduler::machine::Action;

use crate::scenario::{Kind, Scenario};
use crate::workload;

/// The scheduler's bound for a small model, and the step in flight.
const MOST_BACKLOG: u64 = 64 + 1;

/// A broken guarantee.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Violation {
    /// The result depends on the cluster.
    Differs {
        what: &'static str,
        step: u64,
    },
    /// A replica differed with no cause, or a corrupt one passed a check.
    Replica {
        worker: WorkerId,
        step: u64,
        corrupt: bool,
    },
    /// An audit has found fault with workers that are right.
    Accused(Vec<WorkerId>),
    /// A checkpoint lacks a share, or has shares of different states.
    TornCheckpoint {
        step: u64,
    },
    /// A sample is not in each epoch exactly once.
    Visits(Vec<f32>),
    /// More than the step in flight was lost, though a current worker survived.
    LostWork(String),
    /// A step was committed by too few workers.
    TooFewWorkers {
        step: u64,
    },
    /// A worker was made to keep more gradients than the bound allows.
    Backlog {
        worker: WorkerId,
        commits: u64,
    },
    /// A merge, or the history up to it, is not what the mode promises.
    Merge {
        step: u64,
        fault: String,
    },
    /// The run did not finish after the faults had ended.
    Hangs,
    /// The run or a worker gave up with no good cause.
    GaveUp(String),
    Panicked,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Differs { what, step } => {
                write!(f, "the {what} of step {step} is not that of one undisturbed worker")
            }
            Self::Replica { worker, step, corrupt: true } => {
                write!(f, "{worker} is corrupt, and passed the check of step {step}")
            }
            Self::Replica { worker, step, .. } => {
                write!(f, "{worker} differs at step {step}, though nothing corrupted it")
            }
            Self::Accused(workers) => write!(f, "an audit wrongly accuses {workers:?}"),
            Self::TornCheckpoint { step } => {
                write!(f, "the shares of the checkpoint of step {step} do not make one state")
            }
            Self::Visits(visits) => {
                write!(f, "samples were not used once in each epoch: {visits:?}")
            }
            Self::LostWork(how) => write!(f, "a current worker survived, but {how}"),
            Self::TooFewWorkers { step } => {
                write!(f, "step {step} was committed below --min-workers")
            }
            Self::Backlog { worker, commits } => write!(f, "{worker} is {commits} commits behind"),
            Self::Merge { step, fault } => write!(f, "step {step} {fault}"),
            Self::Hangs => f.write_str("the run hangs"),
            Self::GaveUp(cause) => write!(f, "gave up: {cause}"),
            Self::Panicked => f.write_str("a state machine panicked"),
        }
    }
}

/// What an undisturbed run on one worker did at each step.
#[derive(Debug, Default)]
pub(crate) struct Reference {
    losses: BTreeMap<u64, Option<f64>>,
    digests: BTreeMap<u64, Digest>,
    evaluations: BTreeMap<u64, BTreeMap<String, f64>>,
}

impl Reference {
    pub(crate) fn from_events(events: &[Event]) -> Self {
        let mut reference = Self::default();
        for event in events.iter().cloned() {
            match event {
                Event::StepCommitted { step, loss, .. } => _ = reference.losses.insert(step, loss),
                Event::ReplicasChecked { step, digest, .. } => {
                    _ = reference.digests.insert(step, digest)
                }
                Event::Evaluated { step, metrics } => {
                    _ = reference.evaluations.insert(step, metrics)
                }
                _ => {}
            }
        }
        reference
    }

    /// The last step of a run under `config`, and its best.
    fn ending(&self, config: &Config) -> (u64, Option<u64>) {
        let last = self.losses.keys().last().copied().unwrap_or(0);
        let Some(by) = &config.keep_best else { return (last, None) };
        let every = if let Some(Interval::Steps(steps)) = config.eval_every { steps } else { last };
        let (mut best, mut waited) = ((None, None), 0);
        for step in (1..=last).filter(|&step| step.is_multiple_of(every) || step == last) {
            let score = self.evaluations.get(&step).and_then(|metrics| by.score(metrics));
            (best, waited) =
                if score > best.0 { ((score, Some(step)), 0) } else { (best, waited + 1) };
            if Some(waited) == config.patience {
                return (step, best.1);
            }
        }
        (last, best.1)
    }
}

#[derive(Debug)]
pub(crate) struct Oracle<'a> {
    scenario: &'a Scenario,
    reference: Option<Reference>,
    /// What stands in for the reference in the modes that have windows.
    histories: Option<windows::Histories<'a>>,
    /// The latest step that worker 0 has applied.
    pub(crate) survivor_step: u64,
    /// The workers whose state was damaged, and has not been found out.
    pub(crate) corrupt: BTreeSet<WorkerId>,
    /// The workers whose gradients are wrong, until they are found out. Results may differ until then.
    pub(crate) liars: BTreeSet<WorkerId>,
    evicted: BTreeSet<WorkerId>,
    /// The workers that agreed in the latest check.
    pub(crate) agreeing: u32,
    /// Those that last had two copies of a shared optimizer between them.
    pub(crate) holders: Vec<WorkerId>,
    /// The term, the step and the digest of every check.
    leading: BTreeSet<(u64, u64, Digest)>,
}

fn require(holds: bool, violation: impl FnOnce() -> Violation) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(violation()) }
}

impl<'a> Oracle<'a> {
    pub(crate) fn new(scenario: &'a Scenario, reference: Option<Reference>) -> Self {
        let histories = scenario.has_windows().then(|| windows::Histories::new(scenario));
        Self {
            scenario,
            reference,
            histories,
            survivor_step: 0,
            corrupt: BTreeSet::new(),
            liars: BTreeSet::new(),
            evicted: BTreeSet::new(),
            agreeing: 0,
            holders: Vec::new(),
            leading: BTreeSet::new(),
        }
    }

    fn same<T: PartialEq>(
        &self,
        what: &'static str,
        step: u64,
        value: &T,
        table: fn(&Reference) -> &BTreeMap<u64, T>,
    ) -> Result<(), Violation> {
        let same = self
            .reference
            .as_ref()
            .is_none_or(|reference| table(reference).get(&step) == Some(value));
        require(same || (!self.liars.is_empty() && !what.starts_with("final")), || {
            Violation::Differs { what, step }
        })
    }

    /// With several kinds of device, a digest depends on who led.
    fn same_digest(&self, what: &'static str, step: u64, digest: Digest) -> Result<(), Violation> {
        match self.scenario.mixed {
            true => Ok(()),
            false => self.same(what, step, &digest, |reference| &reference.digests),
        }
    }

    /// The scheduler of `term` has decided on `actions`, all at once.
    pub(crate) fn ordered(
        &mut self,
        term: u64,
        now: Duration,
        actions: &[Action],
    ) -> Result<(), Violation> {
        self.histories.as_mut().map_or(Ok(()), |all| all.ordered(term, now, actions))
    }

    pub(crate) fn event(&mut self, term: u64, event: &Event) -> Result<(), Violation> {
        self.histories.as_mut().map_or(Ok(()), |all| all.event(term, event))?;
        let survivor = self.scenario.kind == Kind::Survivor;
        match event {
            &Event::StepCommitted { step, loss, workers, .. } => {
                // In `gossip` the missing workers can join only after a barrier.
                let Config { mode, min_workers, .. } = self.scenario.config;
                require(workers >= min_workers || mode == Mode::Gossip, || {
                    Violation::TooFewWorkers { step }
                })?;
                self.same("loss", step, &loss, |reference| &reference.losses)
            }
            Event::ReplicasChecked { step, digest, workers, .. } => {
                self.agreeing = *workers;
                self.leading.insert((term, *step, *digest));
                self.same_digest("digest", *step, *digest)
            }
            Event::Evaluated { step, metrics } => {
                self.same("evaluation", *step, metrics, |reference| &reference.evaluations)
            }
            &Event::ReplicaDiverged { step, worker, .. } => {
                // A joiner may have the damage from a donor, so any worker may be the one.
                self.corrupt.remove(&worker);
                // A new scheduler may not know that another kind of device was here.
                let unaware = self.scenario.mixed && term > 1;
                require(self.scenario.kind == Kind::Corruption || unaware, || Violation::Replica {
                    worker,
                    step,
                    corrupt: false,
                })
            }
            Event::AuditFailed { workers, .. } => {
                require(workers.iter().any(|it| self.liars.contains(it)), || {
                    Violation::Accused(workers.clone())
                })
            }
            &Event::DeviceEvicted { worker, .. } => {
                self.evicted.insert(worker);
                require(self.liars.remove(&worker), || Violation::Accused(vec![worker]))
            }
            Event::Unaudited { reason } if reason.contains("impure") => {
                Err(Violation::GaveUp(reason.clone()))
            }
            Event::SharesHeld { copies, shares, .. } => {
                self.holders = shares.iter().filter(|_| *copies > 1).map(|it| it.0).collect();
                Ok(())
            }
            Event::WentBack { reason, .. } if reason.contains("differ") => {
                self.corrupt.clear();
                require(self.scenario.kind == Kind::Corruption, || {
                    Violation::GaveUp(reason.clone())
                })
            }
            &Event::TrainingStarted { step, .. } => {
                require(!survivor || step + 1 >= self.survivor_step, || {
                    Violation::LostWork(format!(
                        "the run went back from step {} to {step}",
                        self.survivor_step
                    ))
                })
            }
            Event::RunFinished { summary, .. } => {
                if let Some(reference) = &self.reference {
                    let (end, best) = reference.ending(&self.scenario.config);
                    let differs = |what| Violation::Differs { what, step: summary.steps };
                    require(end == summary.steps, || differs("end"))?;
                    let found = summary.best.as_ref().map(|best| best.step);
                    require(best == found || self.scenario.may_lose_its_best(), || {
                        differs("best")
                    })?;
                }
                self.same_digest("final digest", summary.steps, summary.digest)?;
                self.same("final evaluation", summary.steps, &summary.evaluation, |reference| {
                    &reference.evaluations
                })
            }
            Event::RunFailed { cause }
                if self.scenario.is_doomed() && cause.contains("--max-restarts") =>
            {
                Ok(())
            }
            Event::RunFailed { cause } if !cause.contains("has replaced this one") => {
                Err(Violation::GaveUp(cause.clone()))
            }
            // A scheduler may die before its word has reached the worker that it evicted.
            Event::WorkerRefused { worker, reason } => {
                require(self.evicted.contains(worker), || Violation::GaveUp(reason.clone()))
            }
            _ => Ok(()),
        }
    }

    /// A worker was given a lease right after a `check` in which it answered `digest`.
    pub(crate) fn trusted(
        &self,
        worker: WorkerId,
        check: Round,
        digest: Digest,
    ) -> Result<(), Violation> {
        let step = check.step;
        if let Some(histories) = &self.histories {
            let differs = histories.verdict(check).is_some_and(|verdict| verdict != digest);
            let corrupt = differs && self.scenario.kind == Kind::Corruption;
            return require(!corrupt, || Violation::Replica { worker, step, corrupt });
        }
        let led = !self.scenario.mixed || self.leading.contains(&(check.term, step, digest));
        require(led, || Violation::Differs { what: "state of a worker with a lease", step })?;
        self.same_digest("digest", step, digest).map_err(|_| Violation::Replica {
            worker,
            step,
            corrupt: true,
        })
    }

    pub(crate) fn saved(
        &mut self,
        term: u64,
        checkpoint: &Checkpoint,
        patches: &Patches,
    ) -> Result<(), Violation> {
        if let Some(histories) = &mut self.histories {
            return histories.saved(term, checkpoint);
        }
        let head = checkpoint.head;
        self.same_digest("checkpoint", head.step, checkpoint.snapshot.digest())?;
        // Another workload inherits the counts, and starts the data again.
        if matches!(self.scenario.config.length, Length::Steps(_))
            || patches.in_force(head.step).origin.is_some()
        {
            return Ok(());
        }
        let visits =
            workload::visits(&checkpoint.snapshot)[..self.scenario.samples as usize].to_vec();
        let seen = |epochs| visits.iter().filter(|&&count| count == epochs as f32).count() as u64;
        let (epoch, offset) = (head.position.epoch, head.position.offset);
        require((seen(epoch + 1), seen(epoch)) == (offset, self.scenario.samples - offset), || {
            Violation::Visits(visits.clone())
        })
    }

    /// The checkpoint of `step` is about to be read.
    pub(crate) fn restoring(&self, step: u64) -> Result<(), Violation> {
        // That is how a shared optimizer gets its first holders.
        let is_first = self.scenario.config.is_sharded() && self.survivor_step == 0;
        require(
            self.scenario.kind != Kind::Survivor || step > self.survivor_step || is_first,
            || Violation::LostWork("a checkpoint was read".into()),
        )
    }

    pub(crate) fn backlog(worker: WorkerId, commits: u64) -> Result<(), Violation> {
        require(commits <= MOST_BACKLOG, || Violation::Backlog { worker, commits })
    }

    /// Only a worker whose compute was `stalled`, that met a curse or that ran out of memory has cause to fail.
    pub(crate) fn worker_ended(ending: &Ending, stalled: bool) -> Result<(), Violation> {
        match ending {
            Ending::Failed(cause) if stalled && cause.contains("--compute-timeout") => Ok(()),
            Ending::Failed(cause) if cause.contains(workload::CURSED) => Ok(()),
            Ending::Failed(cause) if cause.contains(workload::EXHAUSTED) => Ok(()),
            Ending::Refused(cause) if cause.contains("wrong numbers") => Ok(()),
            Ending::Failed(cause) | Ending::Refused(cause) => Err(Violation::GaveUp(cause.clone())),
            _ => Ok(()),
        }
    }
}
