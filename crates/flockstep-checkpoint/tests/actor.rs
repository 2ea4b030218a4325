//! The actor, with states of real sizes.

use std::fs;
use std::path::Path;
use std::sync::mpsc;

use flockstep_checkpoint::{CheckpointActor, Store};
use flockstep_core::message::checkpoint::{
    Capture, CheckpointError, CheckpointMsg, Descriptor, Share,
};
use flockstep_core::{Config, Constants, DType, Head, Port, Snapshot, Tensor, Tensors};
use ractor::{Actor, ActorRef};

fn open(run_dir: &Path) -> Store {
    let mut config = Config::default();
    config.run_dir = run_dir.into();
    Store::open(&config).unwrap()
}

/// `count` tensors of `size` random bytes.
fn tensors(name: &str, count: usize, size: usize, seed: u64) -> Tensors {
    let mut random =
        blake3::Hasher::new().update(name.as_bytes()).update(&seed.to_le_bytes()).finalize_xof();
    let tensor = |index| {
        let mut bytes = vec![0; size];
        random.fill(&mut bytes);
        (
            format!("{name}.{index}"),
            Tensor { dtype: DType::U8, shape: vec![size], bytes: bytes.into() },
        )
    };
    (0..count).map(tensor).collect()
}

fn size_of(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| size_of(&entry.unwrap().path())).sum(),
        Err(_) => fs::metadata(path).unwrap().len(),
    }
}

type Answer<T> = Result<T, CheckpointError>;

fn ask<T: Send + 'static>(
    actor: &ActorRef<CheckpointMsg>,
    message: impl FnOnce(Port<Answer<T>>) -> CheckpointMsg,
) -> Answer<T> {
    let (sender, receiver) = mpsc::channel();
    actor.send_message(message(Port::new(move |answer| drop(sender.send(answer))))).unwrap();
    receiver.recv().unwrap()
}

#[test]
fn with_nine_tenths_frozen_a_second_checkpoint_adds_only_what_trains() {
    let (dir, runtime) = (tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap());
    let spawn = |store| runtime.block_on(Actor::spawn(None, CheckpointActor, store)).unwrap().0;
    let store = open(dir.path());
    let served = store.clone();
    let remote = Store::relayed("remote", move |call| Ok(served.serve(&call)));
    let (scheduler, workers) = (spawn(store), [spawn(open(dir.path())), spawn(remote)]);
    let mut constants = Constants::default();
    constants.frozen = tensors("embedding", 1, 5 << 20, 0);
    constants.frozen.extend(tensors("block", 64, 64 << 10, 0));

    let save = |step, constants| {
        let mut snapshot = Snapshot::default();
        snapshot.model = tensors("adapter", 16, 64 << 10, step);
        snapshot.state = tensors("moment", 32, 64 << 10, step);
        let mut descriptor = Box::new(Descriptor::new(Head::START, snapshot.digest()));
        descriptor.head.step = step;
        let copy = snapshot.clone();
        let state = Capture::new(|| Ok(copy), constants);
        scheduler.send_message(CheckpointMsg::Begin).unwrap();
        let write = |(worker, index)| {
            let (state, share) = (state.clone(), Share { index, count: 2 });
            ask(worker, |reply| CheckpointMsg::Write { state, share, reply }).unwrap()
        };
        let receipts = workers.iter().zip(0..).map(write).collect();
        ask(&scheduler, |reply| CheckpointMsg::Commit { descriptor, receipts, reply })?;
        let restored = ask(&workers[1], |reply| CheckpointMsg::Restore { reply })?;
        assert!(restored.unwrap().checkpoint.snapshot == snapshot);
        Answer::Ok(size_of(dir.path()))
    };
    // A failure is an answer, and the actor goes on.
    assert!(matches!(save(1, None), Err(CheckpointError::Incomplete { step: 1, .. })));
    let first = save(1, Some(constants.clone())).unwrap();
    let second = save(2, None).unwrap();
    // A new scheduler brings the frozen tensors again.
    let third = save(3, Some(constants)).unwrap();
    for added in [second - first, third - second] {
        let ratio = added as f64 / f64::from(3 << 20);
        assert!((1.0..1.05).contains(&ratio), "{ratio}");
    }
}
