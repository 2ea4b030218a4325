//! A job's life as its user sees it: submitted, awaited or cancelled, and freed.

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::job::{Assignment, Completed, ITEM_OVERHEAD, Job, JobError, Strategy};
use flockstep_core::message::admin::{Refusal, Request, Status};
use flockstep_core::message::job::{JobReply, JobRequest};

use super::devices::Device;
use super::ledger::Ledger;
use super::{Machine, Serial};

const DOES_NOT_TRAIN: &str = "this scheduler serves jobs, and does not train";

#[derive(Debug)]
pub(super) struct Running {
    pub(super) job: Job,
    pub(super) ledger: Ledger,
    pub(super) failures: BTreeMap<WorkerId, u64>,
    /// Since when it has had items that no device can take.
    pub(super) stranded: Option<Duration>,
    waiter: Option<Waiter>,
}

#[derive(Debug)]
struct Waiter {
    timeout: Duration,
    deadline: Duration,
    reply: JobReply<Vec<Completed>>,
}

/// A job that waits to be collected.
#[derive(Debug)]
pub(super) struct Ended {
    pub(super) at: Duration,
    bytes: u64,
    result: Result<Vec<Completed>, JobError>,
}

impl Running {
    pub(super) fn adapts(&self) -> bool {
        matches!(self.job.strategy, Strategy::Adaptive)
    }

    pub(super) fn failures_of(&self, worker: WorkerId) -> u64 {
        self.failures.get(&worker).copied().unwrap_or(0)
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.waiter.as_ref().map(|waiter| waiter.deadline)
    }
}

impl Machine {
    pub(super) fn serve(&mut self, request: Request) {
        match request {
            Request::Job(JobRequest::Devices { reply }) => {
                let ready = self.cluster.members.by_id().filter(|device| device.is_ready());
                let ready = ready.map(Device::status).collect();
                self.cluster.reply(reply, Ok(ready));
            }
            Request::Job(JobRequest::Submit { job, reply }) => {
                let verdict = self.submit(*job);
                self.cluster.reply(reply, verdict);
            }
            Request::Job(JobRequest::Wait { id, timeout, reply }) => self.wait(id, timeout, reply),
            Request::Job(JobRequest::Cancel { id, reply }) => {
                let verdict = self.cancel(id);
                self.cluster.reply(reply, verdict);
            }
            Request::Status(reply) => {
                let status = self.status();
                self.cluster.reply(reply, status);
            }
            Request::Save(reply) => self.cluster.reply(reply, Err(DOES_NOT_TRAIN.into())),
            Request::Rewind(_, reply) => self.cluster.reply(reply, Err("it serves jobs".into())),
            Request::Patch { reply, .. } => {
                self.cluster.reply(reply, Err(Refusal::Rejected(DOES_NOT_TRAIN.into())))
            }
        }
    }

    fn submit(&mut self, job: Job) -> Result<Vec<Assignment>, JobError> {
        if self.serial_of(&job.id).is_some() || self.ended.contains_key(&job.id) {
            return Err(JobError::DuplicateId { id: job.id });
        }
        if self.running.len() + self.ended.len() >= self.limits.jobs {
            return Err(JobError::TooManyJobs { limit: self.limits.jobs });
        }
        let limit = self.limits.result_bytes;
        if job.items.end.saturating_sub(job.items.start) > limit / ITEM_OVERHEAD {
            return Err(JobError::TooLarge { id: job.id, limit });
        }
        let batch_size = job.batch_size.unwrap_or(self.config.micro_batch_size).into();
        let assignments = self.plan(&job, batch_size)?;
        let (ledger, failures) = (Ledger::new(assignments.clone(), batch_size), BTreeMap::new());
        self.submissions += 1;
        let running = Running { job, ledger, failures, stranded: None, waiter: None };
        self.running.insert(self.submissions, running);
        Ok(assignments)
    }

    fn wait(&mut self, id: String, timeout: Duration, reply: JobReply<Vec<Completed>>) {
        let running = self.running.values_mut().find(|running| running.job.id == id);
        let answer = match (running, self.ended.remove(&id)) {
            (Some(Running { waiter: waiter @ None, .. }), _) => {
                let deadline = self.cluster.now().saturating_add(timeout);
                return *waiter = Some(Waiter { timeout, deadline, reply });
            }
            (Some(_), _) => Err(JobError::Awaited { id }),
            (None, Some(ended)) => ended.result,
            (None, None) => Err(JobError::UnknownId { id }),
        };
        self.cluster.reply(reply, answer);
    }

    pub(super) fn end_waits(&mut self) {
        let mut answers = Vec::new();
        for Running { job, ledger, waiter, .. } in self.running.values_mut() {
            if let Some(Waiter { timeout, reply, .. }) =
                waiter.take_if(|w| w.deadline <= self.cluster.now())
            {
                let (id, done, total) = (job.id.clone(), ledger.done, ledger.total);
                answers.push((reply, JobError::Timeout { id, timeout, done, total }));
            }
        }
        answers.into_iter().for_each(|(reply, error)| self.cluster.reply(reply, Err(error)));
    }

    fn cancel(&mut self, id: String) -> Result<(), JobError> {
        match self.serial_of(&id) {
            Some(serial) => self.end(serial, Some(JobError::Cancelled { id: id.clone() })),
            None if self.ended.contains_key(&id) => {}
            None => return Err(JobError::UnknownId { id }),
        }
        self.ended.remove(&id);
        Ok(())
    }

    /// Ends a job that has got more outputs, if they are its last or too many.
    pub(super) fn review(&mut self, serial: Serial) {
        let running = self.running.values().map(|running| running.ledger.bytes);
        let held: u64 = running.chain(self.ended.values().map(|ended| ended.bytes)).sum();
        let (Running { job, ledger, .. }, limit) =
            (&self.running[&serial], self.limits.result_bytes);
        if held > limit {
            self.end(serial, Some(JobError::TooLarge { id: job.id.clone(), limit }));
        } else if ledger.done == ledger.total {
            self.end(serial, None);
        }
    }

    /// Gives a job's result or `error` to its waiter, or else keeps that for one.
    pub(super) fn end(&mut self, serial: Serial, error: Option<JobError>) {
        let Some(Running { job, ledger, waiter, .. }) = self.running.remove(&serial) else {
            return;
        };
        let (outcome, bytes, result) = match error {
            None => ("completed", ledger.bytes, Ok(ledger.into_results())),
            Some(error @ JobError::Cancelled { .. }) => ("cancelled", 0, Err(error)),
            Some(error) => ("failed", 0, Err(error)),
        };
        metrics::counter!("flockstep_scheduler_jobs_total", "outcome" => outcome).increment(1);
        match waiter {
            Some(waiter) => self.cluster.reply(waiter.reply, result),
            None => {
                drop(self.ended.insert(job.id, Ended { at: self.cluster.now(), bytes, result }))
            }
        }
    }

    fn serial_of(&self, id: &str) -> Option<Serial> {
        self.running.iter().find(|(_, running)| running.job.id == id).map(|(&serial, _)| serial)
    }

    fn status(&self) -> Status {
        let (mut status, running, ended) =
            (Status::default(), self.running.len(), self.ended.len());
        status.state = format!("serving jobs ({running} running, {ended} to be collected)");
        (status.term, status.step) = (self.cluster.term(), self.head.map_or(0, |head| head.step));
        status.checkpoint = Some(status.step).filter(|&step| step > 0);
        let member = |device: &Device| device.member_status(status.step, self.cluster.now());
        status.workers = self.cluster.members.iter().map(member).collect();
        status.patches = self.patches.clone();
        status
    }
}
