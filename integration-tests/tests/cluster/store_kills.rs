//! Every process is killed at random points of saving and collecting, and the run must resume.
//!
//! `TEST_KILLS` says how often, and `TEST_SEED` picks the delays. The processes' timing is their own.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use flockstep::Event;
use integration_tests::harness::{Cluster, ENDLESS, store_in};
use integration_tests::{all, next};

use crate::cluster;

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

/// How far a save had got, from what it left. Each checkpoint has two chunks.
fn point(cluster: &Cluster, checkpoints: usize) -> &'static str {
    let files = |folder| fs::read_dir(folder).unwrap().flatten();
    let count = |folder: &str| files(cluster.path("checkpoints").join(folder)).count();
    let claims = files(cluster.path("checkpoints/owner"));
    let own: Vec<_> =
        claims.flat_map(|claim| files(claim.path())).map(|file| file.file_name()).collect();
    match (count("drafts"), count("chunks")) {
        _ if own.iter().any(|name| name == "draft") => "writing the manifest",
        _ if checkpoints > 1 || !own.is_empty() => "dropping a checkpoint",
        (1.., _) => "writing a chunk",
        (_, 3..) => "with chunks that no manifest names",
        _ => "with nothing left behind",
    }
}

#[test]
fn kills_during_saves_and_collections_never_cost_a_checkpoint() {
    let (kills, seed) = (variable("TEST_KILLS", 8), variable("TEST_SEED", 6));
    let settings = format!(
        "--steps {ENDLESS} --checkpoint-every 1 --keep-checkpoints 1 --micro-batches 2 --audits false"
    );
    let mut cluster = cluster(&settings).undirected();
    let (mut random, mut reference) = (fastrand::Rng::with_seed(seed), cluster.reference());
    let mut points = BTreeMap::<_, u32>::new();
    for _ in 0..kills {
        cluster.journal.skip_to_end();
        let run = cluster.run(&format!("--workers {}", random.u32(1..=3)));
        // Saves follow each other with no pause, so this times one.
        next!(cluster, Event::CheckpointSaved { .. });
        let start = Instant::now();
        next!(cluster, Event::CheckpointSaved { .. });
        let period = start.elapsed().max(Duration::from_millis(10));
        let collector = random.bool().then(|| cluster.start("checkpoint gc run"));
        std::thread::sleep(period.mul_f64(3.0 * random.f64()));
        cluster.kill_all();
        drop((run, collector));

        let artifacts = store_in(&cluster.path("")).verify(None).unwrap();
        assert!(artifacts.iter().all(|artifact| artifact.damage.is_empty()), "{artifacts:?}");
        let newest = cluster.checkpoint();
        let promised = all!(cluster, Event::CheckpointSaved { step } => step);
        assert!(promised.iter().all(|&step| step <= newest.head.step));
        assert_eq!(newest.digest, reference.train_to(newest.head.step).digest());
        *points.entry(point(&cluster, artifacts.len())).or_default() += 1;
    }
    println!("seed {seed}: {kills} kills, of which {points:?}");

    let run = cluster.run("--workers 2");
    cluster.stop_and_verify(run);
    let resumes = all!(cluster, Event::CheckpointRestored { step: 1.., skipped } => skipped.len());
    assert_eq!(resumes, vec![0; kills as usize]);
    assert_eq!(all!(cluster, Event::CheckpointFailed { cause, .. } => cause), [""; 0]);
    assert_eq!(point(&cluster, 1), "with nothing left behind");
}
