//! How a command declares its flags, and reads them.

use clap::{Arg, ArgAction, ArgMatches};
use flockstep_run::settings::variable_of;

pub(super) const LISTEN_VARIABLE: &str = "FLOCKSTEP_LISTEN";

pub(super) fn listen(help: &'static str) -> Arg {
    option("listen", "ADDR", help).env(LISTEN_VARIABLE).default_value("127.0.0.1:0")
}

pub(super) fn option(name: &'static str, value_name: &'static str, help: impl Into<String>) -> Arg {
    let option = Arg::new(name).long(name).value_name(value_name).help(help.into());
    option.allow_negative_numbers(true).hide_env(true)
}

/// An option that its `FLOCKSTEP_*` variable gives too, and that is no setting of the run.
pub(super) fn with_variable(name: &'static str, value_name: &'static str, help: &str) -> Arg {
    option(name, value_name, help).env(variable_of(name))
}

/// A flag with no value.
pub(super) fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}

/// The value of the option `name`. An empty one, as an unset shell variable leaves, is none.
pub(super) fn text<'a>(arguments: &'a ArgMatches, name: &str) -> Option<&'a str> {
    arguments.get_one::<String>(name).map(String::as_str).filter(|text| !text.is_empty())
}
