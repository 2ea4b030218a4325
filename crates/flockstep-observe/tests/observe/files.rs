//! What a monitor writes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;

use flockstep_core::Port;
use flockstep_observe::Files;

use crate::{Run, no_warnings};

const READER: &str = "
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
read = EventAccumulator(sys.argv[1]).Reload()
loss = read.Scalars('train/loss')
print([it.step for it in loss] == list(range(1, 301)), sum(it.value for it in loss),
      read.Scalars('eval/loss')[0].value, read.Scalars('run/samples_per_second')[-1].value)";

fn files(tensorboard: Option<&Path>, trace: Option<&Path>) -> Files {
    let mut files = Files::default();
    (files.tensorboard, files.trace) = (tensorboard.map(Into::into), trace.map(Into::into));
    files
}

#[tokio::test]
async fn tensorboard_gets_the_surviving_history_whatever_a_crash_left_of_its_file() {
    let run = Run::new();
    let folder = run.folder.path().join("tensorboard");
    let write = async || {
        run.monitor(files(Some(&folder), None), no_warnings()).finish().await;
        let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        (fs::read(&file).unwrap(), file)
    };
    let (whole, file) = write().await;
    for left in [whole[..1001].to_vec(), whole.repeat(2)] {
        fs::write(&file, left).unwrap();
        assert!(write().await.0 == whole);
    }
}

#[tokio::test]
#[ignore = "needs a Python with TensorBoard, in TEST_TENSORBOARD"]
async fn tensorboards_own_reader_gets_that_history() {
    let run = Run::new();
    let folder = run.folder.path().join("tensorboard");
    run.monitor(files(Some(&folder), None), no_warnings()).finish().await;
    let mut python = Command::new(std::env::var_os("TEST_TENSORBOARD").unwrap_or("python3".into()));
    let read = python.args(["-c", READER]).arg(&folder).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&read.stdout), "True 950.0 0.5 8.0\n", "{read:?}");
}

#[tokio::test]
async fn a_file_that_cannot_be_written_costs_one_warning_and_no_other_file() {
    let (run, (warn, warnings)) = (Run::new(), mpsc::channel());
    let trace = run.folder.path().join("trace.json");
    let files = files(Some(&run.journal), Some(&trace));
    run.monitor(files, Port::new(move |warning| warn.send(warning).unwrap())).finish().await;
    let warnings = Vec::from_iter(warnings.try_iter());
    assert!(matches!(&warnings[..], [it] if it.contains("events.jsonl is no longer written")));
    assert!(fs::read_to_string(trace).unwrap().ends_with(']'));
}

#[tokio::test]
async fn a_full_trace_is_still_whole_after_another_launch() {
    let (run, full) = (Run::new(), 257 << 20);
    let trace = run.folder.path().join("trace.json");
    File::create(&trace).unwrap().write_all_at(b"{},\n{}]", full).unwrap();
    run.monitor(files(None, Some(&trace)), Port::new(drop)).finish().await;
    let (file, mut last) = (File::open(trace).unwrap(), [0]);
    file.read_exact_at(&mut last, file.metadata().unwrap().len() - 1).unwrap();
    assert_eq!(&last, b"]");
}
