//! `replay` and `rewind`, as their user finds a bad batch and leaves it out.

use flockstep::Event;
use integration_tests::harness::Cluster;
use integration_tests::toy::Verdict;
use integration_tests::{all, next};

use crate::{assert_ends_undisturbed, assert_mentions, cluster};

const SPIKED: &str =
    "--epochs 1 --checkpoint-every 5 --keep-checkpoints 9 --set samples=560 --set spike=77";

fn first_spike(cluster: &mut Cluster) -> u64 {
    next!(cluster, Event::StepCommitted { step, loss, .. } if loss > Some(1e3) => step)
}

#[test]
fn replay_names_a_bad_batch_and_a_rewind_leaves_it_out_on_any_cluster() {
    let mut stopped = cluster(SPIKED);
    let spoiled = stopped.finish("--workers 1");
    let step = first_spike(&mut stopped);
    let listing = stopped.start(&format!("replay run --step {step}")).exits(0);
    assert_mentions(&listing, &[&format!("step {step} matches the history")]);
    let rows = listing.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let mut rows = Vec::from_iter(rows.filter(|row| row[0].parse::<u32>().is_ok()));
    assert_eq!(rows.len(), 7, "{listing}");
    rows.retain(|row| row[2].parse::<f64>().unwrap() > 1e3 && row[3].parse::<f64>().unwrap() > 1e2);
    assert!(matches!(&rows[..], [row] if row[4..].contains(&"77")), "{listing}");

    let rewind = format!("rewind run --to {} --skip {step}..{step}", step - 1);
    assert_mentions(
        &stopped.start(&rewind).exits(0),
        &["will go on", "set aside the checkpoints", "40"],
    );
    let mended = stopped.finish("--workers 1");
    assert!(mended.loss < spoiled.loss && mended.reproducible, "{mended:?}");
    assert_mentions(
        &stopped.start(&format!("replay run --step {step}")).exits(0),
        &["trains on nothing", "matches"],
    );
    stopped.start("checkpoint export run --step abandoned-40-1").exits(0);

    let mut live = cluster(SPIKED);
    let gate = live.director.gate(|call| call.computes(40));
    let run = live.run("--workers 3 --min-workers 3");
    gate.reached();
    assert_mentions(&live.start(&rewind).exits(0), &["goes on"]);
    gate.open();
    run.exits(0);
    assert_eq!(all!(live, Event::StepLeftOut { step } => step), [step]);
    assert_eq!(all!(live, Event::StepCommitted { step, samples: 0, .. } => step), [step]);
    assert_eq!(live.summary().digest, mended.digest);
}

#[test]
fn replay_shows_that_a_device_was_wrong() {
    let mut cluster = cluster("--steps 20 --checkpoint-every 10");
    let mut is_armed = true;
    cluster
        .director
        .inject(Verdict::Flip(22), move |call| call.computes(14) && std::mem::take(&mut is_armed));
    cluster.finish("--workers 1");
    assert_mentions(
        &cluster.start("replay run --step 9").exits(0),
        &["from the start", "digest of step 10"],
    );
    let output = cluster.start("replay run --step 14").exits(1);
    assert_mentions(
        &output,
        &["checkpoint of step 10", "the loss of step 15", "last agreed at step 10"],
    );

    cluster.start("rewind run --to 13").exits(0);
    cluster.finish("--workers 2");
    assert_ends_undisturbed(&cluster);
}

#[test]
fn what_cannot_be_meant_is_refused_and_changes_nothing() {
    let mut cluster = cluster("--steps 20");
    cluster.finish("");
    let record = std::fs::read(cluster.path("run.json")).unwrap();
    for (command, cause) in [
        ("rewind run --to 21", "only at step 20"),
        ("rewind run --to 5 --skip 5..7", "--to must be before"),
        ("rewind run --to 5 --skip 9..7", "such as 120..125"),
        ("rewind run --to 5 --skip 6..2000", "but the run at 20"),
        ("replay run --step 22", "only at step 20"),
        ("replay elsewhere --step 1", "not a run directory"),
    ] {
        assert_mentions(&cluster.start(command).exits(2), &[cause]);
    }
    assert_eq!(std::fs::read(cluster.path("run.json")).unwrap(), record);
}

#[test]
fn a_live_run_with_no_lease_goes_back_at_once() {
    let mut cluster = cluster("--steps 20 --checkpoint-every 5");
    // No folder can be renamed to a link, as none can be renamed in a mounted bucket.
    std::fs::create_dir_all(cluster.path("")).unwrap();
    std::os::unix::fs::symlink("nowhere", cluster.path(".lease")).unwrap();
    let gate = cluster.director.gate(|call| call.computes(15));
    let run = cluster.run("--workers 1");
    gate.reached();
    let output = cluster.start("rewind run --to 10").exits(0);
    assert!(output.contains("goes on") && !output.contains("waiting for the lock"), "{output}");
    gate.open();
    run.exits(0);
    assert_ends_undisturbed(&cluster);
}
