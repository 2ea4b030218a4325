//! A store on S3 that goes away, and comes back.
//!
//! An outage ends once the run has reacted to it. With `TEST_OUTAGE=SECONDS` it lasts at least so long.

mod mock;

use std::time::{Duration, Instant};

use flockstep::Event;
use integration_tests::harness::{Cluster, ENDLESS, Process, Signal, own_loopback};
use integration_tests::toy::Point;
use integration_tests::{all, next};
use mock::{Mock, Outage};

fn length() -> Option<Duration> {
    std::env::var("TEST_OUTAGE").ok().map(|it| Duration::from_secs(it.parse().unwrap()))
}

/// Runs `test` beside itself, for each kind of outage.
fn under_each(settings: &str, test: fn(Cluster, &Mock, Outage)) {
    std::thread::scope(|scope| {
        for outage in [Outage::Refuses, Outage::Stalls] {
            scope.spawn(move || {
                let (mock, settings) = (Mock::start(), format!("--store s3://runs/a {settings}"));
                let mut cluster = Cluster::new(env!("CARGO_BIN_EXE_toy"), &settings);
                cluster.variables = mock.variables();
                test(cluster, &mock, outage);
            });
        }
    });
}

/// Takes the store away while the run computes `step`. The result brings it back.
fn strike<'a>(
    cluster: &mut Cluster,
    mock: &'a Mock,
    outage: Outage,
    (step, more): (u64, &str),
) -> (Process, impl FnOnce() + use<'a>) {
    let gate = cluster.director.gate(move |call| call.computes(step));
    let run = cluster.run(more);
    gate.reached();
    mock.set(Some(outage));
    let started = Instant::now();
    (run, move || {
        std::thread::sleep(length().unwrap_or_default().saturating_sub(started.elapsed()));
        mock.set(None);
    })
}

#[test]
fn training_goes_on_and_a_save_follows_as_soon_as_the_store_is_back() {
    let settings = format!("--steps {ENDLESS} --set compute-ms=5 --keep-checkpoints 1");
    under_each(&settings, |mut cluster, mock, outage| {
        let (run, mend) = strike(&mut cluster, mock, outage, (3, "--workers 2"));
        let output = cluster.start("checkpoint save run").exits(1);
        assert!(output.contains("s3://runs/a is away"), "{output}");
        let failed = next!(cluster, Event::CheckpointFailed { step, .. } => step);
        mend();
        assert!(next!(cluster, Event::CheckpointSaved { step } => step) > failed);
        cluster.signal(run.pid(), Signal::TERM);
        run.exits(75);

        cluster.start("checkpoint gc run").exits(0);
        let count = |part| mock.names().iter().filter(|name| name.contains(part)).count();
        assert_eq!((count("step-"), count("chunks/")), (1, 2), "{:?}", mock.names());
    });
}

#[test]
fn a_stop_keeps_its_state_in_the_run_directory_and_the_resume_moves_it() {
    under_each("--steps 20", |mut cluster, mock, outage| {
        let gate = cluster.director.gate_once(|call| call.computes(13));
        let more = "--workers 2 --min-workers 2 --set compute-ms=100";
        let (run, mend) = strike(&mut cluster, mock, outage, (12, more));
        gate.reached();
        cluster.signal(run.pid(), Signal::TERM);
        next!(cluster, Event::CheckpointStarted { step: 12, .. });
        gate.open();
        assert!(run.exits(75).contains("checkpoints/rescued"));
        next!(cluster, Event::StoreAway { step: 12, .. });
        next!(cluster, Event::RunStopped { step: 12, checkpoint: Some(12) });

        let resumed = cluster.run("");
        mend();
        resumed.exits(0);
        assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [12]);
        assert!(!cluster.path("checkpoints/rescued").exists());
        assert_eq!(cluster.summary().digest, cluster.reference().train_to(20).digest());
    });
}

#[test]
fn the_model_is_written_while_the_store_is_away_and_the_run_finishes_once_it_is_back() {
    under_each("--steps 20", |mut cluster, mock, outage| {
        let (run, mend) = strike(&mut cluster, mock, outage, (20, "--workers 2"));
        next!(cluster, Event::StoreAway { step: 20, .. });
        assert!(cluster.path("model.safetensors").exists());
        mend();
        run.exits(0);
        assert!(mock.names().contains(&"a/step-0000000020.json".into()));
        assert!(!cluster.path("checkpoints/rescued").exists());
        assert_eq!(cluster.summary().digest, cluster.reference().train_to(20).digest());
    });
}

#[test]
fn a_run_whose_store_stays_away_asks_for_a_resume_though_its_workers_share_no_disk() {
    under_each("--steps 20", |mut cluster, mock, outage| {
        let gate = cluster.director.gate(|call| call.computes(20));
        let scheduler = cluster.scheduler("127.0.0.2:0", "--checkpoint-timeout 8s");
        let _worker = cluster.worker("--run-dir elsewhere");
        gate.reached();
        mock.set(Some(outage));
        gate.open();
        scheduler.exits(75);
        assert!(cluster.path("model.safetensors").exists());

        mock.set(None);
        cluster.finish("");
        assert_eq!(all!(cluster, Event::StepCommitted { step, .. } => step).len(), 20);
        assert_eq!(cluster.summary().digest, cluster.reference().train_to(20).digest());
    });
}

#[test]
fn the_final_model_is_the_best_though_the_store_is_away_when_that_is_read() {
    let (mock, settings) =
        (Mock::start(), "--store s3://runs/a --eval-every 5 --keep-best max:loss");
    let mut cluster = Cluster::new(env!("CARGO_BIN_EXE_toy"), settings);
    cluster.variables = mock.variables();
    let best = cluster.finish("").best.unwrap();
    let gate = cluster.director.gate(|call| call.point == Point::Load);
    let run = cluster.run("");
    gate.reached();
    mock.set(Some(Outage::Refuses));
    cluster.journal.skip_to_end();
    gate.open();
    next!(cluster, Event::Waiting { reason } if reason.contains("is away") || reason.contains("the store") => ());
    mock.set(None);
    run.exits(0);
    assert!(best.step < 20);
    assert_eq!(cluster.summary().best, Some(best));
}

#[test]
fn the_ranks_of_a_job_wait_with_their_scheduler_for_a_store_that_is_away_at_the_start() {
    under_each("--steps 20 --min-workers 2 --join-timeout 2s", |mut cluster, mock, outage| {
        mock.set(Some(outage));
        let host = format!("MASTER_ADDR={}", own_loopback());
        let ranks = [0, 1].map(|index| {
            let variables = format!("env RANK={index} LOCAL_RANK={index} WORLD_SIZE=2 {host}");
            cluster.through(variables.split(' ')).lead("launch", "")
        });
        ranks[1].says("waiting for a scheduler");
        // The outage must outlast --join-timeout.
        std::thread::sleep(length().unwrap_or(Duration::from_secs(4)));
        mock.set(None);
        ranks.into_iter().for_each(|rank| drop(rank.exits(0)));
        assert_eq!(cluster.summary().digest, cluster.reference().train_to(20).digest());
    });
}

#[test]
fn a_job_whose_keys_are_wrong_has_failed_and_does_not_ask_for_a_resume() {
    let mock = Mock::start();
    let mut cluster = Cluster::new(env!("CARGO_BIN_EXE_toy"), "--store s3://runs/a");
    cluster.variables = mock.variables();
    mock.set(Some(Outage::Denies));
    let rank = ["env", "RANK=0", "WORLD_SIZE=1"];
    assert!(cluster.through(rank).lead("launch", "--status-file status").exits(1).contains("403"));
    assert_eq!(std::fs::read_to_string(cluster.home().join("status")).unwrap(), "1\n");
}
