//! Where the workers' time goes, and the file that keeps it for a report.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use flockstep_core::WorkerId;
use serde::{Deserialize, Serialize};

use super::Reading;

const PRIORITIES: [&str; 4] = ["critical", "high", "normal", "low"];

/// Totals since a worker started, with the scheduler's at that time.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Mark {
    pub uptime: f64,
    pub steps: f64,
    reducing: f64,
    micro_batches: f64,
    updates: f64,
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
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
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

impl Mark {
    pub(super) fn new(worker: &Reading, scheduler: &Reading) -> Self {
        const PHASES: &str = "flockstep_device_phase_seconds";
        let phase = |phase| worker.total(PHASES, Some(("phase", phase))).0;
        // A GPU ends an update while the next micro-batch's call waits for it.
        let late = worker.total("flockstep_device_late_update_seconds", None).0;
        let (compute, update) = (phase("compute") + phase("export") - late, phase("update") + late);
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
            updates: worker.total("flockstep_device_updates_total", None).0,
            data: worker.total("flockstep_device_data_seconds", None).0,
            compute,
            update,
            other: worker.total(PHASES, None).0 - compute - update - phase("reduce"),
            tasks: PRIORITIES.map(tasks),
        }
    }

    /// Whether the worker has computed, and whether it has updated. The first of each is slow.
    pub(super) fn warmth(&self) -> [bool; 2] {
        [self.micro_batches > 0.0, self.updates > 0.0]
    }
}

impl Usage {
    /// A file that is missing or damaged has no figures.
    pub(crate) fn read(path: &Path) -> Self {
        crate::read_json(path).unwrap_or_default()
    }

    pub(crate) fn write(&self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        crate::write_json(path, self)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.workers.is_empty()
    }

    /// Adds an `earlier` stretch, but for the workers that are no longer `shown`.
    pub(crate) fn add(&mut self, earlier: &Self, shown: impl Fn(WorkerId) -> bool) {
        for (&id, spent) in earlier.workers.iter().filter(|(id, _)| shown(WorkerId(**id))) {
            self.workers.entry(id).and_modify(|it| *it = it.plus(spent)).or_insert(*spent);
        }
        for (queue, it) in self.queues.iter_mut().zip(&earlier.queues) {
            queue.add([it.tasks, it.tasks * it.wait, it.tasks * it.run]);
        }
    }

    /// Adds the tasks that a worker has in hand.
    pub(super) fn add_depths(&mut self, reading: &Reading) {
        for queue in &mut self.queues {
            let depth = |name| reading.total(name, Some(("priority", &queue.priority))).0;
            queue.queued += depth("flockstep_comm_tasks_queued");
            queue.running += depth("flockstep_comm_tasks_running");
        }
    }

    pub(super) fn of<'a>(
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
                queue.add(std::array::from_fn(|at| to[at] - from[at]));
            }
        }
        usage
    }
}

impl Queue {
    /// Adds so many `tasks`, which were queued and ran for so many seconds in all.
    fn add(&mut self, [tasks, waited, ran]: [f64; 3]) {
        if tasks > 0.0 {
            let mean = |own: f64, more: f64| (own * self.tasks + more) / (self.tasks + tasks);
            (self.wait, self.run) = (mean(self.wait, waited), mean(self.run, ran));
            self.tasks += tasks;
        }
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

    fn plus(&self, more: &Self) -> Self {
        let steps = self.steps + more.steps;
        let mean = |of: fn(&Self) -> f64| (of(self) * self.steps + of(more) * more.steps) / steps;
        Self {
            steps,
            micro_batches: mean(|it| it.micro_batches),
            data: mean(|it| it.data),
            compute: mean(|it| it.compute),
            communication: mean(|it| it.communication),
            update: mean(|it| it.update),
            other: mean(|it| it.other),
            waiting: mean(|it| it.waiting),
        }
    }
}

#[cfg(test)]
mod tests {
    use metrics::{counter, histogram};

    use super::*;
    use crate::Registry;
    use crate::metrics::Fleet;

    #[test]
    fn a_step_is_split_into_its_parts_and_a_silent_worker_goes_stale() {
        let (registry, mut fleet) = (Registry::default(), Fleet::default());
        let at = |uptime| Reading { uptime, ..registry.read() };
        fleet.hear(WorkerId(1), at(0.0), &at(0.0));
        // After 100 s of starting, steps take 16 s. The last one computes for longer.
        for (step, compute) in [(1.0, 6.0), (2.0, 6.0), (3.0, 8.0)] {
            metrics::with_local_recorder(&registry, || {
                for (phase, seconds) in
                    [("compute", compute + 0.5), ("update", 1.5), ("check", 0.5), ("reduce", 7.0)]
                {
                    histogram!("flockstep_device_phase_seconds", "phase" => phase).record(seconds);
                }
                histogram!("flockstep_device_data_seconds").record(1.0);
                histogram!("flockstep_device_late_update_seconds").record(0.5);
                histogram!("flockstep_comm_wait_seconds", "priority" => "high").record(0.25);
                histogram!("flockstep_scheduler_phase_seconds", "phase" => "reduce").record(3.0);
                counter!("flockstep_device_micro_batches_total").increment(4);
                counter!("flockstep_scheduler_steps_total").increment(1);
            });
            for uptime in [100.0, 101.0].map(|start| start + 16.0 * step) {
                fleet.hear(WorkerId(1), at(uptime), &at(uptime));
            }
            let has_figures = !fleet.recent(&at(101.0 + 16.0 * step)).is_empty();
            assert_eq!(has_figures, step > 1.0, "its start is no part of a step");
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
