//! Files, servers and caches that the tests set up, read through the public interface.

mod cache;
mod csv;
mod json;
mod packed;
mod pipelines;
mod registration;
mod remote;
mod server;
mod text;
mod tokens;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use flockstep_data::{DataError, Format, Pipeline, Plan, Record};
use tempfile::TempDir;

/// A folder with these files in it.
fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    folder
}

fn texts(pipeline: &Pipeline<Record>) -> Result<Vec<String>, DataError> {
    pipeline.all()?.iter().map(|record| record.text().map(Into::into)).collect()
}

/// The records of a file of `bytes`, which must be the same wherever the file is cut.
fn read(bytes: impl AsRef<[u8]>, plan: impl Into<Plan>) -> Result<Vec<Record>, DataError> {
    let (folder, plan) = (folder(&[("file", bytes.as_ref())]), plan.into());
    let cut =
        |size| Pipeline::scan(folder.path().join("file"), plan.clone().shard_size(size))?.all();
    let whole = cut(1 << 20)?;
    let show =
        |all: &[Record]| Vec::from_iter(all.iter().map(|r| format!("{r:?}{}", r.reject(""))));
    for size in [1, 50] {
        assert_eq!(show(&cut(size)?), show(&whole));
    }
    Ok(whole)
}

/// `text` in each encoding and with each line ending that people save it with.
fn spellings(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    vec![
        text.into(),
        text.trim_end().into(),
        text.replace('\n', "\r").into(),
        text.replace('\n', "\r\r\n").into(),
        format!("\n \n{text}\n\n\u{1a}").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ]
}

/// 1000 lines of 16 bytes with their ending, which [`small_shards`] cuts into 20 microshards.
fn numbered() -> Vec<String> {
    (0..1000).map(|line| format!("line {line:010}")).collect()
}

fn numbered_file() -> Vec<u8> {
    (numbered().join("\n") + "\n").into()
}

fn small_shards() -> Plan {
    Plan::new(Format::Lines).shard_size(50 * 31)
}

fn cached(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "shard")).collect()
}

#[track_caller]
fn assert_says<T>(result: Result<T, impl Display>, words: &[&str]) {
    let Err(error) = result else { panic!("no error says {words:?}") };
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}
