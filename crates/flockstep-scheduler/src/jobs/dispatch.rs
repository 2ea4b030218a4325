//! Gives each idle device its next batch, and takes its answer.

use std::ops::Bound::{Excluded, Unbounded};

use flockstep_core::job::{JobBatch, JobError};
use flockstep_core::message::control::Order;
use flockstep_core::message::job::Processed;
use flockstep_core::{Event, WorkerId};

use super::devices::{Device, Errand, Purpose};
use super::ledger::Stretch;
use super::requests::Running;
use super::{Machine, Serial};

/// Where a device's next batch of a job is.
enum Source {
    Own,
    Orphan(usize),
    /// At the end of another device's queue.
    Stolen(WorkerId),
}

impl Machine {
    pub(super) fn dispatch(&mut self) {
        for worker in self.workers(|device| device.is_ready() && device.errand.is_none()) {
            // Jobs take turns, so that a short one does not wait for the end of a long one.
            let served = self.devices[&worker].served;
            let later = self.running.range((Excluded(served), Unbounded));
            let next = later
                .chain(self.running.range(..=served))
                .find_map(|(&serial, job)| Some((serial, self.source(job, worker)?)));
            if let Some((serial, source)) = next {
                self.hand_out(worker, serial, source);
            }
        }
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
        let is_better = |(&other, device): (&WorkerId, &Device)| {
            device.is_ready() && device.holds(memory) && job.failures_of(other) < failures
        };
        self.devices[&worker].holds(memory)
            && (failures == 0 || !self.devices.iter().any(is_better))
    }

    /// The device that would finish an adaptive job last, if `thief` can do a batch before that.
    fn laggard(&self, job: &Running, thief: WorkerId) -> Option<WorkerId> {
        let (device, size) = (&self.devices[&thief], job.ledger.batch_size);
        if !job.adapts() || job.failures_of(thief) > 0 || !device.holds(job.job.memory) {
            return None;
        }
        let mut backlogs = job.ledger.backlogs().peekable();
        backlogs.peek()?;
        let speeds = self.speeds(&job.job.task);
        let finish = |(worker, items): (WorkerId, u64)| {
            let device = &self.devices[&worker];
            // A batch that is overdue shows the device to be slower than its history.
            let waited = device.errand.as_ref().map(|errand| self.now - errand.sent);
            let batch = speeds.batch(device, size).max(waited.unwrap_or_default().as_secs_f64());
            (worker, self.busy_for(worker) + batch * items.div_ceil(size) as f64)
        };
        let (laggard, finish) = backlogs.map(finish).max_by(|a, b| a.1.total_cmp(&b.1))?;
        (speeds.batch(device, size) < finish).then_some(laggard)
    }

    /// The seconds until `worker` should answer the batch that it has in hand.
    pub(super) fn busy_for(&self, worker: WorkerId) -> f64 {
        let device = &self.devices[&worker];
        let Some(Errand { sent, purpose: Purpose::Batch(serial, batch), .. }) = &device.errand
        else {
            return 0.0;
        };
        let task = self.running.get(serial).map(|job| job.job.task.as_str());
        let expected = task.and_then(|task| device.history.seconds_per_item(task));
        let waited = (self.now - *sent).as_secs_f64();
        // One that is overdue may take as long again.
        expected.map_or(waited, |item| (item * batch.len() as f64 - waited).abs())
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
        self.devices.entry(worker).and_modify(|device| device.served = serial);
        self.ask(worker, Order::Process(Box::new(batch)), Purpose::Batch(serial, stretch));
    }

    pub(super) fn processed(&mut self, worker: WorkerId, processed: Processed) {
        let Some(device) = self.devices.get_mut(&worker) else { return };
        let Some(Errand { sent, purpose, .. }) = device.errand.take() else { return };
        let (waited, leaving) = (self.now - sent, device.leaving);
        let Purpose::Batch(serial, batch) = purpose else {
            device.history.round_trip = waited;
            return self.emit(Event::WorkerReady { worker, step: self.head.map_or(0, |h| h.step) });
        };
        // Fenced: the job may have ended meanwhile.
        if let Some(running) = self.running.get_mut(&serial) {
            match processed {
                Processed::Done { outputs, time } if outputs.len() as u64 == batch.len() => {
                    device.history.record(&running.job.task, batch.len(), time, waited);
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

    /// Offers a failed batch, and the rest of its device's range, to the others.
    pub(super) fn retry(
        &mut self,
        serial: Serial,
        mut batch: Stretch,
        device: WorkerId,
        cause: String,
    ) {
        let Some(running) = self.running.get_mut(&serial) else { return };
        let (id, items) = (running.job.id.clone(), batch.items.clone());
        tracing::warn!("job {id:?} failed at items {items:?} on {device}: {cause}");
        metrics::counter!("flockstep_scheduler_job_failures_total").increment(1);
        let is_last = batch.tries >= running.job.retries;
        batch.tries = batch.tries.saturating_add(1);
        if is_last {
            let error = JobError::Failed { id, items, tries: batch.tries, device, cause };
            return self.end(serial, Some(error));
        }
        *running.failures.entry(device).or_default() += 1;
        running.ledger.disown(device);
        running.ledger.give_back(batch);
    }

    /// Ends the jobs with items that no device has been able to take for `join_timeout`.
    pub(super) fn fail_stranded(&mut self) {
        let mut overdue = Vec::new();
        for (&serial, job) in &mut self.running {
            let fits = |memory| self.devices.values().any(|it| it.is_ready() && it.holds(memory));
            let unmet = job.ledger.orphans().map(|(_, memory)| memory).find(|&need| !fits(need));
            job.stranded = unmet.map(|_| job.stranded.unwrap_or(self.now));
            if job.stranded.is_some_and(|since| self.now - since >= self.config.join_timeout) {
                overdue.push((serial, job.job.id.clone(), unmet.flatten()));
            }
        }
        for (serial, id, memory) in overdue {
            let mut error = self.no_device(&id, memory);
            if let JobError::NoDevice { reason, .. } = &mut error {
                let waited = self.config.join_timeout;
                reason.insert_str(0, &format!("after {waited:?} (--join-timeout), "));
            }
            self.end(serial, Some(error));
        }
    }
}
