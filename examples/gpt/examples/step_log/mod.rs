//! Lets a benchmark time these programs as it does a run: by `events.jsonl`.

use std::fs::OpenOptions;
use std::io::Write;
use std::time::UNIX_EPOCH;

/// Notes that a step has been made.
pub(crate) fn note() {
    let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let line = format!("{{\"event\":\"step_committed\",\"time\":{time}}}\n");
    let file = OpenOptions::new().create(true).append(true).open("events.jsonl");
    file.and_then(|mut file| file.write_all(line.as_bytes())).expect("the folder takes a file");
}
