//! The `credentials` command.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use flockstep_run::Error;
use flockstep_security::Credentials;

use super::{flag, tool};

pub(super) fn command() -> Command {
    let folder = Arg::new("DIR").required(true).value_parser(value_parser!(PathBuf));
    let host = "A name or address by which standard gRPC clients dial; may be repeated";
    let days = flag::option("days", "N", "How long the certificates last");
    Command::new("credentials").about("Generate a secret and TLS certificates for a cluster").args(
        [
            folder.help("The folder to make, which only its owner can read"),
            flag::option("host", "HOST", host).action(ArgAction::Append),
            days.value_parser(value_parser!(u32)).default_value("365"),
        ],
    )
}

pub(super) fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let folder = arguments.get_one::<PathBuf>("DIR").cloned().unwrap_or_default();
    let hosts = Vec::from_iter(arguments.get_many::<String>("host").into_iter().flatten().cloned());
    Credentials::generate(&folder, &hosts, arguments.get_one("days").copied().unwrap_or(0))?;
    tool::print(format_args!(
        "made a secret and certificates in {0}\n\
         give every host that folder, and every command --credentials {0}",
        folder.display()
    ))
}
