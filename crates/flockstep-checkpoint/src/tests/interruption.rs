//! A save that fails, dies or freezes before each of its changes in turn.

use super::*;

/// Runs `scenario` for change 0, 1 and so on, until it reports that there is no such change.
fn at_every_change(scenario: impl Fn(usize) -> Option<()>) {
    let changes = (0..).map_while(scenario).count();
    assert!(changes > 20, "a save makes only {changes} changes");
}

impl Run {
    /// Checks that the next save works, and leaves nothing but itself.
    fn assert_recovers(&self) {
        self.store.save(&checkpoint(9)).unwrap();
        assert_eq!((self.newest(), self.steps(), self.chunks()), (checkpoint(9), vec![9], 4));
        assert_eq!(names(&self.root().join("drafts")).unwrap(), [""; 0]);
        assert_eq!(names(&self.root().join("owner")).unwrap().len(), 1);
    }
}

#[test]
fn a_full_disk_is_reported_and_costs_no_checkpoint_and_no_space() {
    at_every_change(|at| {
        let run = Run::new(1, &[1]);
        let full = || Err(io::ErrorKind::StorageFull.into());
        let saved = run.interrupted(at, full, || run.store.save(&checkpoint(2)))?;
        match (saved, &run.steps()[..]) {
            // Only pruning failed.
            (Ok(()), _) => assert_eq!(run.newest(), checkpoint(2)),
            // The manifest has its name, which may not be durable.
            (saved, [1, 2]) => assert_fails(saved, "cannot sync"),
            (saved, _) => {
                assert_fails(saved, "no storage space");
                assert_eq!((run.newest(), run.chunks()), (checkpoint(1), 4));
            }
        }
        assert_eq!(run.damage(), [""; 0]);
        run.assert_recovers();
        Some(())
    });
}

#[test]
fn a_killed_save_is_whole_or_invisible() {
    for earlier in [&[][..], &[1]] {
        at_every_change(|at| {
            let (run, remains) = (Run::new(1, earlier), Run::new(1, &[]));
            let [from, to] = [&run, &remains].map(|run| run.config.run_dir.clone());
            run.interrupted(
                at,
                move || copy(&from, &to),
                || run.store.save(&checkpoint(2)).unwrap(),
            )?;
            match remains.steps().last() {
                Some(&step) => assert_eq!(remains.newest(), checkpoint(step)),
                None => assert_eq!((earlier, remains.store.restore()), (&[][..], Ok(None))),
            }
            assert_eq!(remains.damage(), [""; 0]);
            remains.assert_recovers();
            Some(())
        });
    }
}

#[test]
fn a_frozen_scheduler_that_was_replaced_harms_nothing_when_it_wakes() {
    // Its successor needs the chunks that it is about to prune, or prunes those that it has just
    // written.
    for weights in [1, 3] {
        at_every_change(|at| {
            let run = Run::new(1, &[1]);
            let rival = run.rival();
            let other = rival.store.clone();
            let overtake = move || {
                other.claim().and_then(|()| other.save(&checkpoint_with(3, weights))).unwrap();
                Ok(())
            };
            // It may have got as far as its manifest, and then it has saved.
            drop(run.interrupted(at, overtake, || run.store.save(&checkpoint(2)))?);
            assert_eq!((run.newest(), run.steps()), (checkpoint_with(3, weights), vec![3]));
            assert_fails(run.store.save(&checkpoint(4)), "another run has taken over");
            assert_fails(run.store.gc(), "another run has taken over");
            rival.assert_recovers();
            Some(())
        });
    }
}

#[test]
fn an_elected_claimant_takes_the_store_back_from_one_whose_claim_came_late() {
    use std::sync::atomic::{AtomicBool, Ordering};

    let run = Run::new(1, &[1]);
    let deposed = run.rival();
    run.store.claim_while(|| true).unwrap();
    // It led when it last looked.
    let led = AtomicBool::new(true);
    let late = deposed.store.claim_while(move || led.swap(false, Ordering::Relaxed));
    assert_fails(late, "another run has taken over");
    assert_fails(deposed.store.save(&checkpoint(2)), "another run has taken over");
    run.assert_recovers();
}

#[test]
fn a_tool_changes_only_a_store_that_its_run_directory_had_last() {
    let run = Run::new(1, &[1]);
    run.reopen().pin(ArtifactId::full(1), true).unwrap();
    let rival = run.rival();
    assert_fails(rival.store.gc(), "another run has taken over");
    rival.store.claim().unwrap();
    assert_fails(run.reopen().pin(ArtifactId::full(1), false), "another run has taken over");
    run.store.claim().unwrap();
    run.store.save(&checkpoint(2)).unwrap();
}

#[test]
fn a_late_worker_adds_only_garbage_which_is_collected() {
    let run = Run::new(1, &[1, 3]);
    write(&run.reopen(), &capture(&checkpoint(2), None), 1).unwrap();
    fs::write(run.root().join("drafts/00000000000000aa"), [0; 100]).unwrap();
    fs::write(run.config.run_dir.join(".model.safetensors.draft-00000000000000aa"), [0; 10])
        .unwrap();
    let others = ["notes", "step-3.json", "chunks/notes", "drafts/notes", "owner/notes"];
    others.iter().for_each(|name| fs::write(run.root().join(name), "the user's").unwrap());

    let collected = run.reopen().gc().unwrap();
    assert_eq!((collected.files, collected.bytes), (3 + 2, (CHUNK * 3 / 2 + 12 + 110) as u64));
    assert_eq!((run.newest(), run.chunks()), (checkpoint(3), 4));
    assert!(others.iter().all(|name| run.root().join(name).exists()));
}

#[test]
fn collecting_spares_an_open_save_and_stops_when_one_begins() {
    let (run, saved) = (Run::new(1, &[1]), checkpoint(2));
    run.store.begin();
    let receipts = write(&run.reopen(), &capture(&saved, None), 2).unwrap();
    assert!(run.store.gc().unwrap().deferred);
    run.store.commit(&descriptor(&saved), &receipts).unwrap();
    assert_eq!(run.newest(), saved);

    write(&run.store, &capture(&checkpoint(3), None), 1).unwrap();
    let store = run.store.clone();
    let begin = move || {
        store.begin();
        Ok(())
    };
    // Its first change is a sync, and its second a deletion.
    let collected = run.interrupted(1, begin, || run.store.gc().unwrap()).unwrap();
    assert_eq!((collected.files, collected.deferred), (1, true));
}

#[test]
fn tools_and_readers_beside_saves_never_see_damage() {
    let run = Run::new(1, &[1]);
    std::thread::scope(|scope| {
        let saves =
            scope.spawn(|| (2..30).for_each(|step| run.store.save(&checkpoint(step)).unwrap()));
        while !saves.is_finished() {
            assert_eq!(run.damage(), [""; 0]);
            run.store.gc().unwrap();
        }
    });
    assert_eq!((run.newest(), run.chunks()), (checkpoint(29), 4));
}

#[test]
fn a_store_that_cannot_be_created_is_named_and_one_that_was_deleted_is_made_again() {
    let run = Run::new(1, &[1]);
    fs::remove_dir_all(run.root()).unwrap();
    fs::write(run.root(), "a file").unwrap();
    assert_fails(run.store.save(&checkpoint(1)), "Not a directory");
    assert_fails(run.store.restore(), "Not a directory");
    fs::remove_file(run.root()).unwrap();
    run.assert_recovers();
}

#[test]
fn a_copy_of_a_run_directory_changes_its_own_store_but_not_one_that_it_shares() {
    let run = Run::new(1, &[1]);
    run.copy().store.gc().unwrap();
    let outside = run.rival();
    outside.store.claim().unwrap();
    let copy = outside.copy();
    assert_fails(copy.store.gc(), "another run has taken over");
    outside.store.save(&checkpoint(2)).unwrap();
    copy.store.claim().unwrap();
    assert_fails(outside.reopen().gc(), "another run has taken over");
}
