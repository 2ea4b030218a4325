//! Batches that have failed, and items that no device can take.

use flockstep_core::WorkerId;
use flockstep_core::job::JobError;

use super::ledger::Stretch;
use super::{Machine, Serial};

impl Machine {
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
            let fits =
                |memory| self.cluster.members.by_id().any(|it| it.is_ready() && it.holds(memory));
            let unmet = job.ledger.orphans().map(|(_, memory)| memory).find(|&need| !fits(need));
            job.stranded = unmet.map(|_| job.stranded.unwrap_or(self.cluster.now()));
            if job
                .stranded
                .is_some_and(|since| self.cluster.now() - since >= self.config.join_timeout)
            {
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
