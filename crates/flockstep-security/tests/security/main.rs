//! The crate as its users see it.

mod files;
#[cfg(feature = "grpc")]
mod grpc;
mod polled;

use std::fs;

use flockstep_security::{Credentials, Secret, Security, Tls};
use tempfile::TempDir;

fn credentials() -> (TempDir, Credentials) {
    let folder = tempfile::tempdir().unwrap();
    let credentials = Credentials::generate(&folder.path().join("tls"), &[], 1).unwrap();
    (folder, credentials)
}

/// A dialler, a listener, and what the dialler is told if they do not belong together.
fn pairs() -> Vec<(Security, Security, Option<&'static str>)> {
    let ((folder, ours), (_kept, theirs)) = (credentials(), credentials());
    let both = folder.path().join("both.pem");
    fs::write(&both, [&ours.ca, &theirs.ca].map(|path| fs::read(path).unwrap()).concat()).unwrap();
    let (right, wrong) = (Secret::from_file(&ours.secret).unwrap(), Secret::generate().unwrap());
    let with = |secret: &Secret, ca, own: &Credentials| {
        Security::with_tls(secret.clone(), Tls::from_files(ca, &own.certificate, &own.key).unwrap())
    };
    let (open, tls) = (Security::default(), ours.load().unwrap());
    let secret = tls.without_tls();
    [
        (&open, &open, None),
        (&Security::insecure(), &open, None),
        (&secret, &secret, None),
        (&tls, &tls, None),
        (&with(&right, &both, &theirs), &with(&right, &both, &ours), None),
        (&open, &secret, Some("requires the run's secret")),
        (&open, &tls, Some("requires the run's secret")),
        (&secret, &open, Some("has no secret")),
        (&Security::with_secret(wrong.clone()), &secret, Some("another secret")),
        (&with(&wrong, &ours.ca, &ours), &tls, Some("another secret")),
        (&secret, &tls, Some("requires TLS")),
        (&tls, &secret, Some("has no TLS")),
        (&tls, &open, Some("has no TLS")),
        (&with(&right, &theirs.ca, &theirs), &tls, Some("its certificate is refused")),
        (&with(&right, &both, &theirs), &tls, Some("refuses this program's certificate")),
    ]
    .map(|(dialler, listener, cause)| (dialler.clone(), listener.clone(), cause))
    .into()
}

#[track_caller]
fn assert_says(error: impl ToString, words: &str) {
    assert!(error.to_string().contains(words), "{words:?} is not in: {}", error.to_string());
}
