//! The communication layer as its users see it, over real sockets on loopback.

mod failures;
mod harness;
mod numbers;
mod processes;
mod property;
mod queue;
mod security;
mod tree;
