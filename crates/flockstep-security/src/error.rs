//! What goes wrong. No error holds the secret or a key.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use rustls::{AlertDescription, CertificateError};

use crate::credentials::MAX_DAYS;
use crate::limits::AUTHENTICATE_WITHIN;
use crate::secret::LENGTHS;

/// A policy could not be set up, or forbids something.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message covers its fields")]
pub enum SecurityError {
    #[error(
        "listening on {0} would let in anyone who can reach this host; \
         give the run a secret, or pass --insecure"
    )]
    Exposed(IpAddr),
    #[error(
        "a secret must be one line of {} to {} printable ASCII characters",
        LENGTHS.start(),
        LENGTHS.end()
    )]
    BadSecret,
    #[error("{}: {cause}", path.display())]
    BadFile { path: PathBuf, cause: String },
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{} exists, and is never overwritten; name another folder", .0.display())]
    Exists(PathBuf),
    #[error("{0:?} is neither a host name nor an IP address")]
    BadHost(String),
    #[error("a certificate cannot last {0} days; give from 1 to {MAX_DAYS}")]
    BadLifetime(u32),
    #[error("cannot generate credentials: {0}")]
    Generate(String),
    #[error("cannot serve on the socket: {0}")]
    Serve(io::Error),
}

/// Why a connection did not open. "It" is the other end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message covers its fields")]
pub enum HandshakeError {
    #[error("it does not speak Flockstep's protocol")]
    Foreign,
    #[error("it is a `{theirs}` port, not a `{ours}` port")]
    OtherPort { theirs: String, ours: &'static str },
    #[error(
        "it has protocol version {theirs} and this program has {ours}; run the same build on both"
    )]
    OtherVersion { theirs: String, ours: &'static str },
    #[error("it requires the run's secret, and this program was given none")]
    NeedsSecret,
    #[error("it has no secret, and so cannot prove the one that this program was given")]
    LacksSecret,
    #[error("it belongs to another user; a run that several users reach needs a secret")]
    OtherUser,
    #[error("it has another secret")]
    WrongSecret,
    #[error("it requires TLS, and this program was given no certificate")]
    NeedsTls,
    #[error("it has no TLS, and this program was given a certificate")]
    LacksTls,
    #[error("its certificate is refused: {0}")]
    BadCertificate(String),
    #[error("it refuses this program's certificate ({0}); give both the same CA")]
    CertificateRefused(String),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("it closed the connection")]
    Closed,
    #[error("the handshake took more than {AUTHENTICATE_WITHIN:?}")]
    TimedOut,
    #[error(transparent)]
    Io(io::Error),
}

impl HandshakeError {
    /// Whether the two ends do not belong together, so that it is no use to try again.
    pub fn is_refusal(&self) -> bool {
        !matches!(self, Self::Foreign | Self::Tls(_) | Self::Closed | Self::TimedOut | Self::Io(_))
    }
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
            (Some(tls), _) => of_tls(tls),
            (None, BrokenPipe | ConnectionReset | UnexpectedEof) => Self::Closed,
            (None, _) => Self::Io(error),
        }
    }
}

pub(crate) fn of_tls(error: &rustls::Error) -> HandshakeError {
    use AlertDescription as Alert;
    match error {
        rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented => {
            HandshakeError::BadCertificate(explain(error))
        }
        rustls::Error::AlertReceived(Alert::ProtocolVersion) => HandshakeError::LacksTls,
        rustls::Error::AlertReceived(
            alert @ (Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRequired
            | Alert::CertificateUnknown
            | Alert::DecryptError
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate),
        ) => HandshakeError::CertificateRefused(format!("{alert:?}")),
        rustls::Error::InvalidMessage(_) => HandshakeError::Foreign,
        _ => HandshakeError::Tls(error.to_string()),
    }
}

/// What is wrong with a certificate.
pub(crate) fn explain(error: &rustls::Error) -> String {
    match error {
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => "the CA that this program was given has not signed it".into(),
        rustls::Error::InvalidCertificate(CertificateError::Other(cause))
            if format!("{cause:?}").contains("CaUsedAsEndEntity") =>
        {
            "it is a CA's own certificate, not one that a CA has signed".into()
        }
        rustls::Error::InvalidCertificate(cause) => cause.to_string(),
        rustls::Error::NoCertificatesPresented => "it showed none".into(),
        _ => error.to_string(),
    }
}
