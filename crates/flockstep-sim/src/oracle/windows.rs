//! The guarantees of the modes that train in windows. What a merge holds depends on timing, so no
//! undisturbed run can say what is right. Each history is held to its own receipts instead.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::{Length, MergePolicy, Mode};
use flockstep_core::message::checkpoint::{Checkpoint, Restored};
use flockstep_core::message::control::{Answer, Order};
use flockstep_core::patch::Patches;
use flockstep_core::window::Contribution;
use flockstep_core::{Digest, Event, Head, Pool, Round, SessionId, WorkerId};
use flockstep_device::machine::{Done, Executor, Instruction};
use flockstep_scheduler::machine::Action;

use super::{Violation, require};
use crate::resident::Memory;
use crate::scenario::Scenario;
use crate::workload;
use flockstep_core::Port;
use flockstep_device::machine::GroupLink;

/// Far above the rounding of the model's counts, and below what one sample adds to them.
const ROUNDING: f64 = 0.05;

#[derive(Debug)]
pub(super) struct Histories<'a> {
    scenario: &'a Scenario,
    /// Every commit of every scheduler, by its head.
    commits: BTreeMap<Digest, Commit>,
    /// By the scheduler's term.
    views: BTreeMap<u64, View>,
    /// The step and the canonical digest of each checkpoint that has every window.
    complete: BTreeSet<(u64, Digest)>,
    /// The workers that have ever joined.
    workers: BTreeSet<WorkerId>,
    /// In `gossip`, who has trained or averaged since the last barrier, and the samples trained.
    unaveraged: (BTreeSet<WorkerId>, u64),
}

#[derive(Debug)]
struct Commit {
    step: u64,
    base: Digest,
    windows: Vec<u64>,
    /// What it adds to the sum of the canonical model's counts, if those are kept.
    visits: f64,
}

/// What one scheduler has said since it last adopted a history.
#[derive(Debug, Default)]
struct View {
    head: Option<Digest>,
    committed_at: Duration,
    lease_holders: BTreeSet<SessionId>,
    /// By step.
    digests: BTreeMap<u64, Digest>,
    validation_losses: BTreeMap<u64, f64>,
}

fn ensure(holds: bool, step: u64, fault: impl ToString) -> Result<(), Violation> {
    require(holds, || Violation::Merge { step, fault: fault.to_string() })
}

impl View {
    /// A step's checkpoint and its evaluation come in either order.
    fn measured(&mut self, step: u64, loss: f64) -> Result<(), Violation> {
        let other = *self.validation_losses.entry(step).or_insert(loss);
        let same = (other - loss).abs() <= 1e-9 * loss;
        ensure(same, step, "was evaluated on another model than was saved")
    }
}

impl<'a> Histories<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        Self {
            scenario,
            commits: BTreeMap::new(),
            views: BTreeMap::new(),
            complete: BTreeSet::new(),
            workers: BTreeSet::new(),
            unaveraged: Default::default(),
        }
    }

    /// Whether this is `gossip` with no failures, in which the mean of the models is preserved.
    fn keeps_the_mean(&self) -> bool {
        let Scenario { config, faults, curse, .. } = self.scenario;
        config.mode == Mode::Gossip && faults.is_empty() && curse.is_none()
    }

    /// The digest on which the replicas agreed in `check`.
    pub(super) fn verdict(&self, check: Round) -> Option<Digest> {
        self.views.get(&check.term)?.digests.get(&check.step).copied()
    }

    /// No round closes below its quorum before its deadline, which is a timeout after the last
    /// commit at the earliest.
    pub(super) fn ordered(
        &mut self,
        term: u64,
        now: Duration,
        actions: &[Action],
    ) -> Result<(), Violation> {
        let (view, config) = (self.views.entry(term).or_default(), &self.scenario.config);
        let mut merge = None;
        for action in actions {
            match action {
                Action::Send(session, command) => match &command.order {
                    Order::Windows(leases) if leases.is_empty() => {
                        _ = view.lease_holders.remove(session)
                    }
                    Order::Windows(_) => _ = view.lease_holders.insert(*session),
                    Order::Merge(plan) => {
                        merge = Some((command.round.step + 1, plan.contributions.len()))
                    }
                    _ => {}
                },
                Action::Close(session, _) => _ = view.lease_holders.remove(session),
                Action::Emit(Event::Merged { .. }) => view.committed_at = now,
                _ => {}
            }
        }
        // A plan leaves out a window that is skipped.
        let in_rounds = config.mode != Mode::Async && self.scenario.curse.is_none();
        let Some((step, found)) = merge.filter(|_| in_rounds) else { return Ok(()) };
        let quorum =
            view.lease_holders.len().min(config.windows.quorum.map_or(usize::MAX, |q| q as usize));
        let timeout = config.windows.round_timeout.unwrap_or(config.heartbeat_timeout);
        let fault = format_args!("closed early, with {found} of a quorum of {quorum}");
        ensure(found >= quorum || now >= view.committed_at + timeout, step, fault)
    }

    pub(super) fn event(&mut self, term: u64, event: &Event) -> Result<(), Violation> {
        let view = self.views.entry(term).or_default();
        match event {
            Event::TrainingStarted { .. } => {
                (view.head, view.digests, view.validation_losses) = Default::default();
            }
            Event::WorkerJoined { worker, .. } => _ = self.workers.insert(*worker),
            Event::ReplicasChecked { step, digest, .. } => _ = view.digests.insert(*step, *digest),
            Event::Evaluated { step, metrics } => return view.measured(*step, metrics["loss"]),
            Event::Gossiped { workers, .. } => self.unaveraged.0.extend(workers),
            &Event::Merged { step, head, base, ref receipts, .. } => {
                let before = self.commits.get(&base).map(|commit| commit.step);
                let follows = before.or((base == Head::START.chain).then_some(0)) == Some(step - 1)
                    && view.head.replace(head).is_none_or(|last| last == base);
                ensure(follows, step, "does not name the head before it as its base")?;
                let visits = self.merged(step, receipts)?;
                let windows = receipts.iter().filter_map(|receipt| receipt.window).collect();
                let old = self.commits.insert(head, Commit { step, base, windows, visits });
                return ensure(old.is_none(), step, "has the head of another commit");
            }
            Event::RunFinished { summary, .. } => {
                ensure(!self.scenario.is_doomed(), summary.steps, "ends a run that must fail")?;
                let saved = self.complete.contains(&(summary.steps, summary.digest));
                return ensure(
                    saved,
                    summary.steps,
                    "ends the run, and no checkpoint of it has every window",
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks the receipts of `step`, and returns its [`Commit::visits`].
    fn merged(&mut self, step: u64, receipts: &[Contribution]) -> Result<f64, Violation> {
        let config = &self.scenario.config;
        let workers = BTreeSet::from_iter(receipts.iter().map(|receipt| receipt.worker));
        ensure(workers.len() == receipts.len(), step, "has two updates of one worker")?;
        let limit = match config.mode {
            Mode::Async => {
                config.windows.staleness.unwrap_or((2 * self.workers.len() as u64).max(4))
            }
            Mode::Gossip => u64::MAX,
            _ => config.windows.overlap.into(),
        };
        let age = receipts.iter().map(|receipt| receipt.age).max().unwrap_or(0);
        ensure(age <= limit, step, format_args!("has an update of age {age}, above {limit}"))?;

        let samples: u64 = receipts.iter().map(|receipt| receipt.weight).sum();
        if !self.keeps_the_mean() {
            return Ok(samples as f64);
        }
        if receipts[0].window.is_some() {
            self.unaveraged.0.extend(workers);
            self.unaveraged.1 += samples;
            return Ok(0.0);
        }
        let (owed, samples) = std::mem::take(&mut self.unaveraged);
        ensure(owed.is_subset(&workers), step, "leaves a model out of the average")?;
        Ok(samples as f64 / workers.len() as f64)
    }

    pub(super) fn saved(&mut self, term: u64, checkpoint: &Checkpoint) -> Result<(), Violation> {
        let (head, config) = (checkpoint.head, &self.scenario.config);
        let (digest, loss) = self.examine(checkpoint)?;
        let view = self.views.entry(term).or_default();
        let checked = view.digests.get(&head.step) == Some(&digest);
        ensure(checked, head.step, "has a checkpoint that is not the model that was checked")?;
        view.measured(head.step, loss)?;

        let latest = self.commits.get(&head.chain);
        let history = std::iter::successors(latest, |commit| self.commits.get(&commit.base));
        let mut windows =
            Vec::from_iter(history.clone().flat_map(|commit| commit.windows.iter().copied()));
        windows.sort_unstable();
        let ledger = (0..head.windows.cursor()).filter(|&window| head.windows.contains(window));
        let fault = format_args!("does not have each window of its ledger once: {windows:?}");
        ensure(ledger.eq(windows.iter().copied()), head.step, fault)?;
        let all = self.scenario.micro_batches().div_ceil(config.windows.steps.into());
        let complete = windows.into_iter().eq(0..all);
        self.complete.extend(complete.then_some((head.step, digest)));

        let visits = workload::visits(&checkpoint.snapshot);
        let adds_up = config.windows.merge == MergePolicy::Custom;
        if adds_up || self.keeps_the_mean() {
            let found: f64 = visits.iter().copied().map(f64::from).sum();
            let expected: f64 = history.map(|commit| commit.visits).sum();
            let fault = format_args!("has counted {found} samples, and its receipts {expected}");
            ensure((found - expected).abs() < ROUNDING, head.step, fault)?;
        }
        match config.length {
            Length::Epochs(epochs) if adds_up && complete && self.scenario.curse.is_none() => {
                let own = &visits[..self.scenario.samples as usize];
                let each = |&count| (f64::from(count) - epochs as f64).abs() < ROUNDING;
                require(own.iter().all(each), || Violation::Visits(own.to_vec()))
            }
            _ => Ok(()),
        }
    }

    /// The canonical digest and the validation loss that a new worker finds in `checkpoint`.
    fn examine(&self, checkpoint: &Checkpoint) -> Result<(Digest, f64), Violation> {
        let factory = workload::factory(self.scenario, Arc::default(), &Memory::default(), false);
        let (config, link) = (self.scenario.config.clone(), GroupLink::new(Port::new(drop)));
        let mut executor = Executor::new(config, factory, Pool::new(), link);
        let restored = Restored::new(checkpoint.clone());
        let round = Round::default();
        let instructions = [
            Instruction::Restore { round, restored: Some(Box::new(restored)), units: None },
            Instruction::Check { round },
            Instruction::Evaluate { round, split: 0, start: 0, end: workload::VALIDATION_SAMPLES },
        ];
        match instructions.map(|instruction| executor.run(instruction, &Patches::default(), &drop))
        {
            [
                Ok(_),
                Ok(Done::Checked(_, Answer::Checked(digest), _)),
                Ok(Done::Answered(_, Answer::Evaluated(sums))),
            ] => Ok((digest, sums.loss / sums.count as f64)),
            other => Err(Violation::GaveUp(format!("a checkpoint cannot be loaded: {other:?}"))),
        }
    }
}
