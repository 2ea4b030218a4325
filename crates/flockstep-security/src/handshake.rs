//! Opens a connection on a non-blocking socket: TLS if the policy has it, and then the exchange.
//!
//! A listener tells from the first byte whether the dialler starts TLS. If that is not what its
//! own policy asks, it answers in the dialler's terms, so that the dialler can name the cause.

use std::io::{self, ErrorKind, IoSliceMut, Read, Write};

use rustls::{ClientConnection, Connection, ServerConnection};

use crate::error::of_tls;
use crate::exchange::{Exchange, GREETING_BYTES, Role};
use crate::{Cipher, HandshakeError, Protocol, Security, tls};

/// One end of a connection that is being opened. It has no socket and no clock of its own: the
/// caller polls, and enforces the [limits](crate::limits).
#[derive(Debug)]
pub struct Handshake {
    role: Role,
    security: Security,
    protocol: Protocol,
    cipher: Option<Cipher>,
    exchange: Option<Exchange>,
}

impl Handshake {
    /// For the end that has dialled.
    pub fn dial(security: &Security, protocol: Protocol) -> Self {
        Self { role: Role::Dialler, ..Self::accept(security, protocol) }
    }

    /// For the end that has accepted.
    pub fn accept(security: &Security, protocol: Protocol) -> Self {
        let security = security.clone();
        Self { role: Role::Listener, security, protocol, cipher: None, exchange: None }
    }

    /// Goes as far as `socket` allows, and returns whether the connection is open. If not, call it
    /// again when the socket is readable, or writable if it [wants that](Self::wants_write). After
    /// an error, drop both.
    pub fn advance(&mut self, socket: &mut (impl Read + Write)) -> Result<bool, HandshakeError> {
        loop {
            match self.run(socket) {
                Ok(()) => return Ok(true),
                Err(HandshakeError::Io(error)) if error.kind() == ErrorKind::Interrupted => {}
                Err(HandshakeError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(false);
                }
                Err(error) => {
                    let _ = self.flush(socket);
                    return Err(error);
                }
            }
        }
    }

    /// The policy that it follows.
    pub fn security(&self) -> &Security {
        &self.security
    }

    /// Whether it waits for the socket to take more.
    pub fn wants_write(&self) -> bool {
        self.cipher.as_ref().is_some_and(|cipher| cipher.session.wants_write())
            || self.exchange.as_ref().is_some_and(|exchange| !exchange.output.is_empty())
    }

    /// Once the connection is open: what all further bytes must pass through, if it has TLS.
    pub fn into_cipher(mut self) -> Option<Cipher> {
        self.cipher.as_mut().map(Cipher::grow);
        self.cipher
    }

    fn run(&mut self, socket: &mut (impl Read + Write)) -> Result<(), HandshakeError> {
        loop {
            self.flush(socket)?;
            match (&mut self.cipher, &mut self.exchange) {
                (None, None) => self.begin(socket)?,
                (Some(cipher), None) if cipher.session.is_handshaking() => {
                    cipher.pull(socket)?.then_some(()).ok_or(HandshakeError::Closed)?;
                }
                (Some(cipher), None) => {
                    let binding = match &cipher.session {
                        Connection::Client(session) => tls::binding(session),
                        Connection::Server(session) => tls::binding(session),
                    };
                    self.start_exchange(Some(binding?))?;
                }
                (_, Some(exchange)) if exchange.wanted() == 0 => return Ok(()),
                (cipher, Some(exchange)) => {
                    let space = &mut [0; GREETING_BYTES][..exchange.wanted()];
                    let read = match cipher {
                        Some(cipher) => cipher.read(socket, &mut [IoSliceMut::new(space)])?,
                        None => socket.read(space)?,
                    };
                    if read == 0 {
                        return Err(HandshakeError::Closed);
                    }
                    exchange.receive(&space[..read])?;
                }
            }
        }
    }

    fn begin(&mut self, socket: &mut (impl Read + Write)) -> Result<(), HandshakeError> {
        let mut first = [0];
        if self.role == Role::Listener {
            socket.read_exact(&mut first)?;
        }
        let (session, read) = match (self.role, first, self.security.tls()) {
            (Role::Dialler, _, None) => return self.start_exchange(None).map(drop),
            (Role::Dialler, _, Some(tls)) => {
                let session = ClientConnection::new(tls.client.clone(), tls::name());
                (session.map(Connection::from), &first[..0])
            }
            (Role::Listener, [tls::FIRST_BYTE], Some(tls)) => {
                (ServerConnection::new(tls.server.clone()).map(Connection::from), &first[..])
            }
            (Role::Listener, [tls::FIRST_BYTE], None) => {
                let _ = socket.write(&tls::NO_TLS_ALERT);
                return Err(HandshakeError::NeedsTls);
            }
            (Role::Listener, ..) => return self.start_exchange(None)?.receive(&first),
        };
        self.cipher = Some(Cipher::new(session.map_err(|error| of_tls(&error))?, read));
        Ok(())
    }

    fn start_exchange(
        &mut self,
        binding: Option<[u8; 32]>,
    ) -> Result<&mut Exchange, HandshakeError> {
        let exchange = Exchange::new(self.role, &self.security, self.protocol, binding)?;
        Ok(self.exchange.insert(exchange))
    }

    fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while let Some(Exchange { output, .. }) = &mut self.exchange
            && !output.is_empty()
        {
            let written = match &mut self.cipher {
                Some(cipher) => cipher.session.writer().write(output)?,
                None => socket.write(output)?,
            };
            if output.drain(..written).count() == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
        }
        self.cipher.as_mut().map_or(Ok(()), |cipher| cipher.flush(socket))
    }
}
