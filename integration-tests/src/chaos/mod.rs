//! One real run under random kills, joins and freezes. It must end as if nothing had happened.
//!
//! Faults come in bursts, so some land in the recovery from others. The run has no last step until
//! they have all landed, and after each burst it must commit a step that it had never reached. The
//! seed fixes the random choices, but not the timing of the processes.

pub mod hosts;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use flockstep::config::Shard;
use flockstep::{Event, Summary};

use crate::harness::{Cluster, ENDLESS, Member, Process, Signal, eventually};
use crate::{all, next};

/// The workers that the launcher keeps alive, and the most that join them by hand at a time.
const WORKERS: usize = 4;
const JOINERS: usize = 3;
/// A freeze lasts up to twice this, so some end in an eviction and some do not.
const HEARTBEAT_TIMEOUT_MS: u64 = 500;

/// What a run went through.
#[derive(Debug, Default)]
#[expect(missing_docs, reason = "each is a count of what it names")]
pub struct Faults {
    pub worker_kills: u32,
    pub scheduler_kills: u32,
    pub joins: u32,
    pub freezes: u32,
    pub checkpoints_restored: usize,
    /// The workers that were lost while a save was under way.
    pub lost_in_saves: u32,
    /// Those that were lost after a worker had become ready, and before all had their new shares.
    pub lost_in_handovers: u32,
}

impl Faults {
    fn count_what_was_hit(&mut self, events: &[(f64, Event)], shard: Shard) {
        let (mut is_saving, mut is_handing_over) = (false, false);
        for (_, event) in events {
            match event {
                Event::CheckpointRestored { .. } => self.checkpoints_restored += 1,
                Event::CheckpointStarted { .. } => is_saving = true,
                Event::CheckpointSaved { .. } | Event::CheckpointFailed { .. } => is_saving = false,
                Event::WorkerReady { .. } => is_handing_over = shard != Shard::None,
                Event::SharesHeld { .. } => is_handing_over = false,
                Event::SchedulerStarted { .. } => (is_saving, is_handing_over) = (false, false),
                Event::WorkerLeft { .. } => {
                    self.lost_in_saves += u32::from(is_saving);
                    self.lost_in_handovers += u32::from(is_handing_over);
                }
                _ => {}
            }
        }
    }
}

struct Chaos {
    cluster: Cluster,
    rng: Rng,
    faults: Faults,
    joiners: Vec<Process>,
    killed: BTreeSet<u32>,
    /// The processes that were frozen at any time in this burst.
    chilled: BTreeSet<u32>,
    /// The stopped processes, each with the time at which it goes on.
    frozen: Vec<(u32, Instant)>,
}

/// Runs the binary `toy` with `size` weights through at least `kills` SIGKILLs, and panics unless
/// it ends with the summary of an undisturbed run, which it returns.
pub fn run(toy: &Path, seed: u64, kills: u32, size: usize, shard: Shard) -> (Faults, Summary) {
    let training = format!("--seed {} --micro-batch-size 1 --set size={size}", seed >> 1);
    let transport = if seed.is_multiple_of(2) { "shm" } else { "tcp" };
    let mut cluster = Cluster::new(toy, &format!("{training} --steps {ENDLESS}")).undirected();
    let launcher = cluster.run(&format!(
        "--workers {WORKERS} --transport {transport} --set compute-ms=2 --checkpoint-every 10 \
         --eval-every 15 --heartbeat-timeout {HEARTBEAT_TIMEOUT_MS}ms --max-restarts 30 \
         --shard {shard}"
    ));
    cluster.journal.ready(WORKERS);

    let mut chaos = Chaos {
        cluster,
        rng: Rng::with_seed(seed),
        faults: Faults::default(),
        joiners: Vec::new(),
        killed: BTreeSet::new(),
        chilled: BTreeSet::new(),
        frozen: Vec::new(),
    };
    chaos.await_progress();
    while !chaos.has_done_enough(kills) {
        let holders = chaos.holders();
        let since = chaos.cluster.journal.events().len();
        chaos.burst();
        // Some bursts hit a cluster that is still healing, and some one that is whole again.
        for _ in 0..chaos.rng.choice([1, 1, 4, 12]).unwrap() {
            chaos.await_progress();
        }
        // A burst may hit both holders of a tensor.
        if shard == Shard::None {
            chaos.assert_nothing_lost(&holders, since);
        }
    }
    eventually("the last freeze to end", || chaos.thaw().then_some(()));
    chaos.await_progress();
    chaos.assert_only_the_killed_died();

    let Chaos { mut cluster, mut faults, .. } = chaos;
    let steps = cluster.stop_and_verify(launcher);
    faults.count_what_was_hit(cluster.journal.events(), shard);

    (faults, assert_ends_undisturbed(&mut cluster, toy, &training, steps))
}

/// Finishes the `cluster`'s run at step `steps`, and gives its summary. That must equal the summary of
/// an undisturbed run with the settings `training`.
fn assert_ends_undisturbed(
    cluster: &mut Cluster,
    toy: &Path,
    training: &str,
    steps: u64,
) -> Summary {
    let summary = cluster.finish(&format!("--steps {steps}"));
    assert_eq!(all!(cluster, Event::ReplicaDiverged { step, .. } => step), [0; 0]);
    assert_eq!(all!(cluster, Event::AuditFailed { step, .. } => step), [0; 0]);
    assert_ne!(all!(cluster, Event::Audited { .. } => ()).len(), 0);
    let length = format!("--steps {steps} --schedule-length {ENDLESS}steps");
    let mut undisturbed = Cluster::new(toy, training).undirected();
    let run = undisturbed.run(&format!("{length} --workers 1"));
    // It takes too long for one wait.
    for step in 1..=steps {
        next!(undisturbed, Event::StepCommitted { step: reached, .. } if reached == step);
    }
    run.exits(0);
    assert_eq!(summary, undisturbed.summary());
    summary
}

/// The furthest step ever committed. Panics if the run has ended.
fn furthest(cluster: &mut Cluster) -> u64 {
    let steps = cluster.journal.events().iter().map(|(_, event)| match event {
        Event::StepCommitted { step, .. } => *step,
        Event::RunFailed { .. } | Event::RunStopped { .. } | Event::RunFinished { .. } => {
            panic!("the run ended before all faults had landed: {event:?}")
        }
        _ => 0,
    });
    steps.max().unwrap_or(0)
}

impl Chaos {
    fn has_done_enough(&self, kills: u32) -> bool {
        let Faults { worker_kills, scheduler_kills, joins, freezes, .. } = self.faults;
        worker_kills + scheduler_kills >= kills
            && ![worker_kills, scheduler_kills, joins, freezes].contains(&0)
    }

    /// The workers that hold the latest step.
    fn holders(&mut self) -> Vec<Member> {
        self.cluster.journal.members().into_iter().filter(|member| member.ready).collect()
    }

    /// If one of the `holders` was spared, the events from number `since` on must show no loss of
    /// more than the step in flight.
    fn assert_nothing_lost(&mut self, holders: &[Member], since: usize) {
        let (before, after) = self.cluster.journal.events().split_at(since);
        let left = |id| {
            after
                .iter()
                .any(|(_, e)| matches!(e, Event::WorkerLeft { worker, .. } if *worker == id))
        };
        let hit = |pid| self.killed.contains(pid) || self.chilled.contains(pid);
        let Some(spared) = holders.iter().find(|h| !hit(&h.pid) && !left(h.id)) else { return };
        let mut reached = 0;
        for (index, (_, event)) in before.iter().chain(after).enumerate() {
            let lost = match *event {
                Event::StepCommitted { step, .. } => {
                    reached = step;
                    false
                }
                Event::TrainingStarted { step, .. } => step + 1 < reached,
                Event::CheckpointRestored { .. } => true,
                _ => false,
            };
            assert!(
                !lost || index < since,
                "{event:?} after step {reached}, though {spared:?} lived"
            );
        }
    }

    fn burst(&mut self) {
        self.chilled = self.frozen.iter().map(|&(pid, _)| pid).collect();
        for _ in 0..self.rng.u32(1..=3) {
            std::thread::sleep(Duration::from_micros(self.rng.u64(..40_000)));
            self.thaw();
            let scheduler = self.cluster.journal.scheduler().1;
            let members = self.cluster.journal.members();
            let worker = self.rng.choice(&members).map(|member| member.pid);
            match (self.rng.u32(..100), worker) {
                (..45, Some(worker)) => self.faults.worker_kills += self.kill(worker),
                (45..47, _) => {
                    for member in members {
                        self.faults.worker_kills += self.kill(member.pid);
                    }
                }
                (47..70, _) => self.faults.scheduler_kills += self.kill(scheduler),
                (70..85, _) => self.join(),
                (85..96, Some(worker)) => self.freeze(worker),
                (96.., _) => self.freeze(scheduler),
                _ => {}
            }
        }
    }

    /// Returns 1 if the kill landed on a live process, and 0 if not.
    fn kill(&mut self, pid: u32) -> u32 {
        let landed = self.killed.insert(pid) && self.cluster.try_signal(pid, Signal::KILL);
        self.joiners.retain(|joiner| joiner.pid() != pid);
        landed.into()
    }

    fn join(&mut self) {
        if self.joiners.len() < JOINERS {
            self.joiners.push(self.cluster.worker(""));
            self.faults.joins += 1;
        }
    }

    fn freeze(&mut self, pid: u32) {
        if !self.killed.contains(&pid) && self.cluster.try_signal(pid, Signal::STOP) {
            let time = Duration::from_millis(self.rng.u64(..2 * HEARTBEAT_TIMEOUT_MS));
            self.frozen.push((pid, Instant::now() + time));
            self.chilled.insert(pid);
            self.faults.freezes += 1;
        }
    }

    /// Ends the freezes that are due, and says whether none is left.
    fn thaw(&mut self) -> bool {
        for (pid, _) in self.frozen.extract_if(.., |(_, until)| *until <= Instant::now()) {
            self.cluster.try_signal(pid, Signal::CONT);
        }
        self.frozen.is_empty()
    }

    fn await_progress(&mut self) {
        let reached = furthest(&mut self.cluster);
        eventually(&format!("a step after {reached}"), || {
            self.thaw();
            (furthest(&mut self.cluster) > reached).then_some(())
        });
    }

    /// The launcher replaces a worker that crashes, which must not hide the crash.
    fn assert_only_the_killed_died(&mut self) {
        let mut workers = all!(self.cluster, Event::WorkerJoined { pid, .. } => pid);
        workers.extend(self.joiners.iter().map(Process::pid));
        let alive = self.cluster.pids();
        workers.retain(|pid| !alive.contains(pid) && !self.killed.contains(pid));
        assert_eq!(workers, [0; 0], "these workers died by themselves");
    }
}
