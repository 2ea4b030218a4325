//! Follows a run's `events.jsonl`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use flockstep::{Event, WorkerId};
use serde::Deserialize;

use super::eventually;

/// The events of a run so far. Every method first reads what is new.
#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    bytes_read: u64,
    events: Vec<(f64, Event)>,
    /// Where [`Journal::next`] starts to look.
    cursor: usize,
}

/// A worker of the latest scheduler, as the events show it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Member {
    /// Its id.
    pub id: WorkerId,
    /// Its process.
    pub pid: u32,
    /// Whether its replica has been checked.
    pub ready: bool,
}

#[derive(Deserialize)]
struct Line {
    time: f64,
    #[serde(flatten)]
    event: Event,
}

impl Journal {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, bytes_read: 0, events: Vec::new(), cursor: 0 }
    }

    /// Every event, after its time in Unix seconds.
    pub fn events(&mut self) -> &[(f64, Event)] {
        let mut new = Vec::new();
        if let Ok(mut file) = File::open(&self.path) {
            file.seek(SeekFrom::Start(self.bytes_read)).unwrap();
            file.read_to_end(&mut new).unwrap();
        }
        for line in new.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"))
        {
            let Line { time, event } = serde_json::from_slice(line)
                .unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(line)));
            self.events.push((time, event));
            self.bytes_read += line.len() as u64;
        }
        &self.events
    }

    /// What `pick` makes of each event that it accepts. See [`all!`](crate::all).
    pub fn select<T>(&mut self, pick: impl Fn(&Event) -> Option<T>) -> Vec<T> {
        self.events().iter().filter_map(|(_, event)| pick(event)).collect()
    }

    /// Waits for the next event that `pick` accepts. See [`next!`](crate::next).
    #[track_caller]
    pub fn next<T>(&mut self, what: &str, pick: impl Fn(&Event) -> Option<T>) -> T {
        eventually(what, || {
            self.events();
            while let Some((_, event)) = self.events.get(self.cursor) {
                self.cursor += 1;
                match (pick(event), event) {
                    (Some(found), _) => return Some(found),
                    (_, Event::RunFailed { cause }) => {
                        panic!("no {what}, as the run failed: {cause}")
                    }
                    _ => {}
                }
            }
            None
        })
    }

    /// Makes [`next`](Self::next) pass over the events so far.
    pub fn skip_to_end(&mut self) {
        self.cursor = self.events().len();
    }

    /// Waits for `steps` commits after those so far, and returns the last one's step.
    #[track_caller]
    pub fn advance(&mut self, steps: u64) -> u64 {
        self.skip_to_end();
        let mut last = 0;
        for _ in 0..steps {
            last = self.next("a commit", |event| match event {
                Event::StepCommitted { step, .. } => Some(*step),
                _ => None,
            });
        }
        last
    }

    /// The latest scheduler's address and process.
    #[track_caller]
    pub fn scheduler(&mut self) -> (String, u32) {
        eventually("a scheduler", || {
            self.events().iter().rev().find_map(|(_, event)| match event {
                Event::SchedulerStarted { address, pid, .. } => Some((address.clone(), *pid)),
                _ => None,
            })
        })
    }

    /// The longest time between two commits so far, in seconds.
    pub fn longest_pause(&mut self) -> f64 {
        let commits =
            self.events().iter().filter(|(_, it)| matches!(it, Event::StepCommitted { .. }));
        let times = Vec::from_iter(commits.map(|(time, _)| time));
        times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max)
    }

    /// Panics unless the events are those of one scheduler at a time.
    #[track_caller]
    pub fn assert_one_writer_at_a_time(&mut self) {
        let (mut last_term, mut last_step) = (0, None);
        for (_, event) in self.events() {
            match *event {
                Event::SchedulerStarted { term, .. } => {
                    assert!(term > last_term, "term {term} after {last_term}");
                    (last_term, last_step) = (term, None);
                }
                Event::TrainingStarted { step, .. } => last_step = Some(step),
                Event::StepCommitted { step, .. } => {
                    assert_eq!(last_step.replace(step), Some(step - 1), "in term {last_term}");
                }
                _ => {}
            }
        }
    }

    /// The latest scheduler's members, in rank order.
    pub fn members(&mut self) -> Vec<Member> {
        let mut members: Vec<Member> = Vec::new();
        for (_, event) in self.events() {
            match *event {
                Event::SchedulerStarted { .. } => members.clear(),
                Event::WorkerJoined { worker, pid, .. } => {
                    members.push(Member { id: worker, pid, ready: false });
                }
                Event::WorkerLeft { worker, .. } => members.retain(|member| member.id != worker),
                Event::WorkerReady { worker, .. } => {
                    members.iter_mut().filter(|m| m.id == worker).for_each(|m| m.ready = true);
                }
                _ => {}
            }
        }
        members
    }

    /// Waits until there are exactly `count` members, all ready, and returns them.
    #[track_caller]
    pub fn ready(&mut self, count: usize) -> Vec<Member> {
        eventually(&format!("{count} ready workers"), || {
            Some(self.members()).filter(|all| all.len() == count && all.iter().all(|m| m.ready))
        })
    }
}
