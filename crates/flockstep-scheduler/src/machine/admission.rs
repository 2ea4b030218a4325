//! Workers coming and going.

use flockstep_core::message::control::{Ending, Order, Registration};
use flockstep_core::workload::Probe;
use flockstep_core::{Event, SessionId, WorkerId};

use super::member::{Member, Standing};
use super::{Action, Machine, Model, Phase};
use crate::entry;

impl Machine {
    pub(super) fn register(&mut self, session: SessionId, registration: Registration) {
        let worker = registration.peer.id;
        if let Some(reason) = self.objection(&registration) {
            self.emit(Event::WorkerRefused { worker, reason: reason.clone() });
            return self.turn_away(session, Ending::Refused(reason));
        }
        if registration.round.term > self.round.term {
            self.actions.push(Action::Close(session, "this scheduler is out of date".into()));
            return self.step_down(registration.round.term);
        }
        match &self.phase {
            Phase::Ended(farewell) => return self.turn_away(session, farewell.ending.clone()),
            Phase::Stopped => return,
            _ => self.remove(worker, "it opened a new connection".into()),
        }

        self.members.insert(session, &registration, self.now);
        if let Phase::Gathering(gathering) = &mut self.phase {
            gathering.heard_from(&registration);
        }
        let Registration { outline, revision, probe, .. } = registration;
        if self.revision.as_ref() != Some(&revision) {
            self.revision = Some(revision.clone());
            self.emit(Event::RevisionRecorded { revision });
        }
        self.model.get_or_insert_with(|| Model::new(&self.config, outline));
        self.order(worker, Order::Patches(self.patches.clone()));
        self.announce(worker);
        if let Some(Probe { device, workload, micro_batch_time: Some(time), .. }) = probe {
            let seconds = time.as_secs_f64().max(1e-9);
            let samples_per_second = f64::from(self.config.micro_batch_size) / seconds;
            self.emit(Event::WorkerProbed { worker, device, workload, samples_per_second });
        }
        self.note_kind_of(worker);
        self.beat(vec![worker]);
    }

    pub(super) fn announce(&mut self, worker: WorkerId) {
        let Member { pid, rank, .. } = self.members[worker];
        self.emit(Event::WorkerJoined { worker, pid, rank });
        self.stirred = true;
    }

    /// Why this worker cannot be a member, if it cannot.
    fn objection(&self, new: &Registration) -> Option<String> {
        let namesake = self.members.get(new.peer.id).map(|old| (old.peer, old.pid));
        if let Some(reason) = entry::stranger(new, self.run, namesake) {
            return Some(reason);
        }
        // A change is allowed when a run starts. From then on, all workers must be alike.
        let allowed =
            if self.model.is_none() { self.config.changes_at_launch() } else { Vec::new() };
        let mut differences = entry::differences(new, self.revision.as_ref(), &allowed);
        if self
            .model
            .as_ref()
            .is_some_and(|model| model.outline.validation != new.outline.validation)
        {
            differences.push("its validation data is not that of the other workers".into());
        }
        (!differences.is_empty()).then(|| differences.join("; "))
    }

    fn turn_away(&mut self, session: SessionId, ending: Ending) {
        let round = self.next_round();
        self.actions.push(Action::order(session, round, Order::Dismiss(ending)));
        self.actions.push(Action::Close(session, "the worker was turned away".into()));
    }

    /// Forgets a member. If it lives, it may register again.
    pub(super) fn remove(&mut self, worker: WorkerId, reason: String) {
        let Some(member) = self.members.get(worker) else { return };
        let (session, already_out) =
            (member.session, matches!(member.standing, Standing::Cut { .. }));
        if !already_out && !matches!(self.phase, Phase::Ended(_) | Phase::Stopped) {
            self.emit(Event::WorkerLeft { worker, reason: reason.clone() });
        }
        self.set_aside(worker, Standing::Stale { head: None });
        self.members.remove(worker);
        self.forget_leases_of(worker);
        self.suspect_links.retain(|ends, _| !ends.contains(&worker));
        self.actions.push(Action::Close(session, reason));
    }

    /// Tells a member to stop, and forgets it.
    pub(super) fn dismiss(&mut self, worker: WorkerId, ending: Ending, reason: String) {
        self.order(worker, Order::Dismiss(ending));
        self.remove(worker, reason);
    }

    /// Makes a member a non-follower, and takes back all that was asked of it.
    pub(super) fn set_aside(&mut self, worker: WorkerId, standing: Standing) {
        let followed = self.members[worker].follows();
        self.revoke_donations(worker);
        self.members[worker].standing = standing;
        self.abort_fetches_from(worker);
        self.relieve_writer(worker, false);
        self.abort_vetting_by(worker);
        self.revoke_leases(worker);
        self.stirred = true;
        match &mut self.phase {
            Phase::Stepping(attempt) if followed => attempt.replan_at = Some(self.now),
            Phase::Checking(check) => check.forget(worker),
            Phase::Evaluating(evaluation) => evaluation.take_back(worker),
            Phase::Restoring(errand) if errand.worker == worker => self.gather(),
            Phase::Finishing(errand) if errand.worker == worker => self.enter(Phase::Boundary),
            _ => {}
        }
    }

    pub(super) fn evict_silent(&mut self) {
        let timeout = self.config.heartbeat_timeout;
        for worker in self.members.ids(|member| self.now - member.heard > timeout) {
            self.remove(worker, entry::silence(timeout));
        }
    }

    /// Any number of workers may fail for reasons of their own, as all on one host do. The fault is
    /// the workload's when a micro-batch fails wherever it goes, or when no replica is spared.
    pub(super) fn worker_failed(
        &mut self,
        worker: WorkerId,
        cause: String,
        micro_batch: Option<u64>,
    ) {
        let was_leaving = self.members[worker].leaving && self.members[worker].unable.is_none();
        self.remove(worker, cause.clone());
        if was_leaving || self.doom.is_some() {
            return;
        }
        self.failures.push(micro_batch);
        let spared = self.current_count() > 0;
        let alike = self
            .failures
            .iter()
            .filter(|&&other| !spared || (other.is_some() && other == micro_batch))
            .count();
        let others_may_succeed = alike == 1 && self.members.len() > 0;
        if alike > self.config.max_restarts as usize && !others_may_succeed {
            // A drain first, so that the steps since the last checkpoint are saved if they can be.
            self.doom = Some(format!(
                "{worker}: {cause}\nFailures with no new step between: {alike} (--max-restarts)"
            ));
            self.draining = true;
        }
    }

    /// A refusal is not tried again. It may be of one host's files, so others go on if they can.
    pub(super) fn workload_refused(&mut self, worker: WorkerId, cause: String) {
        self.remove(worker, cause.clone());
        if self.current_count() < self.config.min_workers.max(1) {
            self.refuse(&cause);
        }
    }

    /// A worker that cannot go on, as when its device is too small, ends. But if the state would go
    /// with it, it first leaves as one that was asked to, which saves the state.
    pub(super) fn unable(&mut self, worker: WorkerId, ending: Ending, micro_batch: Option<u64>) {
        let member = &mut self.members[worker];
        (member.leaving, member.unable) = (true, Some((ending, micro_batch)));
        self.stirred = true;
        if !self.must_wind_down() {
            self.release(worker);
        }
    }

    /// Lets go the workers that asked to leave, once the run can do without them.
    pub(super) fn release_leavers(&mut self) {
        if self.draining || matches!(self.phase, Phase::Ended(_) | Phase::Stopped) {
            return;
        }
        let state_is_safe =
            self.members.iter().any(|member| member.is_current() && !member.leaving);
        let between_steps = matches!(self.phase, Phase::Boundary) && state_is_safe;
        let free = |member: &Member| match member.standing {
            Standing::Stale { .. } => !matches!(self.phase, Phase::Gathering(_)),
            Standing::Cut { .. } | Standing::Fetching { .. } => true,
            Standing::Unchecked | Standing::Current => {
                between_steps && !self.saves.is_writing(member.id())
            }
        };
        for worker in self.members.ids(|member| member.leaving && free(member)) {
            self.release(worker);
        }
    }

    pub(super) fn release(&mut self, worker: WorkerId) {
        let Some((ending, micro_batch)) = self.members[worker].unable.clone() else {
            return self.dismiss(worker, Ending::Drained, "it was asked to stop".into());
        };
        self.order(worker, Order::Dismiss(ending.clone()));
        match ending {
            Ending::Failed(cause) => self.worker_failed(worker, cause, micro_batch),
            Ending::Refused(cause) => self.workload_refused(worker, cause),
            _ => self.remove(worker, "it cannot go on".into()),
        }
    }

    /// Whether the run, or every worker that holds its state, has been asked to stop.
    pub(super) fn must_wind_down(&self) -> bool {
        self.draining
            || self.members.iter().filter(|member| member.is_current()).all(|member| member.leaving)
    }
}
