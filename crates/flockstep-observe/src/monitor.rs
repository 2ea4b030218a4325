//! The thread that follows a run, beside its scheduler, and writes its files.
//!
//! Invariant: the scheduler never waits for it, and no failure here ends a run. A file that cannot
//! be written is given up with a warning, and a reading that finds the queue full is dropped.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use flockstep_core::{Event, Port, WorkerId};
use tokio::sync::oneshot;

use crate::journal::{Follower, Line};
use crate::metrics::Fleet;
use crate::tensorboard::TensorBoard;
use crate::trace::Trace;
use crate::view::View;
use crate::{Reading, Registry, lock, now};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const SAVE_USAGE_EVERY: Duration = Duration::from_secs(10);
const MAX_QUEUED_READINGS: usize = 2048;

/// A run, as it is found on disk.
#[derive(Debug, Clone)]
pub struct Source {
    /// What the page calls it.
    pub name: String,
    /// Its `events.jsonl`.
    pub journal: PathBuf,
    /// Where a monitor keeps how the workers spent their time, for a report.
    pub usage: PathBuf,
    /// The words for an event that users are told of, given whether training has started.
    pub describe: fn(&Event, bool) -> Option<String>,
}

/// What a monitor writes besides.
#[derive(Debug, Clone, Default)]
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
pub struct Inbox(SyncSender<Option<(WorkerId, Reading, Reading)>>, Registry);

#[derive(Debug)]
pub(crate) struct Known {
    pub source: Source,
    pub registry: Registry,
    pub view: Mutex<View>,
    pub fleet: Mutex<Fleet>,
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
        let (inbox, began) = (Inbox(readings, registry.clone()), now());
        let known = Known { source, registry, view: Mutex::default(), fleet: Mutex::default() };
        let known = Arc::new(known);
        let shared = Arc::clone(&known);
        thread::Builder::new().name("flockstep-monitor".into()).spawn(move || {
            let scribe = Scribe {
                follower: Follower::new(shared.source.journal.clone()),
                board: Sink::open(files.tensorboard, TensorBoard::open, &warnings),
                trace: Sink::open(files.trace, Trace::open, &warnings),
                usage: Sink::open(Some(shared.source.usage.clone()), |it| Ok(it.into()), &warnings),
                known: shared,
                began,
            };
            scribe.run(&queue, asked);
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
        self.inbox.0.try_send(None).ok();
        self.stopped.await.ok();
    }
}

impl Inbox {
    /// Takes a `reading` that has just come. It never waits.
    pub fn send(&self, worker: WorkerId, reading: Reading) {
        self.0.try_send(Some((worker, reading, self.1.read()))).ok();
    }
}

struct Scribe {
    known: Arc<Known>,
    follower: Follower,
    board: Sink<TensorBoard>,
    trace: Sink<Trace>,
    usage: Sink<PathBuf>,
    began: f64,
}

impl Scribe {
    fn run(
        mut self,
        queue: &Receiver<Option<(WorkerId, Reading, Reading)>>,
        mut stop: oneshot::Receiver<()>,
    ) {
        if self.catch_up() {
            self.board.write(|board| board.trim());
        }
        let (mut look_at, mut saved) = (Instant::now() + LOOK_EVERY, Instant::now());
        loop {
            let heard = queue.recv_timeout(look_at.saturating_duration_since(Instant::now()));
            let is_last = match stop.try_recv() {
                Ok(()) => true,
                Err(oneshot::error::TryRecvError::Closed) => return,
                Err(_) => matches!(heard, Err(RecvTimeoutError::Disconnected)),
            };
            let rest = is_last.then(|| queue.try_iter()).into_iter().flatten();
            for (worker, mut reading, own) in heard.into_iter().chain(rest).flatten() {
                self.trace.write(|trace| trace.write(Some(worker), &reading, own.time));
                reading.spans = Vec::new();
                lock(&self.known.fleet).hear(worker, reading, &own);
            }
            if is_last || Instant::now() >= look_at {
                self.catch_up();
                let own = self.known.registry.take();
                self.trace.write(|trace| trace.write(None, &own, own.time));
                look_at = Instant::now() + LOOK_EVERY;
            }
            if is_last || saved.elapsed() >= SAVE_USAGE_EVERY {
                self.save_usage();
                saved = Instant::now();
            }
            if is_last {
                return;
            }
        }
    }

    /// Says whether it came to the journal's end.
    fn catch_up(&mut self) -> bool {
        loop {
            let lines = match self.follower.next() {
                Ok(Some(lines)) => lines,
                end => return end.is_ok(),
            };
            self.board.write(|board| board.write(&lines));
            let (mut view, mut marks) = (lock(&self.known.view), Vec::new());
            for line @ Line { time, event } in &lines {
                let words = (self.known.source.describe)(event, view.is_training());
                marks.extend(words.clone().filter(|_| *time >= self.began).map(|it| (*time, it)));
                view.apply(line, words);
            }
            drop(view);
            self.trace.write(|trace| marks.iter().try_for_each(|it| trace.mark(it.0, &it.1)));
        }
    }

    fn save_usage(&mut self) {
        let usage = lock(&self.known.fleet).overall();
        // A launch that trains nothing leaves the figures of the one that did.
        if !usage.is_empty() {
            self.usage.write(|path| {
                let draft = path.with_extension("tmp");
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(&draft, serde_json::to_vec(&usage)?)?;
                fs::rename(draft, path)
            });
        }
    }
}

/// A file that is written until that fails.
struct Sink<T> {
    open: Option<(T, PathBuf)>,
    warnings: Port<String>,
}

impl<T> Sink<T> {
    fn open(path: Option<PathBuf>, open: fn(&Path) -> io::Result<T>, to: &Port<String>) -> Self {
        let mut sink = Self { open: None, warnings: to.clone() };
        if let Some(path) = path {
            sink.open = open(&path).map_err(|error| sink.warn(&path, &error)).ok().zip(Some(path));
        }
        sink
    }

    fn write(&mut self, write: impl FnOnce(&mut T) -> io::Result<()>) {
        if let Some(Err(error)) = self.open.as_mut().map(|(file, _)| write(file))
            && let Some((_, path)) = self.open.take()
        {
            self.warn(&path, &error);
        }
    }

    fn warn(&self, path: &Path, error: &io::Error) {
        self.warnings.send(format!("{} is no longer written: {error}", path.display()));
    }
}
