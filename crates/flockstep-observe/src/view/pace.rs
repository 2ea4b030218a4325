//! The speed of a run's latest steps, which means the same while it is live and once it has ended.

use std::collections::VecDeque;

use serde::{Serialize, Serializer};

/// It is measured over the steps of about this many seconds, as on the terminal.
const WINDOW: f64 = 20.0;

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// Each but the last is at least a second long.
    stretches: VecDeque<Stretch>,
    steps_since_start: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
struct Stretch {
    seconds: f64,
    steps: f64,
    samples: f64,
    /// What the losses have counted, which is more than the samples if those have tokens.
    count: f64,
}

impl Pace {
    pub(super) fn start(&mut self) {
        self.steps_since_start = 0;
    }

    pub(super) fn add_step(&mut self, seconds: f64, samples: u64, count: u64) {
        self.steps_since_start += 1;
        // The first step compiles and warms up, so it counts only until there is a second.
        if self.steps_since_start <= 2 {
            self.stretches.clear();
        }
        let step = Stretch { seconds, steps: 1.0, samples: samples as f64, count: count as f64 };
        let short = self.stretches.pop_back_if(|last| last.seconds < 1.0);
        self.stretches.push_back(short.unwrap_or_default().plus(&step));
        while self.stretches.iter().skip(1).map(|it| it.seconds).sum::<f64>() >= WINDOW {
            self.stretches.pop_front();
        }
    }
}

impl Stretch {
    fn plus(self, more: &Self) -> Self {
        Self {
            seconds: self.seconds + more.seconds,
            steps: self.steps + more.steps,
            samples: self.samples + more.samples,
            count: self.count + more.count,
        }
    }
}

impl Serialize for Pace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.stretches.iter().fold(Stretch::default(), Stretch::plus).serialize(serializer)
    }
}
