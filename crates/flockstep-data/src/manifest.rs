//! What a scan learns of a dataset, and what a saved registration holds.
//!
//! # Invariants
//!
//! 1. The identity and the cuts depend on the samples' content, and on where files end. They do not
//!    depend on how the files were saved, or on where they are.
//! 2. A scan holds about one microshard in memory.

use std::cell::RefCell;
use std::ops::Range;

use flockstep_core::Digest;
use serde::{Deserialize, Serialize};

use crate::error::Flaw;
use crate::format::{Dialect, Format, Input, Sample};
use crate::upstream::Client;
use crate::{DataError, Plan};

pub(crate) const VERSION: u32 = 1;
/// The bytes that a scan asks for at once. A file's dialect is judged from the first such piece.
const PIECE: u64 = 4 << 20;
/// What a sample costs in memory beside its content. Cuts depend on it, so it never changes.
const OVERHEAD: u64 = 16;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) version: u32,
    pub(crate) identity: Digest,
    #[serde(flatten)]
    pub(crate) format: Format,
    pub(crate) files: Vec<File>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct File {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) dialect: Dialect,
    pub(crate) shards: Vec<Microshard>,
}

/// A range of one file that holds whole samples.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Microshard {
    pub(crate) bytes: Range<u64>,
    pub(crate) line: u64,
    pub(crate) samples: u64,
    pub(crate) hash: Digest,
}

impl Manifest {
    /// Reads `files`, which lie in `folder`, from start to end.
    pub(crate) fn scan(
        link: &Client,
        folder: &str,
        files: Vec<(String, u64)>,
        plan: Plan,
    ) -> Result<Self, DataError> {
        let (mut content, mut scanned) = (blake3::Hasher::new(), Vec::<File>::new());
        for (name, size) in files.into_iter().filter(|(_, size)| *size > 0) {
            let path = format!("{folder}{name}");
            let blame = |flaw: Flaw| flaw.of(&link.show(&path));
            let (dialect, shards) = scan(link, &path, size, &plan, &mut content).map_err(blame)?;
            let file = File { name, size, dialect, shards };
            scanned.first().map_or(Ok(()), |first| same_columns(first, &file)).map_err(blame)?;
            scanned.push(file);
        }
        if scanned.iter().all(|file| file.shards.is_empty()) {
            return Err(Flaw::whole("it has no samples").of(&link.location()));
        }
        let identity = Digest::of(content.finalize().as_bytes());
        Ok(Self { version: VERSION, identity, format: plan.format, files: scanned })
    }
}

fn scan(
    link: &Client,
    path: &str,
    size: u64,
    plan: &Plan,
    content: &mut blake3::Hasher,
) -> Result<(Dialect, Vec<Microshard>), Flaw> {
    let piece = |start: u64| link.read(path, start..size.min(start + PIECE));
    let head = piece(0).map_err(Flaw::Input)?;
    let (dialect, start, line) = plan.format.sniff(&head, size, plan.encoding.as_deref())?;

    // The file's bytes, from the start of the open microshard to the end of the latest piece.
    let raw = RefCell::new(Held { start: 0, bytes: head.clone() });
    let mut first = Some(head[start as usize..].to_vec()).filter(|rest| !rest.is_empty());
    let input = Input::new(start, || {
        if let Some(first) = first.take() {
            return Ok(first);
        }
        let held = &mut *raw.borrow_mut();
        let next = piece(held.start + held.bytes.len() as u64)?;
        held.bytes.extend_from_slice(&next);
        Ok(next)
    });

    let (mut shards, mut open, mut weight) = (Vec::new(), None::<Microshard>, 0);
    let mut totals = None;
    let close = |shard: Microshard| Microshard { hash: raw.borrow().hash(&shard.bytes), ..shard };
    plan.format.read(&dialect, input, line, &mut |Sample { content: sample, line, bytes }| {
        content.update(&(sample.len() as u64).to_le_bytes()).update(sample);
        totals = is_totals(sample).then_some(line);
        let shard = open.get_or_insert_with(|| {
            raw.borrow_mut().release(bytes.start);
            Microshard { bytes: bytes.clone(), line, samples: 0, hash: Digest::of(&[]) }
        });
        (shard.bytes.end, shard.samples) = (bytes.end, shard.samples + 1);
        weight += sample.len() as u64 + OVERHEAD;
        if weight >= plan.shard_size {
            shards.extend(open.take().map(close));
            weight = 0;
        }
    })?;
    shards.extend(open.map(close));
    if let Some((line, _)) = totals.zip(dialect.table()) {
        let file = link.show(path);
        tracing::warn!("{file}, line {line}: the last row looks like totals, but is a sample");
    }
    Ok((dialect, shards))
}

fn is_totals(row: &[u8]) -> bool {
    let starts = |word: &str| {
        row.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
    };
    ["total\0", "totals\0", "grand total\0", "sum\0"].into_iter().any(starts)
}

struct Held {
    start: u64,
    bytes: Vec<u8>,
}

impl Held {
    fn hash(&self, range: &Range<u64>) -> Digest {
        let at = |offset| (offset - self.start) as usize;
        Digest::of(&self.bytes[at(range.start)..at(range.end)])
    }

    /// Lets go of the bytes before `offset`, once that is worth moving the rest.
    fn release(&mut self, offset: u64) {
        let unneeded = (offset - self.start) as usize;
        if 2 * unneeded >= self.bytes.len() {
            self.bytes.drain(..unneeded);
            self.start = offset;
        }
    }
}

fn same_columns(first: &File, file: &File) -> Result<(), Flaw> {
    let (Some(ours), Some(theirs)) = (file.dialect.table(), first.dialect.table()) else {
        return Ok(());
    };
    let differ = |(a, b): &(&String, &String)| !a.eq_ignore_ascii_case(b);
    let cause = match ours.names.iter().zip(&theirs.names).find(differ) {
        _ if ours.width() != theirs.width() => {
            format!("it has {} columns, but {} has {}", ours.width(), first.name, theirs.width())
        }
        Some((a, b)) => format!("it has the column {a:?} where {} has {b:?}", first.name),
        None => return Ok(()),
    };
    Err(Flaw::whole(cause))
}
