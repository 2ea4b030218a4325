//! A connection as tonic sees it, and what both ends do to open one.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tonic::transport::server::Connected;

use super::PROTOCOL;
use super::admission::Expulsion;
use super::guard::Caller;
use crate::exchange::{Exchange, GREETING_BYTES, Role};
use crate::{HandshakeError, Security};

/// Clears away the connections of hosts that have vanished.
const KEEPALIVE: Duration = Duration::from_mins(1);

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))
}

pub(super) async fn exchange(
    stream: &mut impl Io,
    role: Role,
    security: &Security,
    binding: Option<[u8; 32]>,
) -> Result<(), HandshakeError> {
    let (mut exchange, mut heard) = (Exchange::new(role, security, PROTOCOL, binding)?, Ok(()));
    loop {
        let sent = stream.write_all(&std::mem::take(&mut exchange.output)).await;
        let sent = sent.and(stream.flush().await);
        heard?;
        sent?;
        let space = &mut [0; GREETING_BYTES][..exchange.wanted()];
        if space.is_empty() {
            return Ok(());
        }
        heard = match stream.read(space).await? {
            0 => return Err(HandshakeError::Closed),
            read => exchange.receive(&space[..read]),
        };
    }
}

/// An accepted connection. It fails once it has been a stranger for too long.
pub(super) struct Stream {
    pub(super) io: Box<dyn Io>,
    pub(super) caller: Arc<Caller>,
    pub(super) expulsion: Expulsion,
}

impl Stream {
    fn io(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Io>> {
        match Pin::new(&mut self.expulsion).poll(context) {
            Poll::Ready(()) => Err(io::Error::other("it did not prove itself in time")),
            Poll::Pending => Ok(Pin::new(&mut *self.io)),
        }
    }
}

impl Connected for Stream {
    type ConnectInfo = Arc<Caller>;

    fn connect_info(&self) -> Arc<Caller> {
        Arc::clone(&self.caller)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        space: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.io(context)?.poll_read(context, space)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.io(context)?.poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io(context)?.poll_shutdown(context)
    }
}
