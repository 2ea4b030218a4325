//! Checkpoints, one at a time and behind training.
//!
//! Each current member holds the state of the step, and writes one share of it. A share whose
//! writer is lost goes to another holder. The save is committed only if all shares come from equal
//! states, so it is also a check of the replicas, and one for which the run does not stand still.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flockstep_core::config::Interval;
use flockstep_core::message::admin::{SaveState, SaveStatus, ShareStatus};
use flockstep_core::message::checkpoint::{CheckpointError, Descriptor, Receipt, Share};
use flockstep_core::message::control::Order;
use flockstep_core::{Digest, Event, Head, Port, Round, WorkerId};

use super::member::Member;
use super::{Action, Errand, Machine, Phase, StoreRequest};

/// The users that may wait for a checkpoint at once.
const MOST_ASKERS: usize = 64;

/// The least and the most time between two tries of a save that the run cannot do without.
const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(15));

type Asker = Port<Result<u64, String>>;

#[derive(Debug, Default)]
pub(super) struct Saves {
    /// The step of the newest checkpoint.
    pub(super) latest: Option<u64>,
    /// Whether an interval has passed, a user has asked, or a save was lost with its writers.
    pub(super) due: bool,
    under_way: Option<Save>,
    /// The last that has ended.
    ended: Option<SaveStatus>,
    failed: Option<Failures>,
    /// The workload whose constants the store has from this scheduler, by the step of its start.
    constants_of: Option<u64>,
    /// Each with the least step that will do.
    askers: Vec<(u64, Asker)>,
}

/// The failed saves of one step.
#[derive(Debug)]
struct Failures {
    step: u64,
    count: u32,
    first: Duration,
    /// The pauses double: the next try comes after as long again as they have taken so far.
    retry_at: Duration,
    cause: String,
}

#[derive(Debug)]
struct Save {
    id: Round,
    head: Head,
    started: Duration,
    /// The digest that a check found at this step, if there was one.
    checked: Option<Digest>,
    metrics: BTreeMap<String, f64>,
    holders: BTreeSet<WorkerId>,
    /// The writer of each share, with its receipt.
    shares: Vec<(WorkerId, Option<Receipt>)>,
    /// The shares that have none yet.
    awaited: BTreeMap<Errand, Share>,
    committing: bool,
}

impl Save {
    fn name(&self) -> String {
        format!("{}-{}.{}", self.head.step, self.id.term, self.id.attempt)
    }

    fn status(&self, path: String, state: SaveState) -> SaveStatus {
        let mut status = SaveStatus::new(self.name(), &self.head, path, state);
        for (worker, receipt) in &self.shares {
            status.workers.push(ShareStatus::new(*worker, self.committing || receipt.is_some()));
        }
        status
    }
}

impl Saves {
    pub(super) fn after(latest: Option<u64>) -> Self {
        Self { latest, ..Self::default() }
    }

    pub(super) fn retry_at(&self) -> Option<Duration> {
        self.failed.as_ref().map(|failed| failed.retry_at)
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    pub(super) fn is_writing(&self, worker: WorkerId) -> bool {
        let writes = |save: &Save| save.awaited.keys().any(|errand| errand.worker == worker);
        self.under_way.as_ref().is_some_and(writes)
    }

    pub(super) fn note_evaluation(&mut self, step: u64, metrics: &BTreeMap<String, f64>) {
        if let Some(save) = self.under_way.as_mut().filter(|save| save.head.step == step) {
            save.metrics.clone_from(metrics);
        }
    }

    pub(super) fn status(&self, path: String) -> Option<SaveStatus> {
        let Some(save) = &self.under_way else { return self.ended.clone() };
        let state = if save.committing { SaveState::Committing } else { SaveState::Writing };
        Some(save.status(path, state))
    }

    /// The step of the checkpoint that is being made, or else of the newest.
    fn covered(&self) -> Option<u64> {
        self.under_way.as_ref().map(|save| save.head.step).or(self.latest)
    }
}

impl Machine {
    /// Whether the head needs a save ordered. One that is `required` is owed whether due or not.
    pub(super) fn save_is_owed(&self, required: bool) -> bool {
        (self.saves.due || required)
            && self.head.step > 0
            && self.saves.covered() != Some(self.head.step)
    }

    /// While one save is under way, another that is due by the clock can as well be of a later step.
    pub(super) fn save_is_put_off(&self) -> bool {
        let timed = matches!(self.config.checkpoint_every, Interval::Time(_));
        self.saves.is_under_way() && timed && self.config.keep_best.is_none() && !self.must_save()
    }

    /// Whether the head has no checkpoint, though one was tried, and none is being made.
    pub(super) fn last_save_is_failing(&self) -> bool {
        self.saves.failed.as_ref().is_some_and(|failed| failed.step == self.head.step)
            && self.saves.covered() != Some(self.head.step)
    }

    /// Orders the save that is owed, and says whether the run may go on.
    pub(super) fn try_save(&mut self) -> bool {
        let step = self.head.step;
        if let Some(save) = &self.saves.under_way {
            // One at a time keeps the snapshots in memory to one.
            if self.save_is_put_off() {
                return true;
            }
            self.wait_for(format!("the checkpoint of step {} to be written", save.head.step));
            return false;
        }
        if let Some(failed) = self.saves.failed.as_ref().filter(|failed| failed.step == step)
            && self.must_save()
        {
            // A stop must say why it has no checkpoint before it is cut short.
            let patience = match self.must_wind_down() {
                true => self.config.checkpoint_timeout.min(self.config.drain_timeout * 3 / 4),
                false => self.config.checkpoint_timeout,
            };
            let cause = failed.cause.clone();
            if failed.count > self.config.max_restarts && self.now >= failed.first + patience {
                self.fail(format!("the last checkpoint, of step {step}, cannot be saved: {cause}"));
                return false;
            }
            if failed.count > self.config.max_restarts && self.now < failed.retry_at {
                self.wait_for(format!("the store, to try the checkpoint of step {step} again"));
                return false;
            }
        }

        let (id, mut writers) = (self.next_round(), self.members.prompt(Member::is_current));
        // A sole writer stays until it fails. It may do so every time, so the next one follows it.
        if let Some(SaveStatus { state, workers, .. }) = &self.saves.ended
            && let [last] = &workers[..]
            && let Some(at) = writers.iter().position(|&writer| writer == last.worker)
        {
            writers.rotate_left(at + usize::from(matches!(state, SaveState::Aborted)));
        }
        writers.truncate(self.alike(usize::MAX));
        let constants = self.saves.constants_of != Some(self.patches.in_force(step).start());
        self.actions.push(Action::Store(StoreRequest::Begin));
        let share = |(index, &worker)| {
            (Errand { worker, round: id }, Share { index, count: writers.len() as u32 })
        };
        let save = Save {
            id,
            head: self.head,
            started: self.now,
            // With windows, a check covers only the canonical model.
            checked: self.at_head.digest.filter(|_| !self.has_windows()),
            metrics: self.at_head.evaluation.clone().unwrap_or_default(),
            holders: writers.iter().copied().collect(),
            shares: writers.iter().map(|&worker| (worker, None)).collect(),
            awaited: (0..).zip(&writers).map(share).collect(),
            committing: false,
        };
        self.emit(Event::CheckpointStarted { step, id: save.name(), workers: writers });
        for (errand, &share) in &save.awaited {
            self.send(errand.worker, id, Order::Save { share, constants });
        }
        self.saves.under_way = Some(save);
        (self.saves.due, self.cadence.saved) = (false, self.now);
        true
    }

    pub(super) fn written(&mut self, from: Errand, result: Result<Receipt, CheckpointError>) {
        let Some(save) = &mut self.saves.under_way else { return };
        if result == Err(CheckpointError::Stuck)
            && save.awaited.contains_key(&from)
            && save.holders.len() > 1
        {
            return self.relieve_writer(from.worker, false);
        }
        let Some(share) = save.awaited.remove(&from) else { return };
        match result {
            Ok(receipt) => {
                save.shares[share.index as usize].1 = Some(receipt);
                self.stirred |= save.awaited.is_empty();
            }
            Err(error) => self.save_failed(format!("{}: {error}", from.worker)),
        }
    }

    /// Gives the shares that `worker` owes to the holders that owe least. With no other holder, a
    /// worker that is only `late` keeps them, and otherwise the save starts again at a later step.
    pub(super) fn relieve_writer(&mut self, worker: WorkerId, late: bool) {
        let Some(mut save) = self.saves.under_way.take() else { return };
        let relieved = !(late && save.holders.len() == 1) && save.holders.remove(&worker);
        if relieved {
            self.order(worker, Order::Release);
            let owed: Vec<_> = save.awaited.extract_if(.., |at, _| at.worker == worker).collect();
            for (_, share) in owed {
                let mut load: BTreeMap<_, _> = save.holders.iter().map(|&id| (id, 0)).collect();
                save.awaited.keys().for_each(|at| *load.entry(at.worker).or_default() += 1);
                let Some((to, _)) = load.into_iter().min_by_key(|&(_, load)| load) else {
                    self.saves.under_way = Some(save);
                    self.saves.due = true;
                    return self.abort_save("all who held its state are gone".into());
                };
                self.emit(Event::ShareMoved { step: save.head.step, from: worker, to });
                save.awaited.insert(self.order(to, Order::Write { share }), share);
                save.shares[share.index as usize].0 = to;
            }
        }
        self.saves.under_way = Some(save);
    }

    /// Commits the save once it is whole, or gives it up once it is overdue.
    pub(super) fn review_save(&mut self) {
        let Some(save) = &mut self.saves.under_way else { return };
        let limit = self.config.checkpoint_timeout;
        // The metric that decides whether a checkpoint is kept must be in its manifest.
        let being_measured = self.config.keep_best.is_some()
            && matches!(self.phase, Phase::Evaluating(_))
            && self.head.step == save.head.step;
        if being_measured {
            save.started = self.now;
        } else if self.now - save.started > limit {
            let mut late = Vec::from_iter(save.awaited.keys().map(|at| at.worker.to_string()));
            late.dedup();
            let late = if late.is_empty() { "the store".into() } else { late.join(", ") };
            self.save_failed(format!("{late} took over {limit:?} (--checkpoint-timeout)"));
        } else if save.awaited.is_empty() && !save.committing {
            self.commit_save();
        }
    }

    fn commit_save(&mut self) {
        let Some(save) = &mut self.saves.under_way else { return };
        let receipts: Vec<_> = save.shares.iter().filter_map(|share| share.1.clone()).collect();
        let digest = save.checked.unwrap_or(receipts[0].digest);
        if receipts.iter().any(|receipt| receipt.digest != digest) {
            // A check finds out who is wrong, and the state that it confirms is saved.
            (self.at_head.digest, self.replicas_in_doubt, self.saves.due) = (None, true, true);
            return self.save_failed("its writers' states differ".into());
        }
        let mut descriptor = Descriptor::new(save.head, digest);
        descriptor.revision = self.revision.clone().unwrap_or_default();
        descriptor.patches = self.patches.clone();
        descriptor.schedule_length = self.config.schedule_length.or(Some(self.config.length));
        descriptor.workers = save.shares.iter().map(|share| share.0).collect();
        descriptor.metrics = std::mem::take(&mut save.metrics);
        descriptor.pinned = self.patches.switches_after(save.head.step);
        save.committing = true;
        let (id, descriptor) = (save.id, Box::new(descriptor));
        self.actions.push(Action::Store(StoreRequest::Commit { id, descriptor, receipts }));
        self.release_holders();
    }

    pub(super) fn committed(&mut self, id: Round, result: Result<(), CheckpointError>) {
        let Some(save) = self.saves.under_way.as_ref().filter(|save| save.id == id) else { return };
        if let Err(error) = result {
            return self.save_failed(error.to_string());
        }
        let (step, started) = (save.head.step, save.started);
        self.saves.latest = self.saves.latest.max(Some(step));
        self.saves.constants_of = Some(self.patches.in_force(step).start());
        self.record_phase("save", started);
        self.emit(Event::CheckpointSaved { step });
        self.close_save(SaveState::Complete);
        self.answer_askers(step, &Ok(step));
    }

    fn save_failed(&mut self, cause: String) {
        let Some(step) = self.saves.under_way.as_ref().map(|save| save.head.step) else { return };
        let earlier = self.saves.failed.take().filter(|failed| failed.step == step);
        let (count, first) = earlier.map_or((1, self.now), |it| (it.count + 1, it.first));
        let retry_at = self.now + (self.now - first).clamp(PAUSES.0, PAUSES.1);
        self.saves.failed = Some(Failures { step, count, first, retry_at, cause: cause.clone() });
        // The store may have lost them.
        self.saves.constants_of = None;
        self.abort_save(cause);
    }

    /// Gives up the save under way, if there is one.
    pub(super) fn abort_save(&mut self, cause: String) {
        let Some(step) = self.saves.under_way.as_ref().map(|save| save.head.step) else { return };
        self.emit(Event::CheckpointFailed { step, cause: cause.clone() });
        self.release_holders();
        self.actions.push(Action::Store(StoreRequest::Abort));
        self.close_save(SaveState::Aborted);
        self.answer_askers(step, &Err(cause));
    }

    fn release_holders(&mut self) {
        let holders = self.saves.under_way.as_mut().map(|save| std::mem::take(&mut save.holders));
        for worker in holders.unwrap_or_default() {
            self.order(worker, Order::Release);
        }
    }

    fn close_save(&mut self, state: SaveState) {
        let path = self.config.store_location();
        self.saves.ended = self.saves.under_way.take().map(|save| save.status(path, state));
        self.stirred = true;
    }

    /// A user wants a checkpoint of the latest commit, or of a later one.
    pub(super) fn request_save(&mut self, asker: Asker) {
        let step = self.head.step;
        let answer = if step > 0 && self.saves.latest == Some(step) {
            Ok(step)
        } else if step == 0 || self.current_count() == 0 {
            Err("no worker holds a trained state now".into())
        } else if self.saves.askers.len() >= MOST_ASKERS {
            Err(format!("{MOST_ASKERS} requests are waiting for a checkpoint already"))
        } else {
            self.saves.due |= self.saves.covered() != Some(step);
            self.stirred = true;
            return self.saves.askers.push((step, asker));
        };
        self.reply(asker, answer);
    }

    /// Answers those whom a checkpoint of `step` would satisfy.
    pub(super) fn answer_askers(&mut self, step: u64, answer: &Result<u64, String>) {
        let askers: Vec<_> = self.saves.askers.extract_if(.., |asker| asker.0 <= step).collect();
        askers.into_iter().for_each(|(_, asker)| self.reply(asker, answer.clone()));
    }
}
