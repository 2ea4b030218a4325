//! `events.jsonl`: one event a line, each in one write.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use flockstep_core::Event;
use serde::Serialize;

use super::{EVENTS, RunDirError, failed_to};
use crate::{outcome, step_of};

/// How far back the latest step is looked for: enough for the events of thousands of workers.
const TAIL_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    file: File,
    /// Whether the file may end in part of a line, left by a crash or a full disk.
    torn: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    event: &'a Event,
    time: f64,
}

impl Journal {
    pub fn open(dir: &Path) -> Result<Self, RunDirError> {
        let path = dir.join(EVENTS);
        let file = File::options().read(true).append(true).create(true).open(&path);
        Ok(Self { file: file.map_err(failed_to("open", &path))?, path, torn: true })
    }

    pub fn append(&mut self, event: &Event) -> Result<(), RunDirError> {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let written = self.write(&Line { event, time });
        self.torn = written.is_err() && self.cut_torn_line().is_err();
        written.map_err(failed_to("write", &self.path))
    }

    /// Whether its name is gone, or is another file's.
    pub(crate) fn is_gone(&self) -> bool {
        match self.path.metadata() {
            Ok(named) => self.file.metadata().is_ok_and(|own| own.ino() != named.ino()),
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }

    /// Goes on under its name. If that has no events, it gets those so far, which an open file keeps.
    pub(crate) fn restore(&mut self) -> Result<(), RunDirError> {
        let mut old =
            std::mem::replace(self, Self::open(self.path.parent().unwrap_or(&self.path))?);
        if self.file.metadata().is_ok_and(|new| new.len() == 0) {
            // Training outlasts a journal that cannot be written.
            drop(old.file.rewind().and_then(|()| io::copy(&mut old.file, &mut self.file)));
        }
        Ok(())
    }

    /// The step that the run had reached if its last scheduler died, and otherwise 0.
    pub fn interrupted_at(dir: &Path) -> u64 {
        Self::latest(dir, |event| step_of(&event).or(outcome(&event).map(|_| 0))).unwrap_or(0)
    }

    /// Whether the last scheduler has ended the run, and so wants no successor.
    pub fn has_ended(dir: &Path) -> bool {
        Self::latest(dir, |event| Some(outcome(&event).is_some())).unwrap_or(false)
    }

    /// What `find` makes of the last event that it knows. It is only a hint, so a journal that
    /// cannot be read has none.
    pub fn latest<T>(dir: &Path, find: impl FnMut(Event) -> Option<T>) -> Option<T> {
        let tail = File::open(dir.join(EVENTS)).and_then(|file| {
            let length = file.metadata()?.len();
            let mut tail = vec![0; length.min(TAIL_BYTES) as usize];
            let start = length - tail.len() as u64;
            file.read_exact_at(&mut tail, start).map(|()| tail)
        });
        let tail = tail.unwrap_or_default();
        let lines = tail.rsplit(|&byte| byte == b'\n');
        lines.filter_map(|line| serde_json::from_slice(line).ok()).find_map(find)
    }

    fn write(&mut self, line: &Line) -> io::Result<()> {
        if self.torn {
            self.cut_torn_line()?;
        }
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        self.file.write_all(&bytes)
    }

    fn cut_torn_line(&self) -> io::Result<()> {
        let length = self.file.metadata()?.len();
        let (mut end, mut block) = (length, [0; 4096]);
        while end > 0 {
            let start = end.saturating_sub(block.len() as u64);
            let block = &mut block[..(end - start) as usize];
            self.file.read_exact_at(block, start)?;
            if let Some(newline) = block.iter().rposition(|&byte| byte == b'\n') {
                end = start + newline as u64 + 1;
                break;
            }
            end = start;
        }
        if end < length { self.file.set_len(end) } else { Ok(()) }
    }
}
