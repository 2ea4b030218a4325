//! Resuming from a store that is damaged or was left half written.

use std::fs;
use std::path::{Path, PathBuf};

use flockstep::Event;
use flockstep_core::Head;
use flockstep_core::message::checkpoint::Checkpoint;
use integration_tests::harness::{Cluster, eventually, store_in};
use integration_tests::toy::Point;
use integration_tests::{all, next};
use rustix::fs::{CWD, Mode, OFlags};

use crate::{assert_mentions, cluster, endless};

fn manifest(run_dir: &Path, step: u64) -> PathBuf {
    run_dir.join(format!("checkpoints/step-{step:010}.json"))
}

/// The name of the chunk with the optimizer's state of `step`, which is its last.
pub(crate) fn last_chunk(run_dir: &Path, step: u64) -> String {
    let manifest = fs::read(manifest(run_dir, step)).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    let chunk = &manifest["tensors"]["state"]["weight"]["pieces"][0]["chunk"];
    format!("checkpoints/chunks/{}", chunk.as_str().unwrap())
}

pub(crate) fn flip_a_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn truncate(path: &Path) {
    let bytes = fs::read(path).unwrap();
    fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_the_run_says_so() {
    for damage in [flip_a_bit, truncate] {
        let mut cluster = cluster("--checkpoint-every 5");
        let summary = cluster.finish("--workers 1");
        damage(&manifest(&cluster.path(""), 20));
        damage(&cluster.path(&last_chunk(&cluster.path(""), 15)));

        let output = cluster.run("--workers 2").exits(0);
        assert_mentions(&output, &["step 20: its manifest", "step 15: tensor"]);
        let restored =
            all!(cluster, Event::CheckpointRestored { step, skipped } => (step, skipped.len()));
        assert_eq!(restored, [(10, 2)]);
        assert_eq!((cluster.assert_equals_reference(), cluster.summary()), (20, summary));
    }
}

#[test]
fn with_no_intact_checkpoint_the_run_fails_and_does_not_start_afresh() {
    let mut cluster = cluster("--checkpoint-every 10");
    cluster.finish("--workers 1");
    [10, 20].into_iter().for_each(|step| truncate(&manifest(&cluster.path(""), step)));
    let output = cluster.run("--workers 2 --steps 30").exits(1);
    assert_mentions(&output, &["no checkpoint", "is intact", "step 10", "step 20"]);
    assert_eq!(all!(cluster, Event::StepCommitted { .. } => ()).len(), 20);
}

/// Makes the save of `step` stop before its last chunk. A save first reads the file that has a
/// chunk's name, in case it can reuse it, and this puts a pipe there.
fn lay_trap(cluster: &Cluster, step: u64) -> PathBuf {
    let snapshot = cluster.reference().train_to(step).snapshot();
    let rehearsal = cluster.home().join("rehearsal");
    let checkpoint = Checkpoint::new(Head::START, snapshot.digest(), snapshot);
    store_in(&rehearsal).save(&checkpoint).unwrap();
    let pipe = cluster.path(&last_chunk(&rehearsal, 0));
    fs::create_dir_all(pipe.parent().unwrap()).unwrap();
    rustix::fs::mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    pipe
}

/// Waits until a save is stuck at `pipe`. It stays so for as long as the result lives.
fn caught_at(pipe: &Path) -> impl Sized + use<> {
    let open = || {
        rustix::fs::open(pipe, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
    };
    let held = eventually("the save to reach its last chunk", || open().ok());
    fs::remove_file(pipe).unwrap();
    held
}

#[test]
fn sigkill_during_a_save_leaves_the_checkpoint_before_it() {
    let mut cluster = cluster("--checkpoint-every 5");
    let gate = cluster.director.gate(|call| call.computes(7));
    let run = cluster.run("--workers 2");
    next!(cluster, Event::CheckpointSaved { step: 5 });
    let pipe = lay_trap(&cluster, 10);
    gate.open();
    let _held = caught_at(&pipe);
    cluster.kill_all();
    drop(run);

    assert_mentions(&cluster.run("--workers 3").exits(0), &["step 5"]);
    let restored = all!(cluster, Event::CheckpointRestored { step, skipped } => (step, skipped));
    assert_eq!(restored, [(5, vec![])]);
    assert_eq!(cluster.assert_equals_reference(), 20);
    assert_eq!(store_in(&cluster.path("")).gc().unwrap().files, 0);
}

#[test]
fn training_goes_on_behind_a_slow_save_which_holds_exactly_its_step_and_the_only_snapshot() {
    let mut cluster = cluster("--steps 25 --checkpoint-every 10 --check-every 1000");
    let start = cluster.director.gate(|call| call.computes(2));
    let run = cluster.run("--workers 1");
    start.reached();
    let snapshots = |cluster: &Cluster| {
        cluster.director.calls().iter().filter(|call| call.point == Point::Snapshot).count()
    };
    let (pipe, before) = (lay_trap(&cluster, 10), snapshots(&cluster));
    start.open();
    let held = caught_at(&pipe);
    next!(cluster, Event::StepCommitted { step: 20, .. });
    let waits = "the checkpoint of step 10 to be written";
    eventually(waits, || cluster.start("status run").exits(0).contains(waits).then_some(()));
    assert_eq!(snapshots(&cluster), before + 1);
    drop(held);
    run.exits(0);

    assert_eq!(cluster.assert_equals_reference(), 25);
    [20, 25]
        .into_iter()
        .for_each(|step| fs::remove_file(manifest(&cluster.path(""), step)).unwrap());
    assert_eq!(cluster.checkpoint().snapshot, cluster.reference().train_to(10).snapshot());
}

/// Saves step 5, and checks that the save of step 10 fails for `cause` once `obstruct` has run, that
/// it costs nothing, and that a later one works once the file that `obstruct` made is gone.
fn survives(cause: &[&str], obstruct: impl FnOnce(&Path) -> PathBuf) {
    let mut cluster = endless("--checkpoint-every 5");
    let [before, after] =
        [7, 13].map(|step| cluster.director.gate(move |call| call.computes(step)));
    let run = cluster.run("--workers 2");
    next!(cluster, Event::CheckpointSaved { step: 5 });
    let obstacle = obstruct(&cluster.path("checkpoints"));
    before.open();

    assert_mentions(&next!(cluster, Event::CheckpointFailed { step: 10, cause } => cause), cause);
    after.reached();
    assert_eq!(cluster.checkpoint().snapshot, cluster.reference().train_to(5).snapshot());
    assert_eq!(fs::read_dir(cluster.path("checkpoints/chunks")).unwrap().count(), 2);
    let _ = fs::remove_file(obstacle);
    after.open();
    next!(cluster, Event::CheckpointSaved { step: 15 });
    cluster.stop_and_verify(run);
}

#[test]
fn a_save_whose_chunks_cannot_be_written_is_reported_and_a_later_one_works() {
    survives(&["worker", "checkpoints/drafts"], |store| {
        let drafts = store.join("drafts");
        fs::remove_dir(&drafts).and_then(|()| fs::write(&drafts, "in the way")).unwrap();
        drafts
    });
}

#[test]
fn a_disk_that_is_full_at_the_manifest_is_reported_and_a_later_save_works() {
    survives(&["step-0000000010.json", "No space left on device"], |store| {
        let claim = fs::read_dir(store.join("owner")).unwrap().next().unwrap().unwrap();
        let draft = claim.path().join("draft");
        std::os::unix::fs::symlink("/dev/full", &draft).unwrap();
        draft
    });
}
