//! A timeline of all processes, in the JSON trace format that Perfetto opens.
//!
//! Invariants:
//! - After each write the file is whole JSON, and a later scheduler carries it on.
//! - No two spans of one track overlap, as a viewer would drop one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use flockstep_core::WorkerId;
use serde_json::{Value, json};

use crate::Reading;
use crate::metrics::Series;

/// Perfetto's page holds little more.
const MAX_BYTES: u64 = 256 << 20;
/// Clocks that differ by fewer seconds are trusted more than the delay of a message.
const LEAST_SKEW: f64 = 0.05;
/// The tracks of one name in one process. A span that finds none free is left out.
const MAX_TRACKS: usize = 16;
const SCHEDULER: u64 = 1;
const ENDING: &str = r#"{"ph":"M","name":"process_name","pid":1,"args":{"name":"scheduler"}}]"#;
const LANES: [&str; 6] = ["device", "data", "reduce", "communication", "checkpoint", "steps"];

#[derive(Debug)]
pub(crate) struct Trace {
    file: File,
    /// Where the ending starts.
    offset: u64,
    processes: BTreeMap<u64, Process>,
}

#[derive(Debug)]
struct Process {
    /// The least that the scheduler's clock has been ahead of a reading's.
    behind: f64,
    /// For each lane, the microsecond from which each of its tracks is free.
    free: [Vec<u64>; LANES.len()],
}

impl Trace {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let start = file.metadata()?.len().saturating_sub(1 << 20);
        let mut tail = vec![0; 1 << 20];
        let length = file.read_at(&mut tail, start)?;
        let end = tail[..length].windows(2).rposition(|pair| pair == b",\n");
        let offset = end.map_or(2, |end| start + end as u64 + 2);
        file.set_len(offset)?;
        file.write_all_at(b"[\n", 0)?;
        let mut trace = Self { file, offset, processes: BTreeMap::new() };
        trace.append(&[]).map(|()| trace)
    }

    /// Marks a moment across all tracks.
    pub(crate) fn mark(&mut self, time: f64, text: &str) -> io::Result<()> {
        let ts = microseconds(time);
        self.append(&[json!({"ph": "i", "s": "g", "name": text, "pid": SCHEDULER, "ts": ts})])
    }

    /// Adds the spans of a `worker`'s `reading`, or of the scheduler's, which `arrived` then.
    pub(crate) fn write(
        &mut self,
        worker: Option<WorkerId>,
        reading: &Reading,
        arrived: f64,
    ) -> io::Result<()> {
        let (pid, mut events) = (worker.map_or(SCHEDULER, |id| u64::from(id.0) + 2), Vec::new());
        let name = |what, tid, name| json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}});
        let process = self.processes.entry(pid).or_insert_with(|| {
            events.extend(worker.map(|worker| name("process_name", 0, worker.to_string())));
            Process { behind: f64::INFINITY, free: Default::default() }
        });
        process.behind = process.behind.min(arrived - reading.time);
        let skew = if process.behind.abs() < LEAST_SKEW { 0.0 } else { process.behind };
        for span in &reading.spans {
            let Some((lane, title)) = reading.series.get(span.series as usize).and_then(place)
            else {
                continue;
            };
            let [start, end] =
                [span.end - span.seconds, span.end].map(|it| microseconds(it + skew));
            let free = &mut process.free[lane];
            // A span is recorded a little after it ends, so it may seem to reach into the next.
            let slack = (end.saturating_sub(start) / 4).min(2000);
            let track = free.iter().position(|&free| free <= start.saturating_add(slack));
            let track = track.unwrap_or(free.len());
            let tid = (lane * MAX_TRACKS + track + 1000) as u64;
            if track == MAX_TRACKS {
                continue;
            } else if track == free.len() {
                free.push(0);
                events.push(name("thread_name", tid, LANES[lane].into()));
            }
            let start = start.max(std::mem::replace(&mut free[track], end));
            let args = if span.step > 0 { json!({"step": span.step}) } else { json!({}) };
            events.push(json!({
                "ph": "X", "name": title, "pid": pid, "tid": tid,
                "ts": start, "dur": end.saturating_sub(start), "args": args,
            }));
        }
        self.append(&events)
    }

    fn append(&mut self, events: &[Value]) -> io::Result<()> {
        if self.offset > MAX_BYTES && !events.is_empty() {
            return Err(io::Error::other(format!("it has reached {} MiB", MAX_BYTES >> 20)));
        }
        let lines = String::from_iter(events.iter().map(|event| format!("{event},\n")));
        self.file.write_all_at(format!("{lines}{ENDING}").as_bytes(), self.offset)?;
        self.offset += lines.len() as u64;
        Ok(())
    }
}

/// The lane and the title of a histogram's spans.
fn place(series: &Series) -> Option<(usize, &str)> {
    let (lane, title) = match (series.name.strip_prefix("flockstep_")?, series.label("phase")) {
        (_, Some("reduce")) => ("reduce", "reduce"),
        ("device_phase_seconds", phase) => ("device", phase?),
        ("scheduler_phase_seconds", Some("save")) => ("checkpoint", "save"),
        ("scheduler_phase_seconds", phase) => ("steps", phase?),
        ("device_data_seconds", _) => ("data", "data"),
        ("comm_run_seconds", _) => ("communication", series.label("priority")?),
        ("checkpoint_seconds", _) => ("checkpoint", series.labels.first()?.1.as_str()),
        _ => return None,
    };
    Some((LANES.iter().position(|it| *it == lane)?, title))
}

fn microseconds(seconds: f64) -> u64 {
    (seconds * 1e6) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Registry;

    #[test]
    fn a_torn_trace_is_carried_on_with_overlaps_apart_and_a_wrong_clock_set_right() {
        let registry = Registry::default();
        registry.keep_spans(true);
        metrics::with_local_recorder(&registry, || {
            let task = metrics::histogram!("flockstep_comm_run_seconds", "priority" => "high");
            task.record_many(1.0, 3);
        });
        let mut reading = Reading { time: 20.0, ..registry.take() };
        reading.spans.iter_mut().zip([10.0, 10.5, 11.0]).for_each(|(span, end)| span.end = end);

        let file = tempfile::NamedTempFile::new().unwrap();
        Trace::open(file.path()).unwrap().mark(1.0, "a \"fault\",\n").unwrap();
        file.as_file().set_len(file.as_file().metadata().unwrap().len() - 9).unwrap();
        Trace::open(file.path()).unwrap().write(Some(WorkerId(0)), &reading, 120.0).unwrap();

        let events: Vec<Value> = serde_json::from_reader(file.reopen().unwrap()).unwrap();
        assert_eq!(events[0]["name"], "a \"fault\",\n");
        let spans = Vec::from_iter(events.iter().filter(|event| event["ph"] == "X"));
        let starts = Vec::from_iter(spans.iter().map(|span| span["ts"].as_u64().unwrap()));
        assert_eq!(starts, [109_000_000, 109_500_000, 110_000_000]);
        assert!(spans[0]["tid"] != spans[1]["tid"] && spans[0]["tid"] == spans[2]["tid"]);
    }
}
