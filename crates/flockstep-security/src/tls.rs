//! Mutual TLS 1.3, from PEM files.
//!
//! Invariants:
//! - Each end shows a certificate that the CA has signed.
//! - Names are not checked, since workers are dialled by addresses that nobody knows in advance.
//!   The proof of the secret stands in for that: it covers the session's [`binding`], so another
//!   holder of a certificate cannot pass it on.
//! - No session is resumed.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs as provider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{
    CipherSuite, ClientConfig, ConnectionCommon, DigitallySignedStruct, Error, RootCertStore,
    ServerConfig, SignatureScheme,
};

use crate::error::{explain, of_tls};
use crate::{HandshakeError, SecurityError, secret};

/// The name that every generated certificate has.
pub(crate) const NAME: &str = "flockstep";
/// What a client offers through ALPN if the exchange follows. Standard gRPC clients offer `h2`.
pub(crate) const ALPN: &[u8] = b"flockstep";
/// The first byte that a TLS client sends.
pub(crate) const FIRST_BYTE: u8 = 0x16;
/// The answer of a port that has no TLS: the fatal alert `protocol_version`.
pub(crate) const NO_TLS_ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 70];

/// A certificate with its key, and the CA that must have signed the other end's. Clones are cheap.
#[derive(Clone)]
pub struct Tls {
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
}

impl Tls {
    /// Reads PEM files. `ca` may hold several certificates, and `certificate` may go on with the
    /// intermediate ones. It fails unless a peer with the same CA would accept this end, both as a
    /// server and as a client.
    pub fn from_files(ca: &Path, certificate: &Path, key: &Path) -> Result<Self, SecurityError> {
        let mut crypto = provider::default_provider();
        // The fastest, where the processor has AES.
        crypto.cipher_suites.sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let (algorithms, crypto) = (crypto.signature_verification_algorithms, Arc::new(crypto));

        let mut roots = RootCertStore::empty();
        for root in certificates(ca)? {
            roots.add(root).map_err(|error| bad(ca, explain(&error)))?;
        }
        let roots = Arc::new(roots);
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), crypto.clone());
        let clients = clients.build().map_err(|error| bad(ca, error))?;
        let servers = Arc::new(AnyName { roots, algorithms });

        let (chain, now) = (certificates(certificate)?, UnixTime::now());
        let (own, between) = (&chain[0], &chain[1..]);
        (servers.verify_server_cert(own, between, &name(), &[], now))
            .and_then(|_| clients.verify_client_cert(own, between, now))
            .map_err(|error| bad(certificate, explain(&error)))?;

        // The parser's own errors may quote the file.
        let private = PrivateKeyDer::from_pem_slice(&secret::read(key)?)
            .map_err(|_| bad(key, "it holds no unencrypted private key in PEM"))?;
        let bad_key = |error| match error {
            Error::InconsistentKeys(_) => {
                bad(key, format!("it is not the key of {}", certificate.display()))
            }
            error => bad(key, error),
        };
        let mut server = ServerConfig::builder_with_provider(crypto.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(clients)
            .with_single_cert(chain.clone(), private.clone_key())
            .map_err(bad_key)?;
        server.alpn_protocols = vec![ALPN.into(), b"h2".into()];
        server.send_tls13_tickets = 0;
        server.session_storage = Arc::new(NoServerSessionStorage {});
        let mut client = ClientConfig::builder_with_provider(crypto)
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(servers)
            .with_client_auth_cert(chain, private)
            .map_err(bad_key)?;
        client.alpn_protocols = vec![ALPN.into()];
        client.resumption = Resumption::disabled();
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tls(..)")
    }
}

pub(crate) fn name() -> ServerName<'static> {
    NAME.try_into().expect("it is a host name")
}

/// What the two ends of one session share with nobody else (RFC 9266).
pub(crate) fn binding<Side>(session: &ConnectionCommon<Side>) -> Result<[u8; 32], HandshakeError> {
    let exported = session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None);
    exported.map_err(|error| of_tls(&error))
}

fn bad(path: &Path, cause: impl ToString) -> SecurityError {
    SecurityError::BadFile { path: path.into(), cause: cause.to_string() }
}

/// At least one.
fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, SecurityError> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&secret::read(path)?).collect();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| bad(path, "it holds no certificate in PEM"))
}

/// Checks all of a server's certificate but its names.
#[derive(Debug)]
struct AnyName {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        between: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (own, algorithms) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&own, &self.roots, between, now, algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
