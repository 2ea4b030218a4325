//! What a stopping endpoint owes its peers.
//!
//! A task succeeds once its last frames are queued, so a link is closed only after they have gone.
//! Each wait ends when the peer has been still for long enough, and after `link_timeout` at most.

use std::time::{Duration, Instant};

use super::Engine;
use crate::link::{Link, Phase};

/// How long a peer may be still if the system has taken all that it is owed.
const LINGER: Duration = Duration::from_millis(500);

impl Engine {
    /// Writes what the links have queued, and closes each as soon as that is safe.
    pub(crate) fn take_leave(&mut self) {
        self.listeners.clear();
        self.strangers.waiting.clear();
        self.meter.publish(&self.links);
        let start = Instant::now();
        let mut last_activity = start;
        loop {
            self.poller.silence();
            self.links.values_mut().for_each(|link| link.outbox.blocked = false);
            let mut moved = self.flush_all();
            self.links.retain(|_, link| {
                let outcome = wind_down(link);
                if let (None, Some(connection)) = (outcome, &link.connection) {
                    self.poller.remove(connection);
                }
                moved |= outcome.is_some_and(|bytes| bytes > 0);
                outcome.is_some()
            });
            if moved {
                last_activity = Instant::now();
            }
            let mut left = self.config.link_timeout.saturating_sub(start.elapsed());
            if !self.links.values().any(|link| link.outbox.owed) {
                left = left.min(LINGER.saturating_sub(last_activity.elapsed()));
            }
            if self.links.is_empty() || left.is_zero() {
                return;
            }
            self.poller.sleep(Some(left));
        }
    }
}

/// Returns the bytes that came in, or `None` if the link can be closed.
///
/// Reading goes on, since the peer may be stopping too and waiting for room. A TCP socket stays open
/// until the peer closes its own: bytes that reach a closed one reset it, and lose what it last sent.
fn wind_down(link: &mut Link) -> Option<usize> {
    let is_open = matches!(link.phase, Phase::Up | Phase::Broken);
    let connection = link.connection.as_ref().filter(|_| is_open)?;
    if !link.outbox.owed {
        if connection.is_local {
            return None;
        }
        if link.outbox.is_empty() && link.phase == Phase::Up {
            connection.end_writing();
            link.phase = Phase::Broken;
        }
    }
    connection.discard()
}
