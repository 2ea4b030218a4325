//! The workload that the run's owner builds for itself: first as a check, and then, if it wants
//! to, to follow the run's events.
//!
//! It lives on a thread of its own, because a framework may bind the thread that builds to its own
//! pool, and a workload need not be `Send`.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};

use flockstep_core::panic::panic_text;
use flockstep_core::workload::Built;
use flockstep_core::{Config, Factory, Revision, WorkloadError};
use flockstep_device::STACK_BYTES;

use crate::run_dir::EVENTS;
use crate::{Error, os};

/// Dropping it waits until the workload has seen the last event.
#[derive(Debug)]
pub struct Observer {
    built: Receiver<Result<(Revision, usize), WorkloadError>>,
    /// Known once the revision is.
    pub gradient_bytes: u64,
    journal: Option<SyncSender<(PathBuf, u64)>>,
    thread: Option<JoinHandle<()>>,
}

impl Observer {
    /// Starts to build the workload.
    pub fn start(factory: &Factory, config: &Config) -> Result<Self, Error> {
        let (factory, config) = (factory.clone(), config.clone());
        let (report, built) = mpsc::sync_channel(1);
        let (journal, told) = mpsc::sync_channel::<(PathBuf, u64)>(1);
        let observe = move || {
            let built = factory.build(&config);
            let found = built.as_ref().map(|it| (it.revision.clone(), it.spec.layout.elements()));
            report.send(found.map_err(Clone::clone)).ok();
            let Ok((journal, start)) = told.recv() else { return };
            let follow = |mut built: Built| {
                let hooks = built.workload.hooks();
                Ok((hooks.map_or(Ok(false), |hooks| hooks.observe(&journal, start))?, built))
            };
            match built.and_then(follow) {
                Ok((true, _kept)) => drop(told.recv()),
                Ok((false, _)) => {}
                Err(error) => tracing::warn!("if the workload has an on_event, it is off: {error}"),
            }
        };
        let thread = thread::Builder::new().name("flockstep-check".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn(observe).map_err(os("start a thread"))?;
        Ok(Self { built, gradient_bytes: 0, journal: Some(journal), thread: Some(thread) })
    }

    /// Waits for the workload to be built.
    pub fn revision(&mut self) -> Result<Revision, WorkloadError> {
        let (revision, elements) = self.built.recv().unwrap_or_else(|_| {
            let panic = self.thread.take().and_then(|thread| thread.join().err());
            let text = panic.as_deref().map_or("no message", panic_text);
            Err(WorkloadError::failed(format_args!("building the workload panicked: {text}")))
        })?;
        self.gradient_bytes = (elements * size_of::<f32>()) as u64;
        Ok(revision)
    }

    /// Offers the workload every event that `run_dir` gets from now on.
    pub fn follow(&self, run_dir: &Path) {
        let journal = run_dir.join(EVENTS);
        let start = journal.metadata().map_or(0, |file| file.len());
        self.journal.as_ref().map(|told| told.try_send((journal, start)));
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.journal = None;
        self.thread.take().map(JoinHandle::join);
    }
}
