//! How many workers a run on a CPU should have, judged by the first steps of the one that it starts
//! with. More can join at any time and change no bit, so nothing is tried out beforehand.

use std::time::{Duration, Instant};

use flockstep_core::{Config, Event};

/// The first worker is watched for at least this long.
const WATCHED: Duration = Duration::from_secs(1);
/// What sharing a step adds to it, on the safe side of the `train` benchmark: so many seconds, and
/// so many for each byte of the gradient.
const SHARING: (f64, f64) = (1e-3, 0.5e-9);
/// More workers must shorten a step to this share of what fewer make of it.
const WORTHWHILE: f64 = 0.9;
/// A worker that joins or saves needs this many times a gradient's memory, beyond its usual.
const HEADROOM: u64 = 8;

/// What the host has to spare, and what the first worker's own process has taken.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub cores: u32,
    pub free_bytes: u64,
    pub worker_bytes: u64,
}

#[derive(Debug)]
pub struct Growth {
    config: Config,
    gradient_bytes: u64,
    launched: Instant,
    /// When training began, after which step, and the run's last step.
    began: Option<(Instant, u64, u64)>,
    /// The seconds of one micro-batch, if the workload times itself.
    pace: Option<f64>,
    /// The memory of a workload that has a process of its own.
    workload_bytes: u64,
}

impl Growth {
    pub fn new(config: &Config, gradient_bytes: u64, launched: Instant) -> Self {
        let config = config.clone();
        Self { config, gradient_bytes, launched, began: None, pace: None, workload_bytes: 0 }
    }

    /// Takes the run's next event, and gives the number of workers once that is decided.
    pub fn observe(
        &mut self,
        event: &Event,
        now: Instant,
        room: impl FnOnce() -> Room,
    ) -> Option<u32> {
        match *event {
            Event::WorkerProbed { samples_per_second, .. } => {
                self.pace = Some(f64::from(self.config.micro_batch_size) / samples_per_second);
            }
            Event::MemoryPeaked { bytes, .. } => self.workload_bytes = bytes,
            Event::TrainingStarted { step, total_steps } => {
                self.began = Some((now, step, total_steps));
            }
            // The user has added some.
            Event::StepCommitted { workers: 2.., .. } => return Some(1),
            Event::StepCommitted { step, .. } => {
                let (began, first, last) = self.began.filter(|began| now - began.0 >= WATCHED)?;
                let alone = (now - began).as_secs_f64() / step.saturating_sub(first).max(1) as f64;
                let (workers, shared) = self.best(alone, room());
                // They take as long to start as the first did, and are of use only after that.
                let start_up = (began - self.launched).as_secs_f64();
                let left = last.saturating_sub(step) as f64 - start_up / alone;
                return Some(if left * (alone - shared) > start_up { workers } else { 1 });
            }
            _ => {}
        }
        None
    }

    /// The workers that are worth having for a step that takes one so long `alone`, and their step.
    fn best(&self, alone: f64, room: Room) -> (u32, f64) {
        let Config { micro_batches, accumulate, threads, .. } = self.config;
        let (leaves, all) = (self.config.leaves(), f64::from(micro_batches));
        let computing = self.pace.map_or(alone, |pace| alone.min(pace * all));
        let sharing = SHARING.0 + SHARING.1 * self.gradient_bytes as f64;
        let step = |workers: u32| {
            let share = f64::from(leaves.div_ceil(workers) * accumulate) / all;
            alone - computing * (1.0 - share) + sharing
        };
        let each = room.worker_bytes + self.workload_bytes + HEADROOM * self.gradient_bytes;
        let spare = room.free_bytes.saturating_sub(HEADROOM * self.gradient_bytes);
        let fit = u32::try_from(1 + spare / each.max(1)).unwrap_or(u32::MAX);
        (2..=leaves.min(room.cores / threads).min(fit)).fold((1, alone), |best, workers| {
            if step(workers) < WORTHWHILE * best.1 { (workers, step(workers)) } else { best }
        })
    }
}

#[cfg(test)]
mod tests {
    use flockstep_core::WorkerId;

    use super::*;

    const MIB: u64 = 1 << 20;
    const LARGE: Room = Room { cores: 64, free_bytes: 1 << 40, worker_bytes: 100 * MIB };

    /// The workers for a run of so many `steps` of 8 micro-batches, each of which takes `micros`.
    fn workers(micros: u64, gradient_bytes: u64, steps: u64, room: Room) -> u32 {
        let (launched, pace) = (Instant::now(), Duration::from_micros(micros));
        let mut growth = Growth::new(&Config::default(), gradient_bytes, launched);
        let (worker, device, workload) = (WorkerId(0), String::new(), String::new());
        let samples_per_second = 16.0 / pace.as_secs_f64();
        let first = [
            Event::WorkerProbed { worker, device, workload, samples_per_second },
            Event::TrainingStarted { step: 0, total_steps: steps },
        ];
        let commit = |step| {
            let (epoch, loss, count, samples, metrics) = Default::default();
            let event =
                Event::StepCommitted { step, epoch, loss, count, samples, workers: 1, metrics };
            (8 * step as u32, event)
        };
        let mut events = first.map(|event| (0, event)).into_iter().chain((1..=steps).map(commit));
        let began = launched + Duration::from_secs(3);
        events.find_map(|(at, event)| growth.observe(&event, began + pace * at, || room)).unwrap()
    }

    #[test]
    fn workers_are_added_as_far_as_micro_batches_cores_and_memory_allow() {
        assert_eq!(workers(50_000, MIB, 1000, LARGE), 8);
        assert_eq!(workers(50_000, MIB, 1000, Room { cores: 7, ..LARGE }), 4);
        assert_eq!(workers(50_000, MIB, 1000, Room { cores: 1, ..LARGE }), 1);
        assert_eq!(workers(50_000, MIB, 1000, Room { free_bytes: 250 * MIB, ..LARGE }), 3);
    }

    #[test]
    fn none_is_added_that_would_not_pay_for_the_exchange_or_for_its_start() {
        assert_eq!(workers(100, MIB, 1_000_000, LARGE), 1);
        assert_eq!(workers(5_000, 100 * MIB, 1_000_000, LARGE), 1);
        assert_eq!(workers(50_000, MIB, 12, LARGE), 1);
    }
}
