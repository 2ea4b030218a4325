//! The arithmetic of training in windows, for every framework. It is pure, and its order of
//! operations is fixed, so that all replicas get the same bits from the same merge.
//!
//! Each merge [`combine`]s its deltas under a policy. Every worker then [absorbs](Canonical::absorb)
//! the result, and [`blend`]s the new canonical model into its own.

mod canonical;
mod policy;

pub use canonical::{Canonical, blend};
pub use policy::{combine, combine_buffers};
