//! Gives each device its next batch, and takes its answer.

use std::ops::Bound::{Excluded, Unbounded};

use flockstep_core::job::{JobBatch, JobError};
use flockstep_core::message::control::Order;
use flockstep_core::message::job::Processed;
use flockstep_core::{Event, WorkerId};

use super::devices::{Device, Pending, Purpose};
use super::requests::Running;
use super::{Machine, Serial};

/// The share of a batch's time from which a round trip is worth hiding.
const NOTICEABLE: f64 = 0.02;

/// Where a device's next batch of a job is.
enum Source {
    Own,
    Orphan(usize),
    /// At the end of another device's queue.
    Stolen(WorkerId),
}

impl Machine {
    pub(super) fn dispatch(&mut self) {
        // Every device gets a first batch before any gets a second.
        for worker in self.workers(|device| device.is_ready() && device.pending.is_none()) {
            if let Some((serial, source)) = self.next_for(worker) {
                self.hand_out(worker, serial, source);
            }
        }
        for worker in self.workers(|device| device.is_ready() && device.next.is_none()) {
            if self.wants_second(worker)
                && let Some((serial, source)) = self.next_for(worker)
                && self.may_queue(worker, &self.running[&serial], &source)
            {
                self.hand_out(worker, serial, source);
            }
        }
    }

    /// Jobs take turns, so that a short one does not wait for the end of a long one.
    fn next_for(&self, worker: WorkerId) -> Option<(Serial, Source)> {
        let served = self.cluster.members[worker].served;
        let later = self.running.range((Excluded(served), Unbounded));
        let mut turns = later.chain(self.running.range(..=served));
        turns.find_map(|(&serial, job)| Some((serial, self.source(job, worker)?)))
    }

    /// Whether `worker` would stand idle for a noticeable time after the batch in hand. One that has
    /// failed is tried alone, so that no other is blamed for it.
    fn wants_second(&self, worker: WorkerId) -> bool {
        let device = &self.cluster.members[worker];
        let idle = device.history.round_trip.as_secs_f64();
        device.pending.as_ref().is_some_and(|pending| {
            matches!(&pending.purpose, Purpose::Batch(_, batch) if batch.tries == 0)
                && self.expected(device, pending).is_some_and(|work| idle > NOTICEABLE * work)
        })
    }

    /// A batch that waits on a device cannot be moved, so none does when the end of its job is near.
    fn may_queue(&self, worker: WorkerId, job: &Running, source: &Source) -> bool {
        let (ledger, size) = (&job.ledger, job.ledger.batch_size);
        match *source {
            Source::Own if !job.adapts() => return true,
            Source::Orphan(index)
                if ledger.orphans().nth(index).is_some_and(|it| it.0.tries > 0) =>
            {
                return false;
            }
            _ => {}
        }
        let speeds = self.speeds(&job.job.task);
        let ready = self.cluster.members.by_id().filter(|device| device.is_ready());
        let rate: f64 = ready.map(|device| 1.0 / speeds.pace(device, size)).sum();
        let left = ledger.waiting().div_ceil(size) as f64 / rate;
        self.busy_for(worker) + speeds.pace(&self.cluster.members[worker], size) < left
    }

    fn source(&self, job: &Running, worker: WorkerId) -> Option<Source> {
        let has_own = job.ledger.has_queue(worker);
        // A batch that has failed goes first, so that a job which cannot succeed ends early.
        let mut orphans = job.ledger.orphans().take_while(|(it, _)| it.tries > 0 || !has_own);
        match orphans.position(|(_, memory)| self.may_adopt(job, worker, memory)) {
            Some(index) => Some(Source::Orphan(index)),
            None if has_own => Some(Source::Own),
            None => self.laggard(job, worker).map(Source::Stolen),
        }
    }

    /// Orphans go to those of the devices with enough `memory` that have failed this job least.
    fn may_adopt(&self, job: &Running, worker: WorkerId, memory: Option<u64>) -> bool {
        let failures = job.failures_of(worker);
        let is_better = |device: &Device| {
            device.is_ready() && device.holds(memory) && job.failures_of(device.id()) < failures
        };
        self.cluster.members[worker].holds(memory)
            && (failures == 0 || !self.cluster.members.iter().any(is_better))
    }

    /// The device that would finish an adaptive job last, if `thief` can do a batch before that.
    fn laggard(&self, job: &Running, thief: WorkerId) -> Option<WorkerId> {
        let (device, size) = (&self.cluster.members[thief], job.ledger.batch_size);
        if !job.adapts() || job.failures_of(thief) > 0 || !device.holds(job.job.memory) {
            return None;
        }
        let mut backlogs = job.ledger.backlogs().peekable();
        backlogs.peek()?;
        let speeds = self.speeds(&job.job.task);
        let finish = |(worker, items): (WorkerId, u64)| {
            let device = &self.cluster.members[worker];
            // A batch that is overdue shows the device to be slower than its history.
            let waited = device.pending.as_ref().map(|pending| self.cluster.now() - pending.since);
            let pace = speeds.pace(device, size).max(waited.unwrap_or_default().as_secs_f64());
            (worker, self.busy_for(worker) + pace * items.div_ceil(size) as f64)
        };
        let (laggard, finish) = backlogs.map(finish).max_by(|a, b| a.1.total_cmp(&b.1))?;
        (self.busy_for(thief) + speeds.batch(device, size) < finish).then_some(laggard)
    }

    /// The seconds until `worker` should have done the batches that it has in hand.
    pub(super) fn busy_for(&self, worker: WorkerId) -> f64 {
        let device = &self.cluster.members[worker];
        let Some(pending) = &device.pending else { return 0.0 };
        let waited = (self.cluster.now() - pending.since).as_secs_f64();
        // One that is overdue may take as long again.
        let first = self.expected(device, pending).map_or(waited, |work| (work - waited).abs());
        first + device.next.as_ref().and_then(|next| self.expected(device, next)).unwrap_or(0.0)
    }

    /// The seconds of work in a pending order, by the device's own history.
    fn expected(&self, device: &Device, pending: &Pending) -> Option<f64> {
        let Purpose::Batch(serial, batch) = &pending.purpose else { return None };
        let item = device.history.seconds_per_item(&self.running.get(serial)?.job.task)?;
        Some(item * batch.len() as f64)
    }

    fn hand_out(&mut self, worker: WorkerId, serial: Serial, source: Source) {
        let Some(Running { job, ledger, .. }) = self.running.get_mut(&serial) else { return };
        let taken = match source {
            Source::Own => ledger.take_first(worker),
            Source::Orphan(index) => ledger.take_orphan(index),
            Source::Stolen(laggard) => ledger.take_last(laggard),
        };
        let Some(stretch) = taken else { return };
        let mut batch = JobBatch::default();
        (batch.task, batch.input) = (job.task.clone(), job.input.clone());
        batch.items = stretch.items.clone();
        self.cluster.members[worker].served = serial;
        self.ask(worker, Order::Process(Box::new(batch)), Purpose::Batch(serial, stretch));
    }

    pub(super) fn processed(&mut self, worker: WorkerId, processed: Processed) {
        let now = self.cluster.now();
        let device = &mut self.cluster.members[worker];
        let Some(Pending { since, waited, purpose, .. }) = device.pending.take() else { return };
        device.pending = device.next.take().map(|next| Pending { since: now, ..next });
        let (elapsed, leaving) = (now - since, device.leaving);
        let Purpose::Batch(serial, batch) = purpose else {
            device.history.round_trip = elapsed;
            return self
                .cluster
                .emit(Event::WorkerReady { worker, step: self.head.map_or(0, |h| h.step) });
        };
        // Fenced: the job may have ended meanwhile.
        if let Some(running) = self.running.get_mut(&serial) {
            match processed {
                Processed::Done { outputs, time } if outputs.len() as u64 == batch.len() => {
                    device.history.record(&running.job.task, batch.len(), time);
                    if !waited {
                        device.history.record_round_trip(elapsed.saturating_sub(time));
                    }
                    running.ledger.finish(batch, worker, time, outputs);
                    self.review(serial);
                }
                Processed::Done { outputs, .. } => {
                    let cause = format!("it sent {} outputs", outputs.len());
                    self.retry(serial, batch, worker, cause);
                }
                Processed::Failed { cause } => self.retry(serial, batch, worker, cause),
                Processed::Refused { reason } => {
                    let error = JobError::Invalid { id: running.job.id.clone(), reason };
                    self.end(serial, Some(error));
                }
            }
        }
        if leaving {
            self.leave(worker);
        }
    }
}
