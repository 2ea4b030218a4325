//! Lines and paragraphs.

use super::lines::{Line, Lines};
use super::{Each, LARGEST_SAMPLE, Sample};
use crate::error::Flaw;

/// The next line without the space at its end, which editors add and remove unseen.
fn next(lines: &mut Lines) -> Result<Option<Line>, Flaw> {
    let mut line = lines.next()?;
    line.iter_mut().for_each(|line| line.text.truncate(line.text.trim_end().len()));
    Ok(line)
}

pub(super) fn lines(mut lines: Lines, each: Each) -> Result<(), Flaw> {
    while let Some(line) = next(&mut lines)? {
        if !line.text.is_empty() {
            each(Sample::from(&line));
        }
    }
    Ok(())
}

pub(super) fn paragraphs(mut lines: Lines, each: Each) -> Result<(), Flaw> {
    let mut open: Option<Line> = None;
    while let Some(line) = next(&mut lines)? {
        match &mut open {
            _ if line.text.is_empty() => open.take().iter().for_each(|p| each(p.into())),
            None => open = Some(line),
            Some(paragraph) if paragraph.text.len() > LARGEST_SAMPLE => {
                let limit = LARGEST_SAMPLE >> 20;
                let cause = format_args!("no blank line follows for {limit} MiB: read it as lines");
                return Err(Flaw::at(paragraph.number, cause));
            }
            Some(paragraph) => {
                paragraph.text.extend(["\n", &line.text]);
                paragraph.bytes.end = line.bytes.end;
            }
        }
    }
    open.iter().for_each(|paragraph| each(paragraph.into()));
    Ok(())
}
