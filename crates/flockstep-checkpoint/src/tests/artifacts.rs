//! Retention, pins, and the artifacts that are made from checkpoints.

use flockstep_core::patch::{Patch, Patches, WORKLOAD};

use flockstep_core::Round;
use flockstep_core::audit::Trust;
use flockstep_core::rewind::Rewind;

use super::*;

fn id(text: &str) -> ArtifactId {
    text.parse().unwrap()
}

fn save_with(run: &Run, step: u64, change: impl FnOnce(&mut Descriptor)) {
    let (saved, store) = (checkpoint(step), &run.store);
    let mut told = descriptor(&saved);
    change(&mut told);
    store
        .commit(&told, &write(store, &capture(&saved, Some(Constants::default())), 1).unwrap())
        .unwrap();
}

#[test]
fn ids_read_back_and_others_are_refused() {
    for text in ["step-0000000500", "serve-0000000500", "delta-0000000500-from-0000000400"] {
        assert_eq!(id(text).to_string(), text);
    }
    assert_eq!([id("500"), id("step-500")], [ArtifactId::full(500); 2]);
    assert!(
        ["", "-1", "step-", "delta-5", "../5"]
            .iter()
            .all(|text| text.parse::<ArtifactId>().is_err())
    );
}

#[test]
fn the_last_the_best_of_each_workload_and_the_pinned_are_kept() {
    for (best, kept) in [("min:loss", [1, 3, 7, 9, 10]), ("max:loss", [1, 5, 8, 9, 10])] {
        let run = Run::with(|config| {
            (config.keep_checkpoints, config.keep_best) = (2, best.parse().ok())
        });
        let switch = Patch::new(6, [(WORKLOAD.into(), "other".into())].into(), None);
        let losses = [
            None,
            Some(f64::NAN),
            Some(1.0),
            Some(1.0),
            Some(3.0),
            Some(2.0),
            Some(7.0),
            Some(8.0),
            None,
            None,
        ];
        for (loss, step) in losses.into_iter().zip(1..) {
            save_with(&run, step, |told| {
                told.metrics.extend(loss.map(|loss| ("loss".into(), loss)));
                told.patches = Patches::default().with(switch.clone());
                told.pinned = step == 1;
            });
        }
        assert_eq!((run.steps(), run.chunks(), run.damage()), (kept.into(), 1 + 3 * 5, vec![]));
    }
}

#[test]
fn a_pin_holds_until_it_is_taken_out() {
    let run = Run::new(1, &[1]);
    assert_fails(run.store.pin(id("2"), true), "has no step-0000000002");
    run.store.pin(id("1"), true).unwrap();
    run.store.save(&checkpoint(2)).unwrap();
    assert_eq!(Vec::from_iter(run.store.list().unwrap().iter().map(|a| a.pinned)), [true, false]);
    run.store.pin(id("1"), false).unwrap();
    let collected = run.store.gc().unwrap();
    assert_eq!((collected.artifacts, collected.files, run.steps()), (1, 3, vec![2]));
}

#[test]
fn a_serve_artifact_keeps_the_weights_and_no_more() {
    let run = Run::new(1, &[]);
    save(&run.store, &checkpoint(1), Some(constants()), 1).unwrap();
    run.store.derive(id("serve-1")).unwrap();
    save(&run.store, &checkpoint(2), None, 1).unwrap();
    let whole = constants().complete(checkpoint(1).snapshot.model);
    assert_eq!((run.steps(), run.exported(id("serve-1"))), (vec![2], Ok(whole)));
    assert_eq!((run.store.list().unwrap()[0].bytes, run.chunks()), (5 * CHUNK as u64, 7 + 2));
    assert_fails(run.store.derive(id("serve-1")), "has no step-0000000001");
}

#[test]
fn a_large_model_is_exported_in_shards_that_read_back_as_one() {
    let run = Run::new(1, &[]);
    save(&run.store, &checkpoint(1), Some(constants()), 1).unwrap();
    let folder = run.config.run_dir.join("model/");
    run.store.export(id("1"), &folder).unwrap();
    assert_eq!(
        crate::read_weights(&folder),
        Ok(constants().complete(checkpoint(1).snapshot.model))
    );
    assert_fails(run.store.export(id("1"), &folder), "it is not empty");

    let mut files = names(&folder).unwrap();
    files.sort();
    assert!(files.len() > 2 && files[0].starts_with("model-00001-of-"), "{files:?}");
    std::fs::copy(folder.join(&files[1]), folder.join(&files[0])).unwrap();
    assert_fails(crate::read_weights(&folder), "which lacks it");
}

#[test]
fn a_delta_names_what_changed_and_keeps_its_base() {
    let run = Run::new(2, &[]);
    let [mut old, mut new] = [checkpoint(1).snapshot, checkpoint(2).snapshot];
    old.model.extend(
        [("gone", 1), ("still", 2), ("bias", 3)].map(|(name, seed)| (name.into(), tensor(8, seed))),
    );
    new.model
        .extend([("still", 2), ("bias", 4)].map(|(name, seed)| (name.into(), tensor(8, seed))));
    let [old, new] = [at_step(1, old), at_step(2, new)];
    save(&run.store, &old, Some(constants()), 1).unwrap();
    save(&run.store, &new, None, 1).unwrap();
    assert_fails(run.store.derive(id("delta-1-from-2")), "an earlier step");
    let delta = id("delta-2-from-1");
    run.store.derive(delta).unwrap();
    let own = catalog::manifest(run.store.files(), delta).unwrap();
    let changed =
        own.tensors.each().map(|entries| Vec::from_iter(entries.keys().map(String::as_str)));
    assert_eq!(changed, [vec!["bias", "weight"], vec!["moment"], vec![]]);

    [3, 4].into_iter().for_each(|step| run.store.save(&checkpoint(step)).unwrap());
    assert_eq!((run.steps(), run.damage()), (vec![1, 3, 4], vec![]));
    assert_eq!(run.exported(delta), Ok(constants().complete(new.snapshot.model)));
    assert_eq!(run.store.verify(Some(delta)).unwrap()[0].base_head, Some(old.head.chain));

    run.store.save(&checkpoint_with(1, 8)).unwrap();
    assert_fails(run.exported(delta), "its base step-0000000001 has been replaced");
    run.store.pin(delta, false).unwrap();
    assert_eq!((run.store.gc().unwrap().artifacts, run.chunks()), (2, 7));
}

#[test]
fn nothing_is_made_or_exported_from_a_damaged_checkpoint() {
    let run = Run::new(1, &[1]);
    flip(&run.chunks_of(1)[2], 0);
    assert_eq!(run.store.list().unwrap()[0].damage, [""; 0]);
    assert_fails(run.store.derive(id("serve-1")), "is damaged: tensor weight: chunk");
    assert_fails(run.exported(id("1")), "is damaged: tensor weight: chunk");
    assert_fails(run.store.export(id("1"), run.root()), "not a regular file");
    assert_fails(run.exported(id("2")), "has no step-0000000002");
    assert!(names(&run.config.run_dir).unwrap().iter().all(|name| !name.contains("exported")));
}

#[test]
fn the_newest_checkpoint_before_each_step_that_audits_vouch_for_is_kept() {
    let run = Run::new(9, &[2, 4, 6, 8, 10]);
    let (mut config, mut newest) = (run.config.clone(), checkpoint(12));
    (config.keep_checkpoints, newest.head.trust) =
        (1, Trust { last: 9, marks: [1, 4], audited: 0, next: 11 });
    Store::open(&config).unwrap().save(&newest).unwrap();
    assert_eq!((run.steps(), run.newest()), (vec![4, 8, 10, 12], newest));
}

#[test]
fn what_a_run_goes_back_from_is_set_aside_whole_however_that_is_interrupted() {
    let rewind = Rewind { to: 2, skip: None }.patch(Round { term: 3, ..Round::default() });
    let patches = Patches::default().with(rewind);
    for at in 0.. {
        let run = Run::new(9, &[1, 3, 4]);
        run.store.derive("delta-4-from-3".parse().unwrap()).unwrap();
        let failure = || Err(io::Error::other("the disk is full"));
        let was_cut_short =
            run.interrupted(at, failure, || run.store.set_aside(&patches)).is_some();
        assert_eq!(run.store.set_aside(&patches).unwrap().latest, Some(1));
        run.store.gc().unwrap();
        assert_eq!((run.newest(), run.damage()), (checkpoint(1), vec![]));
        for step in [3, 4] {
            let id = ArtifactId { step, kind: Kind::Abandoned { number: 1 } };
            assert_eq!(run.exported(id), Ok(checkpoint(step).snapshot.model));
        }
        if !was_cut_short {
            break;
        }
    }
}
