//! gRPC under a [`Security`](crate::Security): a [`Server`] for tonic's routes, and [`connect`].
//!
//! One port serves two kinds of client. Those from [`connect`] open with the handshake, and every
//! call on that connection is then let in. Standard gRPC clients open with HTTP/2, inside TLS if
//! the policy has it, and prove the secret in a header of each call:
//!
//! | Header | Value | Where |
//! |---|---|---|
//! | `authorization` | `Bearer ` and the secret | Inside TLS only |
//! | `flockstep-proof` | The hexadecimal HMAC-SHA256, keyed by the secret, of `flockstep-grpc:` and the connection's challenge | Anywhere |
//!
//! A call with neither fails as `UNAUTHENTICATED`, with the challenge in `flockstep-challenge`.

mod admission;
mod client;
mod guard;
mod server;
mod stream;

pub use client::connect;
pub use server::Server;

use crate::Protocol;

/// Messages are not self-describing, so both ends must be of one release.
const PROTOCOL: Protocol = Protocol::new("control", concat!("1/", env!("CARGO_PKG_VERSION")));

/// The innermost cause of `error`. The outer ones only say which library passed it on.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    match (error.source(), error.downcast_ref::<tonic::Status>()) {
        (Some(source), _) => root_cause(source),
        (None, Some(status)) if status.message().is_empty() => status.code().to_string(),
        (None, Some(status)) => status.message().into(),
        (None, None) => error.to_string(),
    }
}
