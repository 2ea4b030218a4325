//! Memory stays a few chunks beside the state. This test has a process of its own to measure.
#![cfg(target_os = "linux")]

use bytes::Bytes;
use flockstep_checkpoint::{ArtifactId, Store};
use flockstep_core::message::checkpoint::Checkpoint;
use flockstep_core::{Config, DType, Head, Snapshot, Tensor};

const TENSOR: usize = 16 << 20;
const TENSORS: usize = 10;

fn peak() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once("VmHWM:").unwrap();
    rest.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn saving_verifying_and_exporting_hold_no_copy_of_the_state() {
    // Windows on one buffer, so that the state is large and all its chunks differ.
    let mut buffer = vec![0; TENSOR + TENSORS];
    blake3::Hasher::new().finalize_xof().fill(&mut buffer);
    let (buffer, mut snapshot) = (Bytes::from(buffer), Snapshot::default());
    for at in 0..TENSORS {
        let bytes = buffer.slice(at..at + TENSOR);
        snapshot
            .model
            .insert(at.to_string(), Tensor { dtype: DType::U8, shape: vec![TENSOR], bytes });
    }
    let (dir, mut config) = (tempfile::tempdir().unwrap(), Config::default());
    config.run_dir = dir.path().into();
    let (store, before) = (Store::open(&config).unwrap(), peak());

    store.save(&Checkpoint::new(Head::START, snapshot.digest(), snapshot)).unwrap();
    assert_eq!(store.verify(None).unwrap()[0].bytes, (TENSORS * TENSOR) as u64);
    store.export(ArtifactId::full(0), dir.path().join("exported")).unwrap();
    let grown = peak() - before;
    assert!(grown < TENSORS * TENSOR / 2, "{} MiB", grown >> 20);
}
