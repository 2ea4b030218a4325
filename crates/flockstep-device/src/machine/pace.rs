//! How long a micro-batch takes on this device.

use std::collections::VecDeque;
use std::time::Duration;

/// The pace is the median of this many micro-batches. With fewer, leases follow the bursts of other
/// programs on the host, which have passed by the time that a lease is computed.
const WINDOW: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct Pace {
    recent: VecDeque<Duration>,
    /// The micro-batches that the device may not have finished, and the time of their calls.
    queued: (u32, Duration),
}

impl Pace {
    pub(crate) fn usual(&self) -> Option<Duration> {
        let mut times = Vec::from(self.recent.clone());
        times.sort_unstable();
        times.get(times.len().saturating_sub(1) / 2).copied()
    }

    /// Notes the `time` of one micro-batch's call. A GPU runs behind its calls, so those up to one
    /// that has `waited` for the device share their time.
    pub(crate) fn record(&mut self, time: Duration, waited: bool) {
        self.queued = (self.queued.0 + 1, self.queued.1 + time);
        if waited {
            let (count, time) = std::mem::take(&mut self.queued);
            (0..count).take(WINDOW).for_each(|_| self.recent.push_front(time / count));
            self.recent.truncate(WINDOW);
        }
    }

    /// Forgets the calls of a subtree that was given up.
    pub(crate) fn restart(&mut self) {
        self.queued = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_only_queue_work_share_the_time_of_the_one_that_waits() {
        let mut pace = Pace::default();
        (0..3).for_each(|_| pace.record(Duration::from_millis(1), false));
        assert_eq!(pace.usual(), None);
        pace.record(Duration::from_millis(37), true);
        assert_eq!(pace.usual(), Some(Duration::from_millis(10)));
    }
}
