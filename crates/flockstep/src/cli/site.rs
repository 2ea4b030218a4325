//! A scheduler's socket, with what others must know to use it.

use std::net::{SocketAddr, TcpListener};

use clap::{Arg, ArgMatches};
use flockstep_core::Port;

use super::Access;
use super::arguments::{text, with_variable};
use super::watch::Watch;
use crate::network::{self, Advertised};
use crate::node::Notice;
use crate::{Error, rpc};

/// The hidden flag that names the job which `launch` was started in.
pub(crate) const JOB: &str = "job";

pub(super) fn advertise() -> Arg {
    let help = "The address, interface or name that other hosts reach here, if not the one found";
    with_variable("advertise", "ADDR", help)
}

pub(super) fn advertised(arguments: &ArgMatches) -> Result<Option<Advertised>, Error> {
    Ok(text(arguments, "advertise").map(Advertised::parse).transpose()?)
}

#[derive(Debug)]
pub(crate) struct Site {
    pub listener: TcpListener,
    pub bound: SocketAddr,
    /// What others dial.
    pub address: SocketAddr,
    pub advertised: Option<Advertised>,
    pub access: Access,
    pub job: Option<String>,
    pub watch: Watch,
}

impl Site {
    pub(super) fn given(arguments: &ArgMatches) -> Result<Self, Error> {
        let listen = text(arguments, "listen").unwrap_or_default();
        Self::open(listen, advertised(arguments)?, Access::given(arguments)?)?.watched(arguments)
    }

    /// Adds what its scheduler is to show.
    pub(super) fn watched(self, arguments: &ArgMatches) -> Result<Self, Error> {
        Ok(Self { watch: Watch::given(arguments, &self.access.security)?, ..self })
    }

    pub(super) fn open(
        listen: &str,
        advertised: Option<Advertised>,
        access: Access,
    ) -> Result<Self, Error> {
        let (listener, bound) = rpc::listen(listen, &access.security)?;
        let address = network::scheduler_address(listen, bound, advertised)?;
        Ok(Self {
            listener,
            bound,
            address,
            advertised,
            access,
            job: None,
            watch: Watch::default(),
        })
    }

    pub(super) fn warn_if_open(&self, notices: &Port<Notice>) {
        if let Some(warning) = openness(self.bound, &self.access) {
            notices.send(Notice::Warning(warning));
        }
        if let Some(bound) = self.watch.dashboard.filter(|&it| openness(it, &self.access).is_some())
        {
            let warning = format!("anyone who reaches {bound} can see the dashboard (--insecure)");
            notices.send(Notice::Warning(warning));
        }
    }
}

/// The warning for a port that lets anyone in.
pub(super) fn openness(bound: SocketAddr, access: &Access) -> Option<String> {
    (access.security.is_insecure() && !bound.ip().is_loopback()).then(|| {
        format!(
            "{bound} is open to all (--insecure): \
             anyone who reaches this host can join the run, read its model and change it"
        )
    })
}
