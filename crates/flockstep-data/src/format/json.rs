//! JSON as Python writes it, with `NaN` and `Infinity`: a value on each line, or one array of them.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::lines::{Lines, decode};
use super::{Each, Input, LARGEST_SAMPLE, Sample};
use crate::error::{Flaw, excerpt};

const BEYOND_JSON: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

pub(super) fn lines(mut lines: Lines, each: Each) -> Result<(), Flaw> {
    while let Some(line) = lines.next()? {
        let text = line.text.trim();
        if !text.is_empty() {
            let advice = "JSON Lines has one whole value on each line";
            check(text, advice).map_err(|cause| Flaw::at(line.number, cause))?;
            each(Sample { content: text.as_bytes(), ..Sample::from(&line) });
        }
    }
    Ok(())
}

/// Gives each item without the space between its tokens.
pub(super) fn array(
    input: Input,
    encoding: &'static Encoding,
    line: u64,
    each: Each,
) -> Result<(), Flaw> {
    let is_wide = [UTF_16LE, UTF_16BE].contains(&encoding);
    if !is_wide && encoding != UTF_8 && !encoding.is_single_byte() {
        return Err(Flaw::whole(format_args!("save it as UTF-8, and not {}", encoding.name())));
    }
    let mut text = Units { input, encoding, width: 1 + usize::from(is_wide), line };
    let is_whole = text.input.is_whole();
    if is_whole {
        if let Some((_, mark)) = Encoding::for_bom(text.input.peek(3)?) {
            text.input.consume(mark);
        }
        if !text.take(b'[')? {
            let cause =
                "it does not start with `[`: if each line has a value, read it as JSON Lines";
            return Err(Flaw::at(text.line, cause));
        }
    }
    let mut goes_on = text.skip_space()? != Some(b']');
    while goes_on && text.skip_space()?.is_some() {
        let (start, line, item) = (text.input.offset(), text.line, text.item()?);
        check(&item, "it is an item of an array").map_err(|cause| Flaw::at(line, cause))?;
        let item = outside_strings(&item, |rest| {
            rest.starts_with([' ', '\t', '\r', '\n']).then_some((1, "".into()))
        });
        each(Sample { content: item.as_bytes(), line, bytes: start..text.input.offset() });
        goes_on = text.take(b',')?;
    }
    match text.skip_space()? {
        None if is_whole => Err(Flaw::at(text.line, "the array has no end: it was cut short")),
        Some(_) if !text.take(b']')? => Err(Flaw::at(text.line, "a comma is missing")),
        _ if text.skip_space()?.is_some() => Err(Flaw::at(
            text.line,
            "more follows the array: if each line has one, read it as JSON Lines",
        )),
        _ => Ok(()),
    }
}

/// Text that is not yet decoded, in which all that is not ASCII looks alike.
struct Units<'a> {
    input: Input<'a>,
    encoding: &'static Encoding,
    width: usize,
    line: u64,
}

impl Units<'_> {
    fn at(&mut self, offset: usize) -> Result<Option<u8>, Flaw> {
        let unit = self.input.peek(offset + self.width)?.get(offset..offset + self.width);
        Ok(unit.map(|unit| match *unit {
            [ascii] => ascii,
            [ascii, 0] if self.encoding == UTF_16LE => ascii,
            [0, ascii] if self.encoding == UTF_16BE => ascii,
            _ => u8::MAX,
        }))
    }

    fn skip_space(&mut self) -> Result<Option<u8>, Flaw> {
        loop {
            match self.at(0)? {
                // DOS ends a file with Ctrl-Z.
                Some(space @ (b' ' | b'\t' | b'\r' | b'\n' | 0x1a)) => {
                    self.line += u64::from(space == b'\n')
                }
                other => return Ok(other),
            }
            self.input.consume(self.width);
        }
    }

    fn take(&mut self, mark: u8) -> Result<bool, Flaw> {
        let found = self.skip_space()? == Some(mark);
        self.input.consume(if found { self.width } else { 0 });
        Ok(found)
    }

    /// Finds where the next value ends. Whether it is sound is for the library to say.
    fn item(&mut self) -> Result<String, Flaw> {
        let (first, mut length, mut depth, mut in_string) = (self.line, 0, 0_u32, false);
        while let Some(unit) = self.at(length)? {
            match unit {
                b'"' => in_string = !in_string,
                b'\\' if in_string => length += self.width,
                _ if in_string => {}
                b',' | b']' | b'}' | b' ' | b'\t' | b'\r' | b'\n' if depth == 0 => break,
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                b'\n' => self.line += 1,
                _ => {}
            }
            length += self.width;
            if length > LARGEST_SAMPLE {
                return Err(Flaw::too_large(first));
            }
        }
        let raw = self.input.peek(length)?;
        let raw = &raw[..length.min(raw.len())];
        let (item, length) = (decode(self.encoding, raw, first)?.into_owned(), raw.len());
        self.input.consume(length);
        Ok(item)
    }
}

fn check(text: &str, advice: &str) -> Result<(), String> {
    // Numbers of the same length keep the columns of a message right.
    let lenient = |_| serde_json::from_str(&beyond_json(text, |word| "1".repeat(word.len())));
    match serde_json::from_str::<IgnoredAny>(text).or_else(lenient) {
        Ok(IgnoredAny) => Ok(()),
        Err(error) => Err(format!("{} is not JSON ({}); {advice}", excerpt(text), cause(&error))),
    }
}

pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).or_else(|error| {
        // The library has no such numbers, so they take the way through a format that has.
        let marked = beyond_json(text, |word| format!("\"\\u0000{word}\""));
        let value: Value = serde_json::from_str(&marked)
            .ok()
            .filter(|_| marked != text)
            .ok_or_else(|| cause(&error))?;
        let packed = rmp_serde::to_vec(&Unmarked(&value)).map_err(|error| error.to_string())?;
        rmp_serde::from_slice(&packed).map_err(|error| error.to_string())
    })
}

struct Unmarked<'a>(&'a Value);

impl serde::Serialize for Unmarked<'_> {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let word = self.0.as_str().and_then(|text| text.strip_prefix('\0'));
        match (self.0, BEYOND_JSON.iter().find(|(known, _)| Some(*known) == word)) {
            (_, Some(&(_, number))) => to.serialize_f64(number),
            (Value::Array(items), _) => to.collect_seq(items.iter().map(Unmarked)),
            (Value::Object(map), _) => to.collect_map(map.iter().map(|(k, v)| (k, Unmarked(v)))),
            (plain, _) => plain.serialize(to),
        }
    }
}

fn beyond_json(text: &str, spell: impl Fn(&str) -> String) -> String {
    outside_strings(text, |rest| {
        let (word, _) = BEYOND_JSON.iter().find(|(word, _)| rest.starts_with(word))?;
        let stands_alone =
            !rest[word.len()..].starts_with(|c: char| c.is_ascii_alphanumeric() || c == '.');
        stands_alone.then(|| (word.len(), spell(word).into()))
    })
}

/// `text`, in which `replace` may give a length and its replacement at any place between strings.
fn outside_strings(
    text: &str,
    replace: impl Fn(&str) -> Option<(usize, Cow<'static, str>)>,
) -> String {
    let (mut result, mut kept, mut at, mut in_string) = (String::new(), 0, 0, false);
    while let Some(&byte) = text.as_bytes().get(at) {
        let joins_a_number = at > 0
            && byte.is_ascii_alphabetic()
            && matches!(text.as_bytes()[at - 1], b'0'..=b'9' | b'.' | b'-');
        if !in_string
            && !joins_a_number
            && let Some((length, new)) = text.get(at..).and_then(&replace)
        {
            result.extend([&text[kept..at], &new]);
            (kept, at) = (at + length, at + length);
            continue;
        }
        in_string ^= byte == b'"';
        at += 1 + usize::from(in_string && byte == b'\\');
    }
    result + &text[kept..]
}

/// What `error` says of one line, without the line number 1 that it would give.
fn cause(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}
