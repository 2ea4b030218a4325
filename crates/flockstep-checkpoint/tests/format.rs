//! The stored format that every release must read. `format-1` and its expected contents never change.

use std::path::Path;

use flockstep_checkpoint::{Store, read_weights};
use flockstep_core::config::Length;
use flockstep_core::message::checkpoint::Checkpoint;
use flockstep_core::{
    Config, Constants, DType, Digest, Head, Position, Snapshot, Tensor, WorkerId,
};

fn checkpoint(step: u8) -> Checkpoint {
    let mut snapshot = Snapshot::default();
    let weight = Tensor::from_f32([2, 3], &[1.0, -0.0, 0.1, f32::MIN_POSITIVE, 1e30, -2.5]);
    let count =
        Tensor { dtype: DType::I64, shape: vec![], bytes: vec![step, 0, 0, 0, 0, 0, 0, 0].into() };
    snapshot.model.insert("linear.weight".into(), weight);
    snapshot.model.insert("norm.batches".into(), count);
    snapshot.state.insert("linear.weight.moment".into(), Tensor::from_f32([6], &[0.25; 6]));
    snapshot.state.insert("empty".into(), Tensor::from_f32([0, 4], &[]));
    snapshot.values.insert("updates".into(), step.to_string());
    let mut head = Head::START;
    (head.term, head.step, head.position) = (2, step.into(), Position { epoch: 1, offset: 96 });
    (head.chain, head.loss) = (Digest::of(&[step]), Some(0.1 + 0.2));
    head.trust = flockstep_core::audit::Trust::at(step.into());
    Checkpoint::new(head, snapshot.digest(), snapshot)
}

fn constants() -> Constants {
    let mut constants = Constants::default();
    let frozen = Tensor { dtype: DType::Bf16, shape: vec![1], bytes: vec![0x80, 0x3f].into() };
    constants.frozen.insert("scale".into(), frozen);
    constants.aliases.insert("head.weight".into(), "linear.weight".into());
    constants
}

fn store(name: &str) -> Store {
    let mut config = Config::default();
    config.store = Some(format!("{}/tests/{name}", env!("CARGO_MANIFEST_DIR")));
    Store::open(&config).unwrap()
}

#[test]
fn a_store_of_format_1_resumes() {
    let store = store("format-1");
    assert_eq!(store.restore().unwrap().unwrap().checkpoint, checkpoint(7));
    let latest = store.latest().unwrap().unwrap();
    assert_eq!((latest.workers, latest.metrics["loss"]), (vec![WorkerId(4), WorkerId(9)], 0.5));
    assert!(latest.revision.has("seed") && latest.patches.switches_after(2));
    assert_eq!(latest.schedule_length, Some(Length::Steps(20)));
    let patched = latest.patches.in_force(7);
    assert_eq!(patched.settings["lr"], "3e-4");
    assert_eq!(patched.origin.unwrap().switch.unwrap().outline.train.len, Some(100));
}

#[test]
fn every_kind_of_artifact_of_format_1_verifies_and_exports() {
    let (store, folder) = (store("format-1"), tempfile::tempdir().unwrap());
    let artifacts = store.verify(None).unwrap();
    let kinds = artifacts.iter().map(|a| format!("{} {} {}", a.id.kind, a.id.step, a.pinned));
    assert_eq!(
        Vec::from_iter(kinds),
        ["full 5 false", "full 7 false", "serve 7 true", "delta 7 true"]
    );
    for artifact in artifacts {
        assert!(artifact.damage.is_empty() && Path::new(&artifact.path).is_file());
        let path = folder.path().join("model.safetensors");
        store.export(artifact.id, &path).unwrap();
        let model = checkpoint(artifact.id.step as u8).snapshot.model;
        assert_eq!(read_weights(path).unwrap(), constants().complete(model));
    }
}
