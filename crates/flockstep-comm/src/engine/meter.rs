//! The endpoint's statistics, kept for [`CommStats`] and published through `metrics`.

use std::time::Instant;

use flockstep_core::message::comm::{CommStats, Priority};
use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

use crate::link::{Link, Links};

#[derive(Debug)]
pub(super) struct Meter {
    /// Its byte counts are those of the links that have closed.
    stats: CommStats,
    /// The bytes sent and received that the counters know of.
    published: (u64, u64),
    done: Counter,
    failed: Counter,
    sent: Counter,
    received: Counter,
    saved: Counter,
    links_closed: Counter,
    /// In the order of [`Priority`].
    queues: [Queue; 4],
}

/// The tasks of one priority.
#[derive(Debug)]
struct Queue {
    queued: Gauge,
    started: Gauge,
    waiting: Histogram,
    running: Histogram,
}

impl Meter {
    pub(super) fn new() -> Self {
        Self {
            stats: CommStats::default(),
            published: (0, 0),
            done: counter!("flockstep_comm_tasks_done_total"),
            failed: counter!("flockstep_comm_tasks_failed_total"),
            sent: counter!("flockstep_comm_sent_bytes_total"),
            received: counter!("flockstep_comm_received_bytes_total"),
            saved: counter!("flockstep_comm_saved_bytes_total"),
            links_closed: counter!("flockstep_comm_links_closed_total"),
            queues: ["low", "normal", "high", "critical"].map(|priority| Queue {
                queued: gauge!("flockstep_comm_tasks_queued", "priority" => priority),
                started: gauge!("flockstep_comm_tasks_running", "priority" => priority),
                waiting: histogram!("flockstep_comm_wait_seconds", "priority" => priority),
                running: histogram!("flockstep_comm_run_seconds", "priority" => priority),
            }),
        }
    }

    pub(super) fn submitted(&mut self, priority: Priority) {
        self.stats.queued += 1;
        self.stats.peak_queued = self.stats.peak_queued.max(self.stats.queued);
        self.queues[priority as usize].queued.increment(1);
    }

    pub(super) fn started(&mut self, priority: Priority) {
        self.stats.queued -= 1;
        self.stats.running += 1;
        self.stats.peak_running = self.stats.peak_running.max(self.stats.running);
        let queue = &self.queues[priority as usize];
        queue.queued.decrement(1);
        queue.started.increment(1);
    }

    pub(super) fn ended(
        &mut self,
        priority: Priority,
        created: Instant,
        started: Option<Instant>,
        succeeded: bool,
    ) {
        let (now, queue) = (Instant::now(), &self.queues[priority as usize]);
        let waited = started.unwrap_or(now) - created;
        self.stats.time_waiting += waited;
        queue.waiting.record(waited);
        if let Some(started) = started {
            self.stats.running -= 1;
            self.stats.time_running += now - started;
            queue.running.record(now - started);
            queue.started.decrement(1);
        } else {
            self.stats.queued -= 1;
            queue.queued.decrement(1);
        }
        self.count(succeeded);
    }

    pub(super) fn count(&mut self, succeeded: bool) {
        let (total, counter) = if succeeded {
            (&mut self.stats.done, &self.done)
        } else {
            (&mut self.stats.failed, &self.failed)
        };
        *total += 1;
        counter.increment(1);
    }

    pub(super) fn saved(&mut self, bytes: usize) {
        self.stats.bytes_saved += bytes as u64;
        self.saved.increment(bytes as u64);
    }

    pub(super) fn closed(&mut self, link: &Link) {
        self.stats.bytes_sent += link.stats.bytes_sent;
        self.stats.bytes_received += link.stats.bytes_received;
        self.links_closed.increment(1);
    }

    /// Brings the byte counters up to date.
    pub(super) fn publish(&mut self, links: &Links) {
        let closed = (self.stats.bytes_sent, self.stats.bytes_received);
        let (sent, received) = links.values().fold(closed, |(sent, received), link| {
            (sent + link.stats.bytes_sent, received + link.stats.bytes_received)
        });
        self.sent.increment(sent - self.published.0);
        self.received.increment(received - self.published.1);
        self.published = (sent, received);
    }

    pub(super) fn snapshot(&mut self, links: &Links) -> CommStats {
        self.publish(links);
        let mut stats = self.stats.clone();
        (stats.bytes_sent, stats.bytes_received) = self.published;
        stats.unmatched = links.values().map(|link| link.early.len()).sum();
        stats.links = links.values().map(Link::snapshot).collect();
        stats
    }
}
