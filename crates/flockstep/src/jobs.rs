//! Jobs other than training, such as batch inference, spread over a cluster's devices.
//!
//! A [`Setup`] starts a scheduler and a device actor for each device, and gives a [`Cluster`]. That
//! takes [`Job`]s, which the devices do with [`Workload::process`](crate::Workload::process).
//!
//! ```no_run
//! # fn predict(factory: flockstep::Factory) -> Result<(), Box<dyn std::error::Error>> {
//! use std::time::Duration;
//!
//! use flockstep::jobs::{Job, Setup};
//!
//! let cluster = Setup::from_run("runs/digits", factory)?.start()?;
//! cluster.submit(Job::new("predict", 0..10_000).batch_size(64))?;
//! for completed in cluster.wait("predict", Duration::from_secs(60))? {
//!     for (item, output) in completed.assignment.items.zip(completed.outputs) {
//!         println!("{item}: {output:?}");
//!     }
//! }
//! # Ok(()) }
//! ```

pub use flockstep_core::job::{
    Assignment, Completed, DeviceStatus, Job, JobBatch, JobError, Limits, Part, Strategy,
};
pub use flockstep_jobs::{Cluster, Setup};
