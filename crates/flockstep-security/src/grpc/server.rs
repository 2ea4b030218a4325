//! The end that listens. Each connection is opened in a task of its own, and then handed to tonic.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::Error;

use super::admission::Admission;
use super::guard::{Caller, Demand, guard};
use super::stream::{Io, Stream, exchange, tune};
use crate::exchange::{GREETING_BYTES, MAGIC, Role, rebuff};
use crate::limits::{AUTHENTICATE_WITHIN, MAX_CALLS, MAX_CONNECTIONS};
use crate::secret::{hex, random};
use crate::{HandshakeError, Security, SecurityError, tls};

/// The first byte that an HTTP/2 client sends.
const HTTP2_FIRST_BYTE: u8 = b'P';
/// With no file descriptor left, `accept` fails at once and would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A port whose every route is guarded by a policy, within the [limits](crate::limits).
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    security: Security,
    patience: Duration,
}

/// How a connection was opened.
#[derive(Clone, Copy, PartialEq)]
enum Client {
    Proven,
    Standard,
}

impl Server {
    /// Fails if `security` may not listen where `listener` does. It must be called in a runtime.
    pub fn new(
        listener: std::net::TcpListener,
        security: &Security,
    ) -> Result<Self, SecurityError> {
        security.check_listen(listener.local_addr().map_err(SecurityError::Serve)?.ip())?;
        let listener =
            listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener));
        let listener = listener.map_err(SecurityError::Serve)?;
        Ok(Self { listener, security: security.clone(), patience: AUTHENTICATE_WITHIN })
    }

    /// Serves `routes`. Dropping the future closes the port, and leaves open connections be.
    pub async fn serve(self, routes: Routes) -> Result<(), Error> {
        self.run(routes, None::<std::future::Pending<()>>).await
    }

    /// Serves `routes` until `stop` is ready. Then it closes the port, takes no more calls, and
    /// returns when those in flight are over.
    pub async fn serve_until(
        self,
        routes: Routes,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.run(routes, Some(stop)).await
    }

    async fn run(
        self,
        routes: Routes,
        stop: Option<impl Future<Output = ()>>,
    ) -> Result<(), Error> {
        let (opened, incoming) = mpsc::channel(MAX_CONNECTIONS);
        let incoming = ReceiverStream::new(incoming);
        let router = tonic::transport::Server::builder()
            .max_concurrent_streams(MAX_CALLS)
            .layer(InterceptorLayer::new(guard))
            .add_routes(routes);
        let Some(stop) = stop else {
            return tokio::join!(self.accept(opened), router.serve_with_incoming(incoming)).1;
        };
        let accept = async {
            tokio::select! {
                () = self.accept(opened) => {}
                () = stop => {}
            }
        };
        // The end of `incoming` is what stops it.
        tokio::join!(accept, router.serve_with_incoming_shutdown(incoming, pending())).1
    }

    async fn accept(self, opened: mpsc::Sender<Result<Stream, Infallible>>) {
        let (admission, mut openings, mut failing) = (Admission::default(), JoinSet::new(), false);
        loop {
            // The handshakes move on between two connections, so that a burst does not expel itself.
            tokio::task::yield_now().await;
            while openings.try_join_next().is_some() {}
            let accepted = self.listener.accept().await;
            let was_failing = std::mem::replace(&mut failing, accepted.is_err());
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if !was_failing {
                        tracing::warn!("cannot accept connections for now: {error}");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Some((ticket, mut expulsion)) = admission.enter(self.patience) else {
                tracing::info!(%peer, "refused a connection: {MAX_CONNECTIONS} are open");
                continue;
            };
            let (security, opened) = (self.security.clone(), opened.clone());
            openings.spawn(async move {
                let opening = async {
                    let (io, client) = open(socket, &security).await?;
                    Ok((io, client, demand(client, &security)?))
                };
                let outcome = tokio::select! {
                    outcome = opening => outcome,
                    () = &mut expulsion => Err(HandshakeError::TimedOut),
                };
                match outcome {
                    Ok((io, client, demand)) => {
                        if client == Client::Proven {
                            ticket.admit();
                        }
                        let caller = Arc::new(Caller { ticket, demand });
                        let _ = opened.send(Ok(Stream { io, caller, expulsion })).await;
                    }
                    Err(error) if error.is_refusal() => {
                        tracing::info!(%peer, "refused a connection: {error}");
                    }
                    Err(error) => tracing::debug!(%peer, "dropped a connection: {error}"),
                }
            });
        }
    }
}

async fn open(
    mut socket: TcpStream,
    security: &Security,
) -> Result<(Box<dyn Io>, Client), HandshakeError> {
    tune(&socket)?;
    let mut first = [0];
    socket.peek(&mut first).await?;
    if let Err(error) = security.check_user(socket.local_addr()?, socket.peer_addr()?) {
        if matches!(error, HandshakeError::OtherUser) && first == MAGIC[..1] {
            socket.read_exact(&mut [0; GREETING_BYTES]).await?;
            socket.write_all(&rebuff()).await?;
        }
        return Err(error);
    }
    let (mut stream, binding): (Box<dyn Io>, _) = match (first, security.tls()) {
        ([tls::FIRST_BYTE], Some(tls)) => {
            let stream = TlsAcceptor::from(tls.server.clone()).accept(socket).await?;
            if stream.get_ref().1.alpn_protocol() != Some(tls::ALPN) {
                return Ok((Box::new(stream), Client::Standard));
            }
            let binding = tls::binding(stream.get_ref().1)?;
            (Box::new(stream), Some(binding))
        }
        ([tls::FIRST_BYTE], None) => {
            socket.write_all(&tls::NO_TLS_ALERT).await?;
            return Err(HandshakeError::NeedsTls);
        }
        ([HTTP2_FIRST_BYTE], Some(_)) => return Err(HandshakeError::LacksTls),
        ([HTTP2_FIRST_BYTE], None) => return Ok((Box::new(socket), Client::Standard)),
        _ => (Box::new(socket), None),
    };
    exchange(&mut stream, Role::Listener, security, binding).await?;
    Ok((stream, Client::Proven))
}

fn demand(client: Client, security: &Security) -> Result<Option<Demand>, HandshakeError> {
    let Some(secret) = security.secret().filter(|_| client == Client::Standard) else {
        return Ok(None);
    };
    let (challenge, encrypted) = (hex(&random()?), security.has_tls());
    Ok(Some(Demand { secret: secret.clone(), challenge, encrypted }))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_client::HealthClient;

    use super::{AUTHENTICATE_WITHIN, AsyncWriteExt, Duration, Routes, Server, TcpStream};
    use crate::{Secret, Security, grpc};

    #[tokio::test]
    async fn a_stranger_has_a_deadline_and_a_member_has_none() {
        let security = Security::with_secret(Secret::generate().unwrap());
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = Server::new(listener, &security).unwrap();
        let server = Server { patience: Duration::from_secs(1), ..server };
        let (reporter, health) = tonic_health::server::health_reporter();
        tokio::spawn(server.serve(Routes::new(health)));
        let mut member = HealthClient::new(grpc::connect(address, &security).await.unwrap());
        let mut watch = member.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        watch.message().await.unwrap();

        let mut strangers = Vec::new();
        for start in [&b""[..], b"FLOCK", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
            let mut stranger = TcpStream::connect(address).await.unwrap();
            stranger.write_all(start).await.unwrap();
            strangers.push(stranger);
        }
        for mut stranger in strangers {
            let mut heard = Vec::new();
            let closed = stranger.read_to_end(&mut heard);
            tokio::time::timeout(3 * AUTHENTICATE_WITHIN, closed).await.unwrap().unwrap();
        }
        reporter.set_service_status("", tonic_health::ServingStatus::NotServing).await;
        watch.message().await.unwrap().unwrap();
    }
}
