//! Reads `events.jsonl` as it grows.
//!
//! Invariant: it moves on by whole lines only, so it never sees a torn one that is later cut off.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use flockstep_core::Event;
use serde::Deserialize;

/// The most that is read at once. A longer line is skipped.
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Debug, Deserialize)]
pub(crate) struct Line {
    pub time: f64,
    #[serde(flatten)]
    pub event: Event,
    /// For a commit, the seconds since the one before or since training started, if any passed.
    /// A step whose data is left out does no work, and has none.
    #[serde(skip)]
    pub took: Option<f64>,
}

/// The lines that are not events which this release knows.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Skipped {
    pub count: u64,
    /// The number of the first, from 1.
    pub first: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Follower {
    path: PathBuf,
    offset: u64,
    lines: u64,
    step_began: Option<f64>,
    pub skipped: Option<Skipped>,
}

impl Follower {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    /// The next events that it knows, or `None` at the end of what is written so far.
    pub(crate) fn next(&mut self) -> io::Result<Option<Vec<Line>>> {
        let chunk = self.read()?;
        Ok(match chunk.iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => Some(self.take(&chunk[..=newline])),
            None if chunk.len() as u64 == CHUNK_BYTES => {
                self.offset += CHUNK_BYTES;
                Some(Vec::new())
            }
            None => None,
        })
    }

    /// The event on a last line that has no end, for a reader that will not come back.
    pub(crate) fn rest(&mut self) -> io::Result<Vec<Line>> {
        self.read().map(|chunk| self.take(&chunk))
    }

    fn read(&mut self) -> io::Result<Vec<u8>> {
        let file = File::open(&self.path)?;
        let end = file.metadata()?.len();
        // A journal that was emptied, as log rotation does, is followed from its new end.
        self.offset = self.offset.min(end);
        let mut chunk = vec![0; (end - self.offset).min(CHUNK_BYTES) as usize];
        let length = file.read_at(&mut chunk, self.offset)?;
        chunk.truncate(length);
        Ok(chunk)
    }

    fn take(&mut self, bytes: &[u8]) -> Vec<Line> {
        self.offset += bytes.len() as u64;
        let text = String::from_utf8_lossy(bytes);
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| self.parse(line)).collect()
    }

    fn parse(&mut self, text: &str) -> Option<Line> {
        self.lines += 1;
        let Ok(mut line) = serde_json::from_str::<Line>(text) else {
            if !text.trim().is_empty() {
                self.skipped.get_or_insert(Skipped { count: 0, first: self.lines }).count += 1;
            }
            return None;
        };
        match line.event {
            Event::TrainingStarted { .. } => self.step_began = Some(line.time),
            Event::StepLeftOut { .. } => self.step_began = None,
            Event::StepCommitted { .. } => {
                let took = self.step_began.replace(line.time).map(|began| line.time - began);
                line.took = took.filter(|&seconds| seconds > 0.0);
            }
            _ => {}
        }
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn torn_unknown_and_endless_lines_cost_no_other() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut follower = Follower::new(file.path().into());
        let mut times_in = |text: &str| {
            std::fs::write(file.path(), text).unwrap();
            let lines = std::iter::from_fn(|| follower.next().unwrap()).flatten();
            Vec::from_iter(lines.map(|line| line.time))
        };
        let line =
            |time| format!("{{\"event\":\"checkpoint_saved\",\"step\":1,\"time\":{time}}}\n");
        assert_eq!(times_in(&format!("{}{{\"event\":\"torn", line(1))), [1.0]);
        let (unknown, endless) = ("{\"event\":\"new\",\"time\":9}", "x".repeat(3 << 20));
        let text = format!("{}{}{unknown}\n{endless}\n{}", line(1), line(2), line(3));
        assert_eq!(times_in(&text), [2.0, 3.0]);
        assert!(times_in("").is_empty());
        assert_eq!(times_in(&line(4)), [4.0], "it follows a journal that was emptied");
    }
}
