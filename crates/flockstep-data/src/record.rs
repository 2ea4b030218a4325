//! One sample of a registered dataset.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::DataError;
use crate::error::{Flaw, excerpt};
use crate::format::{Dialect, Table, json, number};

/// The file that a record is from.
#[derive(Debug)]
pub(crate) struct Origin {
    pub(crate) location: String,
    pub(crate) dialect: Dialect,
}

/// One line, paragraph, JSON value, row or run of tokens. Its errors name its file and its line.
#[derive(Clone)]
pub struct Record {
    pub(crate) content: Box<[u8]>,
    pub(crate) line: u64,
    pub(crate) origin: Arc<Origin>,
}

/// A column of a table. It converts from an index and from a name.
#[derive(Debug, Clone, Copy)]
pub enum Column<'a> {
    /// Its place, from 0.
    Index(usize),
    /// Its name in the header. If none is spelled so, case is ignored.
    Name(&'a str),
}

impl Record {
    /// The line, the paragraph, or the JSON value as it was written.
    pub fn text(&self) -> Result<&str, DataError> {
        let text = matches!(self.origin.dialect, Dialect::Text { .. }).then(|| self.as_str());
        text.ok_or_else(|| self.reject("it was not registered as text or JSON"))
    }

    /// The JSON value, as a `T`.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, DataError> {
        json::parse(self.text()?).map_err(|cause| self.reject(cause))
    }

    /// A row of Parquet or Arrow, or a WebDataset's sample, as a `T` with a field for each column
    /// or ending that it wants.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T, DataError> {
        rmp_serde::from_slice(self.message_pack()?).map_err(|error| self.reject(error))
    }

    /// The same as a MessagePack map.
    pub fn message_pack(&self) -> Result<&[u8], DataError> {
        let bytes = (self.origin.dialect == Dialect::Values).then_some(&*self.content);
        bytes.ok_or_else(|| self.reject("it was not registered as Parquet, Arrow or WebDataset"))
    }

    /// The token ids.
    pub fn tokens(&self) -> Result<Vec<u32>, DataError> {
        if !matches!(self.origin.dialect, Dialect::Tokens(_)) {
            return Err(self.reject("it was not registered as tokens"));
        }
        Ok(self.content.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    /// The row's fields, without the space around them.
    pub fn fields(&self) -> Result<impl Iterator<Item = &str>, DataError> {
        self.table().map(|_| self.as_str().split('\0'))
    }

    /// One of the row's fields.
    pub fn field<'a>(&self, column: impl Into<Column<'a>>) -> Result<&str, DataError> {
        Ok(self.fields()?.nth(self.find(column.into())?).unwrap_or_default())
    }

    /// One of the row's fields, which must be a finite number.
    pub fn number<'a>(&self, column: impl Into<Column<'a>>) -> Result<f64, DataError> {
        let index = self.find(column.into())?;
        self.parse(index, self.field(index)?)
    }

    /// All of the row's fields, which must be finite numbers.
    pub fn numbers(&self) -> Result<Vec<f64>, DataError> {
        self.fields()?.enumerate().map(|(index, field)| self.parse(index, field)).collect()
    }

    /// An error that gives this record's file and line, and then `cause`.
    pub fn reject(&self, cause: impl Display) -> DataError {
        if self.origin.dialect == Dialect::Values {
            return Flaw::whole(format_args!("record {}: {cause}", self.line))
                .of(&self.origin.location);
        }
        let line = Some(self.line).filter(|&line| line > 0);
        Flaw::Content { line, cause: cause.to_string() }.of(&self.origin.location)
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.content).expect("readers of text give UTF-8")
    }

    fn table(&self) -> Result<&Table, DataError> {
        self.origin.dialect.table().ok_or_else(|| self.reject("it was not registered as CSV"))
    }

    fn find(&self, column: Column) -> Result<usize, DataError> {
        let table = self.table()?;
        let (names, width) = (&table.names, table.width());
        let name = match column {
            Column::Index(index) if index < width => return Ok(index),
            Column::Index(index) => {
                return Err(self.reject(format_args!("no column has index {index}, of {width}")));
            }
            Column::Name(name) => name,
        };
        let mut found: Vec<_> = (0..names.len()).filter(|&at| names[at] == name).collect();
        if found.is_empty() {
            found.extend((0..names.len()).filter(|&at| names[at].eq_ignore_ascii_case(name)));
        }
        let problem = match found[..] {
            [index] => return Ok(index),
            [] if names.is_empty() => "the file has no header, so no column is",
            [] => "no column is",
            _ => "several columns are",
        };
        Err(self.reject(format_args!("{problem} named {name:?}; the names are {names:?}")))
    }

    fn parse(&self, index: usize, field: &str) -> Result<f64, DataError> {
        let table = self.table()?;
        let read = |mark| number::parse(field, mark);
        let problem = match table.decimal {
            Some(mark) => match read(mark) {
                Some(number) => return Ok(number),
                None if number::is_number(field) => "has another decimal mark than the table",
                None => "is not a number",
            },
            None => match (read('.'), read(',')) {
                (Some(a), Some(b)) if a != b => "has two readings: give the `decimal` option",
                (Some(number), _) | (_, Some(number)) => return Ok(number),
                (None, None) => "is not a number",
            },
        };
        let name = table.names.get(index).map(|name| format!(" ({name})")).unwrap_or_default();
        Err(self.reject(format_args!("{} in column {}{name} {problem}", excerpt(field), index + 1)))
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.tokens(), self.message_pack()) {
            (Ok(tokens), _) => tokens.fmt(f),
            (_, Ok(bytes)) => write!(f, "{}", bytes.escape_ascii()),
            _ => f.debug_list().entries(self.as_str().split('\0')).finish(),
        }
    }
}

impl From<usize> for Column<'_> {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

impl<'a> From<&'a str> for Column<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}
