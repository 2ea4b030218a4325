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
//! - The end that closes a session waits, for at most [`LINGER`], until the other has read it all.

mod admin;
mod client;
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

use flockstep_core::{Config, RunId};

pub(crate) use admin::{Overview, Question, Served, Verdict, add_admin};
pub(crate) use client::{Proxy, describe};
pub(crate) use readings::{Collector, Reporter};
pub(crate) use remote::Remote;
pub(crate) use server::{Server, listen, listen_for};
pub(crate) use target::{Target, local_address, reachable};

use crate::settings;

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
pub(crate) struct Description {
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
    pub(crate) fn new(run: RunId, config: &Config, address: SocketAddr) -> Self {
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
pub(crate) enum RpcError {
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

impl RpcError {
    pub(crate) fn is_usage(&self) -> bool {
        !matches!(self, Self::Unreachable { .. } | Self::NoAnswer { .. })
    }
}

fn version_mismatch(caller: &str, scheduler: &str) -> String {
    format!(
        "this program has protocol version {caller} and the scheduler {scheduler}; \
         run the same build on both"
    )
}

/// The innermost cause of `error`. The outer ones only say which library passed it on.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    match (error.source(), error.downcast_ref::<tonic::Status>()) {
        (Some(source), _) => root_cause(source),
        (None, Some(status)) if status.message().is_empty() => status.code().to_string(),
        (None, Some(status)) => status.message().into(),
        (None, None) => error.to_string(),
    }
}
