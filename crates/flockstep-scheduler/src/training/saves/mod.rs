//! Checkpoints, one at a time and behind training: when one is wanted, and who waits for it.
//!
//! Each current member holds the state of the step, and writes one share of it. The save is
//! committed only if the writers agree on a digest or a checksum of all of it, so it is also a
//! check of the replicas, and one for which the run does not stand still.

mod failures;
mod save;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) use failures::Obstacle;
use failures::{Blame, Failures};
use flockstep_core::config::Interval;
use flockstep_core::message::admin::{SaveState, SaveStatus};
use flockstep_core::message::checkpoint::{CheckpointError, Destination, Portion, Receipt};
use flockstep_core::{Config, Digest, Event, Port, Round, WorkerId};
use save::Save;

use super::history::History;
use super::replica::{Cluster, Member};
use crate::cluster::OrderId;
use crate::io::{Action, Start, StoreRequest};

/// The most users that may wait for a checkpoint at once.
const MOST_WAITERS: usize = 64;

/// A user who has asked for a checkpoint, and is told its step or why there is none.
type Waiter = Port<Result<u64, String>>;

#[derive(Debug, Default)]
pub(super) struct Saves {
    /// The store's folder or URL.
    location: String,
    rescue_dir: Option<String>,
    /// Whether the store makes a checkpoint of parts.
    takes_parts: bool,
    /// The workers that have held up a part since the last checkpoint.
    passed_over: BTreeSet<WorkerId>,
    /// The step of the newest checkpoint.
    latest: Option<u64>,
    /// A step whose checkpoint may lack its metrics, which `--keep-best` needs. It is saved again.
    unrated: Option<u64>,
    /// Whether an interval has passed, a user has asked, or a save was lost with its writers.
    due: bool,
    last_started: Duration,
    under_way: Option<Save>,
    /// The last save that has ended.
    ended: Option<SaveStatus>,
    failed: Option<Failures>,
    /// Whether the final model was written ahead of a last checkpoint that keeps failing.
    model_is_written: bool,
    /// Since when the store has been too far away to read the best checkpoint from.
    best_is_away: Option<Duration>,
    /// The workload whose constants the store has from this scheduler, by the step of its start.
    constants_of: Option<u64>,
    /// Each comes with the least step that will do.
    waiters: Vec<(u64, Waiter)>,
}

impl Saves {
    pub(super) fn new(config: &Config, start: &Start) -> Self {
        let can_rescue = start.uses_checkpoint_actor && config.store.is_some();
        Self {
            location: config.store_location(),
            rescue_dir: can_rescue.then(|| config.rescue_dir().display().to_string()),
            takes_parts: start.uses_checkpoint_actor,
            latest: start.checkpoint,
            ..Self::default()
        }
    }

    /// The step of the newest state that a resume would find.
    pub(super) fn resumable(&self) -> Option<u64> {
        let rescue = self.failed.as_ref().and_then(|failed| failed.rescue);
        rescue.filter(|&(_, worked)| worked).map(|(step, _)| step).max(self.latest)
    }

    pub(super) fn latest(&self) -> Option<u64> {
        self.latest
    }

    pub(super) fn retry_at(&self) -> Option<Duration> {
        self.failed.as_ref().map(|failed| failed.retry_at)
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    pub(super) fn is_saving(&self, step: u64) -> bool {
        self.under_way.as_ref().is_some_and(|save| save.step() == step)
    }

    pub(super) fn is_writing(&self, worker: WorkerId) -> bool {
        self.under_way.as_ref().is_some_and(|save| save.awaits(worker))
    }

    /// The save that is under way, or else the last one.
    pub(super) fn status(&self) -> Option<SaveStatus> {
        self.under_way
            .as_ref()
            .map(|save| save.status(&self.location))
            .or_else(|| self.ended.clone())
    }

    /// Whether `step` has neither the checkpoint that is being made nor the newest.
    fn lacks(&self, step: u64) -> bool {
        let latest = self.latest.filter(|_| self.unrated != Some(step));
        self.under_way.as_ref().map(Save::step).or(latest) != Some(step)
    }

    /// Whether `step` has no checkpoint, though one was tried, and none is being made.
    pub(super) fn is_failing(&self, step: u64) -> bool {
        let was_tried = |it: &Failures| it.step == step || it.rescue.is_some_and(|it| it.0 == step);
        self.failed.as_ref().is_some_and(was_tried) && self.lacks(step)
    }

    pub(super) fn model_should_go_first(&self, step: u64) -> bool {
        self.is_failing(step) && !self.model_is_written
    }

    pub(super) fn note_model_written(&mut self) {
        self.model_is_written = true;
    }

    /// The run has gone back, and `latest` is the newest checkpoint that is left.
    pub(super) fn go_back_to(&mut self, latest: Option<u64>) {
        (self.latest, self.unrated, self.failed) = (latest, None, None);
    }

    /// Whether the run must wait for the save under way, before it can start the next.
    pub(super) fn holds_up(&self, history: &History) -> bool {
        self.is_under_way() && self.is_wanted(history, false)
    }

    /// The best checkpoint could not be read for now. Says for how long that has been so.
    pub(super) fn note_best_away(&mut self, now: Duration) -> Duration {
        now - *self.best_is_away.get_or_insert(now)
    }

    pub(super) fn note_restored(&mut self, step: u64) {
        self.latest = Some(step);
    }

    pub(super) fn note_evaluation(&mut self, history: &History, metrics: BTreeMap<String, f64>) {
        if let Some(save) = self.under_way.as_mut().filter(|save| save.step() == history.step()) {
            save.set_metrics(metrics);
        } else if history.config().keep_best.is_some() && history.step() > 0 {
            (self.unrated, self.due) = (Some(history.step()), true);
        }
    }

    /// Nobody knows how old the newest checkpoint of an adopted head is. So with a timed interval
    /// one is due at once, or a scheduler that keeps dying would put it off for ever.
    pub(super) fn adopt(&mut self, history: &History, now: Duration) {
        let step = history.step();
        // Behind a damaged checkpoint there is an intact one, whose step is not known here.
        self.latest = self.latest.map(|saved| if saved > step { 0 } else { saved });
        let saved = self.latest.unwrap_or(0);
        self.due = match history.config().checkpoint_every {
            Interval::Steps(steps) => step / steps > saved / steps,
            Interval::Epoch | Interval::Time(_) => step > saved,
        };
        (self.last_started, self.model_is_written) = (now, false);
    }

    pub(super) fn after_commit(&mut self, history: &History, cluster: &Cluster) {
        let (config, elapsed) = (history.config(), cluster.now() - self.last_started);
        // Not every workload can leave a micro-batch, and a stop would not wait for one so long.
        let is_slow = |member: &Member| member.progress.pace > Some(config.drain_timeout);
        let is_timed = matches!(config.checkpoint_every, Interval::Time(_));
        self.due |= config.checkpoint_every.is_due(&history.head(), elapsed)
            || (is_timed && cluster.members.iter().any(is_slow))
            || (!self.is_under_way()
                && self.failed.as_ref().is_some_and(|it| it.call_for_a_save(cluster.now())));
        self.model_is_written = false;
    }

    /// Makes a save due, unless `step` has one or needs none.
    pub(super) fn want(&mut self, step: u64) {
        self.due |= step > 0 && self.lacks(step);
    }

    /// Whether a save of the head should start. One that is `required` is wanted though not due.
    pub(super) fn is_wanted(&self, history: &History, required: bool) -> bool {
        let (config, step) = (history.config(), history.step());
        // While one save is under way, one that is due by the clock can as well be of a later step.
        let is_timed = matches!(config.checkpoint_every, Interval::Time(_));
        let can_wait = self.is_under_way() && is_timed && config.keep_best.is_none();
        (required || (self.due && !can_wait)) && step > 0 && self.lacks(step)
    }

    pub(super) fn obstacle(
        &self,
        history: &History,
        required: bool,
        winding_down: bool,
        now: Duration,
    ) -> Option<Obstacle> {
        let (config, step) = (history.config(), history.step());
        // One at a time keeps the snapshots in memory to one.
        if let Some(save) = &self.under_way {
            let reason = format!("the checkpoint of step {} to be written", save.step());
            return Some(Obstacle::Passing(reason));
        }
        let failed = self.failed.as_ref().filter(|_| required)?;
        if self.destination(step, required) == Destination::RunDir {
            return None;
        }
        failed.obstacle(step, config, winding_down, now)
    }

    fn destination(&self, step: u64, required: bool) -> Destination {
        let failed = self.failed.as_ref().filter(|_| required && self.rescue_dir.is_some());
        failed.map_or(Destination::Store, |failed| failed.destination(step))
    }

    /// Who writes the next save. Unless the replicas are `equal`, that is one worker, until it fails.
    /// It may do so every time, so the next one then follows it.
    pub(super) fn writers(
        &self,
        cluster: &Cluster,
        equal: bool,
        has_units: bool,
    ) -> Vec<(WorkerId, Portion)> {
        let mut writers = cluster.members.able();
        if writers.iter().any(|writer| !self.passed_over.contains(writer)) {
            writers.retain(|writer| !self.passed_over.contains(writer));
        }
        if let Some(SaveStatus { state, workers, .. }) = &self.ended
            && let [last] = &workers[..]
            && let Some(at) = writers.iter().position(|&writer| writer == last.worker)
        {
            writers.rotate_left(at + usize::from(*state == SaveState::Aborted));
        }
        writers.truncate(if equal { usize::MAX } else { 1 });
        let in_parts = self.takes_parts && has_units && writers.len() > 1;
        let portion = if in_parts { Portion::Even } else { Portion::Whole };
        writers.into_iter().map(|writer| (writer, portion.clone())).collect()
    }

    /// Starts a save of the head. Its state must have the `checked` digest, if there is one.
    pub(super) fn start(
        &mut self,
        cluster: &mut Cluster,
        history: &History,
        writers: Vec<(WorkerId, Portion)>,
        checked: Option<Digest>,
        metrics: BTreeMap<String, f64>,
        required: bool,
    ) {
        let to = self.destination(history.step(), required);
        let constants =
            self.constants_of != Some(history.patches().in_force(history.step()).start());
        let mut save = Save::start(cluster, history.head(), writers, checked, constants, to);
        save.set_metrics(metrics);
        (self.under_way, self.due, self.last_started) = (Some(save), false, cluster.now());
    }

    /// Takes a writer's answer, and says whether the save has no more to wait for.
    pub(super) fn written(
        &mut self,
        cluster: &mut Cluster,
        from: OrderId,
        result: Result<Receipt, CheckpointError>,
    ) -> bool {
        let Some(save) = self.under_way.as_mut().filter(|save| save.awaits_order(from)) else {
            return false;
        };
        match result {
            Ok(receipt) => save.add_receipt(from, receipt),
            Err(CheckpointError::Stuck) if save.has_other_holders() => {
                self.relieve(cluster, from.worker);
                false
            }
            Err(error) => {
                if error == CheckpointError::Stuck {
                    self.passed_over.insert(from.worker);
                    self.due = true;
                }
                self.fail(cluster, Blame::of(&error), format!("{}: {error}", from.worker));
                true
            }
        }
    }

    /// Gives the shares that `worker` owes to the other holders of the state. With no other holder,
    /// the save starts again at a later step.
    pub(super) fn relieve(&mut self, cluster: &mut Cluster, worker: WorkerId) {
        if self.under_way.as_mut().is_some_and(|save| !save.relieve(cluster, worker)) {
            self.start_again(cluster, "all who held some of its state are gone".into());
        }
    }

    /// The same for a worker that is only late, and so keeps its shares if it is the last holder.
    pub(super) fn relieve_late(&mut self, cluster: &mut Cluster, worker: WorkerId) {
        if self.under_way.as_ref().is_some_and(Save::has_other_holders) {
            self.relieve(cluster, worker);
        }
    }

    /// Commits the save once it is whole, or gives it up once it is overdue. Says whether it has
    /// shown that the writers' states differ.
    pub(super) fn review(
        &mut self,
        cluster: &mut Cluster,
        history: &History,
        evaluating: bool,
    ) -> bool {
        let Some(save) = &mut self.under_way else { return false };
        let config = history.config();
        // The metric that decides whether a checkpoint is kept must be in its manifest.
        if evaluating && config.keep_best.is_some() && history.step() == save.step() {
            save.started = cluster.now();
        } else if let Some(cause) = save.overdue(config.checkpoint_timeout, cluster.now()) {
            self.fail(cluster, Blame::Store, cause);
        } else if let Some(writer) = save.stuck_with_a_part(cluster, config.heartbeat_timeout) {
            self.passed_over.insert(writer);
            self.start_again(cluster, format!("{writer} is stuck, and has yet to copy its share"));
        } else if save.is_written() && !save.commit(cluster, history) {
            // A check finds out who is wrong, and the state that it confirms is saved.
            self.due = true;
            self.fail(cluster, Blame::Writers, "its writers' states differ".into());
            return true;
        }
        false
    }

    /// Takes the store's answer to a commit, and says whether that was awaited.
    pub(super) fn committed(
        &mut self,
        cluster: &mut Cluster,
        history: &History,
        id: Round,
        result: Result<(), CheckpointError>,
    ) -> bool {
        let Some(save) = self.under_way.as_ref().filter(|save| save.id == id) else { return false };
        if let Err(error) = result {
            self.fail(cluster, Blame::of(&error), error.to_string());
            return true;
        }
        let step = save.step();
        if let (Destination::RunDir, Some(failed)) = (save.to, &mut self.failed) {
            failed.rescue = Some((step, true));
            let (cause, path) = (failed.cause.clone(), self.rescue_dir.clone().unwrap_or_default());
            cluster.emit(Event::StoreAway { cause, step, path });
            self.close(SaveState::Aborted);
            return true;
        }
        (self.latest, self.unrated, self.failed) = (self.latest.max(Some(step)), None, None);
        self.constants_of = Some(history.patches().in_force(step).start());
        self.passed_over.clear();
        cluster.record_time("save", save.started);
        cluster.emit(Event::CheckpointSaved { step });
        self.close(SaveState::Complete);
        self.answer_waiters(cluster, step, &Ok(step));
        true
    }

    fn fail(&mut self, cluster: &mut Cluster, blame: Blame, cause: String) {
        let Some(save) = &self.under_way else { return };
        match (save.to, &mut self.failed) {
            (Destination::RunDir, Some(failed)) => failed.rescue = Some((save.step(), false)),
            (_, failed) => {
                let (step, now) = (save.step(), cluster.now());
                *failed = Some(Failures::after(failed.take(), step, blame, cause.clone(), now));
            }
        }
        // The store may have lost the constants.
        self.constants_of = None;
        self.abort(cluster, cause);
    }

    /// Gives up the save under way, if there is one.
    pub(super) fn abort(&mut self, cluster: &mut Cluster, cause: String) {
        let failed = |step| Event::CheckpointFailed { step, cause: cause.clone() };
        if let Some(step) = self.give_up(cluster, failed) {
            self.answer_waiters(cluster, step, &Err(cause));
        }
    }

    /// The same for a cause that has passed. Those who wait get the save that follows.
    fn start_again(&mut self, cluster: &mut Cluster, cause: String) {
        self.due = true;
        self.give_up(cluster, |step| Event::CheckpointFailed { step, cause });
    }

    /// The same for a state that the run gives up, which is no fault.
    pub(super) fn go_back(&mut self, cluster: &mut Cluster) {
        if let Some(step) = self.give_up(cluster, |step| Event::CheckpointDropped { step }) {
            self.answer_waiters(cluster, step, &Err("the run goes back".into()));
        }
    }

    fn give_up(&mut self, cluster: &mut Cluster, event: impl FnOnce(u64) -> Event) -> Option<u64> {
        let save = self.under_way.as_mut()?;
        let step = save.step();
        cluster.emit(event(step));
        save.release_holders(cluster);
        cluster.act(Action::Store(save.to, StoreRequest::Abort));
        self.close(SaveState::Aborted);
        Some(step)
    }

    fn close(&mut self, state: SaveState) {
        self.ended = self.under_way.take().map(|save| save.status(&self.location));
        self.ended.iter_mut().for_each(|status| status.state = state);
    }

    /// A user wants a checkpoint of `step`, or of a later one. Says whether that user must wait.
    pub(super) fn request(&mut self, cluster: &mut Cluster, step: u64, waiter: Waiter) -> bool {
        let answer = if step > 0 && self.latest == Some(step) {
            Ok(step)
        } else if step == 0 || cluster.members.current_count() == 0 {
            Err("no worker holds a trained state now".into())
        } else if self.waiters.len() >= MOST_WAITERS {
            Err(format!("{MOST_WAITERS} requests are waiting for a checkpoint already"))
        } else {
            self.want(step);
            self.waiters.push((step, waiter));
            return true;
        };
        cluster.reply(waiter, answer);
        false
    }

    pub(super) fn disappoint_waiters(&mut self, cluster: &mut Cluster, cause: &str) {
        self.answer_waiters(cluster, u64::MAX, &Err(cause.into()));
    }

    /// Answers those whom a checkpoint of `step` would satisfy.
    fn answer_waiters(&mut self, cluster: &mut Cluster, step: u64, answer: &Result<u64, String>) {
        for (_, waiter) in self.waiters.extract_if(.., |waiter| waiter.0 <= step) {
            cluster.reply(waiter, answer.clone());
        }
    }
}
