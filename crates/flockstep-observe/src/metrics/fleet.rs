//! The latest reading of each worker, and where its time goes.
//!
//! Figures are differences between two readings that each came soon after a commit, so they cover
//! whole steps however long those are.

use std::collections::{BTreeMap, VecDeque};

use flockstep_core::WorkerId;
use serde::{Deserialize, Serialize};

use super::Reading;

/// Recent figures are over about this many seconds, or over one step if that is longer.
const WINDOW: f64 = 10.0;
/// The metrics of a worker that is silent for this many seconds are no longer exposed.
const STALE_AFTER: f64 = 10.0;
/// The most silent workers that are remembered.
const MAX_SILENT: usize = 256;
const PRIORITIES: [&str; 4] = ["critical", "high", "normal", "low"];

#[derive(Debug, Default)]
pub(crate) struct Fleet(BTreeMap<WorkerId, Worker>);

#[derive(Debug)]
struct Worker {
    heard: f64,
    latest: Reading,
    /// Its first reading, and then its first once it has computed.
    first: Mark,
    recent: VecDeque<Mark>,
}

/// Totals since a worker started, with the scheduler's at that time.
#[derive(Debug, Clone, Copy, Default)]
struct Mark {
    uptime: f64,
    steps: f64,
    reducing: f64,
    micro_batches: f64,
    data: f64,
    compute: f64,
    update: f64,
    other: f64,
    /// For each priority: the tasks that have ended, and their seconds queued and running.
    tasks: [[f64; 3]; 4],
}

/// How the workers spent some stretch of time.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    workers: BTreeMap<u32, Spent>,
    queues: Vec<Queue>,
}

/// The mean of so many `steps` of one worker: its micro-batches, and its seconds.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Spent {
    steps: f64,
    micro_batches: f64,
    data: f64,
    compute: f64,
    communication: f64,
    update: f64,
    other: f64,
    waiting: f64,
}

/// The communication tasks of one priority, over all workers. The times are means.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Queue {
    priority: String,
    queued: f64,
    running: f64,
    tasks: f64,
    wait: f64,
    run: f64,
}

impl Fleet {
    /// Takes a worker's `reading`, which came when the scheduler's `own` was made.
    pub(crate) fn hear(&mut self, id: WorkerId, latest: Reading, own: &Reading) {
        let mark = Mark::new(&latest, own);
        let (mut first, mut recent) = match self.0.remove(&id) {
            Some(known) if known.latest.uptime <= latest.uptime => (known.first, known.recent),
            _ => (mark, VecDeque::from([mark])),
        };
        if let Some(&last) = recent.back().filter(|last| last.steps < mark.steps) {
            // The time that it took to start is no part of a step.
            if first.micro_batches == 0.0 && last.micro_batches > 0.0 {
                first = last;
            }
            recent.push_back(mark);
        }
        while recent.len() > 2
            && (mark.uptime - recent[1].uptime >= WINDOW || recent[0].uptime < first.uptime)
        {
            recent.pop_front();
        }
        if recent.len() == 1 && self.0.len() > MAX_SILENT {
            let silent = self.0.iter().filter(|(_, it)| own.uptime - it.heard > STALE_AFTER);
            let mut silent = Vec::from_iter(silent.map(|(&id, it)| (it.heard, id)));
            silent.sort_by(|a, b| b.0.total_cmp(&a.0));
            silent.iter().skip(MAX_SILENT).for_each(|(_, id)| drop(self.0.remove(id)));
        }
        self.0.insert(id, Worker { heard: own.uptime, latest, first, recent });
    }

    /// The readings of the workers that still report.
    pub(crate) fn fresh(&self, own: &Reading) -> impl Iterator<Item = (WorkerId, &Reading)> {
        let since = own.uptime - STALE_AFTER;
        self.0.iter().filter(move |(_, it)| it.heard >= since).map(|(&id, it)| (id, &it.latest))
    }

    /// The usage of the last few seconds, by the workers that still report.
    pub(crate) fn recent(&self, own: &Reading) -> Usage {
        let fresh = self.fresh(own).map(|(id, _)| (id, &self.0[&id]));
        let mut usage = Usage::of(fresh.map(|(id, it)| (id, it.recent.front(), it.recent.back())));
        for (queue, (_, reading)) in
            (0..PRIORITIES.len()).flat_map(|queue| self.fresh(own).map(move |it| (queue, it)))
        {
            let label = Some(("priority", PRIORITIES[queue]));
            usage.queues[queue].queued += reading.total("flockstep_comm_tasks_queued", label).0;
            usage.queues[queue].running += reading.total("flockstep_comm_tasks_running", label).0;
        }
        usage
    }

    /// The usage of this scheduler's whole term.
    pub(crate) fn overall(&self) -> Usage {
        Usage::of(self.0.iter().map(|(&id, it)| (id, Some(&it.first), it.recent.back())))
    }
}

impl Mark {
    fn new(worker: &Reading, scheduler: &Reading) -> Self {
        const PHASES: &str = "flockstep_device_phase_seconds";
        let phase = |phase| worker.total(PHASES, Some(("phase", phase))).0;
        let (compute, update) = (phase("compute") + phase("export"), phase("update"));
        let tasks = |priority| {
            let total = |name| worker.total(name, Some(("priority", priority)));
            let (waited, tasks) = total("flockstep_comm_wait_seconds");
            [tasks, waited, total("flockstep_comm_run_seconds").0]
        };
        let reducing = Some(("phase", "reduce"));
        Self {
            uptime: worker.uptime,
            steps: scheduler.total("flockstep_scheduler_steps_total", None).0,
            reducing: scheduler.total("flockstep_scheduler_phase_seconds", reducing).0,
            micro_batches: worker.total("flockstep_device_micro_batches_total", None).0,
            data: worker.total("flockstep_device_data_seconds", None).0,
            compute,
            update,
            other: worker.total(PHASES, None).0 - compute - update - phase("reduce"),
            tasks: PRIORITIES.map(tasks),
        }
    }
}

impl Usage {
    pub(crate) fn is_empty(&self) -> bool {
        self.workers.is_empty()
    }

    fn of<'a>(
        stretches: impl Iterator<Item = (WorkerId, Option<&'a Mark>, Option<&'a Mark>)>,
    ) -> Self {
        let queue = |priority: &str| Queue { priority: priority.into(), ..Queue::default() };
        let mut usage = Self { workers: BTreeMap::new(), queues: PRIORITIES.map(queue).into() };
        for (id, from, to) in stretches {
            let Some((from, to)) = from.zip(to).filter(|(from, to)| from.steps < to.steps) else {
                continue;
            };
            usage.workers.insert(id.0, Spent::between(from, to));
            for ((queue, from), to) in usage.queues.iter_mut().zip(from.tasks).zip(to.tasks) {
                queue.tasks += to[0] - from[0];
                queue.wait += to[1] - from[1];
                queue.run += to[2] - from[2];
            }
        }
        for queue in usage.queues.iter_mut().filter(|queue| queue.tasks > 0.0) {
            (queue.wait, queue.run) = (queue.wait / queue.tasks, queue.run / queue.tasks);
        }
        usage
    }
}

impl Spent {
    /// The time in which a device does nothing is communication from a step's last gradient to its
    /// commit, and otherwise waiting.
    fn between(from: &Mark, to: &Mark) -> Self {
        let steps = to.steps - from.steps;
        let each = |of: fn(&Mark) -> f64| ((of(to) - of(from)) / steps).max(0.0);
        let (compute, update, other) = (each(|m| m.compute), each(|m| m.update), each(|m| m.other));
        let idle = (each(|m| m.uptime) - compute - update - other).max(0.0);
        let (data, communication) = (each(|m| m.data).min(compute), each(|m| m.reducing).min(idle));
        let (micro_batches, waiting) = (each(|m| m.micro_batches), idle - communication);
        let compute = compute - data;
        Self { steps, micro_batches, data, compute, communication, update, other, waiting }
    }
}

#[cfg(test)]
mod tests {
    use metrics::{counter, histogram};

    use super::*;
    use crate::Registry;

    #[test]
    fn a_step_is_split_into_its_parts_and_a_silent_worker_goes_stale() {
        let (registry, mut fleet) = (Registry::default(), Fleet::default());
        let at = |uptime| Reading { uptime, ..registry.read() };
        fleet.hear(WorkerId(1), at(0.0), &at(0.0));
        // After 100 s of starting, steps take 16 s. The last one computes for longer.
        for (step, compute) in [(1.0, 6.0), (2.0, 6.0), (3.0, 8.0)] {
            metrics::with_local_recorder(&registry, || {
                for (phase, seconds) in
                    [("compute", compute), ("update", 2.0), ("check", 0.5), ("reduce", 7.0)]
                {
                    histogram!("flockstep_device_phase_seconds", "phase" => phase).record(seconds);
                }
                histogram!("flockstep_device_data_seconds").record(1.0);
                histogram!("flockstep_comm_wait_seconds", "priority" => "high").record(0.25);
                histogram!("flockstep_scheduler_phase_seconds", "phase" => "reduce").record(3.0);
                counter!("flockstep_device_micro_batches_total").increment(4);
                counter!("flockstep_scheduler_steps_total").increment(1);
            });
            for uptime in [100.0, 101.0].map(|start| start + 16.0 * step) {
                fleet.hear(WorkerId(1), at(uptime), &at(uptime));
            }
        }
        let spent = |steps, compute, waiting| Spent {
            steps,
            micro_batches: 4.0,
            data: 1.0,
            compute,
            communication: 3.0,
            update: 2.0,
            other: 0.5,
            waiting,
        };
        let recent = fleet.recent(&at(150.0));
        assert_eq!(recent.workers[&1], spent(1.0, 7.0, 2.5));
        assert_eq!((recent.queues[1].tasks, recent.queues[1].wait), (1.0, 0.25));
        assert_eq!(fleet.overall().workers[&1], spent(2.0, 6.0, 3.5));
        assert_eq!(fleet.fresh(&at(170.0)).count(), 0);
    }
}
