//! The control plane between processes, over gRPC.
//!
//! A [`Server`] stands in for remote devices, and a [`Proxy`] for a remote scheduler, so the actors
//! at both ends see the same messages as they would in one process.
//!
//! Invariants:
//! - A session is one stream on a connection of its own. It delivers in order or ends.
//! - When a session ends, the actor that did not end it is told, once.
//! - No call is served, and none is made, before the handshake of `flockstep-security`.
//! - Sending never waits. A session whose queue is full is closed.
//! - The end that closes a session waits, for at most `LINGER`, until the other has read it all.
//!
//! Programs use it through the `flockstep` crate. Its own interface changes freely.

#![allow(missing_docs, reason = "only Flockstep's own crates use this one")]

mod admin;
mod client;
pub mod network;
mod readings;
mod remote;
mod server;
mod session;
mod target;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use admin::{Overview, Question, Served, Verdict, add_admin};
pub use client::{Proxy, describe};
use flockstep_core::{Config, RunId};
use flockstep_run::{Error, ErrorKind, settings};
pub use readings::{Collector, Reporter};
pub use remote::Remote;
pub use server::{Server, listen, listen_for};
pub use target::{Target, local_address, reachable};

#[allow(unreachable_pub, missing_docs, clippy::all, reason = "generated")]
mod proto {
    tonic::include_proto!("flockstep");
}

/// Messages are not self-describing, so both ends must be of one release.
const PROTOCOL: &str = concat!("1/", env!("CARGO_PKG_VERSION"));
const PROTOCOL_HEADER: &str = "flockstep-protocol";
const MAX_FRAME_BYTES: usize = flockstep_core::codec::MAX_MESSAGE_BYTES + 16;
const LINGER: Duration = Duration::from_secs(1);

/// What a scheduler tells a worker about its run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Description {
    pub run: RunId,
    pub settings: String,
    pub working_directory: String,
    /// What other hosts dial.
    pub address: SocketAddr,
    /// The job that `launch` started it in.
    pub job: Option<String>,
    /// Whether it takes its workers' metrics.
    pub measures: bool,
}

impl Description {
    pub fn new(run: RunId, config: &Config, address: SocketAddr) -> Self {
        let working_directory = std::env::current_dir().unwrap_or_default().display().to_string();
        Self {
            run,
            settings: settings::to_toml(config),
            working_directory,
            address,
            job: None,
            measures: false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RpcError {
    #[error("cannot listen on {address}: {cause}; give another {flag}")]
    Listen { address: String, cause: io::Error, flag: &'static str },
    #[error("{given}: expected a scheduler's HOST:PORT, or a run directory")]
    BadTarget { given: String },
    #[error(
        "no scheduler answered at {target} within {} (--join-timeout): {cause}",
        humantime::format_duration(*timeout)
    )]
    Unreachable { target: String, timeout: Duration, cause: String },
    #[error("this worker cannot join the scheduler at {target}: {reason}")]
    Incompatible { target: String, reason: String },
    #[error("no answer from the scheduler at {target}: {cause}")]
    NoAnswer { target: String, cause: String },
    #[error("{target} refuses the call: {reason}")]
    Refuses { target: String, reason: String },
    #[error("{target} holds run {expected}, but the scheduler at its address has run {found}")]
    WrongRun { target: String, expected: RunId, found: RunId },
    #[error("the scheduler at {target} is not this job's ({job}); give every rank another --port")]
    WrongJob { target: String, job: String },
}

impl From<RpcError> for Error {
    fn from(error: RpcError) -> Self {
        let has_failed = matches!(error, RpcError::Unreachable { .. } | RpcError::NoAnswer { .. });
        Self::new(if has_failed { ErrorKind::Failed } else { ErrorKind::Usage }, error)
    }
}

fn version_mismatch(caller: &str, scheduler: &str) -> String {
    format!(
        "this program has protocol version {caller} and the scheduler {scheduler}; \
         run the same build on both"
    )
}
