use std::fs;
use std::path::Path;

use flockstep_checkpoint::Store;
use flockstep_core::config::Length;
use flockstep_core::message::checkpoint::Checkpoint;
use flockstep_core::{Config, Context, Event, Factory, Head, Snapshot, WorkloadError};
use flockstep_testing as testing;
use flockstep_testing::{config, events, factory, files};
use tempfile::tempdir;

use super::*;
use crate::run_dir::*;
use crate::{Error, ErrorKind, settings};

/// Takes the directory as `run` does, and records what its first worker would cause.
fn launch(config: &Config) -> Result<Config, Error> {
    let mut claim = Claim::new(config.clone())?;
    claim.check_workload(&factory())?;
    let (_lock, config) = claim.commit()?;
    let mut recorder = Recorder::begin_term(&config, None, None)?;
    let revision = factory().build(&config)?.revision;
    if recorder.record().revisions.last() != Some(&revision) {
        recorder.persist(&Event::RevisionRecorded { revision })?;
    }
    Ok(config)
}

/// A launch that got as far as a checkpoint of step 5.
fn launch_and_save(config: &Config) {
    let (mut head, snapshot) = (Head::START, Snapshot::default());
    head.step = 5;
    let checkpoint = Checkpoint::new(head, snapshot.digest(), snapshot);
    Store::open(&launch(config).unwrap()).unwrap().save(&checkpoint).unwrap();
}

/// The message for a launch that must be refused, and must leave `dir` as it was.
fn refusal(config: &Config, dir: &Path) -> String {
    let before = files(dir);
    let error = launch(config).unwrap_err();
    assert!(error.is_usage(), "{error}");
    assert_eq!(files(dir), before);
    error.to_string()
}

fn record(dir: &Path) -> Record {
    Record::read(dir).unwrap().unwrap()
}

fn waiting(reason: &str) -> Event {
    Event::Waiting { reason: reason.into() }
}

#[test]
fn a_resume_keeps_the_id_and_the_first_length_in_a_new_term() {
    let dir = tempdir().unwrap();
    let mut config = config(dir.path());
    launch_and_save(&config);
    let first = record(dir.path());

    (config.length, config.workers) = (Length::Epochs(9), 4);
    let resumed = launch(&config).unwrap();
    assert_eq!(resumed.schedule_length, Some(Length::Steps(8)));
    assert_eq!((record(dir.path()).run, record(dir.path()).term), (first.run, first.term + 1));
    let stored = fs::read_to_string(dir.path().join(CONFIG)).unwrap();
    let mut stored = settings::from_toml(CONFIG, &stored).unwrap();
    assert_ne!(std::mem::replace(&mut stored.run_dir, resumed.run_dir.clone()), resumed.run_dir);
    assert_eq!(stored, resumed);
}

#[test]
fn a_change_to_the_result_is_refused_by_name_until_it_is_allowed() {
    type Change = fn(&mut Config);
    let changes: [(&str, Change); 3] = [
        ("seed", |config| config.seed = 1),
        ("set.lr", |config| drop(config.set.insert("lr".into(), 0.5.into()))),
        ("schedule-length", |config| config.schedule_length = Some(Length::Steps(99))),
    ];
    for (key, change) in changes {
        let dir = tempdir().unwrap();
        let mut config = config(dir.path());
        launch_and_save(&config);
        change(&mut config);
        let message = refusal(&config, dir.path());
        assert!(message.ends_with(&format!("--allow-change {key}")), "{message}");

        config.allow_change = vec![key.into()];
        launch(&config).unwrap();
        assert!(!fs::read_to_string(dir.path().join(CONFIG)).unwrap().contains("allow-change"));
        config.allow_change.clear();
        launch(&config).expect("the change is the run's now");
    }
}

#[test]
fn a_launch_that_saved_nothing_does_not_fix_the_schedule() {
    let dir = tempdir().unwrap();
    let mut config = launch(&config(dir.path())).unwrap();
    config.length = Length::Steps(99);
    assert_eq!(launch(&config).unwrap().schedule_length, None);
}

#[test]
fn what_a_checkpoint_rules_out_is_refused_and_so_is_leave_for_an_unknown_key() {
    type Change = fn(&mut Config);
    let changes: [(&str, Change); 3] = [
        ("at step 5 already", |config| config.length = Length::Steps(4)),
        ("fit only the model", |config| config.allow_change = vec![String::from("model")]),
        ("--allow-change sede", |config| config.allow_change = vec![String::from("sede")]),
    ];
    let dir = tempdir().unwrap();
    launch_and_save(&config(dir.path()));
    for (words, change) in changes {
        let mut config = config(dir.path());
        change(&mut config);
        assert!(refusal(&config, dir.path()).contains(words), "{words}");
    }
}

#[test]
fn anything_may_change_until_a_worker_has_joined() {
    let dir = tempdir().unwrap();
    let mut config = config(dir.path());
    Claim::new(config.clone()).unwrap().commit().unwrap();
    (config.seed, config.length) = (1, Length::Steps(99));
    assert_eq!(launch(&config).unwrap().schedule_length, None);
}

#[test]
fn unchecked_settings_replace_the_stored_ones_only_once_a_worker_is_admitted() {
    let dir = tempdir().unwrap();
    let stored = || fs::read_to_string(dir.path().join(CONFIG)).unwrap();
    let mut config = launch(&config(dir.path())).unwrap();
    config.seed += 1;
    let refused = Claim::new(config.clone()).unwrap().commit();
    assert!(matches!(refused, Err(RunDirError::Differs { keys, .. }) if keys == ["seed"]));
    (config.seed, config.workers) = (config.seed - 1, 7);
    let (_lock, config) = Claim::new(config).unwrap().commit().unwrap();
    assert!(!stored().contains("workers = 7"));
    let joined = Event::WorkerJoined { worker: flockstep_core::WorkerId(0), pid: 1, rank: 0 };
    Recorder::begin_term(&config, None, None).unwrap().persist(&joined).unwrap();
    assert!(stored().contains("workers = 7"));
}

#[test]
fn a_directory_in_use_is_refused_until_it_is_free() {
    let dir = tempdir().unwrap();
    let config = config(dir.path());
    let holder = Claim::new(config.clone()).unwrap().commit().unwrap();
    assert!(refusal(&config, dir.path()).contains("is in use"));
    drop(holder);
    launch(&config).unwrap();
}

#[test]
fn of_two_launches_that_both_find_no_directory_one_gets_it() {
    let dir = tempdir().unwrap();
    let [first, second] = [(); 2].map(|()| Claim::new(config(&dir.path().join("run"))).unwrap());
    first.commit().unwrap();
    let before = files(dir.path());
    assert!(matches!(second.commit(), Err(RunDirError::InUse { .. })));
    assert_eq!(files(dir.path()), before);
}

#[test]
fn a_workload_that_cannot_be_built_creates_nothing() {
    let dir = tempdir().unwrap();
    let mut config = config(&dir.path().join("run"));
    config.set.insert("rl".into(), 1.into());
    assert!(refusal(&config, dir.path()).starts_with("--set rl"));

    let panics = Factory::new(
        "panics",
        |_: &Context| -> Result<testing::Weights<testing::Mean>, WorkloadError> {
            panic!("no {}", "weights".to_owned())
        },
    );
    let error = Claim::new(config).unwrap().check_workload(&panics).unwrap_err();
    assert_eq!(error.to_string(), "building the workload panicked: no weights");
    assert_eq!((error.kind(), dir.path().read_dir().unwrap().count()), (ErrorKind::Failed, 0));
}

#[test]
fn the_files_of_another_folder_are_never_overwritten() {
    for name in OWN_NAMES {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join(name), "mine").unwrap();
        assert!(refusal(&config(dir.path()), dir.path()).contains(name));
    }
    let dir = tempdir().unwrap();
    let notes = dir.path().join("notes.txt");
    fs::write(&notes, "mine").unwrap();
    assert!(refusal(&config(&notes), dir.path()).starts_with("cannot use"));
    launch(&config(dir.path())).unwrap();
    assert_eq!(fs::read(notes).unwrap(), b"mine");
}

#[test]
fn a_newer_record_is_refused() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join(RECORD), r#"{"format": 2}"#).unwrap();
    assert!(refusal(&config(dir.path()), dir.path()).contains("format version 2"));
}

#[test]
fn a_torn_last_line_is_cut_before_the_next_event() {
    for (kept, torn) in [(0, 10), (1, 0), (1, 10), (2, 10_000)] {
        let dir = tempdir().unwrap();
        let whole = "{\"event\":\"waiting\",\"reason\":\"old\",\"time\":1.5}\n".repeat(kept);
        fs::write(dir.path().join(EVENTS), whole + &"{".repeat(torn)).unwrap();
        Journal::open(dir.path()).unwrap().append(&waiting("new")).unwrap();
        assert_eq!(events(dir.path()), [vec![waiting("old"); kept], vec![waiting("new")]].concat());
    }
}

#[test]
fn a_full_disk_is_reported_once_and_leaves_the_record_whole() {
    let dir = tempdir().unwrap();
    let config = launch(&config(dir.path())).unwrap();
    let _lock = crate::run_dir::Lock::take(dir.path()).unwrap();
    fs::remove_file(dir.path().join(EVENTS)).unwrap();
    std::os::unix::fs::symlink("/dev/full", dir.path().join(EVENTS)).unwrap();
    let mut recorder = Recorder::begin_term(&config, None, None).unwrap();
    assert!(recorder.log(&waiting("a")).unwrap().contains("events.jsonl: No space left"));
    assert_eq!(recorder.log(&waiting("b")), None);

    let before = record(dir.path());
    std::os::unix::fs::symlink("/dev/full", dir.path().join(".run.json.flockstep")).unwrap();
    let error = Recorder::begin_term(&config, None, None).unwrap_err();
    assert!(error.to_string().contains("run.json: No space left"), "{error}");
    assert_eq!(record(dir.path()), before);
}

#[test]
fn the_manual_lists_every_event() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/run-directory.md");
    let page = fs::read_to_string(page).unwrap();
    // The error for an unknown event names all the known ones.
    let error = serde_json::from_str::<Event>(r#"{"event": ""}"#).unwrap_err().to_string();
    let names = Vec::from_iter(error.split('`').skip(3).step_by(2));
    assert!(names.contains(&"step_committed"), "{error}");
    for name in names {
        assert!(page.contains(&format!("\n| `{name}` |")), "{name} is missing");
    }
}
