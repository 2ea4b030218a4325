//! Jobs other than training, such as batch inference, spread over a cluster's devices.
//!
//! A [`Setup`] starts a scheduler and a device actor for each device, and gives a [`Cluster`].
//! Programs use it as `flockstep::jobs`.

mod cluster;
mod host;
mod readiness;
mod setup;

pub use cluster::Cluster;
pub use setup::Setup;
