//! Timeouts, heartbeats and the loss of a link.
//!
//! Invariants:
//! - Silence is counted in ticks that this engine was awake for, so a process that was frozen
//!   does not blame its peers when it wakes.
//! - A peer is pinged only while something waits on it, so idle workers send nothing.
//! - A link's end fails the tasks that still need its peer, and no others. The next task dials anew.

use std::collections::BTreeSet;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::message::comm::CommError;

use super::Engine;
use crate::link::Phase;

const TICKS_PER_TIMEOUT: u32 = 8;

impl Engine {
    pub(super) fn tick(&self) -> Duration {
        self.config.link_timeout / TICKS_PER_TIMEOUT
    }

    pub(super) fn check_timers(&mut self) {
        let (now, on) = (self.now, self.config.id);
        while let Some(&(_, tag)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            let after = self.active_tasks[&tag].timeout.unwrap_or_default();
            self.fail(tag, CommError::TimedOut { on, after });
        }
        self.expel_overdue();
        let is_due = |phase| matches!(phase, Phase::Waiting(at) if at <= now);
        let due = self.links.iter().filter(|(_, link)| is_due(link.phase));
        for peer in due.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            self.dial(peer);
        }
        if self.next_tick.take_if(|at| *at <= now).is_some() {
            self.on_tick();
        }
    }

    fn on_tick(&mut self) {
        self.pause_accepting(false);
        self.meter.publish(&self.links);

        let parties = self.active_tasks.values().flat_map(|active| active.each_party());
        let needed: BTreeSet<_> =
            parties.filter(|(_, it)| it.is_needed()).map(|(id, _)| id).collect();
        let mut silent = Vec::new();
        for (&peer, link) in &mut self.links {
            link.silence =
                if needed.contains(&peer) || link.is_unsettled() { link.silence + 1 } else { 0 };
            if link.silence > TICKS_PER_TIMEOUT {
                silent.push(peer);
            } else if link.silence > 1 && link.phase == Phase::Up {
                link.send_ping(self.now);
            }
        }
        for peer in silent {
            let timeout = self.config.link_timeout;
            self.close(peer, &format!("it was silent for the `link_timeout` of {timeout:?}"));
        }
    }

    pub(super) fn close(&mut self, peer: WorkerId, cause: &str) {
        let Some(link) = self.links.remove(&peer) else { return };
        tracing::debug!(%peer, cause, "a link is closed");
        link.connection.as_ref().inspect(|connection| self.poller.remove(connection));
        self.meter.closed(&link);
        // The socket is shut down here, before any buffer that the peer may be reading is released.
        drop(link);

        let mut stranded = Vec::new();
        for (&tag, active) in &mut self.active_tasks {
            if let Some(party) = active.party(peer) {
                party.gone = true;
                stranded.extend(party.is_needed().then_some(tag));
            }
        }
        // The cause may quote the peer, and has to fit in a frame.
        let cause = &cause[..cause.floor_char_boundary(512)];
        for tag in stranded {
            self.fail(
                tag,
                CommError::Unreachable { from: self.config.id, peer, cause: cause.into() },
            );
        }
    }
}
