//! For those who only look at a run, with a browser or a scraper. They cannot do the handshake, and
//! have no certificate.
//!
//! Invariant: a viewing token tells nothing of the secret, and opens no port that the secret does.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::version::TLS13;

use crate::secret::{hex, same};
use crate::{Secret, Security};

impl Secret {
    /// What lets its bearer look at the run. It starts with `view-`, so that a page can tell it
    /// from a secret before it sends it.
    pub fn viewing_token(&self) -> String {
        format!("view-{}", hex(self.sign(&[b"flockstep-view"]).as_ref()))
    }

    /// Compares in a time that does not depend on where they differ.
    pub fn is_viewing_token(&self, token: &str) -> bool {
        same(token.as_bytes(), self.viewing_token().as_bytes())
    }
}

impl Security {
    /// TLS in which only the server shows its certificate, if this policy has one.
    pub fn tls_for_viewers(&self) -> Option<Arc<ServerConfig>> {
        let mutual = &self.tls()?.server;
        let config = ServerConfig::builder_with_provider(mutual.crypto_provider().clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has TLS 1.3")
            .with_no_client_auth()
            .with_cert_resolver(mutual.cert_resolver.clone());
        Some(Arc::new(config))
    }
}
