//! Lines of text, however they were encoded and ended.

use std::borrow::Cow;
use std::ops::Range;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::{Input, LARGEST_SAMPLE};
use crate::error::Flaw;

/// One line, without its ending.
pub(super) struct Line {
    pub(super) text: String,
    pub(super) number: u64,
    /// Its bytes in the file, with its ending.
    pub(super) bytes: Range<u64>,
}

/// Splits at LF, CRLF and CR before it decodes, so that each line has a place in the raw file.
pub(super) struct Lines<'a> {
    input: Input<'a>,
    encoding: &'static Encoding,
    number: u64,
}

/// The encoding of a file that starts with `head`. A byte-order mark overrules the `given` one.
pub(super) fn encoding(head: &[u8], given: Option<&str>) -> Result<&'static Encoding, Flaw> {
    if head.starts_with(b"\xff\xfe\0\0") || head.starts_with(b"\0\0\xfe\xff") {
        return Err(Flaw::whole("it is in UTF-32: save it as UTF-8"));
    }
    let given = given.map_or(Ok(UTF_8), named)?;
    Ok(Encoding::for_bom(head).map_or(given, |(marked, _)| marked))
}

pub(super) fn named(label: &str) -> Result<&'static Encoding, Flaw> {
    let splits =
        |e: &&'static Encoding| e.is_ascii_compatible() || [UTF_16LE, UTF_16BE].contains(e);
    Encoding::for_label(label.as_bytes()).filter(splits).ok_or_else(|| {
        Flaw::whole(format_args!(
            "the encoding {label:?} is not supported; utf-8, utf-16le, windows-1252, gbk and \
             shift_jis are among those that are"
        ))
    })
}

pub(super) fn decode<'a>(
    encoding: &'static Encoding,
    raw: &'a [u8],
    line: u64,
) -> Result<Cow<'a, str>, Flaw> {
    let Some(text) = encoding.decode_without_bom_handling_and_without_replacement(raw) else {
        let name = encoding.name();
        let cause = format_args!(
            "the text is not valid {name}: save the file as UTF-8, or give its encoding, such as \
             windows-1252"
        );
        return Err(Flaw::at(line, cause));
    };
    if memchr::memchr(0, text.as_bytes()).is_some() {
        let cause = "it has NUL bytes, so it is binary, or UTF-16 with no byte-order mark: save it \
                     as UTF-8 text";
        return Err(Flaw::at(line, cause));
    }
    Ok(text)
}

impl<'a> Lines<'a> {
    /// The lines of `input`, the first of which is number `first`.
    pub(super) fn new(input: Input<'a>, encoding: &'static Encoding, first: u64) -> Self {
        Self { input, encoding, number: first }
    }

    pub(super) fn next(&mut self) -> Result<Option<Line>, Flaw> {
        let (text_len, len) = self.measure()?;
        if len == 0 {
            return Ok(None);
        }
        let (number, start) = (self.number, self.input.offset());
        let raw = &self.input.peek(len)?[..text_len];
        let text = decode(self.encoding, raw, number)?;
        // Files that were joined have a mark at each seam, and DOS ends a file with Ctrl-Z.
        let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').to_owned();
        self.input.consume(len);
        self.number += 1;
        Ok(Some(Line { text, number, bytes: start..self.input.offset() }))
    }

    /// The bytes in the next line, without its ending and with it.
    fn measure(&mut self) -> Result<(usize, usize), Flaw> {
        let (cr, lf): (&[u8], &[u8]) = match self.encoding {
            encoding if encoding == UTF_16LE => (b"\r\0", b"\n\0"),
            encoding if encoding == UTF_16BE => (b"\0\r", b"\0\n"),
            _ => (b"\r", b"\n"),
        };
        let (unit, mut searched) = (cr.len(), 0);
        let end = loop {
            let rest = &self.input.peek(searched + unit)?[searched..];
            let found = match unit {
                1 => memchr::memchr2(b'\r', b'\n', rest),
                _ => rest.chunks_exact(2).position(|u| u == cr || u == lf).map(|at| 2 * at),
            };
            match found {
                Some(at) => break searched + at,
                None if rest.len() < unit => {
                    return Ok((searched + rest.len(), searched + rest.len()));
                }
                None => searched += rest.len() - rest.len() % unit,
            }
            if searched > LARGEST_SAMPLE {
                return Err(Flaw::too_large(self.number));
            }
        };
        // CR CR LF is what comes of converting a file to CRLF twice.
        let after = &self.input.peek(end + 3 * unit)?[end..];
        let is = |at: usize, mark: &[u8]| after.get(at * unit..(at + 1) * unit) == Some(mark);
        let units = match () {
            () if is(0, cr) && is(1, lf) => 2,
            () if is(0, cr) && is(1, cr) && is(2, lf) => 3,
            () => 1,
        };
        Ok((end, end + units * unit))
    }
}
