//! Flockstep's checkpoint actor and its store.
//!
//! A [`Store`] keeps a run's artifacts as content-addressed chunks, each artifact named by a
//! manifest that is written last. Every worker's [`CheckpointActor`] adds chunks. The scheduler's
//! alone writes manifests and deletes.
//!
//! # Invariants
//!
//! 1. A checkpoint is whole or invisible: its chunks are durable before its manifest has a name.
//! 2. No byte is loaded or reused unchecked.
//! 3. A store that holds a checkpoint never restores "nothing", however damaged it is.
//! 4. A worker only adds chunks, so one that is late, frozen or killed leaves at worst garbage.
//! 5. Manifests are written, and anything is deleted, under one mutex of the store's one claimant.
//! 6. Retention keeps a checkpoint that was just verified, whatever else the store holds.

mod actor;
mod artifact;
mod backend;
mod best;
mod catalog;
mod draft;
mod error;
mod folders;
mod keeper;
mod layout;
mod manifest;
mod parallel;
mod read;
mod relay;
mod rescue;
mod share;
mod store;
mod tenants;
#[cfg(test)]
mod tests;
mod tools;
mod union;
mod weights;

pub use actor::CheckpointActor;
pub use artifact::{Artifact, ArtifactId, Collected, Kind};
pub use best::best_of;
pub use folders::read_weights;
pub use store::Store;
pub use tenants::Tenant;
