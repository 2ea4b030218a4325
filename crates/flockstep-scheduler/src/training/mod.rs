//! The decisions of a scheduler that trains, with no I/O and no clock: `input, now -> actions`.
//!
//! This file hands each input to the part that awaits it. The run is always in one [`Phase`], and
//! each part keeps its own state:
//!
//! | Part | Keeps |
//! |---|---|
//! | `history` | The latest commit, and the settings and the model that hold there |
//! | `replica`, `transfers`, `links` | How far each worker is from holding the run's state |
//! | `attempt`, `strategy` | The step or the merge in flight, as the `--mode` makes it |
//! | `shares` | Who holds which part of the optimizer, if that is shared out |
//! | `checks`, `audits`, `saves` | When each of these is due, and how far it is |
//! | `evaluation`, `verdicts` | The evaluation under way, and what follows from the head's |
//! | `patches` | The patch that a worker is trying out |
//! | `shutdown` | Whether the run must stop, and why |
//!
//! `boundary`, `membership`, `recovery`, `rewind` and `status` hold what takes several parts at once.
//!
//! # Invariants
//!
//! - **Fenced.** Every order has a new round, and an answer counts only if it names the round that
//!   is awaited from that worker. So stale and repeated answers do nothing.
//! - **All hold the gradient.** A step is committed only when every follower holds its reduced
//!   gradient, and each of them is sent the commit. So every follower has the run's history.
//! - **Only checked replicas lead.** Leases, donations and saves go to current members, and a
//!   member is current only if it agreed in the latest check.
//! - **Linear work.** A routine report costs O(log n), and a step O(n log n) in all.

mod attempt;
mod audits;
mod boundary;
mod checks;
mod evaluation;
mod history;
mod links;
mod membership;
mod patches;
mod phase;
mod recovery;
mod rendezvous;
mod replica;
mod rewind;
mod run;
mod saves;
mod shares;
mod shutdown;
mod stall;
mod status;
mod strategy;
mod transfers;
mod verdicts;
mod vote;

use std::time::Duration;

use flockstep_core::job::JobError;
use flockstep_core::message::admin::Request;
use flockstep_core::message::control::{Answer, Report};
use flockstep_core::{Config, Event, SessionId};
use phase::Phase;
use run::Run;

use crate::cluster::OrderId;
use crate::io::{Action, Input, Start};

/// Far more transitions than one input can cause.
const MOST_TRANSITIONS: u32 = 10_000;

/// The state machine of a scheduler that trains.
#[derive(Debug)]
pub struct Machine {
    run: Run,
    phase: Phase,
    strategy: Box<dyn strategy::Strategy>,
    links: links::Links,
    vetting: patches::Vetting,
    stall: stall::Stall,
}

impl Machine {
    /// A scheduler with no members.
    pub fn new(config: &Config, start: Start, now: Duration) -> Self {
        let strategy = strategy::for_mode(config.mode);
        Self {
            phase: Phase::Rendezvous(rendezvous::Rendezvous::at_start(&start)),
            run: Run::new(config, start, strategy.has_equal_replicas(), now),
            strategy,
            links: links::Links::default(),
            vetting: patches::Vetting::default(),
            stall: stall::Stall::default(),
        }
    }

    /// Takes one input at the clock reading `now`, and returns what to do.
    pub fn handle(&mut self, input: Input, now: Duration) -> Vec<Action> {
        self.run.cluster.set_clock(now);
        if self.take(input) {
            self.advance();
        }
        self.run.cluster.take_actions()
    }

    /// The clock reading by which the machine wants an [`Input::Tick`].
    pub fn deadline(&self) -> Duration {
        let now = self.run.now();
        self.run.cluster.wake_by(match &self.phase {
            Phase::Rendezvous(rendezvous) => rendezvous.deadline(),
            Phase::Boundary => {
                let retry = self.run.saves.retry_at().filter(|&at| at > now);
                retry.into_iter().chain(self.strategy.boundary_deadline(now)).min()
            }
            Phase::Checking(check) => check.deadline(&self.run.cluster),
            Phase::Auditing(audit) => audit.deadline(),
            Phase::Evaluating(evaluation) => evaluation.deadline(),
            Phase::Training(attempt) => {
                let shift = self.run.audits.shift_deadline().filter(|_| attempt.is_whole());
                attempt.retry_at().or(shift).or(self.strategy.attempt_deadline(&self.run))
            }
            Phase::Ended(dismissal) => Some(dismissal.deadline),
            Phase::Restoring(_)
            | Phase::RestoringShares(_)
            | Phase::Finishing(_)
            | Phase::Stopped => None,
        })
    }

    /// Records an input, and says whether the run may be able to move on. Most reports cannot
    /// bring that about, and so do not pay for a look at every member. The functions that this one
    /// calls answer the same question.
    fn take(&mut self, input: Input) -> bool {
        match input {
            Input::Report(session, report) => return self.report(session, report),
            Input::Request(request) => return self.serve(request),
            Input::Committed(id, result) => {
                return self.run.saves.committed(
                    &mut self.run.cluster,
                    &self.run.history,
                    id,
                    result,
                );
            }
            Input::SetAside(id, result) => self.checkpoints_set_aside(id, result),
            Input::Closed(session) => {
                let Some(worker) = self.run.cluster.members.of_session(session) else {
                    return false;
                };
                self.remove(worker, "its connection closed".into());
            }
            Input::Drain => self.run.shutdown.drain(),
            Input::Tick => self.tick(),
        }
        true
    }

    fn report(&mut self, session: SessionId, report: Report) -> bool {
        let Some(worker) = self.run.cluster.hear(session) else {
            let Report::Register(registration) = report else { return false };
            return self.register(session, *registration);
        };
        match report {
            Report::Register(_) => return false,
            Report::Answer { round, answer } => {
                return self.answer(OrderId { worker, round }, answer);
            }
            Report::Heartbeat(progress) => {
                let (now, member) = (self.run.now(), &mut self.run.cluster.members[worker]);
                member.note_progress(progress, now);
                return matches!(self.phase, Phase::Boundary) || !member.follows();
            }
            Report::MemoryPeaked(bytes) => {
                self.run.cluster.emit(Event::MemoryPeaked { worker, bytes });
                return false;
            }
            Report::Remarks { step, remarks } => return self.run.take_remarks(step, remarks),
            Report::Leaving => self.run.cluster.members[worker].leaving = true,
            Report::Failed { cause } => self.worker_failed(worker, cause, None),
            Report::ComputeFailed { micro_batch, cause } => {
                self.worker_failed(worker, cause, Some(micro_batch));
            }
            Report::Unable { micro_batch, ending } => self.unable(worker, ending, micro_batch),
            Report::Refused { cause } => self.workload_refused(worker, cause),
        }
        true
    }

    /// Each part checks that it awaits `from`.
    fn answer(&mut self, from: OrderId, answer: Answer) -> bool {
        let Self { run, phase, strategy, .. } = self;
        // These end work that may be long, and that neither a step nor a queue shows.
        if matches!(
            answer,
            Answer::Checked(_)
                | Answer::CheckedShare(..)
                | Answer::Audited(_)
                | Answer::Evaluated(_)
                | Answer::Vetted(_)
        ) {
            run.cluster.members[from.worker].busy_since = None;
        }
        match answer {
            Answer::Computed { node, tally, pace } => phase.attempt(from).is_some_and(|attempt| {
                strategy.computed(run, attempt, from.worker, node, tally, pace)
            }),
            Answer::Published(notes) => {
                phase.attempt(from).inspect(|_| strategy.published(run, from.worker, notes));
                false
            }
            Answer::Reduced => {
                let attempt = phase.attempt(from);
                let whole = attempt.and_then(|it| it.reduced_by(from.worker).then_some(it));
                let Some(attempt) = whole else { return false };
                if run.end_shift(attempt.started()) {
                    *phase = strategy.commit(run, attempt);
                }
                true
            }
            Answer::Retracted => phase.attempt(from).map(|it| it.retry(run.now())).is_some(),
            Answer::Group(news) => strategy.group_news(run, from, news),
            Answer::Trained(report) => strategy.trained(run, from, report),
            Answer::Mixed => strategy.mixed(from),
            Answer::Checked(digest) => {
                let Phase::Checking(check) = phase else { return false };
                check.answered(&mut run.cluster, &run.history, from, digest, None)
            }
            Answer::CheckedShare(digest, hashes) => {
                let Phase::Checking(check) = phase else { return false };
                check.answered(&mut run.cluster, &run.history, from, digest, Some(hashes))
            }
            Answer::Audited(opinion) => match phase {
                Phase::Auditing(audit) => audit.answered(&run.cluster, &run.history, from, opinion),
                _ => run.shift_answered(from, opinion),
            },
            Answer::Evaluated(measure) => {
                let Phase::Evaluating(evaluation) = phase else { return false };
                evaluation.answered(&mut run.cluster, from, measure)
            }
            Answer::Written(result) => run.saves.written(&mut run.cluster, from, result),
            Answer::Vetted(verdict) => {
                self.vetting.answered(run, &**strategy, from, verdict);
                false
            }
            Answer::Restored { head, skipped } => self.restored(from, Ok((*head, skipped))),
            Answer::RestoreFailed { cause } => self.restored(from, Err(cause)),
            Answer::Fetched => transfers::fetched(&mut run.cluster, from),
            Answer::TransferFailed { cause } => self.transfer_failed(from, &cause),
            Answer::Unreachable { from: near, peer, cause } => {
                self.unreachable(from, [near, peer], &cause)
            }
            Answer::Reached => links::reached(&mut run.cluster, from),
            Answer::Finished(result) => self.finished(from, result),
            // Only a scheduler that serves jobs asks for this.
            Answer::Processed(_) => false,
        }
    }

    fn serve(&mut self, request: Request) -> bool {
        match request {
            Request::Save(reply) => {
                return self.run.saves.request(
                    &mut self.run.cluster,
                    self.run.history.step(),
                    reply,
                );
            }
            Request::Status(reply) => {
                let status = self.status();
                self.run.cluster.reply(reply, status);
            }
            Request::Patch { settings, after, reply } => {
                self.vetting.request(&mut self.run, &*self.strategy, settings, after, reply);
            }
            Request::Rewind(rewind, reply) => return self.rewind(rewind, reply),
            Request::Job(request) => request.refuse(JobError::Training),
        }
        false
    }

    fn tick(&mut self) {
        if self.run.cluster.heartbeat_is_due() {
            self.watch_for_stall();
            for (worker, reason) in self.run.cluster.silent() {
                self.remove(worker, reason);
            }
            self.links.forget_old_failures(self.run.now());
            self.run.cluster.send_heartbeats(|_| true);
        }
    }

    /// Goes from phase to phase, until one has to wait for an input.
    fn advance(&mut self) {
        let mut transitions = 0;
        while let Some(next) = self.next_phase() {
            self.phase = next;
            transitions += 1;
            // A scheduler that panics is replaced. One that spins would hang the run.
            assert!(
                transitions < MOST_TRANSITIONS,
                "the scheduler goes in circles: {:?}",
                self.phase
            );
        }
        self.strategy.send_leases(&mut self.run);
        self.run.send_commits();
    }

    /// Tends what goes on beside the phases, and returns the next phase if this one is over.
    fn next_phase(&mut self) -> Option<Phase> {
        self.run.review_save(matches!(self.phase, Phase::Evaluating(_)));
        self.release_leavers();
        links::send_probes(&mut self.run.cluster);

        let run = &mut self.run;
        match &mut self.phase {
            Phase::Rendezvous(_) => self.review_rendezvous(),
            Phase::Restoring(_) | Phase::RestoringShares(_) if run.shutdown.is_draining() => {
                Some(Phase::Ended(run.stop()))
            }
            Phase::RestoringShares(_) => self.review_shares_restored(),
            Phase::Boundary => self.at_boundary(),
            Phase::Checking(check) => {
                let result = check.result(&run.cluster, run.checks.is_mixed())?;
                self.phase = Phase::Boundary;
                self.act_on_check(result);
                Some(Phase::Boundary)
            }
            Phase::Auditing(audit) => {
                audit.review(run).then_some(())?;
                match std::mem::replace(&mut self.phase, Phase::Boundary) {
                    Phase::Auditing(audit) => Some(self.conclude_audit(audit)),
                    other => Some(other),
                }
            }
            Phase::Evaluating(evaluation) => {
                run.review_evaluation(evaluation).then_some(Phase::Boundary)
            }
            Phase::Training(attempt) if attempt.is_whole() && run.end_shift(attempt.started()) => {
                Some(self.strategy.commit(run, attempt))
            }
            Phase::Training(attempt) => self.strategy.review(run, attempt),
            Phase::Ended(dismissal) => dismissal.is_over(&run.cluster).then(|| {
                run.cluster.act(Action::Stop);
                Phase::Stopped
            }),
            Phase::Restoring(_) | Phase::Finishing(_) | Phase::Stopped => None,
        }
    }
}
