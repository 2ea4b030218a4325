//! Who may connect to Flockstep's ports: the run's secret, TLS, the handshake and its limits.
//!
//! A [`Security`] is the policy of one process. Give it to whatever listens or dials.
//!
//! ```
//! use flockstep_security::{Credentials, Security};
//!
//! let any = std::net::Ipv4Addr::UNSPECIFIED.into();
//! assert!(Security::default().check_listen(any).is_err());
//!
//! # let folder = tempfile::tempdir()?;
//! # let folder = folder.path();
//! let security = Credentials::generate(folder, &[], 365)?.load()?;
//! assert!(security.has_tls() && security.check_listen(any).is_ok());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! To follow a connection through the source: `exchange` has the messages that prove the secret,
//! with no I/O. `handshake` runs TLS and then that exchange on a non-blocking socket, and `grpc`
//! does the same for tonic.

mod cipher;
mod credentials;
mod error;
mod exchange;
#[cfg(feature = "grpc")]
pub mod grpc;
mod handshake;
pub mod limits;
mod policy;
mod secret;
mod tls;
mod user;
mod viewer;

pub use credentials::Credentials;
pub use error::{HandshakeError, SecurityError};
pub use policy::Security;
pub use secret::Secret;
pub use tls::Tls;
// For those that have sockets of their own.
pub use {cipher::Cipher, exchange::Protocol, handshake::Handshake};
