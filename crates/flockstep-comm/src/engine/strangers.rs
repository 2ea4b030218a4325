//! Accepting, and what a connection must do before it is a link: the handshake, and then `Hello`.
//!
//! Invariants:
//! - No frame is decoded from a connection that has not passed the handshake.
//! - At most [`MAX_STRANGERS`] connections wait, the newest, each for [`AUTHENTICATE_WITHIN`] or
//!   for `link_timeout` if that is less.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use flockstep_core::config::Transport;
use flockstep_core::{RunId, WorkerId};
use flockstep_security::limits::{AUTHENTICATE_WITHIN, MAX_CONNECTIONS, MAX_STRANGERS};
use rustix::event::epoll::EventFlags;

use super::{Engine, Token};
use crate::link::wire::{Frame, Piece};
use crate::link::{Connection, Link, Phase};

const ACCEPTS_PER_TURN: usize = 32;

/// Accepted connections that have not said `Hello`, each with its deadline.
#[derive(Debug, Default)]
pub(super) struct Strangers {
    pub(super) waiting: BTreeMap<u32, (Connection, Instant)>,
    count: u32,
}

impl Strangers {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The oldest one's deadline.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.waiting.first_key_value().map(|(_, &(_, deadline))| deadline)
    }
}

impl Engine {
    pub(super) fn accept(&mut self, listener: u32) {
        let deadline = self.now + self.config.link_timeout.min(AUTHENTICATE_WITHIN);
        for _ in 0..ACCEPTS_PER_TURN {
            match self.listeners[listener as usize].accept(&self.config.security) {
                Ok(Ok(connection)) => {
                    if self.strangers.waiting.len() >= MAX_STRANGERS {
                        self.expel_oldest();
                    }
                    let number = self.strangers.count.wrapping_add(1);
                    self.strangers.count = number;
                    if self.poller.add(&connection, Token::Stranger(number), EventFlags::IN).is_ok()
                    {
                        self.strangers.waiting.insert(number, (connection, deadline));
                    }
                }
                Ok(Err(error)) => tracing::debug!(%error, "dropped a connection"),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot accept connections for now");
                    return self.pause_accepting(true);
                }
            }
        }
    }

    pub(super) fn pause_accepting(&mut self, accepting_is_paused: bool) {
        if std::mem::replace(&mut self.accepting_is_paused, accepting_is_paused)
            != accepting_is_paused
        {
            let flags = if accepting_is_paused { EventFlags::empty() } else { EventFlags::IN };
            for (number, listener) in (0..).zip(&self.listeners) {
                self.poller.change(listener, Token::Listener(number), flags);
            }
        }
    }

    pub(super) fn expel_overdue(&mut self) {
        while self.strangers.deadline().is_some_and(|deadline| deadline <= self.now) {
            self.expel_oldest();
        }
    }

    fn expel_oldest(&mut self) {
        self.strangers.waiting.pop_first().inspect(|(_, it)| self.poller.remove(&it.0));
    }

    pub(super) fn hear_stranger(&mut self, number: u32) {
        let Some((mut connection, deadline)) = self.strangers.waiting.remove(&number) else {
            return;
        };
        let first = match connection.shake_hands() {
            Ok(true) => connection.read(&mut []).ok().and_then(|_| connection.decoder.next().ok()),
            Ok(false) => Some(None),
            Err(error) => {
                tracing::debug!(%error, "refused a connection");
                None
            }
        };
        let answer = match first {
            Some(None) => {
                self.poller.change(&connection, Token::Stranger(number), connection.interest());
                self.strangers.waiting.insert(number, (connection, deadline));
                return;
            }
            Some(Some(Piece::Frame(Frame::Hello { run, from, to }))) => {
                Some((from, self.judge(run, from, to, connection.is_local)))
            }
            _ => None,
        };
        // A dialler that gave up while this process was frozen has left only its `Hello` behind.
        let answer = answer.filter(|(_, it)| !connection.hung_up() && connection.greet(it).is_ok());
        let Some((peer, Frame::Welcome)) = answer else { return self.poller.remove(&connection) };

        self.poller.change(&connection, Token::Link(peer), EventFlags::IN);
        let link = self.links.entry(peer).or_insert_with(|| Link::new(peer, None, self.now));
        link.connection.replace(connection).inspect(|own| self.poller.remove(own));
        self.establish(peer);
    }

    /// The answer to a `Hello`.
    fn judge(&mut self, run: RunId, from: WorkerId, to: WorkerId, is_local: bool) -> Frame {
        let (me, own_run) = (self.config.id, self.config.run);
        let cause = if run != own_run {
            format!("it belongs to run {own_run}, not {run}")
        } else if to != me || from == me {
            format!("it is {me}, and {from} dialled {to}")
        } else if !is_local && self.config.transport == Transport::SharedMemory {
            "its `transport` is shm, and it was dialled over TCP".into()
        } else if self.links.len() >= MAX_CONNECTIONS && !self.links.contains_key(&from) {
            format!("it has {MAX_CONNECTIONS} links, which is the limit")
        } else {
            return match self.links.get_mut(&from) {
                Some(link) if matches!(link.phase, Phase::Up | Phase::Broken) => {
                    // If the peer has dropped this link unheard, the ping brings a reset.
                    link.send_ping(self.now);
                    Frame::Busy
                }
                Some(link) if link.connection.is_some() && me < from => Frame::Busy,
                _ => Frame::Welcome,
            };
        };
        tracing::debug!(%from, %cause, "refused a connection");
        Frame::Refuse { cause }
    }
}
