//! Dialling: the handshake, `Hello` and its answer. `strangers` has the other end.
//!
//! Invariants:
//! - A link is up only between the intended workers of one run, with one protocol version and
//!   one secret.
//! - If both ends dial at once, the lesser id's connection is kept. Whoever is told `Busy` dials
//!   again shortly, which also covers a peer that has yet to see its last link close.

use std::io;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::config::Transport;
use flockstep_core::message::comm::Peer;
use flockstep_security::HandshakeError;
use rustix::event::epoll::EventFlags;

use super::{Engine, Token};
use crate::link::wire::{Frame, Violation};
use crate::link::{Connection, Phase};

/// A crowd of strangers can push a dialler out in mid-handshake, so it tries again this often.
const MAX_REBUFFS: u32 = 4;
const REDIAL: Duration = Duration::from_millis(10);

impl Engine {
    pub(super) fn dial(&mut self, id: WorkerId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let Some(address) = link.address else { return };
        let security = &self.config.security;
        let local = || Connection::dial_local(self.config.run, Peer { id, address }, security);
        let dialled = match self.config.transport {
            Transport::Tcp => Connection::dial_tcp(address, security),
            Transport::SharedMemory => local().map_err(|error| {
                let hint = "it has stopped, or it is elsewhere and `transport` must not be shm";
                io::Error::new(error.kind(), format!("no shared memory ({error}): {hint}"))
            }),
            _ => local().or_else(|error| match error.kind() {
                io::ErrorKind::WouldBlock => Err(error),
                _ => Connection::dial_tcp(address, security),
            }),
        };
        let flags = EventFlags::IN | EventFlags::OUT;
        match dialled.and_then(|it| self.poller.add(&it, Token::Link(id), flags).map(|()| it)) {
            Ok(connection) => (link.connection, link.phase) = (Some(connection), Phase::Connecting),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                link.phase = Phase::Waiting(self.now + REDIAL);
            }
            Err(error) => self.close(id, &format!("dialling {address}: {error}")),
        }
    }

    /// Moves on the handshake of a connection that this end dialled, and then says `Hello`.
    pub(super) fn greet(&mut self, to: WorkerId) {
        let Some(link) = self.links.get_mut(&to) else { return };
        let (Some(connection), Some(address)) = (&mut link.connection, link.address) else {
            return;
        };
        let hello = Frame::Hello { run: self.config.run, from: self.config.id, to };
        let outcome = connection.shake_hands().and_then(|is_over| match is_over {
            true => Ok(connection.greet(&hello).map(|()| Phase::Greeted)?),
            false => Ok(Phase::Connecting),
        });
        match outcome {
            Ok(phase) => {
                link.phase = phase;
                self.poller.change(&*connection, Token::Link(to), connection.interest());
            }
            Err(HandshakeError::Closed) if link.rebuffs < MAX_REBUFFS => {
                link.rebuffs += 1;
                self.dial_later(to);
            }
            Err(error) => self.close(to, &format!("dialling {address}: {error}")),
        }
    }

    fn dial_later(&mut self, peer: WorkerId) {
        if let Some(link) = self.links.get_mut(&peer) {
            link.connection.take().inspect(|it| self.poller.remove(it));
            link.phase = Phase::Waiting(self.now + REDIAL);
        }
    }

    /// Takes the answer to this end's `Hello`.
    pub(super) fn on_greeting(&mut self, peer: WorkerId, frame: Frame) -> Result<(), String> {
        match frame {
            Frame::Welcome => self.establish(peer),
            Frame::Busy => self.dial_later(peer),
            Frame::Refuse { cause } => return Err(format!("the worker there refused: {cause}")),
            _ => return Err(Violation::Unexpected("a frame before its welcome").to_string()),
        }
        Ok(())
    }

    pub(super) fn establish(&mut self, peer: WorkerId) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        link.stats.shared_memory = link.connection.as_ref().is_some_and(|it| it.is_local);
        (link.phase, link.silence) = (Phase::Up, 0);
        link.send_ping(self.now);
        tracing::debug!(%peer, shared_memory = link.stats.shared_memory, "a link is up");
    }
}
