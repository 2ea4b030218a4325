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
}

#[derive(Debug)]
pub(crate) struct Follower {
    path: PathBuf,
    offset: u64,
}

impl Follower {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, offset: 0 }
    }

    /// The next events that it knows, or `None` at the end of what is written so far.
    pub(crate) fn next(&mut self) -> io::Result<Option<Vec<Line>>> {
        let file = File::open(&self.path)?;
        let left = file.metadata()?.len().saturating_sub(self.offset);
        let mut chunk = vec![0; left.min(CHUNK_BYTES) as usize];
        let length = file.read_at(&mut chunk, self.offset)?;
        let end = match chunk[..length].iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => newline + 1,
            None if length as u64 == CHUNK_BYTES => length,
            None => return Ok(None),
        };
        self.offset += end as u64;
        let text = String::from_utf8_lossy(&chunk[..end]);
        Ok(Some(text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()))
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
    }
}
