//! Flockstep's communication actor: prioritised collectives over shared memory and TCP.
//!
//! Use it alone through a [`Communicator`], or in a supervision tree as a [`CommActor`].
//!
//! ```
//! use flockstep_comm::{CommConfig, Communicator, Priority, ReduceOp, RunId, WorkerId};
//!
//! // Usually each worker is a process of its own.
//! let one = Communicator::bind(CommConfig::new(RunId(7), WorkerId(0)))?;
//! let two = Communicator::bind(CommConfig::new(RunId(7), WorkerId(1)))?;
//! let members = [one.peer(), two.peer()];
//! let (one, two) = (one.group(0, &members)?, two.group(0, &members)?);
//!
//! let first = one.all_reduce(&[1.0_f32, 2.0], ReduceOp::Sum).priority(Priority::High).start();
//! let second = two.all_reduce(&[10.0_f32, 20.0], ReduceOp::Sum).wait()?;
//! assert_eq!(*first.wait()?, [11.0, 22.0]);
//! assert_eq!(*second, [11.0, 22.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An endpoint listens on loopback unless its [`CommConfig`] has another address and a [`Security`].
//!
//! To follow a task through the source: `plan` turns it into streams and steps, `task` tracks how
//! far each has come, `engine` serves tasks and links in the order that `policy` gives, `kernel`
//! does the arithmetic, and `link` moves the frames. `driver` says which thread does all this.

mod actor;
mod api;
mod config;
mod driver;
mod endpoint;
mod engine;
mod kernel;
mod link;
mod plan;
mod policy;
mod task;
mod throttle;

pub use actor::{CommActor, CommState};
pub use api::{Array, Call, Communicator, Element, Group, Pending, Values};
pub use config::CommConfig;
pub use endpoint::{Endpoint, EndpointError};
pub use flockstep_core::config::{Compression, Transport};
pub use flockstep_core::message::comm::{
    CommError, CommStats, LinkStats, Peer, Priority, ReduceOp,
};
pub use flockstep_core::{RunId, WorkerId};
pub use flockstep_security::{self as security, Security};
pub use half::{bf16, f16};
// For the fuzz target.
pub use link::wire::check_decoder;
pub use policy::Policy;
