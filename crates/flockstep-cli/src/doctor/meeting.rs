//! How the ranks of a checkup talk. Each has one line, to rank 0, which needs the run's secret as any
//! other connection does. So they can compare notes however broken their other links are.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use flockstep_core::codec::{self, MAX_MESSAGE_BYTES};
use flockstep_security::{Cipher, Handshake, Protocol, Security};
use serde::Serialize;
use serde::de::DeserializeOwned;

const PROTOCOL: Protocol = Protocol::new("doctor", env!("CARGO_PKG_VERSION"));
/// How long the ranks may take to come, and one of them to connect or to take a message.
const ARRIVAL: Duration = Duration::from_secs(20);
const MOMENT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(20);

/// What every rank must know to meet the others.
#[derive(Clone)]
pub(super) struct Invitation {
    pub(super) job: String,
    pub(super) size: usize,
    pub(super) security: Security,
}

pub(super) enum Meeting {
    /// It has the lines of ranks 1 and up. A rank that never came, or has gone, has none.
    Host(Vec<Option<Line>>),
    Guest(Line),
}

pub(super) struct Line {
    socket: TcpStream,
    cipher: Option<Box<Cipher>>,
}

impl Invitation {
    pub(super) fn host(&self, listener: &TcpListener) -> io::Result<Meeting> {
        let (mut lines, end) =
            (Vec::from_iter((1..self.size).map(|_| None)), Instant::now() + ARRIVAL);
        listener.set_nonblocking(true)?;
        while lines.iter().any(Option::is_none) && Instant::now() < end {
            let Ok((socket, _)) = listener.accept() else {
                std::thread::sleep(RETRY);
                continue;
            };
            // A guest that fails here says why itself.
            let Ok(mut line) = self.open(socket, Handshake::accept) else { continue };
            if let Ok((job, rank)) = line.receive::<(String, usize)>(MOMENT)
                && job == self.job
                && let Some(place) = rank.checked_sub(1).and_then(|at| lines.get_mut(at))
            {
                *place = Some(line);
            }
        }
        Ok(Meeting::Host(lines))
    }

    /// Joins as `rank`, and returns its own address on the way to the `host` too.
    pub(super) fn join(&self, host: &str, rank: usize) -> io::Result<(Meeting, [SocketAddr; 2])> {
        let end = Instant::now() + ARRIVAL;
        let dial = || {
            let mut tries =
                host.to_socket_addrs()?.map(|it| TcpStream::connect_timeout(&it, MOMENT));
            let first = tries.next().unwrap_or(Err(ErrorKind::NotFound.into()));
            first.or_else(|error| tries.find(Result::is_ok).unwrap_or(Err(error)))
        };
        let socket = loop {
            match dial() {
                Err(_) if Instant::now() < end => std::thread::sleep(RETRY),
                outcome => break outcome?,
            }
        };
        let ends = [socket.local_addr()?, socket.peer_addr()?];
        let mut line = self.open(socket, Handshake::dial)?;
        line.send(&(&self.job, rank))?;
        Ok((Meeting::Guest(line), ends))
    }

    fn open(
        &self,
        mut socket: TcpStream,
        start: fn(&Security, Protocol) -> Handshake,
    ) -> io::Result<Line> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(MOMENT))?;
        socket.set_read_timeout(Some(5 * MOMENT))?;
        let mut handshake = start(&self.security, PROTOCOL);
        if !handshake.advance(&mut socket).map_err(io::Error::other)? {
            return Err(ErrorKind::TimedOut.into());
        }
        let (own, peer) = (socket.local_addr()?, socket.peer_addr()?);
        self.security.check_user(own, peer).map_err(io::Error::other)?;
        Ok(Line { socket, cipher: handshake.into_cipher().map(Box::new) })
    }
}

impl Meeting {
    /// Gives every rank what each has to say. One that has not spoken `within` that time is gone.
    pub(super) fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        own: T,
        within: Duration,
    ) -> io::Result<Vec<Option<T>>> {
        let lines = match self {
            Self::Guest(line) => {
                return line.send(&own).and_then(|()| line.receive(within + ARRIVAL));
            }
            Self::Host(lines) => lines,
        };
        let (mut all, end) = (vec![Some(own)], Instant::now() + within);
        for line in lines.iter_mut() {
            let left = end.saturating_duration_since(Instant::now()).max(RETRY);
            let said = line.as_mut().and_then(|line| line.receive(left).ok());
            line.take_if(|_| said.is_none());
            all.push(said);
        }
        lines.iter_mut().for_each(|line| drop(line.take_if(|line| line.send(&all).is_err())));
        Ok(all)
    }
}

impl Line {
    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let body = codec::encode(message).map_err(io::Error::other)?;
        self.write_all(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat())
    }

    fn receive<T: DeserializeOwned>(&mut self, within: Duration) -> io::Result<T> {
        self.socket.set_read_timeout(Some(within))?;
        let mut length = [0; 4];
        self.read_exact(&mut length)?;
        let mut body = vec![0; MAX_MESSAGE_BYTES.min(u32::from_le_bytes(length) as usize)];
        self.read_exact(&mut body)?;
        codec::decode(&body).map_err(io::Error::other)
    }
}

impl Read for Line {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match &mut self.cipher {
            Some(cipher) => cipher.read(&mut self.socket, &mut [IoSliceMut::new(bytes)]),
            None => self.socket.read(bytes),
        }
    }
}

impl Write for Line {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.cipher {
            Some(cipher) => cipher.write(&mut self.socket, &mut [IoSlice::new(bytes)]),
            None => self.socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
