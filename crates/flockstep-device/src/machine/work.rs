//! The queue in front of the compute thread.
//!
//! The scheduler bounds it: it has one order of each kind out at a time, and stops committing for a
//! worker that is too many commits behind.

use std::collections::VecDeque;
use std::time::Duration;

use flockstep_core::WorkloadError;
use flockstep_core::message::control::{Ending, Progress};

use super::{Action, Machine, StoreRequest};
use crate::executor::{Activity, Done, Job};

/// The pace is the median of this many micro-batches, so that a slow first one is soon forgotten.
const PACE_WINDOW: usize = 5;

#[derive(Debug)]
pub(super) struct Work {
    queue: VecDeque<Job>,
    running: Option<Running>,
    applied: u64,
    recent_times: VecDeque<Duration>,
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
}

impl Work {
    pub(super) fn starting_with(job: Job) -> Self {
        Self {
            queue: [job].into(),
            running: None,
            applied: 0,
            recent_times: VecDeque::new(),
            failed_micro_batch: None,
        }
    }

    pub(super) fn push(&mut self, job: Job) {
        self.queue.push_back(job);
    }

    pub(super) fn retain(&mut self, keep: impl FnMut(&Job) -> bool) {
        self.queue.retain(keep);
    }

    pub(super) fn disown_compute(&mut self) {
        self.running.iter_mut().for_each(|running| running.wanted = false);
    }

    pub(super) fn pace(&self) -> Option<Duration> {
        let mut times = Vec::from(self.recent_times.clone());
        times.sort_unstable();
        times.get(times.len().saturating_sub(1) / 2).copied()
    }

    fn blame(&mut self, activity: Activity, fault: std::fmt::Arguments<'_>) -> Ending {
        match activity {
            Activity::Compute { index, .. } => self.failed_micro_batch = Some(index.into()),
            Activity::Train { number } => self.failed_micro_batch = Some(number),
            _ => {}
        }
        Ending::Failed(format!("{activity} {fault}"))
    }

    fn record_time(&mut self, time: Duration) {
        self.recent_times.truncate(PACE_WINDOW - 1);
        self.recent_times.push_front(time);
    }
}

impl Machine {
    pub(super) fn progress(&self) -> Progress {
        let jobs = self.work.queue.len() as u32 + u32::from(self.work.running.is_some());
        let (micro_batches, reductions) = self.step.in_hand();
        let (window_steps, exchanges) = self.windows.in_hand();
        let merging = self.merge.as_ref().map_or(0, |merge| merge.in_hand());
        let mut progress = Progress::default();
        (progress.applied, progress.pace) = (self.work.applied, self.work.pace());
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
        let job = self.work.queue.pop_front().or_else(|| self.next_micro_batch());
        let Some(job) = job.or_else(|| self.next_window_step()) else { return };
        self.work.running = Some(Running {
            activity: job.activity(),
            started: self.now,
            reaches: job.reaches(),
            wanted: true,
        });
        self.actions.push(Action::Run(job, self.patches.clone()));
    }

    pub(super) fn job_done(&mut self, result: Result<Done, WorkloadError>) -> Result<(), Ending> {
        let Some(job) = self.work.running.take() else { return Ok(()) };
        let done = result.map_err(|error| match error {
            WorkloadError::Usage(cause) if self.built.is_none() => Ending::Refused(cause),
            error => self.work.blame(job.activity, format_args!("failed: {error}")),
        })?;
        self.work.applied = job.reaches.unwrap_or(self.work.applied);
        match done {
            Done::Built(description) => {
                self.work
                    .recent_times
                    .extend(description.probe.as_ref().and_then(|probe| probe.micro_batch_time));
                self.built = Some(*description);
                self.join();
                return Ok(());
            }
            Done::Computed(subtree) => {
                metrics::counter!("flockstep_device_micro_batches_total").increment(1);
                self.work.record_time(self.now - job.started);
                if job.wanted && self.computed(subtree) {
                    return Ok(());
                }
            }
            Done::Landed(landed) => {
                if job.wanted && self.landed(landed) {
                    return Ok(());
                }
            }
            Done::Trained(lease, window) => {
                metrics::counter!("flockstep_device_micro_batches_total").increment(1);
                self.work.record_time(self.now - job.started);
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
