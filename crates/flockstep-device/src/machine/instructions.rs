//! Gives the compute thread its next instruction, and takes what comes of each.

use std::sync::Arc;
use std::time::Duration;

use flockstep_core::WorkloadError;
use flockstep_core::message::control::{Ending, Progress, Report};
use flockstep_core::workload::Remarks;

use super::compute::Running;
use super::{Action, Machine, StoreRequest};
use crate::executor::{Activity, Computed, Done, Instruction};

impl Machine {
    pub(super) fn progress(&self) -> Progress {
        let instructions = self.worker.compute.queue.len() as u32
            + u32::from(self.worker.compute.running.is_some());
        let backlog = self.strategy.backlog();
        let mut progress = Progress::default();
        (progress.applied, progress.pace) =
            (self.worker.compute.applied, self.worker.compute.pace.usual());
        progress.idle = instructions == 0 && !backlog.trains_alone;
        let queues = &mut progress.queues;
        queues.compute = instructions.saturating_add(backlog.micro_batches);
        queues.communication = backlog.tasks + self.heal.in_hand();
        queues.checkpoint = self.storing.len() as u32;
        progress
    }

    pub(super) fn start_next_instruction(&mut self) {
        // A second copy of the state is not made while the store still has the first.
        let saves_next =
            matches!(self.worker.compute.queue.front(), Some(Instruction::Save { .. }));
        if self.worker.compute.running.is_some() || (saves_next && !self.storing.is_empty()) {
            return;
        }
        // In order: a micro-batch runs only when no other instruction waits.
        let instruction = self.worker.compute.queue.pop_front();
        let Some(instruction) =
            instruction.or_else(|| self.strategy.next_instruction(&mut self.worker))
        else {
            return;
        };
        self.worker.compute.running = Some(Running {
            activity: instruction.activity(),
            started: self.worker.now,
            reaches: instruction.reaches(),
            wanted: true,
            interrupt: match &instruction {
                Instruction::Compute { leased, .. } => Some(Arc::clone(&leased.interrupt)),
                Instruction::Audit { interrupt, .. } => Some(Arc::clone(interrupt)),
                _ => None,
            },
        });
        self.worker.actions.push(Action::Run(instruction, self.worker.patches.clone()));
    }

    pub(super) fn instruction_done(
        &mut self,
        result: Result<Done, WorkloadError>,
    ) -> Result<(), Ending> {
        let Some(instruction) = self.worker.compute.running.take() else { return Ok(()) };
        let done = match result {
            Ok(done) => done,
            Err(WorkloadError::OutOfMemory(_))
                if matches!(instruction.activity, Activity::Compute { .. })
                    && self.strategy.make_room(&mut self.worker) =>
            {
                Done::Computed(Computed::Again)
            }
            Err(error) => return self.instruction_failed(instruction.activity, error),
        };
        self.worker.compute.applied = instruction.reaches.unwrap_or(self.worker.compute.applied);
        match done {
            Done::Built(description) => {
                let time = description.probe.as_ref().and_then(|probe| probe.micro_batch_time);
                time.into_iter().for_each(|time| self.worker.compute.pace.record(time, true));
                self.worker.built = Some(*description);
                self.join();
                return Ok(());
            }
            Done::Computed(_)
            | Done::Unloaded(_)
            | Done::Published(_)
            | Done::Trained(..)
            | Done::Offered(..) => {
                self.measure(&done, self.worker.now - instruction.started);
                if self.strategy.done(&mut self.worker, done, instruction.wanted) {
                    return Ok(());
                }
            }
            Done::Applied(remarks) => {
                metrics::counter!("flockstep_device_updates_total").increment(1);
                self.pass_on(remarks);
            }
            Done::Opened | Done::Held => {}
            Done::Checked(round, answer, remarks) => {
                self.pass_on(remarks);
                self.worker.answer(round, answer);
            }
            Done::Answered(round, answer) => self.worker.answer(round, answer),
            Done::Captured(round, state) => self.captured(round, state),
            Done::Weights(round, weights) => self.ask_store(round, StoreRequest::Export(weights)),
            Done::Donation { tag, to, data } => self.send_donation(tag, to, data),
        }
        // A worker with a lease shows its progress by its subtrees. Any other must say it.
        if !self.strategy.backlog().answers_soon {
            self.report_progress();
        }
        Ok(())
    }

    fn pass_on(&mut self, remarks: Remarks) {
        if remarks != Remarks::default() {
            self.worker.report(Report::Remarks { step: self.worker.compute.applied, remarks });
        }
    }

    /// Notes the time and the memory that a micro-batch has taken, if `done` is one.
    fn measure(&mut self, done: &Done, took: Duration) {
        if !matches!(done, Done::Computed(_) | Done::Trained(..)) {
            return;
        }
        metrics::counter!("flockstep_device_micro_batches_total").increment(1);
        let runs_behind = self.worker.built.as_ref().is_some_and(|built| built.on_device);
        let waited = !runs_behind || !matches!(done, Done::Computed(Computed::Partway));
        self.worker.compute.pace.record(took, waited);
        if let Done::Computed(Computed::Whole(subtree)) = done {
            self.note_memory(subtree.peak_memory.unwrap_or(0));
        }
    }

    fn note_memory(&mut self, peak: u64) {
        if peak > self.worker.compute.peak_memory + self.worker.compute.peak_memory / 10 {
            self.worker.compute.peak_memory = peak;
            self.worker.report(Report::MemoryPeaked(peak));
        }
    }

    /// A worker that cannot go on, but whose state is intact, stays until that is saved.
    fn instruction_failed(
        &mut self,
        activity: Activity,
        error: WorkloadError,
    ) -> Result<(), Ending> {
        let (micro_batch, is_intact) = match activity {
            Activity::Compute { index, .. } => (Some(index.into()), true),
            _ => (None, activity == Activity::EVALUATION),
        };
        let ending = match error {
            WorkloadError::Usage(cause) if self.worker.built.is_none() => Ending::Refused(cause),
            WorkloadError::Usage(cause) => Ending::Refused(format!("in {activity}: {cause}")),
            WorkloadError::OutOfMemory(cause) if is_intact => {
                Ending::Failed(format!("{activity} failed: {cause}"))
            }
            error => {
                return Err(self.worker.compute.blame(activity, format_args!("failed: {error}")));
            }
        };
        if !is_intact {
            return Err(ending);
        }
        self.worker.compute.unable = Some(Report::Unable { micro_batch, ending });
        self.report_inability();
        Ok(())
    }

    pub(super) fn report_inability(&mut self) {
        self.worker
            .compute
            .unable
            .clone()
            .into_iter()
            .for_each(|report| self.worker.report(report));
    }

    /// Ends the worker if an instruction outlasts `--compute-timeout`. Building the workload has no
    /// limit, because no run waits for it yet.
    pub(super) fn watch_compute(&mut self) -> Result<(), Ending> {
        let limit = self.worker.config.compute_timeout;
        match self.worker.compute.running {
            Some(Running { activity, started, .. })
                if self.worker.built.is_some() && self.worker.now - started > limit =>
            {
                Err(self.worker.compute.blame(
                    activity,
                    format_args!("has not ended after {limit:?} (--compute-timeout)"),
                ))
            }
            _ => Ok(()),
        }
    }
}
