//! How fast each device is, as far as that has been measured.

use std::collections::VecDeque;
use std::time::Duration;

use super::devices::{Device, DeviceState};
use crate::cluster::Members;

/// The tasks whose speeds a device remembers.
const TASKS: usize = 64;
/// The weight that earlier measurements keep with each new one.
const DECAY: f64 = 0.75;
/// No time is taken to be shorter, so that any can be divided by.
const INSTANT: f64 = 1e-12;

/// What has been measured of one device.
#[derive(Debug, Default)]
pub(super) struct History {
    pub(super) round_trip: Duration,
    pub(super) items: u64,
    /// The latest task first.
    tasks: VecDeque<Pace>,
}

#[derive(Debug, Default)]
struct Pace {
    task: String,
    batches: u64,
    seconds: f64,
    items: f64,
}

impl History {
    pub(super) fn record_round_trip(&mut self, time: Duration) {
        self.round_trip = self.round_trip.mul_f64(DECAY) + time.mul_f64(1.0 - DECAY);
    }

    /// Notes that `items` of `task` took the workload `time`.
    pub(super) fn record(&mut self, task: &str, items: u64, time: Duration) {
        self.items += items;
        let known = self.tasks.iter().position(|pace| pace.task == task);
        let known = known.and_then(|index| self.tasks.remove(index));
        let mut pace = known.unwrap_or_else(|| Pace { task: task.into(), ..Pace::default() });
        // A first batch may have compiled kernels, so it counts only until there is a second.
        let kept = if pace.batches < 2 { 0.0 } else { DECAY };
        pace.batches += 1;
        pace.seconds = kept * pace.seconds + time.as_secs_f64();
        pace.items = kept * pace.items + items as f64;
        self.tasks.truncate(TASKS - 1);
        self.tasks.push_front(pace);
    }

    pub(super) fn seconds_per_item(&self, task: &str) -> Option<f64> {
        let pace = self.tasks.iter().find(|pace| pace.task == task)?;
        Some((pace.seconds / pace.items).max(INSTANT))
    }
}

/// Estimates the time of one task on any device: from its own history; else from its probe, scaled
/// as the others' probes are to their histories; else as the mean of the others.
#[derive(Debug)]
pub(super) struct Speeds<'a> {
    task: &'a str,
    /// From a probe's seconds to an item's.
    scale: f64,
    usual: Option<f64>,
}

impl<'a> Speeds<'a> {
    /// A probe has timed `probed_items`.
    pub(super) fn new(devices: &Members<DeviceState>, task: &'a str, probed_items: u32) -> Self {
        let ratio =
            |device: &Device| Some(device.history.seconds_per_item(task)? / probed(device)?);
        let scale = mean(devices.by_id().filter_map(ratio));
        let scale = scale.unwrap_or(1.0 / f64::from(probed_items));
        let speeds = Self { task, scale, usual: None };
        let usual = mean(devices.by_id().filter_map(|device| speeds.seconds_per_item(device)));
        Self { usual, ..speeds }
    }

    /// Whether anything has been measured, on any device.
    pub(super) fn are_known(&self) -> bool {
        self.usual.is_some()
    }

    /// The seconds from sending one batch of `items` until its answer.
    pub(super) fn batch(&self, device: &Device, items: u64) -> f64 {
        self.work(device, items) + device.history.round_trip.as_secs_f64()
    }

    /// The seconds from one answer to the next, with two batches of `items` in hand.
    pub(super) fn pace(&self, device: &Device, items: u64) -> f64 {
        self.work(device, items).max(self.batch(device, items) / 2.0)
    }

    fn work(&self, device: &Device, items: u64) -> f64 {
        self.seconds_per_item(device).unwrap_or(INSTANT) * items as f64
    }

    /// The seconds from sending the first batch of `items` until the answer to the last.
    pub(super) fn stretch(&self, device: &Device, items: u64, batch_size: u64) -> f64 {
        let further = items.saturating_sub(batch_size) as f64 / batch_size as f64;
        self.batch(device, items.min(batch_size)) + further * self.pace(device, batch_size)
    }

    fn seconds_per_item(&self, device: &Device) -> Option<f64> {
        let own = device.history.seconds_per_item(self.task);
        own.or_else(|| Some(probed(device)? * self.scale)).or(self.usual)
    }
}

/// The seconds of a device's probe.
pub(super) fn probed(device: &Device) -> Option<f64> {
    Some(device.probe.as_ref()?.micro_batch_time?.as_secs_f64().max(INSTANT))
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0_u32), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}
