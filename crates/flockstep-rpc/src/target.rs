//! Where a worker or a tool finds its scheduler.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flockstep_core::RunId;
use flockstep_run::Error;
use flockstep_run::etcd::Finder;
use flockstep_run::run_dir::{EVENTS, Journal, Record, RunDirError, beat_of};

use super::RpcError;

/// How often a run directory is asked whether its scheduler has moved.
const POLL: Duration = Duration::from_millis(500);
/// How long a name server or a file system is waited for, when there may be another way.
const PATIENCE: Duration = Duration::from_secs(2);
const NO_RANK: &str = "the job's variables do not name the host of rank 0, and it has not made \
                       that run directory on a disk that this host has; give --scheduler-host";

/// What `--join`, `RUN` and `--etcd` name.
#[derive(Debug, Clone)]
pub enum Target {
    /// `HOST:PORT`.
    Address(String),
    /// A run directory. Its record is read at each attempt, so the scheduler may move.
    RunDir { path: PathBuf, run: RunId },
    /// The scheduler of a job under `launch`: the one that its run directory names, if this host
    /// has that, or else the one at rank 0's `HOST:PORT`, if that is known.
    Job { job: String, dir: PathBuf, first: Option<String> },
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
            Self::Address(address) => look_up(address).await,
            Self::Job { first, .. } => match (self.recorded_in_time().await, first) {
                (None, None) => Err(NO_RANK.into()),
                (None, Some(first)) => look_up(first).await,
                (Some(leader), None) => Ok(vec![leader]),
                (Some(leader), Some(first)) => {
                    let first = tokio::time::timeout(PATIENCE, look_up(first)).await;
                    let others = first.into_iter().flatten().flatten().filter(|it| *it != leader);
                    Ok([leader].into_iter().chain(others).collect())
                }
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
    /// connection, so only etcd or the run directory can tell.
    pub(super) async fn while_it_leads<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, String> {
        let before = self.recorded_in_time().await;
        tokio::select! {
            biased;
            () = self.replaced(before) => Err("it leads no more".into()),
            done = work => Ok(done),
        }
    }

    /// Returns when the scheduler is another than the one that was recorded `before`.
    async fn replaced(&self, before: Option<SocketAddr>) {
        match self {
            Self::Address(_) => std::future::pending().await,
            Self::Etcd(finder) => finder.deposed().await,
            Self::RunDir { .. } | Self::Job { .. } => loop {
                tokio::time::sleep(POLL).await;
                if self.recorded().await.is_some_and(|now| Some(now) != before) {
                    return;
                }
            },
        }
    }

    async fn recorded_in_time(&self) -> Option<SocketAddr> {
        tokio::time::timeout(PATIENCE, self.recorded()).await.ok()?
    }

    /// The address in the run directory. That is read off this thread, as its file system may stall.
    async fn recorded(&self) -> Option<SocketAddr> {
        let target = self.clone();
        let read = move || {
            let dir = match &target {
                Self::RunDir { path, .. } => path,
                Self::Job { job, dir, .. } => beat_of(dir, job).map(|_| dir)?,
                Self::Address(_) | Self::Etcd(_) => return None,
            };
            Record::read(dir).ok()??.address.map(reachable)
        };
        tokio::task::spawn_blocking(read).await.ok()?
    }

    /// Whether a scheduler that does not answer may yet have a successor.
    pub fn awaits_successor(&self) -> bool {
        match self {
            Self::Address(_) | Self::RunDir { .. } => false,
            Self::Job { dir, .. } => dir.join(EVENTS).exists() && !Journal::has_ended(dir),
            // etcd names a dead leader until its lease ends.
            Self::Etcd(finder) => finder.absence().is_none(),
        }
    }

    /// Why there is no address to try, if that is what a caller waits for.
    pub(super) fn absence(&self) -> Option<String> {
        if let Self::Etcd(finder) = self { finder.absence() } else { None }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) | Self::Job { first: Some(address), .. } => address.fmt(f),
            Self::RunDir { path, .. } | Self::Job { dir: path, .. } => path.display().fmt(f),
            Self::Etcd(finder) => finder.fmt(f),
        }
    }
}

async fn look_up(address: &str) -> Result<Vec<SocketAddr>, String> {
    let found = tokio::net::lookup_host(address).await.map_err(|error| error.to_string())?;
    Ok(found.map(reachable).collect())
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
