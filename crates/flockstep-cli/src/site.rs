//! The flags that say where a scheduler listens, and what it shows.

use clap::{Arg, ArgMatches};
use flockstep_launch::site::Site;
use flockstep_rpc::network::Advertised;
use flockstep_run::Error;

use super::flag::{text, with_variable};
use super::{access, watch};

pub(super) fn advertise() -> Arg {
    let help = "The address, interface or name that other hosts reach here, if not the one found";
    with_variable("advertise", "ADDR", help)
}

pub(super) fn advertised(arguments: &ArgMatches) -> Result<Option<Advertised>, Error> {
    Ok(text(arguments, "advertise").map(Advertised::parse).transpose()?)
}

pub(super) fn given(arguments: &ArgMatches) -> Result<Site, Error> {
    let listen = text(arguments, "listen").unwrap_or_default();
    watched(
        Site::open("--listen", listen, advertised(arguments)?, access::given(arguments)?)?,
        arguments,
    )
}

/// Adds what its scheduler is to show.
pub(super) fn watched(site: Site, arguments: &ArgMatches) -> Result<Site, Error> {
    Ok(Site { watch: watch::given(arguments, &site.access.security)?, ..site })
}
