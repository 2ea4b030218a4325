//! Text from a run, cut to a bounded length with the part that matters first.

use serde::Serialize;

const MAX_CHARS: usize = 600;
const MAX_DETAIL_CHARS: usize = 16_000;
/// How the Python worker begins a traceback. It says nothing beside the exception itself.
const RAISED: &str = "Python raised an exception";

/// A message that may have many lines, such as a traceback.
#[derive(Debug, Serialize)]
pub(super) struct Message {
    /// Its first line.
    pub text: String,
    /// The type and the message of the exception in which a Python traceback ends.
    pub error: Option<String>,
    /// All of it, if `text` is not.
    pub detail: Option<String>,
}

impl Message {
    pub(super) fn new(whole: &str) -> Self {
        let (first, error) = (whole.lines().next().unwrap_or_default(), exception(whole));
        let text = match first.strip_suffix(RAISED).filter(|_| error.is_some()) {
            Some(who) => clip(who.trim_end_matches([' ', ':'])),
            None => clip(first),
        };
        let detail = (text != whole).then(|| clip_middle(whole));
        Self { text, error: error.map(clip), detail }
    }

    /// The error if it has one, and otherwise its first line.
    pub(super) fn gist(self) -> String {
        self.error.unwrap_or(self.text)
    }
}

/// What follows the last frame of a traceback, which a log or an exception group may have indented.
fn exception(text: &str) -> Option<&str> {
    let indent = |line: &str| line.len() - line.trim_start_matches([' ', '|']).len();
    let (mut frame_indent, mut found, mut at) = (None, None, 0);
    for line in text.split_inclusive('\n') {
        let words = &line[indent(line)..];
        if words.starts_with("File \"") {
            frame_indent = Some(indent(line));
        } else if frame_indent > Some(indent(line)) && names_a_type(words) {
            (frame_indent, found) = (None, Some(at + indent(line)));
        }
        at += line.len();
    }
    found.map(|at| text[at..].trim_end())
}

fn names_a_type(line: &str) -> bool {
    let name = line.split([':', ' ', '\n']).next().unwrap_or_default();
    name.starts_with(|letter: char| letter.is_alphabetic() || letter == '_')
}

pub(super) fn clip(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// A traceback has the user's own frames at its start, and the error at its end.
fn clip_middle(text: &str) -> String {
    let mut places = text.char_indices().map(|(at, _)| at);
    match (places.nth(MAX_DETAIL_CHARS / 2), places.nth_back(MAX_DETAIL_CHARS / 2)) {
        (Some(head), Some(tail)) => format!("{}\n[…]\n{}", &text[..head], &text[tail..]),
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_exception_is_found_in_every_form_of_traceback() {
        let frame = "Traceback (most recent call last):\n  File \"a.py\", line 1, in f\n    g(x)\n";
        let chained = format!("{frame}KeyError: 1\n\nDuring handling:\n\n{frame}a.Bad: two\nlines");
        let in_a_log = format!("its log ends:\n{frame}ValueError: x").replace('\n', "\n    ");
        let in_a_group = format!("\n{frame}OSError: y").replace('\n', "\n    | ");
        for (text, expected) in [
            (format!("{frame}[...]\n    ^^^\nKeyboardInterrupt\n"), Some("KeyboardInterrupt")),
            (chained, Some("a.Bad: two\nlines")),
            (in_a_log, Some("ValueError: x")),
            (in_a_group, Some("OSError: y")),
            ("it ended with signal 9:\n    Killed".into(), None),
        ] {
            assert_eq!(exception(&text), expected, "{text}");
        }
    }

    #[test]
    fn a_message_of_any_length_keeps_both_its_ends() {
        let detail = Message::new(&format!("start{}end", "é".repeat(1 << 20))).detail.unwrap();
        assert!(detail.starts_with("start") && detail.ends_with("end"));
        assert!(detail.chars().count() < MAX_DETAIL_CHARS + 10);
    }
}
