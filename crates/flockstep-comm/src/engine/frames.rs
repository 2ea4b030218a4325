//! Reads a link, and acts on its frames. Whatever is wrong with them closes that link alone.

use std::time::{Duration, Instant};

use flockstep_core::WorkerId;
use flockstep_core::message::comm::Tag;
use rustix::event::epoll::EventFlags;

use super::Engine;
use super::lifecycle::uninvited;
use crate::link::wire::{Frame, Piece, Violation};
use crate::link::{Connection, Phase};
use crate::task::{CHUNK_BYTES, Fault};

impl Engine {
    pub(super) fn on_ready(&mut self, peer: WorkerId, flags: EventFlags) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        if link.phase == Phase::Connecting {
            return self.greet(peer);
        }
        if flags.contains(EventFlags::OUT) {
            link.outbox.blocked = false;
        }
        if flags != EventFlags::OUT
            && let Err(cause) = self.drain(peer)
        {
            self.close(peer, &cause);
        }
    }

    /// Reads about a chunk, or until the socket is empty.
    fn drain(&mut self, peer: WorkerId) -> Result<(), String> {
        let mut total = 0;
        loop {
            let (bytes, more) = self.read(peer)?;
            while self.decode(peer)? {}
            total += bytes;
            let connection = self.links.get(&peer).and_then(|link| link.connection.as_ref());
            if (!more || total >= CHUNK_BYTES) && !connection.is_some_and(Connection::holds_unread)
            {
                return Ok(());
            }
        }
    }

    /// One read from the socket: straight into its task's buffer, if it is amid a payload.
    fn read(&mut self, peer: WorkerId) -> Result<(usize, bool), String> {
        let Some(link) = self.links.get_mut(&peer) else { return Ok((0, false)) };
        let Some(connection) = &mut link.connection else { return Ok((0, false)) };
        let payload = connection.decoder.payload();
        let mut outcome = Ok((0, true));
        if let Some((tag, stream)) = link.reading.filter(|_| payload > 0)
            && let Some(active) =
                self.active_tasks.get_mut(&tag).filter(|active| active.hears(peer))
        {
            let landed = active.land((peer, stream), payload, &self.scratch.pool, |space| {
                outcome = connection.read(space);
                outcome.as_ref().map_or(0, |&(bytes, _)| bytes.min(payload))
            });
            self.awake.insert(tag);
            if let Err(fault) = landed {
                self.on_fault(tag, peer, fault);
                return Ok((0, false));
            }
        } else {
            outcome = connection.read(&mut []);
        }
        let (bytes, more) = outcome.map_err(|error| error.to_string())?;
        if bytes > 0 && link.phase != Phase::Greeted {
            link.silence = 0;
            link.stats.bytes_received += bytes as u64;
        }
        Ok((bytes, more))
    }

    /// Handles the next piece in the link's decoder, and returns whether there was one.
    fn decode(&mut self, peer: WorkerId) -> Result<bool, String> {
        let Some(link) = self.links.get_mut(&peer) else { return Ok(false) };
        let Some(connection) = &mut link.connection else { return Ok(false) };
        let (tag, outcome) = match connection.decoder.next().map_err(|it| it.to_string())? {
            None => return Ok(false),
            Some(Piece::Frame(frame)) if link.phase == Phase::Greeted => {
                return self.on_greeting(peer, frame).map(|()| true);
            }
            Some(Piece::Frame(Frame::Map { segment })) => return link.map(segment).map(|()| true),
            Some(Piece::Frame(frame)) => (frame.tag(), self.on_frame(peer, frame)),
            Some(Piece::Payload(bytes)) => {
                let Some((tag, stream)) = link.reading else { return Ok(true) };
                let outcome =
                    match self.active_tasks.get_mut(&tag).filter(|active| active.hears(peer)) {
                        Some(active) => active.copy_in((peer, stream), bytes, &self.scratch.pool),
                        None => link.early.data(tag, stream, bytes).map_err(Fault::Link),
                    };
                (Some(tag), outcome)
            }
        };
        self.awake.extend(tag.filter(|tag| self.active_tasks.contains_key(tag)));
        if let Err(fault) = outcome {
            self.on_fault(tag.unwrap_or_default(), peer, fault);
        }
        Ok(true)
    }

    fn on_frame(&mut self, peer: WorkerId, frame: Frame) -> Result<(), Fault> {
        let refusal = match frame {
            Frame::Open { tag, .. } => match self.active_tasks.get(&tag) {
                Some(active) => (!active.hears(peer)).then(|| uninvited(self.config.id, peer)),
                None => self.ended(tag),
            },
            _ => None,
        };
        let Some(link) = self.links.get_mut(&peer) else { return Ok(()) };
        let active = frame
            .tag()
            .and_then(|tag| self.active_tasks.get_mut(&tag))
            .filter(|active| active.hears(peer));
        match (frame, active) {
            (Frame::Open { offer, .. }, Some(active)) => {
                active.accept(link, &offer, &self.config)?
            }
            (Frame::Open { tag, offer }, None) => match refusal {
                Some(error) => link.send(&Frame::Abort { tag, error: Box::new(error) }),
                None => link.early.open(tag, offer)?,
            },
            (Frame::Admit { .. }, Some(active)) => {
                let party = active.party(peer).filter(|party| party.opened);
                party.ok_or(Violation::Unexpected("a start before an announcement"))?.admitted =
                    true;
            }
            (Frame::Admit { tag }, None) => link.early.admit(tag),
            (Frame::Data { tag, stream, .. }, _) => link.reading = Some((tag, stream)),
            (Frame::Lend { stream, segment, offset, ready, .. }, Some(active)) => {
                let bytes =
                    active.borrow((peer, stream), (link.mapping(segment)?, offset), ready)?;
                link.stats.bytes_received += bytes as u64;
            }
            (Frame::Lend { .. }, None) => {}
            (Frame::Done { nanos, .. }, Some(active)) => {
                active.acknowledged(link, Duration::from_nanos(nanos))
            }
            (Frame::Done { tag, .. }, None) => {
                link.pinned.remove(&tag);
                link.early.take(tag);
            }
            (Frame::Abort { tag, error }, active) => {
                link.send(&Frame::Done { tag, nanos: 0 });
                let Some(party) = active.and_then(|active| active.party(peer)) else {
                    link.early.abort(tag, *error);
                    return Ok(());
                };
                party.gone = true;
                link.eager -= std::mem::take(&mut party.credit);
                return Err(Fault::Task(*error));
            }
            (Frame::Ping(number), _) => {
                link.send(&Frame::Pong(number));
                link.unshare_freed();
            }
            (Frame::Pong(number), _) => {
                link.record_pong(number, self.now);
                self.answer_probes(peer, number);
            }
            (Frame::Mark, _) => link.send(&Frame::Reached),
            (Frame::Reached, _) => link.gauge.reached(Instant::now()),
            (Frame::Unmap { segment }, _) => link.unmap(segment),
            _ => return Err(Violation::Unexpected("a greeting on an open link").into()),
        }
        Ok(())
    }

    fn answer_probes(&mut self, peer: WorkerId, number: u64) {
        for (&tag, active) in
            self.active_tasks.iter_mut().filter(|(_, active)| active.plan.is_probe())
        {
            if let Some(party) = active.party(peer).filter(|party| party.ping <= number) {
                party.admitted = true;
                self.awake.insert(tag);
            }
        }
    }
}

impl Frame {
    fn tag(&self) -> Option<Tag> {
        match *self {
            Self::Open { tag, .. }
            | Self::Admit { tag }
            | Self::Data { tag, .. }
            | Self::Lend { tag, .. }
            | Self::Done { tag, .. }
            | Self::Abort { tag, .. } => Some(tag),
            _ => None,
        }
    }
}
