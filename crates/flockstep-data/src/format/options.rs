//! What a user says of a file's format.

use serde::{Deserialize, Serialize};

use super::TokenType;

/// How the bytes of a file become samples.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "format", rename_all = "kebab-case")]
pub enum Format {
    /// Each line of text that is not blank.
    Lines,
    /// Each run of lines between blank ones.
    Paragraphs,
    /// The JSON value on each line that is not blank.
    JsonLines,
    /// Each item of the one JSON array that is the file.
    JsonArray,
    /// Each row of a table.
    Csv(Csv),
    /// Each run of a fixed number of token ids.
    Tokens(Tokens),
    /// Each row of a Parquet file. It needs the feature `arrow`.
    Parquet(Columns),
    /// Each row of an Arrow file or stream. It needs the feature `arrow`.
    Arrow(Columns),
    /// Each run of files in a tar file whose names agree up to the first dot.
    WebDataset,
}

/// Which columns of a table are read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Columns {
    pub(super) columns: Option<Vec<String>>,
}

impl Columns {
    /// Every one, but for the row labels that pandas writes.
    pub fn all() -> Self {
        Self::default()
    }

    /// Only those with these `names`. Parquet then fetches no others.
    pub fn only(names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { columns: Some(names.into_iter().map(Into::into).collect()) }
    }
}

/// A table. What is not given is found from each file's first rows, or asked for if it is unclear.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[must_use]
pub struct Csv {
    pub(super) delimiter: Option<char>,
    pub(super) header: Option<bool>,
    pub(super) decimal: Option<char>,
    pub(super) skip: u64,
}

impl Csv {
    /// A table of which nothing is known.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the ASCII character between fields.
    pub fn delimiter(self, delimiter: char) -> Self {
        Self { delimiter: Some(delimiter), ..self }
    }

    /// Says whether the first row names the columns.
    pub fn header(self, header: bool) -> Self {
        Self { header: Some(header), ..self }
    }

    /// Sets the decimal mark, `.` or `,`.
    pub fn decimal(self, mark: char) -> Self {
        Self { decimal: Some(mark), ..self }
    }

    /// Leaves out the first `lines` of each file.
    pub fn skip(self, lines: u64) -> Self {
        Self { skip: lines, ..self }
    }
}

/// Token ids, cut into samples of one length. Those left over at a file's end are not used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Tokens {
    pub(super) length: u32,
    #[serde(default)]
    pub(super) overlap: u32,
    #[serde(rename = "type")]
    pub(super) kind: Option<TokenType>,
    pub(super) vocabulary: Option<u32>,
}

impl Tokens {
    /// Samples of `length` tokens, from `.npy` files.
    pub fn new(length: u32) -> Self {
        Self { length, overlap: 0, kind: None, vocabulary: None }
    }

    /// Also reads files with no header, as little-endian integers of this type.
    pub fn raw(self, kind: TokenType) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Starts each sample with the last `tokens` of the one before. With 1, every token but the
    /// first is a next-token target once.
    pub fn overlap(self, tokens: u32) -> Self {
        Self { overlap: tokens, ..self }
    }

    /// Refuses a file that has a token of `size` or more.
    pub fn vocabulary(self, size: u32) -> Self {
        Self { vocabulary: Some(size), ..self }
    }
}

impl From<Csv> for Format {
    fn from(csv: Csv) -> Self {
        Self::Csv(csv)
    }
}

impl From<Tokens> for Format {
    fn from(tokens: Tokens) -> Self {
        Self::Tokens(tokens)
    }
}
