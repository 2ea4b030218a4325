//! Scheduler processes, and the launcher's part in starting them again.

use std::time::{Duration, Instant};

use flockstep_core::Event;
use flockstep_core::patch::Patches;
use flockstep_scheduler::machine::{Action, Input, Machine, Start, StoreRequest};

use super::{Happening, RUN, ToScheduler, World};
use crate::oracle::Violation;

pub(super) struct Scheduler {
    machine: Machine,
    alarm: Option<Duration>,
    pub(super) frozen_until: Duration,
}

/// What an event, if it were the journal's last, would tell a new scheduler.
fn step_reached(event: &Event) -> Option<u64> {
    match *event {
        Event::StepCommitted { step, .. } | Event::TrainingStarted { step, .. } => Some(step),
        Event::RunStopped { .. } => Some(0),
        _ => None,
    }
}

impl World<'_> {
    pub(super) fn start_scheduler(&mut self) {
        self.term += 1;
        let start = Start {
            run: RUN,
            term: self.term,
            revision: None,
            uses_checkpoint_actor: self.scenario.resident,
            patches: self.outcome.patches.clone(),
            checkpoint: self.store.newest_step(),
            committed: self.outcome.events.iter().rev().find_map(step_reached).unwrap_or(0),
            // As under `run`, or as under `scheduler`, which does not know.
            expected_workers: if self.term == 1 || self.random.bool() {
                self.scenario.config.workers
            } else {
                0
            },
        };
        let machine = Machine::new(&self.scenario.config, start, self.now);
        self.schedulers
            .insert(self.term, Scheduler { machine, alarm: None, frozen_until: Duration::ZERO });
        self.at(self.now, Happening::Scheduler(self.term, ToScheduler::Tick));
    }

    pub(super) fn kill_scheduler(&mut self, term: u64) {
        if self.schedulers.remove(&term).is_none() {
            return;
        }
        self.sessions_where(|session| session.term == term)
            .into_iter()
            .for_each(|session| self.break_session(session));
        if term == self.term {
            self.after(10 * self.scenario.latency, Happening::StartScheduler);
        }
    }

    pub(super) fn wake_scheduler(&mut self, term: u64, what: ToScheduler) -> Result<(), Violation> {
        let input = match what {
            ToScheduler::Input(Input::Report(session, _)) if !self.scheduler_listens(session) => {
                return Ok(());
            }
            ToScheduler::Input(Input::Closed(session)) if !self.close_at_scheduler(session) => {
                return Ok(());
            }
            ToScheduler::Input(input) => input,
            ToScheduler::Tick => Input::Tick,
            ToScheduler::StoreCommits(..) | ToScheduler::StoreSetsAside(..)
                if !self.schedulers.contains_key(&term) =>
            {
                return Ok(());
            }
            ToScheduler::StoreSetsAside(id, patches) => {
                Input::SetAside(id, Ok(self.store.set_aside(&patches)))
            }
            ToScheduler::StoreCommits(id, descriptor, receipts) => {
                Input::Committed(id, self.commit_checkpoint(term, &descriptor, &receipts)?)
            }
        };
        let Some(scheduler) = self.schedulers.get_mut(&term) else { return Ok(()) };
        if matches!(input, Input::Tick)
            && scheduler.alarm.take_if(|at| *at <= self.now).is_none()
            && scheduler.alarm.is_some()
        {
            return Ok(());
        }
        let started = Instant::now();
        let actions = scheduler.machine.handle(input, self.now);
        let deadline = scheduler.machine.deadline();
        self.step_times.last_mut().into_iter().for_each(|time| *time += started.elapsed());
        if scheduler.alarm.is_none_or(|at| at > deadline) {
            scheduler.alarm = Some(deadline);
            self.at(deadline, Happening::Scheduler(term, ToScheduler::Tick));
        }

        self.oracle.ordered(term, self.now, &actions)?;
        for action in actions {
            match action {
                Action::Send(session, command) => self.send_command(session, command),
                Action::Close(session, cause) => self.hang_up_on_worker(session, cause),
                Action::Emit(event) => self.record(term, event)?,
                Action::Store(_, StoreRequest::Commit { id, descriptor, receipts }) => {
                    let commits = ToScheduler::StoreCommits(id, descriptor, receipts);
                    self.after(self.scenario.bulk / 4, Happening::Scheduler(term, commits));
                }
                Action::Store(_, StoreRequest::SetAside { id, patches }) => {
                    // The store answers in order, and no commit takes as long.
                    let request =
                        Happening::Scheduler(term, ToScheduler::StoreSetsAside(id, patches));
                    self.at(self.now + 3 * self.scenario.bulk, request);
                }
                Action::Store(_, StoreRequest::Begin | StoreRequest::Abort) => {}
                Action::Reply(reply) => reply.send(),
                Action::Stop => self.kill_scheduler(term),
            }
        }
        Ok(())
    }

    fn record(&mut self, term: u64, event: Event) -> Result<(), Violation> {
        self.note(&format!("{event:?}"));
        self.oracle.event(term, &event)?;
        // Barriers alone get a run nowhere, and a history that replaces another may be shorter.
        if let Event::Merged { receipts, .. } = &event
            && receipts.iter().any(|receipt| receipt.window.is_some())
        {
            self.progressed = self.now;
        }
        match &event {
            &Event::StepCommitted { step, .. } if step > self.furthest => {
                self.furthest = step;
                if !self.scenario.has_windows() {
                    self.progressed = self.now;
                }
                self.step_times.push(Duration::ZERO);
                if step == 1 {
                    self.schedule_fault(0);
                }
            }
            Event::WorkerLeft { reason, .. } if reason.contains("--heartbeat-timeout") => {
                self.count("eviction for silence")
            }
            Event::WorkerLeft { reason, .. } if reason.contains("failed twice") => {
                self.count("eviction for a link")
            }
            Event::WorkerLeft { reason, .. } if reason.contains("--compute-timeout") => {
                self.count("eviction for hung compute")
            }
            Event::ExchangeChosen { reason, .. } if reason.contains("a gradient within") => {
                self.count("group that hung")
            }
            Event::Waiting { reason } if reason.contains("catch up") => {
                self.count("pause for a joiner")
            }
            Event::CheckpointFailed { cause, .. } if cause.contains("--checkpoint-timeout") => {
                self.count("overdue save")
            }
            Event::CheckpointFailed { cause, .. } if cause.contains("differ") => {
                self.count("save that found a difference")
            }
            Event::Merged { receipts, .. } if receipts[0].window.is_none() => self.count("barrier"),
            Event::UpdateDropped { kind, .. } => self.count(&format!("update dropped as {kind}")),
            Event::RunFailed { cause } if cause.contains("--max-restarts") => {
                self.count("end for a cursed micro-batch");
                self.finished = true;
            }
            Event::Patched { patch } => {
                // A run that goes back for good must get further than that, and not than before.
                if Patches::default().with(patch.clone()).go_back() {
                    (self.furthest, self.progressed) = (patch.step.max(1), self.now);
                }
                self.outcome.patches = self.outcome.patches.with(patch.clone())
            }
            Event::RunFinished { .. } => self.finished = true,
            _ => {}
        }
        self.outcome.events.push(event);
        Ok(())
    }
}
