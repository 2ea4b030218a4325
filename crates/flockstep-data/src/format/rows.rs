//! The rows of a CSV file, before anything is known of its columns.

use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

use super::LARGEST_SAMPLE;
use super::lines::Lines;
use crate::error::Flaw;

/// One row that is not blank.
#[derive(Default)]
pub(super) struct Row {
    /// The fields without the space around them, joined by NUL, which no text has.
    pub(super) joined: String,
    pub(super) len: usize,
    /// The fields up to the last one that is not empty.
    pub(super) filled: usize,
    pub(super) line: u64,
    pub(super) bytes: Range<u64>,
}

impl Row {
    pub(super) fn fields(&self) -> impl Iterator<Item = &str> + Clone {
        self.joined.split('\0')
    }

    fn push(&mut self, field: &str) {
        self.joined.extend([if self.len == 0 { "" } else { "\0" }, field]);
        self.len += 1;
        if !field.is_empty() {
            self.filled = self.len;
        }
    }
}

pub(super) struct Rows<'a> {
    lines: Lines<'a>,
    parser: Reader,
    delimiter: u8,
    field: Vec<u8>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(lines: Lines<'a>, delimiter: u8) -> Self {
        let parser =
            ReaderBuilder::new().delimiter(delimiter).terminator(Terminator::Any(b'\n')).build();
        Self { lines, parser, delimiter, field: Vec::new() }
    }

    /// Whether the quote that closes a field of several lines in `line` stands at the field's end.
    /// If not, the one that opened it was text, and it has swallowed rows.
    fn closes_well(&self, line: &str) -> bool {
        let plain = line.replace("\"\"", "");
        let after = plain.split_once('"').map_or("", |(_, after)| after.trim_start_matches(' '));
        after.trim().is_empty() || after.as_bytes()[0] == self.delimiter
    }

    pub(super) fn next(&mut self) -> Result<Option<Row>, Flaw> {
        let (mut open, mut held): (Option<Row>, usize) = (None, 0);
        while let Some(mut line) = self.lines.next()? {
            if open.is_none() && line.text.trim().is_empty() {
                continue;
            }
            let first = || Row { line: line.number, bytes: line.bytes.clone(), ..Row::default() };
            let row = open.get_or_insert_with(first);
            row.bytes.end = line.bytes.end;
            if row.line < line.number && !self.closes_well(&line.text) {
                let flaw = format!(
                    "a quote is opened here, and the next, in line {}, does not end a field. \
                     Double a quote that is text and put its field in quotes, or read the file as \
                     lines and split them",
                    line.number
                );
                return Err(Flaw::at(row.line, flaw));
            }
            line.text.push('\n');
            self.field.resize(self.field.len().max(held + line.text.len() + 1), 0);
            let (mut rest, mut ended) = (line.text.as_bytes(), false);
            while !rest.is_empty() {
                let (result, read, written) = self.parser.read_field(rest, &mut self.field[held..]);
                (rest, held) = (&rest[read..], held + written);
                if let ReadFieldResult::Field { record_end } = result {
                    row.push(String::from_utf8_lossy(&self.field[..held]).trim());
                    (held, ended) = (0, record_end);
                }
            }
            match (ended, row.filled) {
                (true, 0) => open = None,
                (true, _) => return Ok(open),
                _ if held + row.joined.len() > LARGEST_SAMPLE => break,
                _ => {}
            }
        }
        open.map_or(Ok(None), |row| Err(Flaw::at(row.line, "a quote is opened and never closed")))
    }
}
