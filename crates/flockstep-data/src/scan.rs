//! Reads a dataset from start to end, checks every sample, and cuts it into microshards.
//!
//! # Invariants
//!
//! 1. The identity and the cuts depend on the samples' content, and on where files end. They do not
//!    depend on how the files were saved, or on where they are.
//! 2. A scan holds about one microshard in memory.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use flockstep_core::Digest;
use serde::de::IgnoredAny;

use crate::error::Flaw;
use crate::format::{Dialect, Input, LARGEST_SAMPLE, Sample};
use crate::manifest::{File, Manifest, Microshard, VERSION};
use crate::packed::{Packing, Pieces, Survey};
use crate::upstream::{self, Client, Selection};
use crate::{DataError, Format, Plan};

/// The bytes that a scan asks for at once. A file's dialect is judged from the first such piece.
const PIECE: u64 = 4 << 20;
/// What a sample costs in memory beside its content. Cuts depend on it, so it never changes.
const OVERHEAD: u64 = 16;

/// The most bytes from the end of one sample to the end of the next.
const LONGEST_GAP: u64 = 2 * LARGEST_SAMPLE as u64 + PIECE;

/// `progress` is called for every piece that is read.
pub(crate) fn all(
    link: &Arc<Client>,
    found: &Selection,
    plan: &Plan,
    progress: &dyn Fn(),
) -> Result<Manifest, DataError> {
    let (mut content, mut files) = (blake3::Hasher::new(), Vec::<File>::new());
    let is_table = matches!(plan.format, Format::Parquet(_) | Format::Arrow(_));
    let (is_text, mut columns) = (!is_table && plan.format != Format::WebDataset, None);
    for (name, stat) in &found.files {
        let (path, size) = (format!("{}{name}", found.folder), stat.size);
        let blame = |flaw: Flaw| flaw.of(&link.show(&path));
        if size == 0 && is_text && upstream::unpacked(name).is_none() {
            tracing::warn!("{} is empty", link.show(&path));
            continue;
        }
        let mut stream = Stream::open(link, &path, size, &plan.format).map_err(blame)?;
        let more = &mut || stream.next().inspect(|_| progress());
        let mut own = None;
        let see = &mut |sample: &[u8]| {
            content.update(&(sample.len() as u64).to_le_bytes()).update(sample);
            if is_table && own.is_none() {
                own = rmp_serde::from_slice::<BTreeMap<String, IgnoredAny>>(sample).ok();
            }
        };
        let Some((dialect, shards)) =
            cut(more, size, plan, see, &link.show(&path)).map_err(blame)?
        else {
            continue;
        };
        if let Some(own) = own.map(|row| Vec::from_iter(row.into_keys())) {
            let (first, theirs) = columns.get_or_insert_with(|| (name, own.clone()));
            if own != *theirs {
                let cause = format!("it has the columns {own:?}, but {first} has {theirs:?}");
                return Err(blame(Flaw::whole(cause)));
            }
        }
        let packed = stream.survey.map(Survey::finish);
        let file = File { name: name.clone(), size, dialect, shards, packed };
        files.first().map_or(Ok(()), |first| same_columns(first, &file)).map_err(blame)?;
        files.push(file);
    }
    if files.iter().all(|file| file.shards.is_empty()) {
        return Err(Flaw::whole("it has no samples").of(&link.location()));
    }
    let identity = Digest::of(content.finalize().as_bytes());
    Ok(Manifest { version: VERSION, identity, format: plan.format.clone(), files })
}

/// A file's bytes, or what it unpacks to.
struct Stream<'a> {
    link: &'a Client,
    path: &'a str,
    unread: Range<u64>,
    survey: Option<Survey>,
    /// The first piece of a plain file, or a failure that is not yet told.
    ahead: Option<Result<Vec<u8>, Flaw>>,
}

impl<'a> Stream<'a> {
    fn open(
        link: &'a Arc<Client>,
        path: &'a str,
        size: u64,
        format: &Format,
    ) -> Result<Self, Flaw> {
        if size == 0 {
            return Err(Flaw::whole("it is empty, so it was cut short"));
        }
        let head = link.read(path, 0..size.min(PIECE)).map_err(Flaw::Input)?;
        let packing = Packing::of(format, &head);
        if !matches!(packing, Some(Packing::Gzip | Packing::Zstd)) {
            format.refuse_containers(&head)?;
        }
        let pieces =
            || Pieces::new(link.clone(), path.into(), size, None).starting_with(head.clone());
        let survey = packing.map(|packing| Survey::start(packing, format, pieces())).transpose()?;
        let (unread, ahead) = (head.len() as u64..size, survey.is_none().then_some(Ok(head)));
        Ok(Self { link, path, unread, survey, ahead })
    }

    /// A whole piece, unless the stream ends first.
    fn next(&mut self) -> Result<Vec<u8>, Flaw> {
        if let Some(ahead) = self.ahead.take() {
            return ahead;
        }
        let Some(survey) = &mut self.survey else {
            let start = self.unread.start;
            self.unread.start = self.unread.end.min(start + PIECE);
            return self.link.read(self.path, start..self.unread.start).map_err(Flaw::Input);
        };
        let mut piece = Vec::new();
        while self.ahead.is_none() && piece.len() < PIECE as usize {
            match survey.next() {
                Ok(bytes) if !bytes.is_empty() => piece.extend(bytes),
                last if piece.is_empty() => return last,
                last => self.ahead = Some(last),
            }
        }
        Ok(piece)
    }
}

/// It is `None` for a text that unpacks to nothing.
fn cut(
    more: &mut dyn FnMut() -> Result<Vec<u8>, Flaw>,
    size: u64,
    plan: &Plan,
    see: &mut dyn FnMut(&[u8]),
    file: &str,
) -> Result<Option<(Dialect, Vec<Microshard>)>, Flaw> {
    let head = more()?;
    if head.is_empty() {
        return Ok(None);
    }
    let (dialect, start, line) = plan.format.sniff(&head, size, plan.encoding.as_deref())?;

    // The file's bytes, from the start of the open microshard to the end of the latest piece.
    let raw = RefCell::new(Held { start: 0, bytes: head.clone() });
    // The line and the end of the latest sample.
    let latest = Cell::new((0, 0));
    let mut first = Some(head[start as usize..].to_vec()).filter(|rest| !rest.is_empty());
    let input = Input::new(start, || {
        if let Some(first) = first.take() {
            return Ok(first);
        }
        let (held, (line, end)) = (&mut *raw.borrow_mut(), latest.get());
        let unit = if dialect == Dialect::Values { "record" } else { "line" };
        let locate = |flaw| match flaw {
            Flaw::Content { cause, .. } if line > 0 => {
                Flaw::whole(format_args!("after {unit} {line}, {cause}"))
            }
            flaw => flaw,
        };
        if held.start + held.bytes.len() as u64 > end + LONGEST_GAP {
            let limit = LONGEST_GAP >> 20;
            return Err(locate(Flaw::whole(format_args!("no sample ends within {limit} MiB"))));
        }
        more().inspect(|next| held.bytes.extend_from_slice(next)).map_err(locate)
    });

    let (mut shards, mut open, mut weight) = (Vec::new(), None::<Microshard>, 0);
    let mut totals = None;
    let close = |shard: Microshard| Microshard { hash: raw.borrow().hash(&shard.bytes), ..shard };
    plan.format.read(&dialect, input, line, &mut |Sample { content: sample, line, bytes }| {
        see(sample);
        latest.set((line, bytes.end));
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
        tracing::warn!("{file}, line {line}: the last row looks like totals, but is a sample");
    }
    Ok(Some((dialect, shards)))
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
