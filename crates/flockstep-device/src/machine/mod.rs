//! The device's decisions, with no I/O and no clock: `input, now -> actions`.
//!
//! It is public for a simulator that supplies the clock and the network, and changes from release
//! to release.
//!
//! # Invariants
//!
//! - **Fenced.** A command is obeyed only on the open session, and only if its round is greater
//!   than every round obeyed before, in any session.
//! - **In order.** Instructions run in the order of their commands, and a micro-batch only when no other
//!   instruction waits. So `head` is the state that the next instruction queued will see, however far behind the
//!   compute thread is, and it is what the device tells a new scheduler.
//! - **Only a commit changes the model**, other than loading a whole state.
//! - **Subtrees belong to one state.** They are kept over attempts and sessions, and dropped when
//!   `head` is set.

mod compute;
mod heal;
mod instructions;
mod io;
mod pace;
mod registration;
mod session;
mod store;
mod worker;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::control::{Command, Commit, DeviceMsg, Ending, Order, Report};
use flockstep_core::patch::Patches;
use flockstep_core::time::AwakeTime;
use flockstep_core::workload::UnitSet;
use flockstep_core::{Config, Head, Round, SessionId};
pub(crate) use io::Channel;
pub use io::{Action, Identity, Input, StoreReply, StoreRequest};
pub(crate) use worker::Worker;

pub use crate::executor::{Done, Executor, GroupLink, Instruction};
pub use crate::strategy::windows::{Gathered, Merger};
use crate::strategy::{self, Strategy};

/// A device's state machine.
#[derive(Debug)]
pub struct Machine {
    worker: Worker,
    strategy: Box<dyn Strategy>,
    clock: AwakeTime,
    ended: bool,
    /// The greatest round obeyed.
    round: Round,
    heal: heal::Heal,
    /// The requests that the store has yet to answer, in order.
    storing: VecDeque<store::Asked>,
    saving: Option<store::Saving>,
    /// The round of a restore that is still wanted, and the units that it is for.
    restoring: Option<(Round, Option<UnitSet>)>,
}

impl Machine {
    /// A device that builds its workload at its first input.
    pub fn new(config: &Config, identity: Identity, now: Duration) -> Self {
        let session = session::Session::new(SessionId(identity.first_session));
        let worker = Worker {
            config: config.clone(),
            identity,
            now: Duration::ZERO,
            actions: Vec::new(),
            built: None,
            head: Some(Head::START),
            held: UnitSet::new(),
            patches: Patches::default(),
            compute: compute::ComputeQueue::starting_with(Instruction::Build),
            session,
        };
        Self {
            worker,
            strategy: strategy::for_mode(config.mode),
            clock: AwakeTime::new(now, config.heartbeat_interval()),
            ended: false,
            round: Round::default(),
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
        self.worker.now = self.clock.advance(now);
        if let Err(ending) = self.react(input) {
            self.end(ending);
        }
        std::mem::take(&mut self.worker.actions)
    }

    /// The clock reading by which the machine wants an [`Input::Tick`].
    pub fn deadline(&self) -> Duration {
        self.clock.reading_at(self.session_deadline())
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
            Input::Exported(start) => self.strategy.exported(&mut self.worker, start),
            Input::Done(result) => self.instruction_done(result)?,
            Input::Merged(round, slice, result) => {
                self.strategy.merged(&mut self.worker, round, slice, result)?
            }
            Input::Communicated(tag, result) if self.strategy.awaits(tag) => {
                self.strategy.communicated(&mut self.worker, tag, result)?;
            }
            Input::Communicated(tag, result) => self.transferred(tag, result),
            Input::Group(group, news) => self.strategy.group_news(&mut self.worker, group, news),
            Input::Stored(round, reply) => self.stored(round, reply)?,
            Input::Tick => {
                self.watch_compute()?;
                self.watch_store()?;
                self.tend_session()?;
            }
        }
        self.start_next_instruction();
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
            Order::Heartbeat { members } => self.worker.session.members = members,
            Order::Step(_)
            | Order::Spread(_)
            | Order::Group(_)
            | Order::Windows(_)
            | Order::Merge(_)
            | Order::Mix { .. }
            | Order::Unmix => {
                let head = self.head_at(round);
                self.strategy.obey(&mut self.worker, round, head, order)?;
            }
            Order::Hold(units) => {
                self.worker.held.clone_from(&units);
                self.worker.compute.push(Instruction::Hold(units));
            }
            Order::Check => {
                // A check is only ever made between steps, so any attempt has been given up.
                self.strategy.drop_attempt(&mut self.worker);
                self.worker.compute.push(Instruction::Check { round });
            }
            Order::Audit { index } => {
                // The workload has room for only one sum in progress.
                let (head, interrupt) = (self.head_at(round)?, Arc::default());
                self.set_head(Some(head));
                self.worker.compute.push(Instruction::Audit { round, head, index, interrupt });
            }
            Order::Evaluate { split, start, end } => {
                // It may need the settings of before a patch, and a rebuild loses partial sums.
                self.set_head(self.worker.head);
                self.worker.compute.push(Instruction::Evaluate { round, split, start, end })
            }
            Order::Gather { predictions, first, last } => {
                self.worker.compute.push(Instruction::Gather { round, predictions, first, last })
            }
            Order::Save { share, portion, constants, to } => {
                self.head_at(round)?;
                self.save(round, (share, portion), constants, to);
            }
            Order::Write { share } => self.write(round, share),
            Order::Release => self.release(),
            Order::Patches(patches) => self.worker.patches = patches,
            Order::Vet(patch) => {
                self.worker.compute.push(Instruction::Vet { round, patch: Box::new(patch) })
            }
            Order::Restore => self.restore(round, None, u64::MAX),
            Order::RestoreShare { units, latest } => self.restore(round, Some(units), latest),
            Order::Discard => self.abandon_state(),
            Order::Fetch { head, donors } => self.fetch(round, head, donors),
            Order::Donate { fetch, to, share, portion } => self.donate(fetch, to, (share, portion)),
            Order::Revoke { fetch } => self.revoke(fetch),
            Order::Probe { peers } => self.probe(round, peers),
            Order::Finish => self.finish(round),
            Order::Process(batch) => {
                self.worker.compute.push(Instruction::Process { round, batch })
            }
            Order::Dismiss(ending) => {
                self.close_session();
                return Err(ending);
            }
        }
        Ok(())
    }

    fn commit(&mut self, commit: Arc<Commit>) -> Result<(), Ending> {
        let head = commit.head;
        let instruction = self.strategy.commit(&mut self.worker, commit).ok_or_else(|| {
            Ending::Failed(format!(
                "step {} was committed, but this worker lacks its gradient",
                head.step
            ))
        })?;
        self.strategy.drop_attempt(&mut self.worker);
        if let Some(instruction) = self.heal.defer(head, instruction) {
            self.set_head(Some(head));
            self.worker.compute.push(instruction);
        }
        Ok(())
    }

    /// The head, which an order of `round` assumes to be the scheduler's.
    fn head_at(&self, round: Round) -> Result<Head, Ending> {
        let head = self.heal.head().or(self.worker.head);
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
        self.worker.head = head;
        self.strategy.drop_attempt(&mut self.worker);
        self.strategy.forget_gradients();
        self.worker.compute.disown_compute();
    }

    /// Gives up every order in hand. Commits still apply, and subtrees are kept, but not windows.
    fn drop_orders(&mut self) {
        self.strategy.drop_attempt(&mut self.worker);
        self.drop_transfers();
        self.release();
        self.strategy.lose_scheduler(&mut self.worker);
        self.restoring = None;
        self.worker.compute.retain(|instruction| {
            instruction.reaches().is_some()
                || matches!(instruction, Instruction::Undo { .. } | Instruction::Hold(_))
        });
    }

    fn end(&mut self, ending: Ending) {
        match (ending.clone(), self.worker.compute.failed_micro_batch) {
            (Ending::Refused(cause), _) => self.worker.report(Report::Refused { cause }),
            (Ending::Failed(cause), Some(micro_batch)) => {
                self.worker.report(Report::ComputeFailed { micro_batch, cause })
            }
            (Ending::Failed(cause), None) => self.worker.report(Report::Failed { cause }),
            (Ending::Finished | Ending::Drained, _) => {}
        }
        self.close_session();
        self.drop_orders();
        self.ended = true;
        self.worker.actions.push(Action::End(ending));
    }
}
