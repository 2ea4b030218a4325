//! Where a process listens, and which address it gives to others.
//!
//! Invariants:
//! - Nothing listens off loopback unless it was told to, or its scheduler is on another host.
//! - A run that other hosts can join gives no one a loopback address. Many systems resolve their
//!   own name to 127.0.1.1, so a name is never trusted for that.

mod host;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use flockstep_run::{Error, ErrorKind};
use flockstep_security::Security;
pub use host::{Host, name as host_name};

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("--advertise {given}: {cause}")]
    Advertise { given: String, cause: String },
    #[error(
        "--listen {given}: that name means {ip} here, which no other host reaches; \
         give this host's address, or 0.0.0.0 for all of them"
    )]
    LoopbackName { given: String, ip: IpAddr },
    #[error(
        "this host has several addresses ({}), and neither its name nor a default route picks one; \
         give --advertise with the address or the interface that the other hosts reach", found.join(", ")
    )]
    Ambiguous { found: Vec<String> },
    #[error(
        "this worker would give its peers {ip}, but its scheduler at {scheduler} takes workers of \
         other hosts; give --advertise with an address that they reach"
    )]
    Unreachable { ip: IpAddr, scheduler: SocketAddr },
    #[error("cannot list this host's addresses: {0}; give --advertise with one of them")]
    Survey(io::Error),
}

impl From<NetworkError> for Error {
    fn from(error: NetworkError) -> Self {
        Self::new(ErrorKind::Usage, error)
    }
}

/// What `--advertise` comes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Advertised {
    pub ip: IpAddr,
    /// The port that leads to the listener's own, if they differ.
    pub port: Option<u16>,
}

impl Advertised {
    /// Reads an address, an interface or a host name, with or without a port.
    pub fn parse(given: &str) -> Result<Self, NetworkError> {
        let bad = |cause: String| NetworkError::Advertise { given: given.into(), cause };
        let (name, port) = match given.rsplit_once(':') {
            Some((name, port)) if given.parse::<IpAddr>().is_err() => {
                let port = port.parse().ok().filter(|&port| port > 0);
                (name, Some(port.ok_or_else(|| bad("expected a port from 1 to 65535".into()))?))
            }
            _ => (given, None),
        };
        let ip = match name.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) if ip.is_unspecified() => return Err(bad("no one can dial that".into())),
            Ok(ip) => ip,
            Err(_) => Host::survey()?.find(name, resolve).map_err(bad)?,
        };
        Ok(Self { ip, port })
    }

    /// What others dial for a listener that is `bound` so.
    pub fn address(self, bound: SocketAddr) -> SocketAddr {
        (self.ip, self.port.unwrap_or(bound.port())).into()
    }
}

/// The addresses of a host name, or none if it has none just now.
pub fn resolve(name: &str) -> Vec<IpAddr> {
    (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
}

/// Whether `name` says that it means this host only, and does not just resolve so.
pub fn names_loopback(name: &str) -> bool {
    let ip = name.trim_matches(['[', ']']).parse::<IpAddr>();
    ip.map_or(name.contains("localhost"), |ip| ip.is_loopback())
}

/// Every address of `ip`'s family.
pub fn all_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// What others should dial for a scheduler that is `bound` as `--listen` has `given`.
pub fn scheduler_address(
    given: &str,
    bound: SocketAddr,
    advertised: Option<Advertised>,
) -> Result<SocketAddr, NetworkError> {
    let (ip, name) = (bound.ip(), given.rsplit_once(':').map_or(given, |(name, _)| name));
    if ip.is_loopback() && !names_loopback(name) {
        return Err(NetworkError::LoopbackName { given: given.into(), ip });
    }
    Ok(match advertised {
        Some(advertised) => advertised.address(bound),
        None if ip.is_unspecified() => {
            let host = Host::survey()?.limited_to(ip);
            (host.pick(&resolve(&host::name()))?, bound.port()).into()
        }
        None => bound,
    })
}

/// How a worker meets its peers.
#[derive(Debug, Clone)]
pub struct Network {
    pub listen: SocketAddr,
    pub advertise: Option<Advertised>,
    pub security: Security,
}

impl Network {
    /// For workers that are all on this host.
    pub fn loopback() -> Self {
        let listen = (Ipv4Addr::LOCALHOST, 0).into();
        Self { listen, advertise: None, security: Security::default() }
    }

    /// For a worker that has the address `route` on its way to a scheduler, which others dial as
    /// `scheduler`.
    pub fn towards(
        scheduler: SocketAddr,
        route: IpAddr,
        listen: Option<SocketAddr>,
        advertise: Option<Advertised>,
        security: Security,
    ) -> Result<Self, NetworkError> {
        let is_local = |ip| UdpSocket::bind((ip, 0)).is_ok();
        let bound = listen.map(|listen| listen.ip()).filter(|ip| !ip.is_unspecified());
        let advertise = match (advertise, bound.unwrap_or(route)) {
            (Some(advertise), _) => advertise,
            (None, ip) if !ip.is_loopback() || scheduler.ip().is_loopback() => {
                Advertised { ip, port: None }
            }
            (None, _) if bound.is_none() && is_local(scheduler.ip()) => {
                Advertised { ip: scheduler.ip(), port: None }
            }
            (None, ip) => return Err(NetworkError::Unreachable { ip, scheduler }),
        };
        let own = if is_local(advertise.ip) { advertise.ip } else { all_like(advertise.ip) };
        Ok(Self { listen: listen.unwrap_or((own, 0).into()), advertise: Some(advertise), security })
    }
}
