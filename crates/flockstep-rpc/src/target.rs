//! Where a worker or a tool finds its scheduler.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use flockstep_core::RunId;
use flockstep_run::Error;
use flockstep_run::etcd::Finder;
use flockstep_run::run_dir::{Record, RunDirError};

use super::RpcError;

/// What `--join`, `RUN` and `--etcd` name.
#[derive(Debug, Clone)]
pub enum Target {
    /// `HOST:PORT`.
    Address(String),
    /// A run directory. Its record is read at each attempt, so the scheduler may move.
    RunDir { path: PathBuf, run: RunId },
    /// Whichever scheduler leads.
    Etcd(Finder),
}

impl Target {
    pub fn parse(given: &str) -> Result<Self, Error> {
        let bad = || RpcError::BadTarget { given: given.into() };
        if Path::new(given).is_dir() {
            let path = std::path::absolute(given).map_err(|_| bad())?;
            let record = Record::read(&path)?.ok_or(RunDirError::NotARun { path: given.into() })?;
            return Ok(Self::RunDir { path, run: record.run });
        }
        let (host, port) = given.rsplit_once(':').ok_or_else(bad)?;
        if host.is_empty() || host.contains('/') || !matches!(port.parse::<u16>(), Ok(1..)) {
            return Err(bad().into());
        }
        Ok(Self::Address(given.into()))
    }

    /// The addresses to try now.
    pub(super) async fn resolve(&self) -> Result<Vec<SocketAddr>, String> {
        match self {
            Self::Address(address) => match tokio::net::lookup_host(address).await {
                Ok(addresses) => Ok(addresses.map(reachable).collect()),
                Err(error) => Err(error.to_string()),
            },
            Self::RunDir { path, .. } => {
                let record = Record::read(path).map_err(|error| error.to_string())?;
                let address = record.and_then(|record| record.address);
                Ok(vec![reachable(address.ok_or("the run has no scheduler that listens")?)])
            }
            Self::Etcd(finder) => Ok(vec![finder.address().await]),
        }
    }

    /// Does `work` with the scheduler, unless that is replaced first. One that is cut off closes no
    /// connection, so only etcd can tell.
    pub(super) async fn while_it_leads<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, String> {
        let Self::Etcd(finder) = self else { return Ok(work.await) };
        tokio::select! {
            biased;
            () = finder.deposed() => Err("it leads no more".into()),
            done = work => Ok(done),
        }
    }

    /// Whether etcd names a leader, which it does of a dead one until its lease ends.
    pub fn has_leader(&self) -> bool {
        matches!(self, Self::Etcd(finder) if finder.absence().is_none())
    }

    /// Why there is no address to try, if that is what a caller waits for.
    pub(super) fn absence(&self) -> Option<String> {
        if let Self::Etcd(finder) = self { finder.absence() } else { None }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::RunDir { path, .. } => path.display().fmt(f),
            Self::Etcd(finder) => finder.fmt(f),
        }
    }
}

/// Where this host reaches a listener that is bound to `address`.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}

/// This host's address on the route to `peer`. Connecting a UDP socket sends nothing.
pub fn local_address(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind((crate::network::all_like(peer.ip()), 0))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}
