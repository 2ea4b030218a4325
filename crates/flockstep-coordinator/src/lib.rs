//! Membership and checkpoint barriers for trainers in any language: the gRPC service
//! `distributed.Coordinator`, wire-compatible with Zerfoo's, with health and reflection.
//!
//! A [`Coordinator`] holds the state. Add its [routes](Coordinator::routes) to a server of your own,
//! or give it a [`Server`]. It shares nothing with a scheduler, so its members get no leases and
//! cannot hold up a run.
//!
//! ```
//! use std::{net::TcpListener, time::Duration};
//! use flockstep_coordinator::{Coordinator, Security, Server};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let coordinator = Coordinator::new(Duration::from_secs(10));
//! let listener = TcpListener::bind("127.0.0.1:0")?;
//! let server = Server::start(listener, &coordinator, &Security::default(), |routes| routes)?;
//! println!("listening on {}", server.address());
//! assert!(coordinator.status().members.is_empty());
//! server.stop(Duration::from_secs(2)).await;
//! # Ok(())
//! # }
//! ```

mod coordinator;
mod health;
mod machine;
mod server;
mod service;
mod status;

pub use coordinator::Coordinator;
pub use flockstep_security::{self as security, Security};
pub use server::Server;
pub use status::{Checkpoint, CheckpointState, Member, Participant, Status};
