//! What Flockstep's datasets and its checkpoint store share of reaching S3 and HTTP.
//!
//! It serves those two crates, and has no API of its own: any release may change it.

#[cfg(feature = "aws")]
mod chain;
mod requests;
pub mod s3;

pub use requests::{Requests, root_cause};
