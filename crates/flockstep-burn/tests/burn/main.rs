//! Every test of this crate, in one binary because each binary links Burn.

mod data;
mod fused;
#[cfg(feature = "gpu")]
mod gpu;
mod gradients;
mod jobs;
mod manual;
mod modules;
mod optimizers;
mod plain_loop;
mod setup;
mod state;
mod steps;
mod support;
mod tensors;
mod threads;
