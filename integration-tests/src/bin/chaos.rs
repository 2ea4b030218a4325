//! What `cargo xtask chaos` runs.

use clap::Parser;
use flockstep::config::Shard;
use integration_tests::{chaos, harness};

/// Kills, freezes and adds the processes of one real run, which must end with the usual bits
#[derive(Parser)]
struct Options {
    /// Picks the faults. An even one uses shared memory and an odd one TCP [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How many SIGKILLs must land
    #[arg(long, default_value_t = 100)]
    kills: u32,
    /// The model's weights. Up to 8192 travel inside messages; from 131072 on they have several owners
    #[arg(long, default_value_t = 10_000)]
    size: usize,
    /// What the workers share out: none or optimizer
    #[arg(long, default_value_t = Shard::None)]
    shard: Shard,
    /// Land this many faults on a job of three hosts instead, with partitions. It needs root
    #[arg(long, value_name = "FAULTS", conflicts_with_all = ["kills", "shard"])]
    hosts: Option<usize>,
}

fn main() {
    let Options { seed, kills, size, shard, hosts } = Options::parse();
    let seed = seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("seed {seed}");
    let toy = harness::toy_beside_this_program();
    let summary = if let Some(faults) = hosts {
        let (counts, summary) = chaos::hosts::run(&toy, seed, faults, size);
        println!(
            "{}",
            Vec::from_iter(counts.iter().map(|(what, n)| format!("{n} {what}"))).join(", ")
        );
        summary
    } else {
        let (faults, summary) = chaos::run(&toy, seed, kills, size, shard);
        let chaos::Faults { worker_kills, scheduler_kills, joins, freezes, .. } = faults;
        let chaos::Faults { checkpoints_restored, lost_in_saves, lost_in_handovers, .. } = faults;
        println!(
            "{worker_kills} workers and {scheduler_kills} schedulers killed, {joins} joins, \
             {freezes} freezes, {checkpoints_restored} checkpoints restored; \
             {lost_in_saves} workers were lost in a save, and {lost_in_handovers} in a hand-over"
        );
        summary
    };
    println!(
        "step {} has digest {:.16}, as the undisturbed run has",
        summary.steps, summary.digest
    );
}
