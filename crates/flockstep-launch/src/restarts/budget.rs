//! The restarts of one process with no progress between them. Its owner decides what progress is.

use std::time::Duration;

use flockstep_core::Config;

/// The pauses before a worker is replaced, while workers keep dying before they prove themselves.
/// The others' commits refill every budget, so without these such a worker would spin.
pub(crate) const FIRST_PAUSE: Duration = Duration::from_millis(100);
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct RestartBudget {
    most: u32,
    restarts: u32,
    pause: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("no restart left (--max-restarts {0})")]
pub struct Spent(u32);

impl RestartBudget {
    pub fn new(config: &Config) -> Self {
        Self { most: config.max_restarts, restarts: 0, pause: Duration::ZERO }
    }

    /// There was progress, so the count starts again.
    pub fn refill(&mut self) {
        self.restarts = 0;
    }

    /// Counts a restart, if one is left.
    pub fn spend(&mut self) -> Result<(), Spent> {
        if self.restarts >= self.most {
            return Err(Spent(self.most));
        }
        self.restarts += 1;
        Ok(())
    }

    /// How long to wait before the next start. It doubles until a process has `proven` itself.
    pub(crate) fn pause(&mut self, proven: bool) -> Duration {
        if proven {
            self.pause = Duration::ZERO;
            return self.pause;
        }
        let next = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        std::mem::replace(&mut self.pause, next)
    }
}
