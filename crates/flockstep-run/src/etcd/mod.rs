//! Electing one scheduler among several through etcd, and finding it there.
//!
//! A run has two keys under `/flockstep/NAME/`. `leader` holds an address, and lasts as long as its
//! scheduler's lease. `state` holds the run's [`Record`], and outlasts every scheduler.
//!
//! Invariants:
//! - A [`Candidate`] wins only while there is no `leader`, and `state` is still as it read it.
//! - Only the holder of `leader` writes `state`, and each write names the version that it replaces.
//!   So no write of an earlier leader, or an earlier try, lands late.
//! - A [`Tenure`] is over by its own clock before etcd ends its lease, and never begins again.

mod candidate;
mod client;
mod finder;
mod tenure;

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use candidate::{Candidate, Election};
pub use finder::Finder;
use flockstep_core::Event;
use flockstep_security::grpc::root_cause;
use serde::{Deserialize, Serialize};
pub use tenure::{Tenure, fence};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::run_dir::Record;
use crate::{Error, ErrorKind};

#[allow(unreachable_pub, missing_docs, dead_code, clippy::all, reason = "generated")]
mod proto {
    tonic::include_proto!("etcdserverpb");
}

/// The pause after a call that failed.
const RETRY: Duration = Duration::from_millis(100);

/// A run's place in an etcd cluster.
#[derive(Clone)]
pub struct Etcd {
    urls: String,
    endpoints: Arc<[Endpoint]>,
    /// The endpoint that last answered any client of this process. A new client starts there.
    answering: Arc<AtomicUsize>,
    name: String,
    user: Option<User>,
    /// What etcd last gave any client of this process for the user's password.
    token: Arc<Mutex<Option<AsciiMetadataValue>>>,
}

/// Who signs in, where etcd has authentication on.
#[derive(Clone)]
pub struct User {
    pub name: String,
    pub password: String,
}

/// The PEM files for an `https` URL.
#[derive(Debug, Default)]
pub struct Certificates {
    pub ca: Option<PathBuf>,
    /// This client's certificate and key.
    pub identity: Option<[PathBuf; 2]>,
}

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error("--etcd {url}: {cause}")]
    BadUrl { url: String, cause: String },
    #[error("--etcd-key {0:?}: expected a name with no slash")]
    BadName(String),
    #[error(
        "etcd at {urls} has failed for {} (--join-timeout): {cause}",
        humantime::format_duration(*patience)
    )]
    Unreachable { urls: String, patience: Duration, cause: String },
    #[error("etcd at {urls} refuses this client: {cause}; check ETCDCTL_USER and ETCDCTL_PASSWORD")]
    Refused { urls: String, cause: String },
    #[error("etcd's key {key} is not as this release writes it ({cause}); give another --etcd-key")]
    Foreign { key: String, cause: serde_json::Error },
}

impl From<EtcdError> for Error {
    fn from(error: EtcdError) -> Self {
        let has_failed = matches!(error, EtcdError::Unreachable { .. });
        Self::new(if has_failed { ErrorKind::Failed } else { ErrorKind::Usage }, error)
    }
}

/// The value of `leader`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Leader {
    address: SocketAddr,
    /// It tells two tenures at one address apart.
    lease: i64,
}

/// The value of `state`.
#[derive(Debug, Serialize, Deserialize)]
struct State {
    record: Record,
    /// The last event of the record's term, if that term ended the run.
    ended: Option<Event>,
}

impl Etcd {
    /// The run called `name`, in the cluster whose members have the comma-separated `urls`.
    pub fn new(urls: &str, name: &str, tls: &Certificates) -> Result<Self, EtcdError> {
        if name.is_empty() || name.contains('/') {
            return Err(EtcdError::BadName(name.into()));
        }
        // What stands before an `@` may be a password, with commas too.
        if let Some((_, url)) = urls.rsplit_once('@') {
            let cause = "a user and password go in ETCDCTL_USER and ETCDCTL_PASSWORD".into();
            return Err(EtcdError::BadUrl { url: url.into(), cause });
        }
        let endpoints = urls.split(',').map(str::trim).map(|url| {
            endpoint(url, tls).map_err(|cause| EtcdError::BadUrl { url: url.into(), cause })
        });
        let endpoints: Arc<[_]> = endpoints.collect::<Result<_, _>>()?;
        let answering = Arc::new(fastrand::usize(..endpoints.len()).into());
        let (user, token) = Default::default();
        Ok(Self { urls: urls.into(), endpoints, answering, name: name.into(), user, token })
    }

    #[must_use]
    pub fn signed_in_as(self, user: Option<User>) -> Self {
        Self { user, ..self }
    }

    pub fn urls(&self) -> &str {
        &self.urls
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    fn leader_key(&self) -> String {
        format!("/flockstep/{}/leader", self.name)
    }

    fn state_key(&self) -> String {
        format!("/flockstep/{}/state", self.name)
    }
}

impl fmt::Display for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (--etcd-key {})", self.urls, self.name)
    }
}

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn endpoint(url: &str, tls: &Certificates) -> Result<Endpoint, String> {
    let expected = || "expected http://HOST:PORT or https://HOST:PORT".to_owned();
    let endpoint = Endpoint::from_shared(url.to_owned()).map_err(|_| expected())?;
    let uri = endpoint.uri();
    match (uri.scheme_str(), uri.port(), uri.path()) {
        (Some("http"), Some(_), "/") => return Ok(endpoint),
        (Some("https"), Some(_), "/") => {}
        _ => return Err(expected()),
    }
    let read = |path: &Path| {
        std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
    };
    let ca = tls.ca.as_ref().ok_or("set ETCDCTL_CACERT to the certificate of etcd's authority")?;
    let mut config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(ca)?));
    if let Some([certificate, key]) = &tls.identity {
        config = config.identity(Identity::from_pem(read(certificate)?, read(key)?));
    }
    let unfit = |error| format!("its certificates cannot be used: {}", root_cause(&error));
    endpoint.tls_config(config).map_err(unfit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_url_or_name_is_refused_and_a_password_is_not_repeated() {
        let refusal = |urls, name| {
            Etcd::new(urls, name, &Certificates::default()).err().map(|error| error.to_string())
        };
        assert_eq!(refusal("http://a:2379, http://[::1]:2379/", "run"), None);
        for (urls, name, words) in [
            ("a:2379", "run", "--etcd a:2379: expected http://"),
            ("http://a", "run", "expected http://"),
            ("http://a:2379/v3", "run", "expected http://"),
            ("http://a:2379,", "run", "expected http://"),
            ("https://a:2379", "run", "ETCDCTL_CACERT"),
            ("http://root:hun,ter,2@a:2379", "run", "--etcd a:2379: a user and password"),
            ("http://root:hunter2@a:2379", "run", "--etcd a:2379: a user and password"),
            ("http://a:2379", "a/b", "--etcd-key"),
            ("http://a:2379", "", "--etcd-key"),
        ] {
            let refusal = refusal(urls, name).unwrap_or_default();
            assert!(refusal.contains(words), "{urls} {name}: {refusal}");
        }
    }
}
