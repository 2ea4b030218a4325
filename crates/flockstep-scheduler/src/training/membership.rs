//! Workers joining, falling behind and leaving, and what that means for each part of the run.

use std::time::Duration;

use flockstep_core::message::control::{Ending, Order, Registration};
use flockstep_core::workload::Probe;
use flockstep_core::{Event, SessionId, WorkerId};

use super::checks::{CheckResult, Finding};
use super::phase::Phase;
use super::rendezvous::Rendezvous;
use super::replica::{LinkProbe, Member, Replica, Standing};
use super::{Machine, checks, links, shares, transfers};
use crate::cluster::OrderId;
use crate::io::Action;

/// A worker that cannot be healed in this many tries never will be.
const MOST_HEALS: u32 = 5;
/// How long an attempt whose link has failed waits to hear whether a worker has died.
const RETRY_DELAY: Duration = Duration::from_millis(50);

impl Machine {
    /// Says whether the worker has become a member.
    pub(super) fn register(&mut self, session: SessionId, new: Registration) -> bool {
        let needs = shares::needs(self.run.config(), &new);
        if let Some(reason) = self.objection(&new, needs.as_ref().err()) {
            self.run.cluster.refuse(session, new.peer.id, reason);
        } else if new.round.term > self.run.cluster.term() {
            self.run.cluster.act(Action::Close(session, "this scheduler is out of date".into()));
            self.step_down(new.round.term);
        } else if let Phase::Ended(dismissal) = &self.phase {
            self.run.cluster.turn_away(session, dismissal.ending.clone());
        } else if !self.phase.has_ended() {
            self.admit(session, new, needs.unwrap_or(0));
            return true;
        }
        false
    }

    /// Why this worker cannot be a member, if it cannot.
    fn objection(&self, new: &Registration, lack_of_memory: Option<&String>) -> Option<String> {
        self.run.cluster.why_foreign(new).or_else(|| {
            let allowed = self.run.config().changes_at_launch();
            let mut differences = self.run.cluster.differences(new, &allowed);
            let ours = self.run.history.first_outline();
            if ours.is_some_and(|ours| ours.validation != new.outline.validation) {
                differences.push("its validation data is not that of the other workers".into());
            }
            differences.extend(self.run.objection_to_holder(new));
            differences.extend(self.run.objection_to_device(new));
            differences.extend(lack_of_memory.cloned());
            (!differences.is_empty()).then(|| differences.join("; "))
        })
    }

    fn admit(&mut self, session: SessionId, mut new: Registration, bytes: u64) {
        let worker = new.peer.id;
        let abandoned = new.head.take_if(|head| self.run.history.patches().abandon(head));
        self.remove(worker, "it opened a new connection".into());
        if let Phase::Rendezvous(rendezvous) = &mut self.phase {
            rendezvous.heard_from(&new);
        }
        let run = &mut self.run;
        if run.cluster.admit(session, &new, Replica::new(&new)) {
            run.cluster.emit(Event::RevisionRecorded { revision: new.revision });
        }
        // Shares are known only once it is known who holds them.
        if run.history.first_outline().is_none() && bytes > 0 && !run.config().is_sharded() {
            run.cluster.emit(Event::MemoryPlanned { bytes });
        }
        run.history.describe_model(new.outline);
        run.cluster.order(worker, Order::Patches(run.history.patches().clone()));
        run.cluster.members[worker].is_returning |= run.audits.expects_returners(run.cluster.now());
        abandoned.into_iter().for_each(|_| _ = run.cluster.order(worker, Order::Discard));
        run.cluster.announce(worker);
        if let Some(Probe { device, workload, micro_batch_time: Some(time), .. }) = new.probe {
            let seconds = time.as_secs_f64().max(1e-9);
            let samples_per_second = f64::from(run.config().micro_batch_size) / seconds;
            run.cluster.emit(Event::WorkerProbed { worker, device, workload, samples_per_second });
        }
        // Where replicas differ by design, a check covers only the runtime's own arithmetic.
        if run.equal_replicas {
            run.checks.note_kind_of(&mut run.cluster, worker);
        }
        run.cluster.order(worker, Order::Heartbeat { members: run.cluster.members.len() });
    }

    /// Ends this scheduler but not its workers, who will find the one of the greater `term`.
    fn step_down(&mut self, term: u64) {
        for worker in self.run.cluster.members.ids(|_| true) {
            self.remove(worker, "its scheduler is out of date".into());
        }
        let cluster = &mut self.run.cluster;
        if !self.phase.has_ended() {
            let own = cluster.term();
            let cause = format!("a scheduler of term {term} has replaced this one, of term {own}");
            cluster.emit(Event::RunFailed { cause });
        }
        if !matches!(std::mem::replace(&mut self.phase, Phase::Stopped), Phase::Stopped) {
            cluster.act(Action::Stop);
        }
    }

    /// Forgets a member. If it lives, it may register again.
    pub(super) fn remove(&mut self, worker: WorkerId, reason: String) {
        let Some(member) = self.run.cluster.members.get(worker) else { return };
        if !member.is_partitioned() && !self.phase.has_ended() {
            self.run.cluster.emit(Event::WorkerLeft { worker, reason: reason.clone() });
        }
        self.set_aside(worker, Standing::Stale { head: None });
        self.strategy.forget(worker);
        self.links.forget(worker);
        self.run.cluster.close(worker, reason);
    }

    /// Makes a member a non-follower, and has each part take back what it asked of that worker.
    pub(super) fn set_aside(&mut self, worker: WorkerId, standing: Standing) {
        let run = &mut self.run;
        let followed = run.cluster.members[worker].follows();
        transfers::stop_following(&mut run.cluster, worker, standing);
        transfers::abort_from(&mut run.cluster, worker);
        run.saves.relieve(&mut run.cluster, worker);
        run.audits.take_off_shift(worker);
        self.vetting.abort_by(&mut run.cluster, worker);
        self.strategy.set_aside(run, worker);
        match &mut self.phase {
            Phase::Training(attempt) if followed => attempt.retry(run.now()),
            Phase::Checking(check) => check.forget(worker),
            Phase::Auditing(audit) => audit.forget(worker),
            Phase::Evaluating(evaluation) => evaluation.take_back(worker),
            Phase::RestoringShares(restore) => restore.forget(worker),
            Phase::Restoring(order) if order.worker == worker => {
                self.phase = Phase::Rendezvous(Rendezvous::after_loss(None));
            }
            Phase::Finishing(order) if order.worker == worker => self.phase = Phase::Boundary,
            Phase::Rendezvous(_)
            | Phase::Restoring(_)
            | Phase::Boundary
            | Phase::Training(_)
            | Phase::Finishing(_)
            | Phase::Ended(_)
            | Phase::Stopped => {}
        }
    }

    /// Gives each replica the standing that a check has found for it.
    pub(super) fn act_on_check(&mut self, result: CheckResult) {
        result.unanswered.iter().for_each(|&worker| self.run.mark_late(worker));
        if result.is_ruined {
            return self.discard_all();
        }
        // With no vote, the voters have gone. The boundary starts a check among whoever is left.
        let Some(digest) = result.digest else { return };
        let step = self.run.history.step();
        self.run.checks.time_alignment(&self.run.cluster);
        for (worker, finding) in result.findings {
            let run = &mut self.run;
            match finding {
                Finding::Agrees => checks::confirm(&mut run.cluster, worker, step),
                Finding::Diverged { majority } => {
                    run.cluster.emit(Event::ReplicaDiverged { step, worker, majority });
                    run.audits.strike_vote(worker);
                    run.cluster.order(worker, Order::Discard);
                    self.heal_again(worker, "its digest differs from the run's");
                }
                Finding::OtherKind => {
                    run.cluster.members[worker].aligning = true;
                    self.heal_again(worker, "it does not have the leading state after loading it");
                }
                // Only checked replicas lead.
                Finding::Absent => {
                    run.cluster.members[worker].standing = Standing::Unchecked;
                    transfers::abort_from(&mut run.cluster, worker);
                    run.saves.relieve(&mut run.cluster, worker);
                    self.strategy.set_aside(run, worker);
                }
            }
        }
        self.run.checks.record(&mut self.run.cluster, step, digest, result.started);
    }

    /// The holders of a shared optimizer differ, and one may have given all others wrong weights.
    fn discard_all(&mut self) {
        self.discard_states();
        let (step, run) = (self.run.history.step(), &mut self.run);
        run.cluster.emit(Event::WentBack { step, reason: "its holders differ".into() });
        if run.checks.count_ruin(step) > MOST_HEALS {
            run.shutdown.drain_and_fail(format!(
                "the holders of the optimizer differ at step {step} again and again: does its \
                 step, or after_step, give the same bits on every worker?"
            ));
        }
    }

    /// A worker lacks the run's state, and gets another transfer unless it has had too many.
    fn heal_again(&mut self, worker: WorkerId, cause: &str) {
        self.set_aside(worker, Standing::Stale { head: None });
        let member = &mut self.run.cluster.members[worker];
        member.failed_heals += 1;
        if member.failed_heals > MOST_HEALS {
            let cause = format!("it could not be healed in {MOST_HEALS} tries: {cause}");
            self.run.cluster.order(worker, Order::Dismiss(Ending::Failed(cause.clone())));
            self.worker_failed(worker, cause, None);
        }
    }

    pub(super) fn transfer_failed(&mut self, from: OrderId, cause: &str) -> bool {
        let joiner = transfers::fetcher(&self.run.cluster, from.round);
        match joiner {
            Some(joiner) => self.heal_again(joiner, cause),
            None => links::probe_failed(&mut self.run.cluster, self.run.history.config(), from),
        }
        joiner.is_some()
    }

    /// An order has failed because the link between the two `ends` has.
    pub(super) fn unreachable(&mut self, from: OrderId, ends: [WorkerId; 2], cause: &str) -> bool {
        let joiner = transfers::fetcher(&self.run.cluster, from.round);
        if let Some(joiner) = joiner {
            self.set_aside(joiner, Standing::Stale { head: None });
        } else if let Some(attempt) = self.phase.attempt(from).filter(|it| it.retry_at().is_none())
        {
            attempt.retry(self.run.now() + RETRY_DELAY);
        } else {
            links::probe_failed(&mut self.run.cluster, self.run.history.config(), from);
            return false;
        }
        let run = &mut self.run;
        let Some((worker, other)) = self.links.failed(&run.cluster, run.config(), ends) else {
            return joiner.is_some();
        };
        let reason = format!("its link with {other} failed twice: {cause}");
        run.cluster.emit(Event::WorkerLeft { worker, reason });
        let head = run.cluster.members[worker].history(run.history.head());
        let probe = LinkProbe::DueAt(run.now());
        self.set_aside(worker, Standing::Partitioned { head, probe });
        true
    }

    /// The run pauses for a follower that is too many commits behind. But one whose compute thread
    /// is stuck stops following, and is healed when it is free. Says whether there was one.
    pub(super) fn set_aside_stuck_laggards(&mut self) -> bool {
        let (mut any, head, now) = (false, self.run.history.head(), self.run.now());
        let patience = self.run.config().heartbeat_timeout;
        for worker in transfers::laggards(&self.run.cluster, &self.run.history) {
            let is_spare = self.run.is_covered_by(|it| it.has_state() && it.id() != worker);
            let members = &mut self.run.cluster.members;
            let others_can_lead =
                is_spare && members.iter().any(|it| it.is_prompt() && it.id() != worker);
            let member = &mut members[worker];
            let stuck = member.is_stuck(patience, now);
            member.awaited = member.follows();
            if member.awaited && others_can_lead && (member.late || stuck) {
                member.times_stuck += u32::from(stuck);
                let head = member.history(head);
                self.set_aside(worker, Standing::Stale { head });
                self.run.mark_late(worker);
                any = true;
            }
        }
        any
    }

    pub(super) fn worker_failed(
        &mut self,
        worker: WorkerId,
        cause: String,
        micro_batch: Option<u64>,
    ) {
        let member = &self.run.cluster.members[worker];
        let was_asked_to_leave = member.leaving && member.unable.is_none();
        self.remove(worker, cause.clone());
        let (members, shutdown) = (&self.run.cluster.members, &mut self.run.shutdown);
        if was_asked_to_leave || shutdown.is_failing() {
            return;
        }
        let alike = shutdown.count_failure(micro_batch, members.current_count() > 0);
        let others_may_succeed = alike == 1 && members.len() > 0;
        if alike > self.run.history.config().max_restarts as usize && !others_may_succeed {
            shutdown.drain_and_fail(format!(
                "{worker}: {cause}\nFailures with no new step between: {alike} (--max-restarts)"
            ));
        }
    }

    /// A refusal is not tried again. It may be of one host's files, so others go on if they can.
    pub(super) fn workload_refused(&mut self, worker: WorkerId, cause: String) {
        self.remove(worker, cause.clone());
        if self.run.cluster.members.current_count() < self.run.config().min_workers.max(1) {
            self.run.shutdown.refuse(&cause);
        }
    }

    /// A worker that cannot go on, as when its device is too small, ends. But if the state would go
    /// with it, it first leaves as one that was asked to, which saves the state.
    pub(super) fn unable(&mut self, worker: WorkerId, ending: Ending, micro_batch: Option<u64>) {
        let member = &mut self.run.cluster.members[worker];
        (member.leaving, member.unable) = (true, Some((ending, micro_batch)));
        if !self.run.must_wind_down() {
            self.release(worker);
        }
    }

    /// Lets go the workers that asked to leave, once the run can do without them.
    pub(super) fn release_leavers(&mut self) {
        let (run, phase) = (&self.run, &self.phase);
        if run.shutdown.is_draining() || phase.has_ended() {
            return;
        }
        let between_steps = matches!(phase, Phase::Boundary) && !run.must_wind_down();
        let is_free = |member: &Member| match member.standing {
            Standing::Stale { .. } => !matches!(phase, Phase::Rendezvous(_)),
            Standing::Partitioned { .. } | Standing::Fetching { .. } => true,
            Standing::Unchecked | Standing::Current => {
                between_steps && !run.saves.is_writing(member.id())
            }
        };
        for worker in run.cluster.members.ids(|member| member.leaving && is_free(member)) {
            self.release(worker);
        }
    }

    /// Lets go all the workers that asked to leave, at once.
    pub(super) fn release_all_leavers(&mut self) {
        for worker in self.run.cluster.members.ids(|member| member.leaving) {
            self.release(worker);
        }
    }

    fn release(&mut self, worker: WorkerId) {
        let unable = self.run.cluster.members[worker].unable.clone();
        let (ending, micro_batch) = unable.unwrap_or((Ending::Drained, None));
        self.run.cluster.order(worker, Order::Dismiss(ending.clone()));
        match ending {
            Ending::Failed(cause) => self.worker_failed(worker, cause, micro_batch),
            Ending::Refused(cause) => self.workload_refused(worker, cause),
            Ending::Drained | Ending::Finished => {
                self.remove(worker, "it was asked to stop".into())
            }
        }
    }
}
