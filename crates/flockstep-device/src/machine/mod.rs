//! The device's decisions, with no I/O and no clock: `input, now -> actions`.
//!
//! # Invariants
//!
//! - **Fenced.** A command is obeyed only on the open session, and only if its round is greater
//!   than every round obeyed before, in any session.
//! - **In order.** Jobs run in the order of their commands, and a micro-batch only when no other
//!   job waits. So `head` is the state that the next job queued will see, however far behind the
//!   compute thread is, and it is what the device tells a new scheduler.
//! - **Only a commit changes the model**, other than loading a whole state.
//! - **Subtrees belong to one state.** They are kept over attempts and sessions, and dropped when
//!   `head` is set.

mod heal;
mod io;
mod merge;
mod pace;
mod session;
mod step;
mod store;
mod windows;
mod work;

use std::collections::VecDeque;
use std::time::Duration;

use flockstep_core::message::comm::{CommError, CommMsg, Tag};
use flockstep_core::message::control::{Answer, Command, DeviceMsg, Ending, Order, Report};
use flockstep_core::patch::Patches;
use flockstep_core::time::AwakeTime;
use flockstep_core::{Config, Head, Round, SessionId};
pub use io::{Action, Identity, Input, StoreReply, StoreRequest};

use crate::executor::{Description, Job};

/// A device's state machine.
#[derive(Debug)]
pub struct Machine {
    config: Config,
    identity: Identity,
    clock: AwakeTime,
    now: Duration,
    actions: Vec<Action>,
    ended: bool,

    /// What the workload is, once it is built.
    built: Option<Description>,
    link: session::Link,
    /// The greatest round obeyed.
    round: Round,
    /// The history after every job queued. `None` while there is no whole state.
    head: Option<Head>,
    patches: Patches,

    work: work::Work,
    step: step::Step,
    windows: windows::Windows,
    merge: Option<merge::Merge>,
    heal: heal::Heal,
    /// The requests that the store has yet to answer, in order.
    storing: VecDeque<store::Asked>,
    saving: Option<store::Saving>,
    /// The round of a restore that is still wanted.
    restoring: Option<Round>,
}

impl Machine {
    /// A device that builds its workload at its first input.
    pub fn new(config: &Config, identity: Identity, now: Duration) -> Self {
        Self {
            config: config.clone(),
            identity,
            clock: AwakeTime::new(now, config.heartbeat_interval()),
            now: Duration::ZERO,
            actions: Vec::new(),
            ended: false,
            built: None,
            link: session::Link::new(SessionId(identity.first_session)),
            round: Round::default(),
            head: Some(Head::START),
            patches: Patches::default(),
            work: work::Work::starting_with(Job::Build),
            step: step::Step::default(),
            windows: windows::Windows::default(),
            merge: None,
            heal: heal::Heal::default(),
            storing: VecDeque::new(),
            saving: None,
            restoring: None,
        }
    }

    /// Takes one input at the clock reading `now`, and returns what to do.
    pub fn handle(&mut self, input: Input, now: Duration) -> Vec<Action> {
        if self.ended {
            return Vec::new();
        }
        self.now = self.clock.advance(now);
        if let Err(ending) = self.react(input) {
            self.end(ending);
        }
        std::mem::take(&mut self.actions)
    }

    /// The clock reading by which the machine wants an [`Input::Tick`].
    pub fn deadline(&self) -> Duration {
        self.clock.reading_at(self.link_deadline())
    }

    /// An `Err` anywhere below is the end of this worker.
    fn react(&mut self, input: Input) -> Result<(), Ending> {
        match input {
            Input::Message(DeviceMsg::Command { session, command }) => {
                if self.hear(session) {
                    self.obey(*command)?;
                }
            }
            Input::Message(DeviceMsg::Disconnected { session, cause }) => {
                self.lose(session, cause)?
            }
            Input::Message(DeviceMsg::Drain) => self.leave()?,
            Input::Message(other) => tracing::warn!(?other, "the device ignores a message"),
            Input::Exported(start) => self.exported(start),
            Input::Done(result) => self.job_done(result)?,
            Input::Communicated(tag, result) if self.step.awaits(tag) => self.reduced(result)?,
            Input::Communicated(tag, result) if self.windows.awaits(tag) => self.exchanged(result),
            Input::Communicated(tag, result)
                if self.merge.as_ref().is_some_and(|merge| merge.awaits(tag)) =>
            {
                self.slice_moved(tag, result)?
            }
            Input::Merged(round, slice, result) => self.merged(round, slice, result)?,
            Input::Communicated(tag, result) => self.transferred(tag, result),
            Input::Stored(round, reply) => self.stored(round, reply)?,
            Input::Tick => {
                self.watch_compute()?;
                self.watch_store()?;
                self.tend_link()?;
            }
        }
        self.start_next_job();
        Ok(())
    }

    fn obey(&mut self, Command { round, commit, order, .. }: Command) -> Result<(), Ending> {
        // Fenced. A refusal may come from another run, whose rounds mean nothing here.
        if round <= self.round && !matches!(order, Order::Dismiss(Ending::Refused(_))) {
            metrics::counter!("flockstep_device_stale_commands_total").increment(1);
            return Ok(());
        }
        self.round = round;
        if let Some(commit) = commit {
            self.commit(commit)?;
        }
        match order {
            Order::Heartbeat { members } => self.link.members = members,
            Order::Step(reduction) => self.begin_attempt(round, reduction)?,
            Order::Windows(leases) => self.set_leases(leases),
            Order::Merge(plan) => self.begin_merge(round, plan)?,
            Order::Mix { group } => self.mix(round, group),
            Order::Unmix => self.unmix(),
            Order::Check => {
                // A check is only ever made between steps, so any attempt has been given up.
                self.drop_attempt();
                self.work.push(Job::Check { round });
            }
            Order::Evaluate { split, start, end } => {
                // It may need the settings of before a patch, and a rebuild loses partial sums.
                self.set_head(self.head);
                self.work.push(Job::Evaluate { round, split, start, end })
            }
            Order::Save { share, constants } => {
                self.head_at(round)?;
                self.save(round, share, constants);
            }
            Order::Write { share } => self.write(round, share),
            Order::Release => self.release(),
            Order::Patches(patches) => self.patches = patches,
            Order::Vet(patch) => self.work.push(Job::Vet { round, patch: Box::new(patch) }),
            Order::Restore => self.restore(round),
            Order::Discard => self.abandon_state(),
            Order::Fetch { head, donors } => self.fetch(round, head, donors),
            Order::Donate { fetch, to, part, parts } => self.donate(fetch, to, part, parts),
            Order::Revoke { fetch } => self.revoke(fetch),
            Order::Probe { peers } => self.probe(round, peers),
            Order::Finish => self.work.push(Job::Export { round }),
            Order::Process(batch) => self.work.push(Job::Process { round, batch }),
            Order::Dismiss(ending) => {
                self.close_session();
                return Err(ending);
            }
            other => return Err(Ending::Failed(format!("the order {other:?} is unknown here"))),
        }
        Ok(())
    }

    /// The head, which an order of `round` assumes to be the scheduler's.
    fn head_at(&self, round: Round) -> Result<Head, Ending> {
        let head = self.heal.head().or(self.head);
        head.filter(|head| head.step == round.step).ok_or_else(|| {
            let step = head.map(|head| head.step);
            Ending::Failed(format!(
                "the scheduler is at step {}, and this worker at {step:?}",
                round.step
            ))
        })
    }

    /// Subtrees belong to one state.
    fn set_head(&mut self, head: Option<Head>) {
        self.head = head;
        self.drop_attempt();
        self.step.forget_subtrees();
        self.work.disown_compute();
    }

    /// Gives up every order in hand. Commits still apply, and subtrees are kept, but not windows.
    fn drop_orders(&mut self) {
        self.drop_attempt();
        self.drop_transfers();
        self.release();
        self.unmix();
        self.set_leases(Vec::new());
        self.restoring = None;
        self.work.retain(|job| job.reaches().is_some() || matches!(job, Job::Undo { .. }));
    }

    fn answer(&mut self, round: Round, answer: Answer) {
        self.report(Report::Answer { round, answer });
    }

    fn cancel(&mut self, tag: Tag) {
        self.actions.push(Action::Comm(CommMsg::Cancel { tag }));
    }

    fn end(&mut self, ending: Ending) {
        match (ending.clone(), self.work.failed_micro_batch) {
            (Ending::Refused(cause), _) => self.report(Report::Refused { cause }),
            (Ending::Failed(cause), Some(micro_batch)) => {
                self.report(Report::ComputeFailed { micro_batch, cause })
            }
            (Ending::Failed(cause), None) => self.report(Report::Failed { cause }),
            _ => {}
        }
        self.close_session();
        self.drop_orders();
        self.ended = true;
        self.actions.push(Action::End(ending));
    }
}

/// The answer for a task that failed on a link. Any other error is given back.
fn link_failure(error: CommError) -> Result<Answer, CommError> {
    match error {
        CommError::Unreachable { from, peer, cause } => {
            Ok(Answer::Unreachable { from, peer, cause })
        }
        other => Err(other),
    }
}
