//! Readers: from a file's bytes to its samples.
//!
//! # Invariants
//!
//! 1. A sample's content does not depend on how its file was saved: on the encoding, the line
//!    endings, the delimiter, the quoting or blank lines.
//! 2. Given the file's [`Dialect`], the bytes from the start of one sample to the end of a later
//!    one read as exactly those samples. That is what makes them a microshard.
//! 3. What could be read in two ways is refused, with the line and the option that settles it.

mod archive;
mod input;
pub(crate) mod json;
mod lines;
pub(crate) mod number;
mod options;
mod rows;
mod table;
mod text;
mod tokens;

use std::ops::Range;

pub(crate) use input::Input;
use lines::{Line, Lines};
pub use options::{Columns, Csv, Format, Tokens};
use serde::{Deserialize, Serialize};
pub(crate) use table::Table;
pub use tokens::TokenType;

use crate::error::Flaw;

/// Stops a file with no line ends, or an open quote, from filling the memory.
pub(crate) const LARGEST_SAMPLE: usize = 64 << 20;

/// One sample, as a reader gives it.
pub(crate) struct Sample<'a> {
    pub(crate) content: &'a [u8],
    /// The line that it starts on, or its number among [`Dialect::Values`], or else 0.
    pub(crate) line: u64,
    /// Where it lies in the file.
    pub(crate) bytes: Range<u64>,
}

impl<'a> From<&'a Line> for Sample<'a> {
    fn from(line: &'a Line) -> Self {
        Self { content: line.text.as_bytes(), line: line.number, bytes: line.bytes.clone() }
    }
}

type Each<'a> = &'a mut dyn FnMut(Sample);

/// What the start of a file tells of the rest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Dialect {
    Text {
        encoding: String,
    },
    Table {
        encoding: String,
        table: Table,
    },
    Tokens(TokenType),
    /// Each sample is a MessagePack map.
    Values,
}

impl Dialect {
    pub(crate) fn table(&self) -> Option<&Table> {
        if let Self::Table { table, .. } = self { Some(table) } else { None }
    }
}

impl Format {
    /// The endings of the files that are read from a folder.
    pub(crate) fn extensions(&self) -> &'static [&'static str] {
        match self {
            Self::Lines | Self::Paragraphs => &["txt", "text"],
            Self::JsonLines => &["jsonl", "ndjson"],
            Self::JsonArray => &["json"],
            Self::Csv(_) => &["csv", "tsv"],
            Self::Tokens(_) => &["bin", "npy"],
            Self::Parquet(_) => &["parquet", "parq", "pq"],
            Self::Arrow(_) => &["arrow", "arrows", "feather", "ipc"],
            Self::WebDataset => &["tar", "tgz"],
        }
    }

    /// The columns that are named, if any are.
    #[cfg(feature = "arrow")]
    pub(crate) fn columns(&self) -> &[String] {
        match self {
            Self::Parquet(own) | Self::Arrow(own) => own.columns.as_deref().unwrap_or_default(),
            _ => &[],
        }
    }

    /// The dialect of a file of `size` bytes that starts with `head`, and the offset and the line
    /// from which to read it.
    pub(crate) fn sniff(
        &self,
        head: &[u8],
        size: u64,
        encoding: Option<&str>,
    ) -> Result<(Dialect, u64, u64), Flaw> {
        if matches!(self, Self::Parquet(_) | Self::Arrow(_) | Self::WebDataset) {
            return Ok((Dialect::Values, 0, 1));
        }
        self.refuse_containers(head)?;
        if let Self::Tokens(options) = self {
            let (kind, start) = tokens::sniff(options, head, size)?;
            return Ok((Dialect::Tokens(kind), start, 0));
        }
        let found = lines::encoding(head, encoding)?;
        let encoding = found.name().into();
        Ok(match self {
            Self::Csv(csv) => {
                let (table, start, line) = Table::sniff(csv, head, found)?;
                (Dialect::Table { encoding, table }, start, line)
            }
            _ => (Dialect::Text { encoding }, 0, 1),
        })
    }

    /// Names the kinds of file that people give in place of the data in them.
    pub(crate) fn refuse_containers(&self, head: &[u8]) -> Result<(), Flaw> {
        let known: [(&[u8], &str); 9] = [
            (
                b"\x1f\x8b\x08",
                "compressed with gzip, which only text and tar files may be, and once",
            ),
            (
                b"\x28\xb5\x2f\xfd",
                "compressed with zstd, which only text and tar files may be, and once",
            ),
            (b"\xfd7zXZ\0", "compressed with xz: unpack it, or use gzip or zstd"),
            (b"BZh91AY&SY", "compressed with bzip2: unpack it, or use gzip or zstd"),
            (b"PK\x03\x04", "a zip archive or a workbook: unpack it, or save the sheet as CSV"),
            (b"\xd0\xcf\x11\xe0", "an Office document: save it as text or CSV"),
            (b"PAR1\x15", "a Parquet file: give the format Parquet"),
            (b"ARROW1\0\0", "an Arrow file: give the format Arrow"),
            (b"version https://git-lfs.", "a Git LFS pointer: run `git lfs pull`"),
        ];
        let own: &[u8] = match self {
            Self::Parquet(_) => b"PAR1",
            Self::Arrow(_) => b"ARROW1",
            _ => b"\0",
        };
        match known.iter().find(|(magic, _)| head.starts_with(magic) && !magic.starts_with(own)) {
            Some((_, what)) => Err(Flaw::whole(format_args!("it is {what}"))),
            None => Ok(()),
        }
    }

    /// Gives `each` the samples in `input`, which starts on line `first`.
    pub(crate) fn read(
        &self,
        dialect: &Dialect,
        input: Input,
        first: u64,
        each: Each,
    ) -> Result<(), Flaw> {
        let lines = match (self, dialect) {
            (Self::Tokens(options), Dialect::Tokens(kind)) => {
                return tokens::read(options, *kind, input, each);
            }
            (Self::WebDataset, Dialect::Values) => return archive::read(input, first, each),
            (_, Dialect::Values) => return framed(input, first, each),
            (Self::JsonArray, Dialect::Text { encoding }) => {
                return json::array(input, lines::named(encoding)?, first, each);
            }
            (_, Dialect::Text { encoding } | Dialect::Table { encoding, .. }) => {
                Lines::new(input, lines::named(encoding)?, first)
            }
            _ => return Err(Flaw::unregistered()),
        };
        match self {
            Self::Lines => text::lines(lines, each),
            Self::Paragraphs => text::paragraphs(lines, each),
            Self::JsonLines => json::lines(lines, each),
            _ => dialect.table().ok_or_else(Flaw::unregistered)?.read(lines, each),
        }
    }
}

/// The rows that a table unpacks to, each after its length.
fn framed(mut input: Input, first: u64, each: Each) -> Result<(), Flaw> {
    for line in first.. {
        let Some(&length) = input.peek(4)?.first_chunk() else { break };
        let (start, end) = (input.offset(), 4 + u32::from_le_bytes(length) as usize);
        let content = input.peek(end)?.get(4..end).ok_or_else(Flaw::unregistered)?;
        each(Sample { content, line, bytes: start..start + end as u64 });
        input.consume(end);
    }
    Ok(())
}
