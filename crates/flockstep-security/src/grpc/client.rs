//! The end that dials.

use std::io;
use std::net::SocketAddr;

use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::transport::{Channel, Endpoint};

use super::stream::{Io, exchange, tune};
use crate::exchange::Role;
use crate::limits::AUTHENTICATE_WITHIN;
use crate::{HandshakeError, Security, tls};

/// A channel to the [`Server`](super::Server) at `address`, once both ends are proven. It takes
/// [`AUTHENTICATE_WITHIN`] at most. A channel whose connection is lost dials again at its next call.
pub async fn connect(address: SocketAddr, security: &Security) -> Result<Channel, HandshakeError> {
    // tonic would hide why a connection failed, so the first is made here.
    let (mut first, security) = (Some(dial(address, security).await?), security.clone());
    let connector = tower::service_fn(move |_| {
        let (first, security) = (first.take(), security.clone());
        async move {
            match first {
                Some(stream) => Ok(TokioIo::new(stream)),
                None => dial(address, &security).await.map(TokioIo::new),
            }
        }
    });
    let endpoint = Endpoint::from_static("http://flockstep");
    let channel = endpoint.connect_with_connector(connector).await;
    channel.map_err(|error| HandshakeError::Io(io::Error::other(error)))
}

async fn dial(address: SocketAddr, security: &Security) -> Result<Box<dyn Io>, HandshakeError> {
    let open = async {
        let socket = TcpStream::connect(address).await?;
        tune(&socket)?;
        let (own, peer) = (socket.local_addr()?, socket.peer_addr()?);
        let (mut stream, binding): (Box<dyn Io>, _) = match security.tls() {
            Some(tls) => {
                let connector = TlsConnector::from(tls.client.clone());
                let stream = connector.connect(tls::name(), socket).await?;
                let binding = tls::binding(stream.get_ref().1)?;
                (Box::new(stream), Some(binding))
            }
            None => (Box::new(socket), None),
        };
        exchange(&mut stream, Role::Dialler, security, binding).await?;
        // Another user may have taken the port of a scheduler that died, and would name the workload.
        security.check_user(own, peer).map(|()| stream)
    };
    tokio::time::timeout(AUTHENTICATE_WITHIN, open).await.unwrap_or(Err(HandshakeError::TimedOut))
}
