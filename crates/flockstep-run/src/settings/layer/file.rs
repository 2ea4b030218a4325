//! A config file as people save it, and what to tell them when it is not TOML.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Read};
use std::path::Path;

use toml::Table;
use toml::de::DeTable;

use crate::settings::SettingsError;

/// The most bytes that a config file may have.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) struct Parsed {
    pub(super) table: Table,
    /// The line of each key at the top, and of each `set.KEY`.
    pub(super) lines: BTreeMap<String, usize>,
}

/// Reads UTF-8, or the UTF-16 that a byte order mark announces, with any line endings.
pub(super) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it has over {MAX_FILE_BYTES} bytes")));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    // A program that appends to a file may leave half a character at the end of UTF-16.
    let text =
        if encoding == encoding_rs::UTF_8 { &text } else { text.trim_end_matches('\u{fffd}') };
    if let Some((before, _)) = text.split_once('\u{fffd}').filter(|_| is_malformed) {
        return Err(refuse(before, &format!("is not {} text", encoding.name())));
    }
    if let Some((before, _)) = text.split_once('\0') {
        return Err(refuse(
            before,
            "has NUL bytes, as UTF-32 has, or UTF-16 with no byte order mark",
        ));
    }
    // DOS ends a file with Ctrl-Z.
    Ok(with_line_feeds(text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}')))
}

/// The error for a `flaw` that comes after the text `before`.
fn refuse(before: &str, flaw: &str) -> io::Error {
    let line = with_line_feeds(before).matches('\n').count() + 1;
    io::Error::other(format!("line {line} {flaw}: save the file as UTF-8"))
}

/// CR CR LF is what comes of converting a file to CRLF twice.
fn with_line_feeds(text: &str) -> String {
    text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n")
}

pub(super) fn parse(name: &impl Display, text: &str) -> Result<Parsed, SettingsError> {
    let ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
    let line_at = |offset: usize| ends.partition_point(|&end| end < offset) + 1;
    let malformed = |error: toml::de::Error| {
        let line = error.span().map_or(1, |span| line_at(span.start));
        let text = text.lines().nth(line - 1).unwrap_or_default();
        let said = error.message().trim_end();
        SettingsError::Malformed {
            name: name.to_string(),
            line,
            text: text.chars().take(80).collect(),
            cause: likely_slip(text).map_or_else(|| said.into(), |slip| format!("{said} ({slip})")),
        }
    };
    let mut lines = BTreeMap::new();
    for (key, value) in DeTable::parse(text).map_err(malformed)?.get_ref() {
        lines.insert(key.get_ref().to_string(), line_at(key.span().start));
        let set = value.get_ref().as_table().filter(|_| key.get_ref() == "set");
        for (key, _) in set.into_iter().flatten() {
            lines.insert(format!("set.{}", key.get_ref()), line_at(key.span().start));
        }
    }
    Ok(Parsed { table: text.parse().map_err(malformed)?, lines })
}

/// What the writer of a `line` that is not TOML has probably done.
fn likely_slip(line: &str) -> Option<String> {
    let code = line.split(" #").next().unwrap_or_default().trim_matches([' ', '\t']);
    let unseen = |c: &char| {
        (c.is_whitespace() && !c.is_ascii()) || matches!(c, '\u{200b}'..='\u{200f}' | '\u{feff}')
    };
    if let Some(c) = code.chars().find(unseen) {
        let what = if c.is_whitespace() {
            "a no-break or other special space"
        } else {
            "an invisible mark"
        };
        return Some(format!("the line has {what}, U+{:04X}: type it again", u32::from(c)));
    }
    let value = code.split_once('=').map(|(_, value)| value.trim());
    let slip = match value {
        _ if code.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) => {
            "quotes must be straight"
        }
        _ if code.starts_with(';') || code.starts_with("//") => "a comment starts with #",
        _ if code.starts_with("--") => "a key has no dashes in front",
        None if code.contains(':') => "write KEY = VALUE",
        Some("True" | "False" | "TRUE" | "FALSE") => "write true or false in lower case",
        Some(value) if value.starts_with('"') && value.contains('\\') => {
            "put a path with backslashes in single quotes"
        }
        Some(value) if value.contains(',') && value.replace(',', "").parse::<f64>().is_ok() => {
            "a number has no comma, and its decimal mark is a point"
        }
        _ => return None,
    };
    Some(slip.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn every_line_ending_reads_alike_and_counts_once() {
        for ending in ["\n", "\r\n", "\r", "\r\r\n"] {
            let text = format!("a = 1{ending}b = 2{ending}");
            assert_eq!(read_bytes(format!("{text}\u{1a}").as_bytes()).unwrap(), "a = 1\nb = 2\n");
            let latin = read_bytes(&[text.as_bytes(), b"# \xe9"].concat()).unwrap_err();
            assert!(latin.starts_with("line 3 is not UTF-8"), "{latin}");
        }
        assert_eq!(read_bytes(b"\xff\xfea\0\x1a").unwrap(), "a");
        assert!(read_bytes(b"a\0=\x001\0").unwrap_err().contains("UTF-16 with no byte order mark"));
    }

    #[test]
    fn a_usual_slip_is_named_with_its_line() {
        for (line, slip) in [
            ("steps\u{a0}= 1", "special space, U+00A0"),
            ("steps = 1\u{200b}", "invisible mark, U+200B"),
            ("device = \u{201c}cpu\u{201d}", "straight"),
            ("; steps", "starts with #"),
            ("--steps 1", "no dashes"),
            ("steps: 1", "KEY = VALUE"),
            ("flag = True", "lower case"),
            (r#"run-dir = "C:\Users""#, "single quotes"),
            ("lr = 0,5", "no comma"),
        ] {
            let error = parse(&"a.toml", &format!("seed = 1\n{line}\n")).err().unwrap().to_string();
            assert!(error.contains("at line 2") && error.contains(slip), "{error}");
        }
    }
}
