//! Files that cannot be read by range: compressed ones, Parquet and Arrow.
//!
//! Each unpacks to a stream of bytes, which is cut into microshards as a plain file is. A stream can
//! be entered only at the start of a *section*, so the order of samples visits the microshards of
//! a section one after another, and each hands its [`Cursor`] on to the next.
//!
//! # Invariants
//!
//! 1. Once a file is registered, no library sees a byte of it whose hash has not been checked.
//! 2. What a file unpacks to is part of its dataset's identity, so it never changes.

#[cfg(feature = "arrow")]
mod columns;
mod pieces;
#[cfg(feature = "arrow")]
mod values;

use std::io::{self, Read};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use flockstep_core::Digest;
pub(crate) use pieces::Pieces;
use serde::{Deserialize, Serialize};

use crate::Format;
use crate::error::Flaw;

/// The bytes that are decompressed at once.
const CHUNK: u64 = 256 << 10;
/// Any file may unpack to this much. Beyond it, [`Packing::most_growth`] holds.
const FREE_GROWTH: u64 = 64 << 20;
/// The least of a file that a section covers, so that little is fetched for two of them.
const SECTION: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Packing {
    Gzip,
    Zstd,
    Parquet,
    Arrow,
}

/// What a scan has learned of such a file.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Packed {
    packing: Packing,
    /// The hash of each piece that unpacking reads.
    pub(crate) pieces: Arc<[Option<Digest>]>,
    /// All but the first.
    sections: Vec<Section>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Section {
    /// Where it starts in the unpacked stream.
    offset: u64,
    /// What its unpacker is opened with, such as the number of a row group.
    entry: u64,
}

/// Some of the unpacked stream.
#[derive(Default)]
struct Chunk {
    bytes: Vec<u8>,
    /// What an unpacker could be opened with to start at this chunk.
    entry: Option<u64>,
}

/// Gives `None` at the end.
type Unpacker = Box<dyn FnMut() -> io::Result<Option<Chunk>> + Send>;

impl Packing {
    /// That of a file of `format` which starts with `head`.
    pub(crate) fn of(format: &Format, head: &[u8]) -> Option<Self> {
        match (format, head) {
            (Format::Parquet(_), _) => Some(Self::Parquet),
            (Format::Arrow(_), _) => Some(Self::Arrow),
            // Their samples overlap, so they cannot be read as a stream.
            (Format::Tokens(_), _) => None,
            (_, [0x1f, 0x8b, 0x08, ..]) => Some(Self::Gzip),
            (_, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]) => {
                Some(Self::Zstd)
            }
            _ => None,
        }
    }

    /// How many times its size a file may unpack to. A table repeats its names in every row.
    fn most_growth(self) -> u64 {
        if matches!(self, Self::Gzip | Self::Zstd) { 256 } else { 4096 }
    }

    #[cfg_attr(not(feature = "arrow"), expect(unused_variables))]
    fn open(self, format: &Format, pieces: &Arc<Pieces>, entry: u64) -> io::Result<Unpacker> {
        match self {
            Self::Gzip => Ok(chunks(flate2::bufread::MultiGzDecoder::new(pieces.reader(0)))),
            #[cfg(feature = "zstd")]
            Self::Zstd => Ok(chunks(zstd::Decoder::with_buffer(pieces.reader(0))?)),
            #[cfg(not(feature = "zstd"))]
            Self::Zstd => Err(io::Error::other("this program was built without the feature zstd")),
            #[cfg(feature = "arrow")]
            Self::Parquet => columns::parquet(pieces, format.columns(), entry),
            #[cfg(feature = "arrow")]
            Self::Arrow => columns::arrow(pieces, format.columns(), entry),
            #[cfg(not(feature = "arrow"))]
            _ => Err(io::Error::other("this program was built without the feature arrow")),
        }
    }
}

fn chunks(mut reader: impl Read + Send + 'static) -> Unpacker {
    let mut failure = None;
    Box::new(move || {
        let mut bytes = Vec::with_capacity(CHUNK as usize);
        // What came before a failure is given first, so that the error can name its place.
        if failure.is_none() {
            failure = reader.by_ref().take(CHUNK).read_to_end(&mut bytes).err();
        }
        match bytes.is_empty() {
            true => failure.take().map_or(Ok(None), Err),
            false => Ok(Some(Chunk { bytes, entry: None })),
        }
    })
}

impl Packed {
    /// The number of the section that holds `offset`.
    pub(crate) fn section(&self, offset: u64) -> usize {
        self.sections.partition_point(|section| section.offset <= offset)
    }

    /// A cursor at the start of the section that holds `offset`.
    pub(crate) fn open(
        &self,
        format: &Format,
        pieces: Pieces,
        offset: u64,
    ) -> Result<Cursor, Flaw> {
        let section = self.section(offset).checked_sub(1).map(|number| self.sections[number]);
        Cursor::open(self.packing, format, pieces, section.unwrap_or_default())
    }
}

/// A place in an unpacked stream, which only moves on.
pub(crate) struct Cursor {
    packing: Packing,
    pieces: Arc<Pieces>,
    unpacker: Unpacker,
    /// The latest chunk, and where it ends.
    held: Vec<u8>,
    end: u64,
}

impl Cursor {
    fn open(packing: Packing, format: &Format, pieces: Pieces, at: Section) -> Result<Self, Flaw> {
        let pieces = Arc::new(pieces);
        let unpacker = guarded(packing, &pieces, || packing.open(format, &pieces, at.entry))?;
        Ok(Self { packing, pieces, unpacker, held: Vec::new(), end: at.offset })
    }

    /// The bytes of `range`, which must not start before the end of the last one.
    pub(crate) fn read(&mut self, range: Range<u64>) -> Result<Vec<u8>, Flaw> {
        let mut bytes = Vec::new();
        loop {
            let start = self.end - self.held.len() as u64;
            let at = |offset: u64| (offset.clamp(start, self.end) - start) as usize;
            bytes.extend_from_slice(&self.held[at(range.start)..at(range.end)]);
            if self.end >= range.end {
                return Ok(bytes);
            }
            let early = || Flaw::whole("it unpacks to less than was registered");
            self.held = self.next()?.ok_or_else(early)?.bytes;
        }
    }

    fn next(&mut self) -> Result<Option<Chunk>, Flaw> {
        let chunk = guarded(self.packing, &self.pieces, &mut self.unpacker)?;
        self.end += chunk.as_ref().map_or(0, |chunk| chunk.bytes.len() as u64);
        Ok(chunk)
    }
}

/// Calls a library, which hides a failed fetch in an error of its own, and may panic on bad input.
fn guarded<T>(
    packing: Packing,
    pieces: &Pieces,
    call: impl FnOnce() -> io::Result<T>,
) -> Result<T, Flaw> {
    let result = catch_unwind(AssertUnwindSafe(call));
    let result = result.unwrap_or_else(|_| Err(io::Error::other("it is damaged")));
    match pieces.take_failure() {
        Some(failure) => Err(Flaw::Input(failure)),
        None => result.map_err(|error| {
            let cut = if error.kind() == io::ErrorKind::UnexpectedEof {
                "it was cut short: "
            } else {
                ""
            };
            Flaw::whole(format_args!("it cannot be read as {packing:?}: {cut}{error}"))
        }),
    }
}

/// The first reading of a file, from its start to its end.
pub(crate) struct Survey {
    cursor: Cursor,
    sections: Vec<Section>,
    /// How much of the file had been used when the last chunk, and the last section, began.
    used: (u64, u64),
}

impl Survey {
    pub(crate) fn start(packing: Packing, format: &Format, pieces: Pieces) -> Result<Self, Flaw> {
        let cursor = Cursor::open(packing, format, pieces, Section::default())?;
        Ok(Self { cursor, sections: Vec::new(), used: (0, 0) })
    }

    /// More of the stream, or nothing at its end.
    pub(crate) fn next(&mut self) -> Result<Vec<u8>, Flaw> {
        loop {
            let offset = self.cursor.end;
            let Some(Chunk { bytes, entry }) = self.cursor.next()? else { return Ok(Vec::new()) };
            if let Some(entry) = entry.filter(|_| self.used.0 - self.used.1 >= SECTION) {
                self.sections.push(Section { offset, entry });
                self.used.1 = self.used.0;
            }
            self.used.0 = self.cursor.pieces.used();
            let growth = self.cursor.packing.most_growth();
            if self.cursor.end > FREE_GROWTH + growth * self.used.0 {
                return Err(Flaw::whole(format_args!(
                    "it unpacks to more than {growth} times its size, which is the limit"
                )));
            }
            if !bytes.is_empty() {
                return Ok(bytes);
            }
        }
    }

    pub(crate) fn finish(self) -> Packed {
        let Cursor { packing, pieces, .. } = self.cursor;
        Packed { packing, pieces: pieces.hashes(), sections: self.sections }
    }
}
