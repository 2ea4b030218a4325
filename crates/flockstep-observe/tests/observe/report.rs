//! What a report makes of a journal, whole or damaged.

use std::fs;
use std::process::Command;
use std::sync::mpsc;

use flockstep_core::{Event, Port};
use flockstep_observe::report;
use serde_json::json;

use crate::{Run, data_in, joined, left, no_warnings, saved, scheduler_started, steps};

#[test]
fn a_journal_that_an_editor_saved_gives_the_same_page() {
    let run = Run::new();
    let (whole, text) = (run.report(), fs::read_to_string(&run.journal).unwrap());
    let saved = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n\r\n"));
    fs::write(&run.journal, saved).unwrap();
    assert!(run.report() == whole);
}

#[test]
fn damaged_lines_are_named_and_cost_no_other() {
    let (run, (warn, warnings)) = (Run::new(), mpsc::channel());
    let (whole, text) = (run.report(), fs::read_to_string(&run.journal).unwrap());
    let deep = format!("\n{}\n\0\0\n", "{\"a\":".repeat(500_000));
    fs::write(&run.journal, text.replacen('\n', &deep, 1) + "{\"event\":\"to").unwrap();
    let warn = Port::new(move |warning| warn.send(warning).unwrap());
    assert!(report(&[run.source], &warn).unwrap() == whole);
    let warnings = Vec::from_iter(warnings.try_iter());
    assert!(matches!(&warnings[..], [it] if it.contains("line 2 and 2 more")), "{warnings:?}");
}

#[test]
fn what_is_no_journal_is_refused() {
    let run = Run::new();
    let refusal =
        || report(std::slice::from_ref(&run.source), &no_warnings()).unwrap_err().to_string();
    let text = fs::read_to_string(&run.journal).unwrap();
    fs::write(&run.journal, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)))
        .unwrap();
    assert!(refusal().contains("UTF-8"));
    fs::remove_file(&run.journal).unwrap();
    assert!(Command::new("mkfifo").arg(&run.journal).status().unwrap().success());
    assert!(refusal().contains("not a regular file"));
}

#[test]
fn a_run_that_starts_again_has_a_fine_curve_and_no_save_under_way() {
    let saving = json!({"event": "checkpoint_started", "step": 2000, "id": "a", "workers": [0]});
    let run = Run::of(steps(2000).chain([saving, scheduler_started()]).chain(steps(10)));
    let data = data_in(&run.report());
    assert_eq!(data["loss"]["points"].as_array().unwrap().len(), 10);
    assert_eq!(data["checkpoints"][0]["state"], "interrupted");
}

#[test]
fn endless_names_faults_and_workers_fit_a_bound() {
    let long = "é".repeat(700);
    let back = json!({"event": "worker_ready", "worker": 0, "step": 0});
    let rounds = (1..=300).flat_map(|n| {
        [
            joined(n),
            left(n, &long),
            json!({"event": "evaluated", "step": n, "metrics": {format!("m{n}"): 1.0}}),
            saved(n.into()),
        ]
    });
    let run = Run::of([joined(0), left(0, "it was cut off"), back].into_iter().chain(rounds));
    let data = data_in(&run.report());
    let kept = ["faults", "checkpoints"].map(|list| data[list].as_array().unwrap().len());
    assert_eq!((kept, data["evaluations"].as_object().unwrap().len()), ([200; 2], 24));
    assert_eq!(data["fault_count"], 301);
    assert_eq!(data["faults"][0]["text"].as_str().unwrap().chars().count(), 601);
    let faults = data["faults"].as_array().unwrap();
    assert_eq!(faults.iter().filter(|fault| fault["detail"].is_string()).count(), 10);
    let workers = data["workers"].as_object().unwrap();
    assert_eq!((workers.len(), workers.contains_key("100")), (201, false));
    assert_eq!(workers["0"], json!({"state": "ready", "device": ""}));

    let crowd = data_in(&Run::of((0..16_400).map(joined)).report());
    assert_eq!(crowd["workers"].as_object().unwrap().len(), 16_384);
}

#[test]
fn numbers_that_are_not_finite_are_written_beside_the_others_and_read_back() {
    let commit = json!({"event": "step_committed", "step": 1, "epoch": 0, "loss": 1.0, "count": 1,
                        "samples": 1, "workers": 1});
    let mut wild = commit.clone();
    wild["not_finite"] = json!({"a": "inf"});
    for line in [
        commit,
        wild,
        json!({"event": "evaluated", "step": 1, "metrics": {"count": 8.0}}),
        json!({"event": "evaluated", "step": 1, "metrics": {}, "not_finite": {"loss": "NaN"}}),
        json!({"event": "step_logged", "step": 1, "values": {"a": 1.0}, "not_finite": {"b": "-inf"}}),
    ] {
        let event: Event = serde_json::from_value(line.clone()).unwrap();
        assert_eq!(serde_json::to_value(event).unwrap(), line);
    }
}

#[test]
fn a_save_that_is_given_up_to_go_back_is_no_fault() {
    let ends = [
        json!({"event": "checkpoint_failed", "step": 4, "cause": "the disk is full"}),
        json!({"event": "checkpoint_dropped", "step": 5}),
    ];
    let data = data_in(&Run::of(steps(5).chain(ends)).report());
    assert_eq!(data["fault_count"], 1);
    assert_eq!([0, 1].map(|at| &data["checkpoints"][at]["state"]), ["interrupted", "failed"]);
}
