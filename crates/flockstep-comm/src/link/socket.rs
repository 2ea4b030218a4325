//! Non-blocking sockets: TCP between hosts, and abstract Unix sockets within one.
//!
//! Reaching a peer's Unix socket is what "one host" means for a link. Such a link carries the same
//! frames as any other, and the descriptors of segments besides. It is only ever between processes of
//! one user, and proves the secret as any other does, but has no TLS.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use flockstep_core::RunId;
use flockstep_core::message::comm::Peer;
use flockstep_security::{Cipher, Handshake, HandshakeError, Security};
use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use super::wire::{Decoder, Frame, PROTOCOL};

const BACKLOG: i32 = 1024;
/// What may wait in the kernel, where an urgent chunk cannot overtake it.
const UNSENT_BYTES: u32 = 256 << 10;
/// On loopback the window is all queue, so it is kept from growing.
const LOOPBACK_WINDOW_BYTES: u32 = 1536 << 10;
/// Frees, in the end, an idle link to a host that vanished.
const KEEPALIVE: Duration = Duration::from_mins(1);
const MAX_DESCRIPTORS: usize = 4;

fn open(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

/// Sets the options of a TCP socket that are only for speed. Some sandboxes lack them.
/// The benchmark gives its peers the same ones, in `xtask/peers/comm_sockets.c`.
fn tune(socket: &Socket, address: SocketAddr) {
    if address.ip().is_loopback() {
        let _ = socket.set_tcp_notsent_lowat(LOOPBACK_WINDOW_BYTES);
        let _ = socket.set_recv_buffer_size(LOOPBACK_WINDOW_BYTES as usize);
        // Nothing is congested here, and an algorithm that paces, as BBR does, only adds timers.
        let _ = socket.set_tcp_congestion(b"reno");
    } else {
        let _ = socket.set_tcp_notsent_lowat(UNSENT_BYTES);
    }
}

fn local_name(run: RunId, peer: Peer) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0flockstep/{run}/{}/{}", peer.id.0, peer.address.port()))
}

#[derive(Debug)]
pub(crate) struct Listener(Socket);

impl Listener {
    /// Also returns the address, with the port that the system chose.
    pub(crate) fn tcp(address: SocketAddr) -> io::Result<(Self, SocketAddr)> {
        let socket = open(Domain::for_address(address))?;
        socket.set_reuse_address(true)?;
        tune(&socket, address);
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok((Self(socket), bound))
    }

    pub(crate) fn local(run: RunId, peer: Peer) -> io::Result<Self> {
        let socket = open(Domain::UNIX)?;
        socket.bind(&local_name(run, peer)?)?;
        socket.listen(BACKLOG)?;
        Ok(Self(socket))
    }

    /// The next connection. The outer error is the listener's, and the inner that connection's.
    pub(crate) fn accept(&self, security: &Security) -> io::Result<io::Result<Connection>> {
        let (socket, address) = self.0.accept()?;
        Ok(socket.set_nonblocking(true).and_then(|()| match address.as_socket() {
            Some(address) => {
                Connection::tcp(socket, address, Handshake::accept(security, PROTOCOL))
            }
            None => Connection::local(socket, Handshake::accept(&security.without_tls(), PROTOCOL)),
        }))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Debug)]
pub(crate) struct Connection {
    socket: Socket,
    /// Until it is over. No frame may be read or written before.
    handshake: Option<Box<Handshake>>,
    cipher: Option<Box<Cipher>>,
    pub(crate) is_local: bool,
    pub(crate) decoder: Decoder,
    /// Descriptors that have come ahead of their frames.
    pub(crate) descriptors: VecDeque<OwnedFd>,
}

impl Connection {
    pub(crate) fn dial_local(run: RunId, peer: Peer, security: &Security) -> io::Result<Self> {
        let socket = open(Domain::UNIX)?;
        socket.connect(&local_name(run, peer)?)?;
        Self::local(socket, Handshake::dial(&security.without_tls(), PROTOCOL))
    }

    /// Starts to connect. The first write says how it went.
    pub(crate) fn dial_tcp(address: SocketAddr, security: &Security) -> io::Result<Self> {
        let handshake = Handshake::dial(security, PROTOCOL);
        let connection = Self::tcp(open(Domain::for_address(address))?, address, handshake)?;
        match connection.socket.connect(&address.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => Ok(connection),
        }
    }

    fn local(socket: Socket, handshake: Handshake) -> io::Result<Self> {
        // An abstract socket has no file, and so no permissions.
        if rustix::net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
            return Err(io::Error::other("its process belongs to another user"));
        }
        Ok(Self::new(socket, handshake, true))
    }

    fn tcp(socket: Socket, peer: SocketAddr, handshake: Handshake) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
        tune(&socket, peer);
        Ok(Self::new(socket, handshake, false))
    }

    fn new(socket: Socket, handshake: Handshake, is_local: bool) -> Self {
        let (handshake, decoder) = (Some(Box::new(handshake)), Decoder::default());
        Self { socket, handshake, cipher: None, is_local, decoder, descriptors: VecDeque::new() }
    }

    /// Moves the handshake on, and returns whether it is over.
    pub(crate) fn shake_hands(&mut self) -> Result<bool, HandshakeError> {
        if let Some(handshake) = &mut self.handshake
            && handshake.advance(&mut Bytes(&self.socket))?
        {
            if let Some(own) = self.socket.local_addr()?.as_socket() {
                let peer = self.socket.peer_addr()?.as_socket().ok_or(HandshakeError::Closed)?;
                handshake.security().check_user(own, peer)?;
            }
            self.cipher = self.handshake.take().and_then(|it| it.into_cipher()).map(Box::new);
        }
        Ok(self.handshake.is_none())
    }

    /// What to wait for, until the link is up.
    pub(crate) fn interest(&self) -> EventFlags {
        let wants_write = self.handshake.as_ref().is_some_and(|it| it.wants_write());
        if wants_write { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
    }

    /// Writes what fits. The next call must start with the rest. `descriptor` goes with the first
    /// byte.
    pub(crate) fn write(
        &mut self,
        parts: &mut [IoSlice<'_>],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<usize> {
        if let Some(cipher) = &mut self.cipher {
            return cipher.write(&mut Bytes(&self.socket), parts);
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        Ok(rustix::net::sendmsg(&self.socket, parts, &mut control, SendFlags::NOSIGNAL)?)
    }

    /// Writes a first frame, for which a new socket always has room.
    pub(crate) fn greet(&mut self, frame: &Frame) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame.write(&mut bytes);
        let written = self.write(&mut [IoSlice::new(&bytes)], None)?;
        if written < bytes.len() { Err(io::ErrorKind::WriteZero.into()) } else { Ok(()) }
    }

    /// Reads payload into `direct`, and whatever follows into the decoder. Returns the bytes read,
    /// and whether more may be waiting. The end of the stream is an error.
    pub(crate) fn read(&mut self, direct: &mut [u8]) -> io::Result<(usize, bool)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (wanted, rest) = (direct.len(), self.decoder.space());
        let room = wanted + rest.len();
        let mut parts = [IoSliceMut::new(direct), IoSliceMut::new(rest)];
        let flags = RecvFlags::CMSG_CLOEXEC;
        let outcome = match &mut self.cipher {
            Some(cipher) => cipher.read(&mut Bytes(&self.socket), &mut parts),
            None => rustix::net::recvmsg(&self.socket, &mut parts, &mut control, flags)
                .map_or_else(|error| Err(error.into()), |message| Ok(message.bytes)),
        };
        let bytes = match outcome.as_ref().map_err(Errno::from_io_error) {
            Ok(0) => return Err(io::Error::other("it closed the connection")),
            Err(Some(Errno::AGAIN | Errno::INTR)) => return Ok((0, false)),
            _ => outcome?,
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        if self.descriptors.len() > MAX_DESCRIPTORS {
            return Err(io::Error::other("it sent descriptors without their frames"));
        }
        self.decoder.bypassed(bytes.min(wanted));
        self.decoder.filled(bytes.saturating_sub(wanted));
        Ok((bytes, bytes == room))
    }

    /// Whether there is more to read that the poller does not know of.
    pub(crate) fn holds_unread(&self) -> bool {
        self.cipher.as_ref().is_some_and(|cipher| cipher.has_more())
    }

    /// Whether the other end has closed, even if what it sent before is still unread.
    pub(crate) fn hung_up(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        let now = Timespec::default();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&now))) != Ok(0)
    }

    /// Ends the stream, which makes the other end close. Reading goes on.
    pub(crate) fn end_writing(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Reads and drops some bytes, and returns how many, or `None` at the end of the stream.
    pub(crate) fn discard(&self) -> Option<usize> {
        match rustix::io::read(&self.socket, &mut [0; 64 << 10]) {
            Err(Errno::AGAIN | Errno::INTR) => Some(0),
            outcome => outcome.ok().filter(|&bytes| bytes > 0),
        }
    }
}

impl Drop for Connection {
    /// Closing is not enough while a child that has yet to `exec` holds the descriptor too.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A socket as a plain stream, which never raises SIGPIPE.
struct Bytes<'a>(&'a Socket);

impl Read for Bytes<'_> {
    fn read(&mut self, space: &mut [u8]) -> io::Result<usize> {
        self.0.read(space)
    }
}

impl Write for Bytes<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut control = SendAncillaryBuffer::default();
        Ok(rustix::net::sendmsg(self.0, parts, &mut control, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
