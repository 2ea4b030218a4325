//! The caller's handle on a cluster for jobs.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use flockstep_core::Port;
use flockstep_core::job::{Assignment, Completed, DeviceStatus, Job, JobError};
use flockstep_core::message::admin::Request;
use flockstep_core::message::control::SchedulerMsg;
use flockstep_core::message::job::{JobReply, JobRequest};
use flockstep_run::{Cause, Error, os};

use super::host::Host;
use super::readiness::Readiness;

/// A scheduler that serves jobs, with this process's devices. It stops when it is dropped.
///
/// Its methods block, and any number of threads may call them at once.
#[derive(Debug)]
pub struct Cluster {
    scheduler: Port<SchedulerMsg>,
    address: Option<SocketAddr>,
    readiness: Arc<Readiness>,
    thread: Option<JoinHandle<()>>,
}

impl Cluster {
    pub(super) fn start(host: Host) -> Result<Self, Error> {
        let (readiness, devices) = (Arc::<Readiness>::default(), host.devices.len() as u32);
        let ((opened, opening), shared) = (mpsc::sync_channel(1), Arc::clone(&readiness));
        // The caller may be inside an async runtime, where another cannot be started.
        let thread = std::thread::Builder::new().name("flockstep-jobs".into());
        let thread =
            thread.spawn(move || host.run(shared, &opened)).map_err(os("start a thread"))?;
        let panicked = |_| Cause::Failed("the cluster's thread panicked".into());
        let (scheduler, address) = opening.recv().map_err(panicked)??;
        let cluster = Self { scheduler, address, readiness, thread: Some(thread) };
        cluster.readiness.await_start(devices)?;
        Ok(cluster)
    }

    /// The address that it is bound to, if it [listens](super::Setup::listen).
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// The devices that are ready, by id.
    pub fn devices(&self) -> Result<Vec<DeviceStatus>, JobError> {
        self.ask(|reply| JobRequest::Devices { reply })
    }

    /// The same, once there are at least `count`.
    pub fn wait_for_devices(
        &self,
        count: usize,
        timeout: Duration,
    ) -> Result<Vec<DeviceStatus>, JobError> {
        self.readiness.await_devices(count, timeout)?;
        self.devices()
    }

    /// Starts `job`, and returns its assignments.
    pub fn submit(&self, job: Job) -> Result<Vec<Assignment>, JobError> {
        self.ask(|reply| JobRequest::Submit { job: Box::new(job), reply })
    }

    /// Waits for the end of job `id`, frees it, and returns a result for each assignment, in their
    /// order. After a [timeout](JobError::Timeout) the job goes on, and may be awaited again.
    pub fn wait(&self, id: &str, timeout: Duration) -> Result<Vec<Completed>, JobError> {
        self.ask(|reply| JobRequest::Wait { id: id.into(), timeout, reply })
    }

    /// Gives up job `id`, and frees it. Devices finish the batches that they have in hand.
    pub fn cancel(&self, id: &str) -> Result<(), JobError> {
        self.ask(|reply| JobRequest::Cancel { id: id.into(), reply })
    }

    /// Gives up all jobs, dismisses all devices, and stops. Dropping the cluster does the same.
    pub fn shutdown(self) {}

    fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(JobReply<T>) -> JobRequest,
    ) -> Result<T, JobError> {
        let (answer, answered) = mpsc::sync_channel(1);
        let reply = Port::new(move |value| drop(answer.try_send(value)));
        self.scheduler.send(SchedulerMsg::Admin(Request::Job(request(reply))));
        answered.recv().unwrap_or(Err(JobError::Stopped))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.scheduler.send(SchedulerMsg::Drain);
        drop(self.thread.take().map(JoinHandle::join));
    }
}
