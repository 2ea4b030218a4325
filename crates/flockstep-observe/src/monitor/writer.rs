//! A monitor's thread: it takes events and readings, and writes the files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use flockstep_core::Port;
use tokio::sync::oneshot;

use super::{Files, Heard, Known};
use crate::journal::Follower;
use crate::metrics::Usage;
use crate::tensorboard::TensorBoard;
use crate::trace::Trace;

const LOOK_EVERY: Duration = Duration::from_millis(500);
const SAVE_USAGE_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Writer {
    known: Arc<Known>,
    follower: Follower,
    board: Sink<TensorBoard>,
    trace: Sink<Trace>,
    usage: Sink<PathBuf>,
    /// What the schedulers before this one measured.
    earlier: Usage,
    /// Older events are not marked in the trace again.
    began: f64,
}

impl Writer {
    pub(super) fn new(
        known: Arc<Known>,
        files: Files,
        warnings: &Port<String>,
        began: f64,
    ) -> Self {
        Self {
            follower: Follower::new(known.source.journal.clone()),
            board: Sink::open(files.tensorboard, TensorBoard::open, warnings),
            trace: Sink::open(files.trace, Trace::open, warnings),
            usage: Sink::open(Some(known.source.usage.clone()), |it| Ok(it.into()), warnings),
            earlier: Usage::read(&known.source.usage),
            known,
            began,
        }
    }

    pub(super) fn run(mut self, queue: &Receiver<Option<Heard>>, mut stop: oneshot::Receiver<()>) {
        if self.catch_up() {
            self.board.write(|board| board.trim());
        }
        self.known.has_caught_up.send_replace(true);
        let (mut look_at, mut saved) = (Instant::now() + LOOK_EVERY, Instant::now());
        loop {
            let heard = queue.recv_timeout(look_at.saturating_duration_since(Instant::now()));
            let is_last = match stop.try_recv() {
                Ok(()) => true,
                Err(oneshot::error::TryRecvError::Closed) => return,
                Err(_) => matches!(heard, Err(RecvTimeoutError::Disconnected)),
            };
            let rest = is_last.then(|| queue.try_iter()).into_iter().flatten();
            for Heard { worker, mut reading, own } in heard.into_iter().chain(rest).flatten() {
                self.trace.write(|trace| trace.write(Some(worker), &reading, own.time));
                reading.spans = Vec::new();
                self.known.fleet.lock().hear(worker, reading, &own);
            }
            if is_last || Instant::now() >= look_at {
                self.catch_up();
                self.trace.write(|trace| {
                    let own = self.known.registry.take();
                    trace.write(None, &own, own.time)
                });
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
            let (mut view, mut marks) = (self.known.view.lock(), Vec::new());
            for line in &lines {
                let words = view.apply(line, self.known.source.describe);
                marks.extend(words.filter(|_| line.time >= self.began).map(|it| (line.time, it)));
            }
            drop(view);
            self.trace.write(|trace| marks.iter().try_for_each(|it| trace.mark(it.0, &it.1)));
        }
    }

    fn save_usage(&mut self) {
        let mut usage = self.known.fleet.lock().overall();
        if !usage.is_empty() {
            usage.add(&self.earlier, |worker| self.known.view.lock().workers.has(worker));
            self.usage.write(|path| usage.write(path));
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
