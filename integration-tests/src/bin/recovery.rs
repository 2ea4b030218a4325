//! Flockstep's side of `cargo xtask bench recovery`. It runs one scenario on real processes, and
//! prints what it saw as one JSON object.

use std::time::{Duration, SystemTime};

use clap::Parser;
use flockstep::Event;
use integration_tests::harness::{self, Cluster, ENDLESS, Etcd, Signal};
use integration_tests::{all, next};
use serde_json::{Value, json};

const WORKERS: usize = 3;
const STEP: Duration = Duration::from_millis(300);
const STEPS_BETWEEN_KILLS: u64 = 6;

#[derive(Parser)]
enum Scenario {
    /// Kills a worker in the middle of every sixth step
    WorkerKills { kills: u32 },
    /// Kills the scheduler in the middle of every sixth step
    SchedulerKills { kills: u32 },
    /// Kills the leader of two schedulers in the same way, under an etcd lease of so many seconds
    Failovers { kills: u32, lease: u32 },
    /// Times steps of 21 micro-batches, on workers that each take this long over one
    Paces { milliseconds: Vec<u32> },
    /// Times the replica checks of a model of a million weights, at the default interval
    Checks { checks: u32 },
    /// Reads the memory of launcher, scheduler and workers after a tenth of the steps, and after all
    Memory { steps: u64 },
}

fn main() {
    let seen = match Scenario::parse() {
        Scenario::WorkerKills { kills } => {
            kill(kills, |cluster| cluster.director.calls().last().expect("a worker computes").pid)
        }
        Scenario::SchedulerKills { kills } => kill(kills, |cluster| cluster.journal.scheduler().1),
        Scenario::Failovers { kills, lease } => failovers(kills, lease),
        Scenario::Paces { milliseconds } => paces(&milliseconds),
        Scenario::Checks { checks: count } => checks(count),
        Scenario::Memory { steps } => memory(steps),
    };
    println!("{seen}");
}

/// An endless run whose steps are never short.
fn cluster(settings: &str) -> Cluster {
    let settings = format!("--steps {ENDLESS} --set samples={ENDLESS} {settings}");
    Cluster::new(harness::toy_beside_this_program(), &settings)
}

fn commit_times(cluster: &mut Cluster) -> Vec<f64> {
    let events = cluster.journal.events().iter();
    events.filter(|(_, event)| matches!(event, Event::StepCommitted { .. })).map(|e| e.0).collect()
}

/// Each worker has one micro-batch a step, as the peers' ranks have.
fn kill(count: u32, victim: impl Fn(&mut Cluster) -> u32) -> Value {
    let mut cluster = cluster(&format!("--micro-batches {WORKERS}"));
    let run = cluster.run(&format!("--workers {WORKERS} --set compute-ms={}", STEP.as_millis()));
    cluster.journal.ready(WORKERS);
    let first = cluster.journal.advance(STEPS_BETWEEN_KILLS);
    let (mut kills, mut last) = (Vec::new(), first);
    for _ in 0..count {
        std::thread::sleep(STEP / 2);
        let pid = victim(&mut cluster);
        kills.push(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
        cluster.signal(pid, Signal::KILL);
        last = cluster.journal.advance(STEPS_BETWEEN_KILLS);
    }
    let commits = commit_times(&mut cluster);
    cluster.stop_and_verify(run);

    // A micro-batch counts as computed from the moment it is begun.
    let calls = cluster.director.calls();
    let steps = calls.iter().filter_map(|call| Some(call.micro_batch()?.0));
    let computed = steps.filter(|step| (first + 1..=last).contains(step)).count();
    let committed = (last - first) * WORKERS as u64;
    json!({ "commits": commits, "kills": kills, "computed": computed, "committed": committed })
}

fn failovers(count: u32, lease: u32) -> Value {
    let etcd = Etcd::start(harness::own_loopback());
    let mut cluster = cluster(&format!("--micro-batches {WORKERS}")).undirected();
    cluster.variables.push(("FLOCKSTEP_ETCD", etcd.url.clone()));
    let flags = format!("--etcd-lease {lease}s --set compute-ms={}", STEP.as_millis());
    let mut leader = cluster.scheduler("127.0.0.1:0", &flags);
    let _workers = [(); WORKERS].map(|()| cluster.start("worker --etcd-key run"));
    cluster.journal.ready(WORKERS);
    let mut kills = Vec::new();
    for _ in 0..count {
        let standby = cluster.lead("scheduler", &flags);
        standby.says("standing by");
        // The kills must not keep in step with the renewals.
        cluster.journal.advance(STEPS_BETWEEN_KILLS + fastrand::u64(..5));
        std::thread::sleep(STEP / 2);
        kills.push(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64());
        drop(std::mem::replace(&mut leader, standby));
        // Or the next standby might win in its place.
        next!(cluster, Event::SchedulerStarted { pid, .. } if pid == leader.pid());
    }
    cluster.journal.advance(STEPS_BETWEEN_KILLS);
    let commits = commit_times(&mut cluster);
    cluster.stop_and_verify(leader);
    json!({ "commits": commits, "kills": kills })
}

fn paces(milliseconds: &[u32]) -> Value {
    const STEPS: u64 = 20;
    let mut cluster = cluster("--micro-batches 21").undirected();
    let scheduler =
        cluster.scheduler("127.0.0.1:0", &format!("--min-workers {}", milliseconds.len()));
    let start = |ms| cluster.worker(&format!("--set compute-ms={ms}"));
    let _workers: Vec<_> = milliseconds.iter().map(start).collect();
    // The first steps, in which the scheduler learns the paces, are not timed.
    cluster.journal.advance(3 + STEPS);
    let commits = commit_times(&mut cluster).split_off(2);
    cluster.stop_and_verify(scheduler);
    let seconds = commits[commits.len() - 1] - commits[0];
    json!({ "steps_per_second": (commits.len() - 1) as f64 / seconds })
}

fn checks(count: u32) -> Value {
    let model = "--set size=1000000 --set tokens=[1] --micro-batch-size 1";
    let mut cluster = cluster(&format!("--micro-batches {WORKERS} {model}")).undirected();
    let _run = cluster.run(&format!("--workers {WORKERS} --set compute-ms={}", STEP.as_millis()));
    cluster.journal.ready(WORKERS);
    let first = cluster.journal.advance(1);
    let start = commit_times(&mut cluster)[first as usize - 1];
    let mut checking = 0.0;
    for _ in 0..count {
        checking += next!(cluster, Event::ReplicasChecked { seconds, .. } => seconds);
    }
    let mut events = cluster.journal.events().iter();
    let end = events.rfind(|(_, event)| matches!(event, Event::ReplicasChecked { .. })).unwrap().0;
    json!({ "checking": checking, "seconds": end - start })
}

fn memory(steps: u64) -> Value {
    let mut cluster = cluster("").undirected();
    let run =
        cluster.run(&format!("--workers {WORKERS} --checkpoint-every 1000 --eval-every 1000"));
    let workers = cluster.journal.ready(WORKERS);
    let mut samples = Vec::new();
    for goal in [steps / 10, steps] {
        while next!(cluster, Event::StepCommitted { step, .. } => step) < goal {}
        samples.push([
            resident_mib(run.pid()),
            resident_mib(cluster.journal.scheduler().1),
            workers.iter().map(|worker| resident_mib(worker.pid)).sum(),
        ]);
    }
    assert_eq!(all!(cluster, Event::SchedulerStarted { .. } => ()).len(), 1);
    cluster.stop_and_verify(run);
    json!({ "early": samples[0], "late": samples[1] })
}

fn resident_mib(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}
