//! Follows a live run from beside its scheduler, on a thread of its own.
//!
//! Invariant: the scheduler never waits for it, and no failure here ends a run. A file that cannot
//! be written is given up with a warning, and a reading that finds the queue full is dropped.

mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::{io, thread};

use flockstep_core::{Port, WorkerId};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use writer::Writer;

use crate::metrics::Fleet;
use crate::view::View;
use crate::{Reading, Registry, Source, now};

const MAX_QUEUED_READINGS: usize = 2048;

/// What a monitor writes besides.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Files {
    /// The folder for TensorBoard.
    pub tensorboard: Option<PathBuf>,
    /// The file for Perfetto.
    pub trace: Option<PathBuf>,
}

/// Follows a live run. To drop it stops it, with nothing more written.
#[derive(Debug)]
pub struct Monitor {
    pub(crate) known: Arc<Known>,
    inbox: Inbox,
    /// To send asks for the last writes.
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

/// Takes workers' readings to a [`Monitor`].
#[derive(Debug, Clone)]
pub struct Inbox {
    /// `None` only wakes the thread.
    queue: SyncSender<Option<Heard>>,
    registry: Registry,
}

/// A worker's reading, and the scheduler's own at the time that it came.
#[derive(Debug)]
struct Heard {
    worker: WorkerId,
    reading: Reading,
    own: Reading,
}

#[derive(Debug)]
pub(crate) struct Known {
    pub source: Source,
    pub registry: Registry,
    pub view: Mutex<View>,
    pub fleet: Mutex<Fleet>,
    /// Until the journal has once been read to its end, the view is of some time in the past.
    pub has_caught_up: watch::Sender<bool>,
}

impl Monitor {
    /// Starts to follow `source`. `registry` has the scheduler's own metrics.
    pub fn start(
        source: Source,
        files: Files,
        registry: Registry,
        warnings: Port<String>,
    ) -> io::Result<Self> {
        registry.keep_spans(files.trace.is_some());
        let (readings, queue) = mpsc::sync_channel(MAX_QUEUED_READINGS);
        let ((stop, asked), (done, stopped)) = (oneshot::channel(), oneshot::channel());
        let (inbox, began) = (Inbox { queue: readings, registry: registry.clone() }, now());
        let (view, fleet, has_caught_up) = Default::default();
        let known = Arc::new(Known { source, registry, view, fleet, has_caught_up });
        let shared = Arc::clone(&known);
        thread::Builder::new().name("flockstep-monitor".into()).spawn(move || {
            Writer::new(shared, files, &warnings, began).run(&queue, asked);
            done.send(()).ok();
        })?;
        Ok(Self { known, inbox, stop, stopped })
    }

    /// Where workers' readings go.
    pub fn inbox(&self) -> Inbox {
        self.inbox.clone()
    }

    /// Brings the files up to date, and stops.
    pub async fn finish(self) {
        self.stop.send(()).ok();
        self.inbox.queue.try_send(None).ok();
        self.stopped.await.ok();
    }
}

impl Inbox {
    /// Takes a `reading` that has just come. It never waits.
    pub fn send(&self, worker: WorkerId, reading: Reading) {
        self.queue.try_send(Some(Heard { worker, reading, own: self.registry.read() })).ok();
    }
}
