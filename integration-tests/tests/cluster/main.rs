//! Real processes, real signals, and the reference as the judge.

mod access;
mod checkpoints;
mod control;
mod determinism;
mod devices;
mod etcd;
mod failures;
mod handovers;
mod hosts;
mod jobs;
mod kubernetes;
mod launch;
mod launchers;
mod membership;
mod modes;
mod modes_faults;
mod observing;
mod overlaps;
mod ownership;
mod patches;
mod ports;
mod run_directory;
mod scheduler;
mod shares;
mod signals;
mod slurm;
mod store_kills;
mod store_s3;
mod store_tools;
mod succession;
mod training;
mod usage;

use integration_tests::harness::{Cluster, ENDLESS};

const TOY: &str = env!("CARGO_BIN_EXE_toy");
/// The `--listen` for a free port. No client takes its own port from this loopback address, so a
/// scheduler that is started again finds its port still free.
const ANY_PORT: &str = "127.0.0.2:0";

/// A model whose gradient is too large to be copied into a message, so that it is shared.
const LARGE: &str = "--set size=10000 --set tokens=[1] --micro-batch-size 1";

fn cluster(settings: &str) -> Cluster {
    Cluster::new(TOY, settings)
}

/// A cluster whose run goes on until it is stopped.
fn endless(settings: &str) -> Cluster {
    cluster(&format!("--steps {ENDLESS} --set compute-ms=1 {settings}"))
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}
