//! One job on three hosts that share a run directory, under kills, freezes and partitions.
//!
//! The ranks have the variables of pods, and one that ends is started again, as a pod would be. So
//! the scheduler moves from host to host. It needs what a [`Network`] needs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use flockstep::{Event, Summary};

use super::{assert_ends_undisturbed, furthest};
use crate::all;
use crate::harness::{Cluster, ENDLESS, Network, Process, Signal, eventually};

const HOSTS: usize = 3;
/// A burst's faults last up to this long, which is past a heartbeat timeout and past a lease.
const LONGEST_MS: u64 = 3000;

/// How often each thing has happened.
pub type Counts = BTreeMap<&'static str, usize>;

struct Chaos<'a> {
    cluster: Cluster,
    network: &'a Network,
    ranks: Vec<Process>,
    rng: Rng,
    counts: Counts,
}

/// Runs the binary `toy` with `size` weights through so many `faults`, and panics unless it ends
/// with the summary of an undisturbed run, which it returns.
pub fn run(toy: &Path, seed: u64, faults: usize, size: usize) -> (Counts, Summary) {
    let network = Network::new(HOSTS as u8);
    let training = format!("--seed {seed} --micro-batch-size 1 --set size={size}");
    let mut cluster = Cluster::new(toy, &format!("{training} --steps {ENDLESS}")).undirected();
    cluster.start("credentials credentials").exits(0);
    for host in &network.hosts {
        host.add_name("chaos-0.chaos", network.hosts[0].ip);
    }
    let (ranks, counts) = Default::default();
    let mut chaos = Chaos { cluster, network: &network, ranks, rng: Rng::with_seed(seed), counts };
    chaos.ranks = Vec::from_iter((0..HOSTS).map(|host| chaos.start_rank(host)));
    chaos.cluster.journal.ready(HOSTS);
    while chaos.counts.values().sum::<usize>() < faults {
        chaos.burst();
        chaos.await_recovery();
    }

    let Chaos { mut cluster, mut counts, .. } = chaos;
    cluster.kill_all();
    cluster.journal.assert_one_writer_at_a_time();
    let mut leaders = all!(cluster, Event::SchedulerStarted { address, .. } => address);
    leaders.dedup();
    counts.insert("moves of the scheduler", leaders.len() - 1);
    counts.insert(
        "checkpoints restored",
        all!(cluster, Event::CheckpointRestored { .. } => ()).len(),
    );
    let steps = furthest(&mut cluster) + 1;
    let summary = assert_ends_undisturbed(&mut cluster, toy, &training, steps);
    cluster.assert_equals_reference();
    (counts, summary)
}

impl Chaos<'_> {
    fn start_rank(&mut self, host: usize) -> Process {
        let variables = format!("env JOB_COMPLETION_INDEX={host} HOSTNAME=chaos-{host}");
        let more = format!(
            "--workers {HOSTS} --credentials credentials --set compute-ms=2 --checkpoint-every 10 \
             --eval-every 15 --heartbeat-timeout 1s --max-restarts 30"
        );
        self.cluster
            .on(&self.network.hosts[host])
            .through(variables.split(' '))
            .lead("launch", &more)
    }

    /// Lands up to three faults, and then mends those that last.
    fn burst(&mut self) {
        for _ in 0..self.rng.u32(1..=3) {
            std::thread::sleep(Duration::from_millis(self.rng.u64(..100)));
            if let Some(fault) = self.strike() {
                *self.counts.entry(fault).or_default() += 1;
            }
        }
        std::thread::sleep(Duration::from_millis(self.rng.u64(..LONGEST_MS)));
        self.network.heal();
        self.network.hosts.iter().for_each(|host| host.signal(Signal::CONT));
    }

    /// Gives what the fault counts as, unless it found nothing to strike.
    fn strike(&mut self) -> Option<&'static str> {
        let (host, network) = (self.rng.usize(..HOSTS), self.network);
        let is_up = !network.hosts[host].pids().is_empty();
        let (landed, fault) = match self.rng.u32(..100) {
            ..15 => {
                let worker = self.rng.choice(self.cluster.journal.members())?;
                (self.cluster.try_signal(worker.pid, Signal::KILL), "workers killed")
            }
            15..25 => {
                let (_, scheduler) = self.cluster.journal.scheduler();
                (self.cluster.try_signal(scheduler, Signal::KILL), "schedulers killed")
            }
            25..50 => {
                network.lose(host);
                (is_up, "hosts killed")
            }
            50..65 => {
                network.hosts[host].signal(Signal::STOP);
                (is_up, "hosts frozen")
            }
            65..80 => {
                network.isolate(host);
                (is_up, "hosts cut off")
            }
            80.. => {
                network.cut(host, (host + 1) % HOSTS);
                (is_up, "links cut")
            }
        };
        landed.then_some(fault)
    }

    /// Waits for a step that the run had never reached, and after some bursts for all three hosts.
    fn await_recovery(&mut self) {
        let (reached, workers) =
            (furthest(&mut self.cluster), self.rng.choice([1, HOSTS]).unwrap());
        eventually(&format!("a step after {reached}, with {workers} workers"), || {
            for host in 0..HOSTS {
                if let Some(status) = self.ranks[host].status() {
                    assert_eq!(
                        status,
                        137,
                        "a rank ended by itself:\n{}",
                        self.ranks[host].output()
                    );
                    self.ranks[host] = self.start_rank(host);
                }
            }
            let ready = self.cluster.journal.members().iter().filter(|it| it.ready).count();
            (ready >= workers && furthest(&mut self.cluster) > reached).then_some(())
        });
    }
}
