//! Checks a job, and turns its strategy into assignments.

use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::job::{
    Assignment, Job, JobError, MAX_ASSIGNMENTS, MAX_INPUT_BYTES, MAX_NAME_BYTES, Strategy,
};

use super::Machine;
use super::devices::Device;
use super::speed::{Speeds, probed};

/// How far a fraction may be from its range's share, so that 0.33 can stand for a third.
const FRACTION_TOLERANCE: f64 = 0.01;

impl Machine {
    pub(super) fn speeds<'a>(&self, task: &'a str) -> Speeds<'a> {
        Speeds::new(&self.cluster.members, task, self.config.micro_batch_size)
    }

    /// Assignments to ready devices that cover the items of `job`, each once.
    pub(super) fn plan(&self, job: &Job, size: u64) -> Result<Vec<Assignment>, JobError> {
        check(job).map_err(|reason| invalid(job, reason))?;
        if let Strategy::Explicit(assignments) = &job.strategy {
            return self.explicit(job, assignments);
        }
        let able = self.workers(|device| device.is_ready() && device.holds(job.memory));
        if able.is_empty() {
            return Err(self.no_device(&job.id, job.memory));
        }
        let (total, speeds) = (job.items.end - job.items.start, self.speeds(&job.task));
        let shares = apportion(total.div_ceil(size), &self.weights(job, size, &able, &speeds)?);

        let mut start = job.items.start;
        let assign = |(worker, batches): (WorkerId, u64)| {
            let len = batches.saturating_mul(size).min(job.items.end - start);
            let items = start..start + len;
            start += len;
            let mut assignment = Assignment::new(worker, len as f64 / total as f64, items);
            let time = Duration::try_from_secs_f64(speeds.stretch(
                &self.cluster.members[worker],
                len,
                size,
            ));
            assignment.estimated_time = time.ok().filter(|_| speeds.are_known());
            assignment.memory = job.memory;
            assignment
        };
        Ok(able.into_iter().zip(shares).filter(|&(_, batches)| batches > 0).map(assign).collect())
    }

    fn weights(
        &self,
        job: &Job,
        size: u64,
        able: &[WorkerId],
        speeds: &Speeds<'_>,
    ) -> Result<Vec<f64>, JobError> {
        let each = |lack: &str, weigh: &dyn Fn(&Device) -> Option<f64>| {
            let lacks = |worker| invalid(job, format!("{worker} {lack}: choose another strategy"));
            able.iter()
                .map(|id| weigh(&self.cluster.members[*id]).ok_or_else(|| lacks(id)))
                .collect()
        };
        let total = job.items.end - job.items.start;
        let size = size.min(total);
        match &job.strategy {
            Strategy::Adaptive if speeds.are_known() => Ok(able
                .iter()
                .map(|id| 1.0 / speeds.pace(&self.cluster.members[*id], size))
                .collect()),
            Strategy::Adaptive | Strategy::Equal | Strategy::Explicit(_) => {
                Ok(vec![1.0; able.len()])
            }
            Strategy::ByCapability => {
                each("has not measured its speed", &|device| Some(1.0 / probed(device)?))
            }
            Strategy::ByMemory => each("does not report its memory", &|device| {
                device.memory().filter(|&bytes| bytes > 0).map(|bytes| bytes as f64)
            }),
            Strategy::LowestLatency => {
                let delays = self.delays(able, total.div_ceil(size));
                let latency = |&index: &usize| {
                    speeds.stretch(&self.cluster.members[able[index]], total, size) + delays[index]
                };
                let best = (0..able.len()).min_by(|a, b| latency(a).total_cmp(&latency(b)));
                Ok((0..able.len()).map(|index| f64::from(Some(index) == best)).collect())
            }
        }
    }

    /// The seconds that each of `workers` would spend on other jobs during `batches` of a new one:
    /// the rest of those in hand, and a batch of each other job for each of ours.
    fn delays(&self, workers: &[WorkerId], batches: u64) -> Vec<f64> {
        let mut delays = Vec::from_iter(workers.iter().map(|&worker| self.busy_for(worker)));
        for other in self.running.values() {
            let (speeds, size) = (self.speeds(&other.job.task), other.ledger.batch_size);
            for (worker, items) in other.ledger.backlogs() {
                let Ok(index) = workers.binary_search(&worker) else { continue };
                let turns = items.div_ceil(size).min(batches);
                delays[index] += speeds.pace(&self.cluster.members[worker], size) * turns as f64;
            }
        }
        delays
    }

    fn explicit(&self, job: &Job, given: &[Assignment]) -> Result<Vec<Assignment>, JobError> {
        check_cover(job, given).map_err(|reason| invalid(job, reason))?;
        let mut assignments = given.to_vec();
        for (index, Assignment { device, memory, .. }) in assignments.iter_mut().enumerate() {
            let Some(found) = self.cluster.members.get(*device).filter(|found| found.is_ready())
            else {
                let known = self.workers(Device::is_ready);
                return Err(JobError::UnknownDevice { device: *device, known });
            };
            *memory = job.memory.max(*memory);
            if let Some((needed, has)) = memory.zip(found.memory())
                && needed > has
            {
                let reason = format!(
                    "assignment {index} needs {needed} bytes of memory, and {device} has {has}"
                );
                return Err(invalid(job, reason));
            }
        }
        Ok(assignments)
    }

    /// The error for a job that needs `memory`, which no ready device has.
    pub(super) fn no_device(&self, id: &str, memory: Option<u64>) -> JobError {
        let ready = self.cluster.members.by_id().filter(|device| device.is_ready());
        let mut reason = match memory.zip(ready.filter_map(Device::memory).max()) {
            Some((needed, most)) => {
                format!("it needs {needed} bytes of memory, and the largest has {most}")
            }
            None => "none is ready".into(),
        };
        if let Some(loss) = &self.last_loss {
            reason += &format!(". The last to leave was {loss}");
        }
        JobError::NoDevice { id: id.into(), reason }
    }
}

fn invalid(job: &Job, reason: String) -> JobError {
    JobError::Invalid { id: job.id.clone(), reason }
}

fn check(job: &Job) -> Result<(), String> {
    let sizes = [
        ("id", job.id.len(), MAX_NAME_BYTES),
        ("task", job.task.len(), MAX_NAME_BYTES),
        ("input", job.input.len(), MAX_INPUT_BYTES),
    ];
    match sizes.into_iter().find(|(_, bytes, most)| bytes > most) {
        Some((what, bytes, most)) => {
            Err(format!("its {what} has {bytes} bytes, and may have {most}"))
        }
        None if job.id.is_empty() => Err("its id is empty".into()),
        None if job.items.is_empty() => Err(format!("its range {:?} has no items", job.items)),
        None if job.batch_size == Some(0) => Err("its batch_size is 0".into()),
        None => Ok(()),
    }
}

fn check_cover(job: &Job, assignments: &[Assignment]) -> Result<(), String> {
    let (all, count) = (&job.items, assignments.len());
    if count > MAX_ASSIGNMENTS {
        return Err(format!("it has {count} assignments, and may have {MAX_ASSIGNMENTS}"));
    }
    let total = (all.end - all.start) as f64;
    for (index, Assignment { fraction, items, .. }) in assignments.iter().enumerate() {
        let share = items.end.saturating_sub(items.start) as f64 / total;
        let fault = if !(*fraction > 0.0 && *fraction <= 1.0) {
            format!("has the fraction {fraction}, which must be above 0 and at most 1")
        } else if items.is_empty() {
            format!("has no items in {items:?}")
        } else if items.start < all.start || items.end > all.end {
            format!("has items {items:?}, and the job only {all:?}")
        } else if (fraction - share).abs() > FRACTION_TOLERANCE.max(1.0 / total) + f64::EPSILON {
            format!(
                "has the fraction {fraction}, but its items {items:?} are {share:.3} of the job"
            )
        } else {
            continue;
        };
        return Err(format!("assignment {index} {fault}"));
    }

    let mut order = Vec::from_iter(0..count);
    order.sort_by_key(|&index| assignments[index].items.start);
    let (mut covered, mut previous) = (all.start, 0);
    let mut gap_end = all.end;
    for index in order {
        let items = &assignments[index].items;
        if items.start < covered {
            let shared = items.start..items.end.min(covered);
            return Err(format!("assignments {previous} and {index} both have items {shared:?}"));
        }
        if items.start > covered {
            gap_end = items.start;
            break;
        }
        (covered, previous) = (items.end, index);
    }
    match covered..gap_end {
        gap if gap.is_empty() => Ok(()),
        gap => Err(format!("no assignment has items {gap:?}")),
    }
}

/// Shares `count` out in proportion to `weights`, with what is left to the largest remainders.
fn apportion(count: u64, weights: &[f64]) -> Vec<u64> {
    let sum: f64 = weights.iter().sum();
    let exact = Vec::from_iter(weights.iter().map(|weight| weight / sum * count as f64));
    let mut left = count;
    let mut shares = Vec::from_iter(exact.iter().map(|&exact| {
        let share = (exact as u64).min(left);
        left -= share;
        share
    }));
    let mut order = Vec::from_iter((0..weights.len()).filter(|&index| weights[index] > 0.0));
    order.sort_by(|&a, &b| exact[b].fract().total_cmp(&exact[a].fract()));
    for (&index, _) in order.iter().cycle().zip(0..left) {
        shares[index] += 1;
    }
    shares
}
