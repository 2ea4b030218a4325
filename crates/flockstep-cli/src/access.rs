//! The run's secret and certificates, as flags and variables give them.
//!
//! They are no part of a [`Config`](flockstep_core::Config), which is written down and sent to
//! workers. No flag takes the secret itself, as any user of a host can read a process's arguments.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches};
pub(super) use flockstep_core::config::SECRET_VARIABLE;
use flockstep_launch::site::{Access, TLS};
use flockstep_run::Error;
use flockstep_run::settings::{SettingsError, variable_of};
use flockstep_security::{Credentials, Secret, Security, Tls};

use super::flag::{text, with_variable};

pub(super) fn arguments() -> [Arg; 7] {
    let insecure = Arg::new("insecure").long("insecure").action(ArgAction::SetTrue);
    let insecure = insecure.env(variable_of("insecure")).hide_env(true);
    let secret = format!("The run's secret, unless {SECRET_VARIABLE} holds it");
    [
        with_variable("credentials", "DIR", "The secret and certificates that `credentials` made"),
        with_variable("secret-file", "FILE", &secret),
        with_variable("tls-dir", "DIR", "Use TLS, with this folder's ca.pem, cert.pem and key.pem"),
        with_variable(TLS[0], "FILE", "The authority that signs every host's certificate"),
        with_variable(TLS[1], "FILE", "This host's certificate"),
        with_variable(TLS[2], "FILE", "Its private key"),
        insecure
            .value_parser(BoolishValueParser::new())
            .help("Listen off loopback with no secret, and so let in anyone who reaches this host"),
    ]
    .map(|arg| arg.help_heading("Security"))
}

pub(super) fn given(arguments: &ArgMatches) -> Result<Access, Error> {
    let variable = std::env::var_os(SECRET_VARIABLE).filter(|secret| !secret.is_empty());
    resolve(arguments, variable.as_ref().map(|text| text.to_string_lossy()).as_deref())
}

fn resolve(arguments: &ArgMatches, variable: Option<&str>) -> Result<Access, Error> {
    let bad = |given: &str, expected: String| -> Error {
        SettingsError::Value { given: given.into(), expected }.into()
    };
    let path = |name| text(arguments, name).map(PathBuf::from);
    let all = path("credentials").map(Credentials::in_dir);
    let secret = match path("secret-file").or(all.map(|all| all.secret)) {
        Some(file) => Some(Secret::from_file(&file)?),
        None => (variable.map(Secret::new).transpose())
            .map_err(|error| bad(SECRET_VARIABLE, error.to_string()))?,
    };
    let folder = path("tls-dir").or(path("credentials")).map(Credentials::in_dir);
    let mut files = folder.map_or([const { None }; 3], |in_folder| {
        [in_folder.ca, in_folder.certificate, in_folder.key].map(Some)
    });
    for (file, name) in files.iter_mut().zip(TLS) {
        *file = path(name).or(file.take());
    }
    let tls = match files {
        [Some(ca), Some(certificate), Some(key)] => Some([ca, certificate, key]),
        [None, None, None] => None,
        _ => {
            let missing = TLS.iter().zip(&files).filter(|(_, file)| file.is_none());
            let missing = Vec::from_iter(missing.map(|(name, _)| format!("--{name}")));
            return Err(bad("TLS", format!("it needs {} too", missing.join(" and "))));
        }
    };
    let security = match (secret, &tls) {
        (Some(secret), Some([ca, certificate, key])) => {
            Security::with_tls(secret, Tls::from_files(ca, certificate, key)?)
        }
        (Some(secret), None) => Security::with_secret(secret),
        (None, Some(_)) => {
            let needs =
                format!("it needs the run's secret too: --secret-file or {SECRET_VARIABLE}");
            return Err(bad("TLS", needs));
        }
        (None, None) if arguments.get_flag("insecure") => Security::insecure(),
        (None, None) => Security::default(),
    };
    Ok(Access { security, tls })
}
