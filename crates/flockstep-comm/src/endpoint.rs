//! A worker's sockets, bound before anything runs so that its address can be handed out.

use std::io;
use std::net::{IpAddr, SocketAddr};

use flockstep_core::Pool;
use flockstep_core::config::Transport;
use flockstep_core::message::comm::Peer;
use flockstep_security::SecurityError;

use crate::CommConfig;
use crate::link::{Listener, MAX_TASKS};

/// An endpoint could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message covers its fields")]
pub enum EndpointError {
    #[error("cannot listen for other workers on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot open the socket for shared memory: {0}; set `transport` to tcp to go without")]
    SharedMemory(io::Error),
    #[error("cannot start the communication thread: {0}")]
    Start(io::Error),
    #[error("`queue_limit` is {0}, but must be from 1 to {MAX_TASKS}")]
    QueueLimit(usize),
    #[error("`link_timeout` must be more than zero")]
    LinkTimeout,
    #[error(transparent)]
    Security(#[from] SecurityError),
    #[error("peers cannot dial {0}; set `advertise` to an address of this host")]
    Unspecified(IpAddr),
}

/// Bound sockets and a pool, from which a [`CommActor`](crate::CommActor) or a
/// [`Communicator`](crate::Communicator) starts. Peers that dial sooner wait until then.
#[derive(Debug)]
pub struct Endpoint {
    pub(crate) config: CommConfig,
    pub(crate) listeners: Vec<Listener>,
    peer: Peer,
    pool: Pool,
}

impl Endpoint {
    /// Binds the sockets.
    pub fn bind(config: CommConfig) -> Result<Self, EndpointError> {
        if !(1..=MAX_TASKS).contains(&config.queue_limit) {
            return Err(EndpointError::QueueLimit(config.queue_limit));
        }
        if config.link_timeout.is_zero() {
            return Err(EndpointError::LinkTimeout);
        }
        config.security.check_listen(config.listen.ip())?;
        let host = config.advertise.unwrap_or(config.listen.ip());
        if host.is_unspecified() {
            return Err(EndpointError::Unspecified(host));
        }
        let (tcp, mut address) = Listener::tcp(config.listen)
            .map_err(|cause| EndpointError::Listen { address: config.listen, cause })?;
        address.set_ip(host);
        address.set_port(config.advertise_port.unwrap_or(address.port()));
        let peer = Peer { id: config.id, address };
        let mut listeners = vec![tcp];
        if config.transport != Transport::Tcp {
            listeners.push(Listener::local(config.run, peer).map_err(EndpointError::SharedMemory)?);
        }
        Ok(Self { config, listeners, peer, pool: Pool::new() })
    }

    /// How other workers reach this one.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The pool from which results come. Take inputs from it too, so that one set of buffers goes
    /// round.
    pub fn pool(&self) -> Pool {
        self.pool.clone()
    }
}
