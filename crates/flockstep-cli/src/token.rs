//! The `token` command.

use clap::{ArgMatches, Command};
use flockstep_run::Error;
use flockstep_run::settings::SettingsError;

use super::{access, tool};

pub(super) fn command() -> Command {
    Command::new("token")
        .about("Print the token that opens the dashboard and /metrics of a run with a secret")
        .args(access::arguments())
}

pub(super) fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let security = access::given(arguments)?.security;
    let secret = security.secret().ok_or_else(|| SettingsError::Value {
        given: "token".into(),
        expected: format!(
            "it is made from the run's secret: give --credentials, --secret-file or {}",
            access::SECRET_VARIABLE
        ),
    })?;
    tool::print(format_args!("{}", secret.viewing_token()))
}
