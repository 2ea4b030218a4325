//! The queue in front of the compute thread.
//!
//! The scheduler bounds it: it has one order of each kind out at a time, and stops committing for a
//! worker that is too many commits behind.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flockstep_core::WorkloadError;
use flockstep_core::message::control::{Ending, Progress, Report};

use super::pace::Pace;
use super::{Action, Machine, StoreRequest};
use crate::executor::{Activity, Computed, Done, Job};

#[derive(Debug)]
pub(super) struct Work {
    queue: VecDeque<Job>,
    running: Option<Running>,
    applied: u64,
    pub(super) pace: Pace,
    /// The peak of the device's memory that was last reported.
    peak_memory: u64,
    /// What it has found that it cannot do, though its state is intact.
    unable: Option<Report>,
    /// The micro-batch that ends this worker, if one does.
    pub(super) failed_micro_batch: Option<u64>,
}

#[derive(Debug)]
struct Running {
    activity: Activity,
    started: Duration,
    reaches: Option<u64>,
    /// False for a micro-batch of a state that has since been replaced.
    wanted: bool,
    /// That of a micro-batch.
    interrupt: Option<Arc<AtomicBool>>,
}

impl Work {
    pub(super) fn starting_with(job: Job) -> Self {
        Self {
            queue: [job].into(),
            running: None,
            applied: 0,
            pace: Pace::default(),
            peak_memory: 0,
            unable: None,
            failed_micro_batch: None,
        }
    }

    pub(super) fn push(&mut self, job: Job) {
        // They come between steps, so the micro-batch in hand is of one that was given up.
        if let (Job::Check { .. } | Job::Save { .. }, Some(running)) = (&job, &self.running) {
            running.interrupt.iter().for_each(|flag| flag.store(true, Ordering::Relaxed));
        }
        self.queue.push_back(job);
    }

    pub(super) fn retain(&mut self, keep: impl FnMut(&Job) -> bool) {
        self.queue.retain(keep);
    }

    pub(super) fn disown_compute(&mut self) {
        self.running.iter_mut().for_each(|running| running.wanted = false);
    }

    fn blame(&mut self, activity: Activity, fault: std::fmt::Arguments<'_>) -> Ending {
        match activity {
            Activity::Compute { index, .. } => self.failed_micro_batch = Some(index.into()),
            Activity::Train { number } => self.failed_micro_batch = Some(number),
            _ => {}
        }
        Ending::Failed(format!("{activity} {fault}"))
    }
}

impl Machine {
    pub(super) fn progress(&self) -> Progress {
        let jobs = self.work.queue.len() as u32 + u32::from(self.work.running.is_some());
        let (micro_batches, reductions) = self.step.in_hand();
        let (window_steps, exchanges) = self.windows.in_hand();
        let merging = self.merge.as_ref().map_or(0, |merge| merge.in_hand());
        let mut progress = Progress::default();
        (progress.applied, progress.pace) = (self.work.applied, self.work.pace.usual());
        progress.idle = jobs == 0 && !self.windows.is_training();
        let queues = &mut progress.queues;
        queues.compute = (jobs + micro_batches).saturating_add(window_steps);
        queues.communication = reductions + exchanges + merging + self.heal.in_hand();
        queues.checkpoint = self.storing.len() as u32;
        progress
    }

    pub(super) fn start_next_job(&mut self) {
        // A second copy of the state is not made while the store still has the first.
        let saves_next = matches!(self.work.queue.front(), Some(Job::Save { .. }));
        if self.work.running.is_some() || (saves_next && !self.storing.is_empty()) {
            return;
        }
        // In order: a micro-batch runs only when no other job waits.
        let computes = self.work.unable.is_none();
        let job =
            self.work.queue.pop_front().or_else(|| computes.then(|| self.next_micro_batch())?);
        let Some(job) = job.or_else(|| self.next_window_step()) else { return };
        self.work.running = Some(Running {
            activity: job.activity(),
            started: self.now,
            reaches: job.reaches(),
            wanted: true,
            interrupt: match &job {
                Job::Compute { assignment, .. } => Some(Arc::clone(&assignment.interrupt)),
                _ => None,
            },
        });
        self.actions.push(Action::Run(job, self.patches.clone()));
    }

    pub(super) fn job_done(&mut self, result: Result<Done, WorkloadError>) -> Result<(), Ending> {
        let Some(job) = self.work.running.take() else { return Ok(()) };
        let done = match result {
            Ok(done) => done,
            Err(error) => return self.job_failed(job.activity, error),
        };
        self.work.applied = job.reaches.unwrap_or(self.work.applied);
        match done {
            Done::Built(description) => {
                let time = description.probe.as_ref().and_then(|probe| probe.micro_batch_time);
                time.into_iter().for_each(|time| self.work.pace.record(time, true));
                self.built = Some(*description);
                self.join();
                return Ok(());
            }
            Done::Computed(computed) => {
                metrics::counter!("flockstep_device_micro_batches_total").increment(1);
                let runs_behind = self.built.as_ref().is_some_and(|built| built.on_device);
                let waited = !runs_behind || !matches!(computed, Computed::Partway);
                self.work.pace.record(self.now - job.started, waited);
                if let Computed::Whole(subtree) = &computed {
                    self.note_memory(subtree.peak_memory.unwrap_or(0));
                }
                if job.wanted && self.computed(computed) {
                    return Ok(());
                }
            }
            Done::Unloaded(sum) => {
                if job.wanted && self.unloaded(sum) {
                    return Ok(());
                }
            }
            Done::Trained(lease, window) => {
                metrics::counter!("flockstep_device_micro_batches_total").increment(1);
                self.work.pace.record(self.now - job.started, true);
                match window {
                    Some((report, delta)) => self.trained(lease, report, delta),
                    None if self.windows.is_training() => return Ok(()),
                    None => {}
                }
            }
            Done::Offered(round, values) => self.offered(round, values),
            Done::Applied => metrics::counter!("flockstep_device_updates_total").increment(1),
            Done::Answered(round, answer) => self.answer(round, answer),
            Done::Captured(round, state) => self.captured(round, state),
            Done::Weights(round, weights) => self.ask_store(round, StoreRequest::Export(weights)),
            Done::Donation { tag, to, data } => self.send_donation(tag, to, data),
        }
        // A worker with a lease shows its progress by its subtrees. Any other must say it.
        if self.step.unfinished().is_none() {
            self.report_progress();
        }
        Ok(())
    }

    fn note_memory(&mut self, peak: u64) {
        if peak > self.work.peak_memory + self.work.peak_memory / 10 {
            self.work.peak_memory = peak;
            self.report(Report::MemoryPeaked(peak));
        }
    }

    /// A worker that cannot go on, but whose state is intact, stays until that is saved.
    fn job_failed(&mut self, activity: Activity, error: WorkloadError) -> Result<(), Ending> {
        let (micro_batch, is_intact) = match activity {
            Activity::Compute { index, .. } => (Some(index.into()), true),
            _ => (None, activity == Activity::EVALUATION),
        };
        let ending = match error {
            WorkloadError::Usage(cause) if self.built.is_none() => Ending::Refused(cause),
            WorkloadError::Usage(cause) => Ending::Refused(format!("in {activity}: {cause}")),
            WorkloadError::OutOfMemory(cause) if is_intact => {
                Ending::Failed(format!("{activity} failed: {cause}"))
            }
            error => return Err(self.work.blame(activity, format_args!("failed: {error}"))),
        };
        if !is_intact {
            return Err(ending);
        }
        self.work.unable = Some(Report::Unable { micro_batch, ending });
        self.report_inability();
        Ok(())
    }

    pub(super) fn report_inability(&mut self) {
        self.work.unable.clone().into_iter().for_each(|report| self.report(report));
    }

    /// Slow is not dead, up to a limit. Building has none, as no run is waiting for it yet.
    pub(super) fn watch_compute(&mut self) -> Result<(), Ending> {
        let limit = self.config.compute_timeout;
        match self.work.running {
            Some(Running { activity, started, .. })
                if self.built.is_some() && self.now - started > limit =>
            {
                Err(self.work.blame(
                    activity,
                    format_args!("has not ended after {limit:?} (--compute-timeout)"),
                ))
            }
            _ => Ok(()),
        }
    }
}
