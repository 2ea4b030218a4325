//! A folder with all that a host needs to join a run, and how one is generated.
//!
//! Invariants:
//! - No file is overwritten, and none is ever readable by more than its final permissions allow.
//! - The CA's key is never written, so the CA signs one certificate and no other.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::pki_types::ServerName;

use crate::{Secret, Security, SecurityError, Tls, secret, tls};

pub(crate) const MAX_DAYS: u32 = 36_500;
const DAY: Duration = Duration::from_hours(24);
const OWN_NAMES: [&str; 4] = [tls::NAME, "localhost", "127.0.0.1", "::1"];

/// The files of a run's credentials. One set serves every host.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// `ca.pem`, the certificate that has signed [`certificate`](Self::certificate).
    pub ca: PathBuf,
    /// `cert.pem`, which every process shows.
    pub certificate: PathBuf,
    /// `key.pem`, that certificate's private key.
    pub key: PathBuf,
    /// `secret`.
    pub secret: PathBuf,
}

impl Credentials {
    /// Where the files are in `folder`.
    pub fn in_dir(folder: impl AsRef<Path>) -> Self {
        let [ca, certificate, key, secret] =
            ["ca.pem", "cert.pem", "key.pem", "secret"].map(|name| folder.as_ref().join(name));
        Self { ca, certificate, key, secret }
    }

    /// Writes a new secret and new certificates, which last for `days`, into `folder`.
    ///
    /// The certificate names `flockstep`, `localhost`, the loopback addresses and `hosts`. Only
    /// standard gRPC clients look at those names.
    pub fn generate(folder: &Path, hosts: &[String], days: u32) -> Result<Self, SecurityError> {
        if !(1..=MAX_DAYS).contains(&days) {
            return Err(SecurityError::BadLifetime(days));
        }
        let is_host = |host: &str| ServerName::try_from(host.trim_start_matches("*.")).is_ok();
        if let Some(host) = hosts.iter().find(|host| !is_host(host)) {
            return Err(SecurityError::BadHost(host.clone()));
        }
        let [ca, certificate, key] =
            issue(hosts, days).map_err(|error| SecurityError::Generate(error.to_string()))?;
        let (files, secret) = (Self::in_dir(folder), format!("{}\n", Secret::generate()?.expose()));
        let contents = [
            (&files.ca, ca, 0o644),
            (&files.certificate, certificate, 0o644),
            (&files.key, key, 0o600),
            (&files.secret, secret, 0o600),
        ];
        if let Some((path, ..)) = contents.iter().find(|it| it.0.symlink_metadata().is_ok()) {
            return Err(SecurityError::Exists(path.into()));
        }
        (DirBuilder::new().recursive(true).mode(0o700).create(folder))
            .map_err(|cause| SecurityError::Write { path: folder.into(), cause })?;
        let mut made = Vec::new();
        for (path, text, mode) in contents {
            let file = File::options().write(true).create_new(true).mode(mode).open(path);
            let written = file.inspect(|_| made.push(path)).and_then(|mut file| {
                file.write_all(text.as_bytes())?;
                file.sync_all()
            });
            if let Err(cause) = written {
                made.into_iter().for_each(|path| drop(fs::remove_file(path)));
                return Err(SecurityError::Write { path: path.clone(), cause });
            }
        }
        Ok(files)
    }

    /// The policy with this secret and this TLS.
    pub fn load(&self) -> Result<Security, SecurityError> {
        let tls = Tls::from_files(&self.ca, &self.certificate, &self.key)?;
        Ok(Security::with_tls(Secret::from_file(&self.secret)?, tls))
    }
}

/// A CA, a certificate that it has signed and that one's key, in PEM.
fn issue(hosts: &[String], days: u32) -> Result<[String; 3], Box<dyn std::error::Error>> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed()?;
    let describe = |name: String, hosts: Vec<String>| {
        let mut parameters = CertificateParams::new(hosts)?;
        parameters.distinguished_name.push(DnType::CommonName, name);
        // Another host's clock may be behind.
        (parameters.not_before, parameters.not_after) = (now - DAY, now + DAY * days);
        Ok::<_, rcgen::Error>(parameters)
    };

    let mut ca =
        describe(format!("Flockstep CA {}", secret::hex(&secret::random()?[..4])), vec![])?;
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)?;

    let names = OWN_NAMES.into_iter().map(String::from).chain(hosts.iter().cloned());
    let mut own = describe(tls::NAME.into(), names.collect())?;
    own.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    own.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    own.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    Ok([ca.pem(), own.signed_by(&key, &ca)?.pem(), key.serialize_pem()])
}
