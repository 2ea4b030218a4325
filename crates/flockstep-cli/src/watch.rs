//! The flags that say how a scheduler shows its run.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgMatches};
use flockstep_launch::site::{OFF, Watch};
use flockstep_launch::watcher::try_address;
use flockstep_run::Error;
use flockstep_security::Security;

use super::flag::{text, with_variable};

const ANY_PORT: &str = "127.0.0.1:0";

pub(super) fn arguments() -> [Arg; 3] {
    let switch = |name, help| {
        let switch = with_variable(name, "BOOL", help).value_parser(BoolishValueParser::new());
        switch.num_args(0..=1).default_missing_value("true")
    };
    let dashboard = "Where the dashboard and /metrics listen, or off to measure nothing";
    [
        with_variable("dashboard", "ADDR", dashboard).default_value(ANY_PORT),
        switch("tensorboard", "Write tensorboard/ in the run directory").default_value("true"),
        switch("trace", "Write trace.json, a timeline of all workers that Perfetto opens"),
    ]
    .map(|arg| arg.help_heading("Observing"))
}

/// It tries the dashboard's address, so that a launch is refused before it begins.
pub(super) fn given(arguments: &ArgMatches, security: &Security) -> Result<Watch, Error> {
    let address = Some(text(arguments, "dashboard").unwrap_or(ANY_PORT)).filter(|&it| it != OFF);
    let tried = address.map(|address| try_address("--dashboard", address, security));
    Ok(Watch { dashboard: tried.transpose()?, ..handed_down(arguments) })
}

/// What a launcher has settled.
pub(super) fn handed_down(arguments: &ArgMatches) -> Watch {
    let [tensorboard, trace] =
        ["tensorboard", "trace"].map(|name| arguments.get_one(name) == Some(&true));
    let dashboard = text(arguments, "dashboard").and_then(|address| address.parse().ok());
    Watch { dashboard, tensorboard, trace }
}
