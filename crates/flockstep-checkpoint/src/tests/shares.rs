//! Saves in several shares, and what a commit refuses.

use flockstep_core::patch::{Patch, Patches};
use flockstep_core::{DType, WorkerId};

use flockstep_core::workload::{Role, Roles, Selection, Unit};

use super::*;
use crate::weights::DTYPES;

#[test]
fn any_state_comes_back_from_the_same_chunks_whatever_the_number_of_shares() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..8 {
        let mut snapshot = Snapshot::default();
        for index in 0..random.usize(..14) {
            let (dtype, _) = DTYPES[random.usize(..DTYPES.len())];
            let shape: Vec<_> = (0..random.usize(..3)).map(|_| random.usize(..25)).collect();
            let bytes = (0..dtype.size() * shape.iter().product::<usize>()).map(|_| random.u8(..));
            let tensor = Tensor { dtype, shape, bytes: bytes.collect() };
            let section = if random.bool() { &mut snapshot.model } else { &mut snapshot.state };
            section.insert(format!("layer/{index} \"é\""), tensor);
        }
        let run = Run::new(3, &[]);
        let chunks = [(1, 1), (2, 3), (3, 16)].map(|(step, count)| {
            let saved = at_step(step, snapshot.clone());
            save(&run.store, &saved, Some(Constants::default()), count).unwrap();
            assert_eq!(run.newest(), saved);
            run.chunks()
        });
        assert_eq!(chunks, [chunks[0]; 3]);
        assert_eq!(run.exported(ArtifactId::full(3)).unwrap_or_default(), snapshot.model);
    }
}

#[test]
fn a_descriptor_comes_back_whole() {
    let (run, saved) = (Run::new(1, &[]), checkpoint(5));
    assert_eq!((run.store.latest(), run.store.latest_step()), (Ok(None), Ok(None)));
    let mut told = descriptor(&saved);
    (told.head.loss, told.head.reproducible, told.pinned) = (Some(f64::INFINITY), false, true);
    told.revision = flockstep_core::Revision::of_config(&run.config);
    told.patches =
        Patches::default().with(Patch::new(3, [("lr".into(), "0.1".into())].into(), None));
    told.schedule_length = Some(flockstep_core::config::Length::Epochs(3));
    told.workers = vec![WorkerId(7), WorkerId(2)];
    told.metrics = [("loss".into(), 0.1 + 0.2), ("gap".into(), f64::NEG_INFINITY)].into();
    let receipts = write(&run.store, &capture(&saved, Some(constants())), 2).unwrap();
    run.store.commit(&told, &receipts).unwrap();
    assert_eq!(run.rival().store.latest(), Ok(Some(told)));
}

#[test]
fn a_commit_needs_every_share_of_one_state_and_every_chunk() {
    let (run, saved) = (Run::new(1, &[1]), checkpoint(2));
    let shares = |saved: &Checkpoint, constants, count| {
        write(&run.store, &capture(saved, constants), count).unwrap()
    };
    let refuses = |receipts: &[Receipt], why| {
        assert_fails(run.store.commit(&descriptor(&saved), receipts), why);
        assert_eq!((run.newest(), run.chunks()), (checkpoint(1), 4));
    };
    let [first, second] = <[_; 2]>::try_from(shares(&saved, None, 2)).unwrap();
    refuses(&[], "no receipt");
    refuses(std::slice::from_ref(&first), "receipt 0 of 1 is for share 0 of 2");
    refuses(&[second.clone(), first.clone()], "is for share 1 of 2");
    refuses(&[first.clone(), shares(&checkpoint(3), None, 2).remove(1)], "share 1 has the digest");
    refuses(
        &[first.clone(), shares(&saved, Some(constants()), 2).remove(1)],
        "disagree on the frozen",
    );
    refuses(&[first.clone(), Receipt::new(second.digest, vec![9])], "malformed");
    let relabel = |receipt: Receipt| Receipt::new(saved.digest, receipt.contents);
    refuses(
        &Vec::from_iter(shares(&checkpoint(3), None, 1).into_iter().map(relabel)),
        "do not add up",
    );
    // Each refusal has freed the chunks that these receipts name.
    refuses(&[first, second], "is missing");
    assert_fails(save(&run.reopen(), &saved, None, 1), "a first save must bring the frozen");
}

#[test]
fn a_write_refuses_a_bad_share_or_tensor_and_passes_on_a_failed_snapshot() {
    let (run, mut saved) = (Run::new(1, &[]), checkpoint(1));
    assert_fails(
        run.store.write(&capture(&saved, None), Share { index: 0, count: 0 }),
        "no share 0 of 0",
    );
    saved.snapshot.state.get_mut("moment").unwrap().shape = vec![4];
    assert_fails(run.store.save(&saved), "tensor moment cannot be stored");
    let failed =
        Capture::new(|| Err(CheckpointError::Snapshot { cause: "no memory".into() }), None);
    assert_fails(write(&run.store, &failed, 1), "no memory");
}

#[test]
fn an_abandoned_write_stops_early_and_an_abort_frees_what_it_wrote() {
    let (run, mut large) = (Run::new(1, &[1]), Snapshot::default());
    large.model.insert("weight".into(), tensor(200 * CHUNK, 5));
    let state = capture(&at_step(2, large), None);
    let same = state.clone();
    run.store.begin();
    let abandon = move || {
        same.abandon();
        Ok(())
    };
    assert_eq!(
        run.interrupted(8, abandon, || write(&run.store, &state, 1)),
        Some(Err(CheckpointError::Abandoned))
    );
    assert!((5..100).contains(&run.chunks()), "{}", run.chunks());
    run.store.abort();
    assert_eq!((run.newest(), run.chunks()), (checkpoint(1), 4));
}

#[test]
fn frozen_tensors_are_stored_once_exported_always_and_not_needed_to_resume() {
    let run = Run::new(1, &[]);
    save(&run.store, &checkpoint(1), Some(constants()), 2).unwrap();
    save(&run.store, &checkpoint(2), None, 3).unwrap();
    assert_eq!((run.steps(), run.chunks()), (vec![2], 4 + 3));
    let whole = constants().complete(checkpoint(2).snapshot.model);
    assert_eq!(run.exported(ArtifactId::full(2)), Ok(whole));

    fs::remove_file(run.chunks_of(2).last().unwrap()).unwrap();
    assert_eq!(run.newest(), checkpoint(2));
    assert_fails(run.exported(ArtifactId::full(2)), "step-0000000002 is damaged: tensor frozen");
    assert_fails(save(&run.store, &checkpoint(3), None, 1), "tensor frozen");
    save(&run.store, &checkpoint(3), Some(constants()), 1).unwrap();
    assert_eq!(run.damage(), [""; 0]);
}

#[test]
fn a_location_that_is_no_folder_and_no_s3_url_is_refused() {
    for location in ["", "gs://bucket/a", "s3:/bucket", "S3://bucket", "s3://", "s3://host:9000/b"]
    {
        let mut config = Config::default();
        config.store = Some(location.into());
        assert_fails(Store::open(&config), "s3://BUCKET/PREFIX");
    }
}

#[test]
fn parts_that_cover_a_state_make_its_checkpoint_and_each_reads_back_alone() {
    let (run, whole) = (Run::new(1, &[]), checkpoint(1));
    let unit = Unit { prefix: "moment".into(), rounded_to: None, bytes: 1 };
    let roles = Roles::new([&"weight".into()], &[unit]);
    let [rest, own] =
        [true, false].map(|it| roles.select(move |role, _| (role == Role::Common) == it));
    let part = |wanted: &Selection| {
        let mut snapshot = whole.snapshot.clone();
        snapshot.narrow(wanted);
        snapshot
    };
    let write = |index, snapshot: Snapshot| {
        let state =
            Capture::part(move || Ok((snapshot, Some(whole.digest))), (index == 0).then(constants));
        run.store.write(&state, Share { index, count: 2 }).unwrap()
    };
    let descriptor = Descriptor::new(whole.head, whole.digest);
    run.store.begin();
    assert_fails(run.store.commit(&descriptor, &[write(0, part(&rest))]), "incomplete");
    run.store.begin();
    run.store.commit(&descriptor, &[write(0, part(&rest)), write(1, part(&own))]).unwrap();
    assert_eq!(run.store.restore().unwrap().unwrap().checkpoint, whole);
    assert_eq!(run.store.restore_part(&own, 1).unwrap().unwrap().checkpoint.snapshot, part(&own));
    assert_eq!(run.store.restore_part(&own, 0), Ok(None));
}

#[test]
fn a_master_that_others_hold_is_read_rounded_to_the_nearest() {
    let (run, mut whole) = (Run::new(1, &[]), checkpoint(1));
    // A tie, and a value that only its last bit lifts above one.
    let master = Tensor::from_f32([2], &[0x3f80_8000, 0x3f80_8001].map(f32::from_bits));
    whole.snapshot.model.insert("weight".into(), master.clone());
    let digest = whole.snapshot.digest();
    let state = Capture::part(move || Ok((whole.snapshot, None)), Some(constants()));
    run.store.begin();
    let written = run.store.write(&state, Share { index: 0, count: 1 }).unwrap();
    run.store.commit(&Descriptor::new(whole.head, digest), &[written]).unwrap();

    let unit = Unit { prefix: "moment".into(), rounded_to: Some(DType::Bf16), bytes: 1 };
    let roles = Roles::new([&"weight".into()], &[unit]);
    let [held, other] = [[0].into(), [].into()].map(|units| {
        let restored = run.store.restore_part(&roles.needed_by(units), 1).unwrap().unwrap();
        restored.checkpoint.snapshot.model["weight"].clone()
    });
    assert_eq!(held, master);
    assert_eq!((other.dtype, &other.bytes[..]), (DType::Bf16, &[0x80, 0x3f, 0x81, 0x3f][..]));
}
