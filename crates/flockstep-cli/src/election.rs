//! The flags that say where a run's schedulers elect their leader.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Arg, ArgMatches};
use flockstep_run::Error;
use flockstep_run::etcd::{Certificates, Etcd, User};
use flockstep_run::settings::SettingsError;

use super::flag::{text, with_variable};

const HEADING: &str = "Failover";

/// For whoever looks for the leader.
pub(super) fn arguments() -> [Arg; 2] {
    let key = "The run's name in etcd [default: its run directory's]";
    [
        with_variable("etcd", "URL,...", "The etcd in which standby schedulers elect a leader"),
        with_variable("etcd-key", "NAME", key),
    ]
    .map(|arg| arg.help_heading(HEADING))
}

/// For a scheduler.
pub(super) fn lease_argument() -> Arg {
    let help = "How long a leader may be silent before a standby takes over, in whole seconds";
    with_variable("etcd-lease", "TIME", help).default_value("5s").help_heading(HEADING)
}

/// The run's place in etcd, if `--etcd` is given.
pub(super) fn etcd(arguments: &ArgMatches, run_dir: &Path) -> Result<Option<Etcd>, Error> {
    let Some(urls) = text(arguments, "etcd") else { return Ok(None) };
    let run_dir = std::path::absolute(run_dir).unwrap_or_default();
    let own = run_dir.file_name().unwrap_or_default().to_string_lossy();
    let file = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let identity = match (file("ETCDCTL_CERT"), file("ETCDCTL_KEY")) {
        (Some(certificate), Some(key)) => Some([certificate, key]),
        (None, None) => None,
        _ => {
            let given = "ETCDCTL_CERT and ETCDCTL_KEY".into();
            return Err(SettingsError::Value { given, expected: "set both".into() }.into());
        }
    };
    let certificates = Certificates { ca: file("ETCDCTL_CACERT"), identity };
    let etcd = Etcd::new(urls, text(arguments, "etcd-key").unwrap_or(&own), &certificates)?;
    Ok(Some(etcd.signed_in_as(user()?)))
}

/// The user that `etcdctl` would sign in as.
fn user() -> Result<Option<User>, SettingsError> {
    let [user, password] = ["ETCDCTL_USER", "ETCDCTL_PASSWORD"]
        .map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
    let both = match (&user, &password) {
        (None, None) => return Ok(None),
        (Some(user), None) => user.split_once(':'),
        _ => user.as_deref().zip(password.as_deref()),
    };
    let (name, password) = both.ok_or_else(|| SettingsError::Value {
        given: "ETCDCTL_USER and ETCDCTL_PASSWORD".into(),
        expected: "set both, or the first to NAME:PASSWORD".into(),
    })?;
    Ok(Some(User { name: name.into(), password: password.into() }))
}

pub(super) fn lease(arguments: &ArgMatches) -> Result<Duration, SettingsError> {
    let given = text(arguments, "etcd-lease").unwrap_or_default();
    let fits = |time: &Duration| (1..=3600).contains(&time.as_secs()) && time.subsec_nanos() == 0;
    humantime::parse_duration(given).ok().filter(fits).ok_or_else(|| SettingsError::Value {
        given: format!("--etcd-lease {given}"),
        expected: "expected whole seconds, from 1s to 1h".into(),
    })
}
