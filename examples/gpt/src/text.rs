//! Reads a text file as people save them, and numbers its characters.

use std::collections::BTreeSet;
use std::path::Path;

/// A file is not text that can be read without guessing.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message says it all")]
pub enum TextError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("it is not a regular file, and each worker must be able to read it again")]
    NotAFile,
    #[error("line {line} is not {encoding} text: save the file as UTF-8")]
    Malformed { line: usize, encoding: &'static str },
    #[error("it has NUL bytes, so it is binary or in a wide encoding: give a text file in UTF-8")]
    Binary,
}

/// A text as tokens: each is an index into its sorted alphabet.
#[derive(Debug, PartialEq)]
pub struct Text {
    /// The distinct characters.
    pub alphabet: Vec<char>,
    /// The text.
    pub tokens: Vec<i32>,
}

impl Text {
    /// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and every kind of line
    /// ending becomes `\n`, so a text gives the same tokens wherever it was saved.
    pub fn read(path: &Path) -> Result<Self, TextError> {
        if !path.metadata()?.is_file() {
            return Err(TextError::NotAFile);
        }
        Self::decode(&std::fs::read(path)?)
    }

    fn decode(bytes: &[u8]) -> Result<Self, TextError> {
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if text.contains('\0') {
            return Err(TextError::Binary);
        }
        if let Some((before, _)) = text.split_once('\u{fffd}').filter(|_| is_malformed) {
            let line = 1 + before.matches('\n').count();
            return Err(TextError::Malformed { line, encoding: encoding.name() });
        }
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let alphabet = Vec::from_iter(text.chars().collect::<BTreeSet<_>>());
        let tokens = text.chars().map(|c| alphabet.partition_point(|&a| a < c) as i32).collect();
        Ok(Self { alphabet, tokens })
    }

    /// The characters that `tokens` stand for.
    pub fn spell(&self, tokens: &[i32]) -> String {
        tokens.iter().map(|&token| self.alphabet[token as usize]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "naïve 🐑\nflock\n";

    #[test]
    fn marks_line_endings_and_utf16_give_the_same_tokens() {
        let marked = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
        let forms: [Vec<u8>; 5] = [
            TEXT.into(),
            TEXT.replace('\n', "\r").into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into(),
        ];
        for form in forms {
            let text = Text::decode(&form).unwrap();
            assert_eq!((text.spell(&text.tokens).as_str(), text.alphabet.len()), (TEXT, 13));
        }
    }

    #[test]
    fn other_encodings_are_refused_and_not_guessed() {
        let error = |bytes: &[u8]| Text::decode(bytes).unwrap_err().to_string();
        assert!(error(b"plain\nna\xefve").starts_with("line 2 is not UTF-8"));
        assert!(error(b"u\0n\0m\0a\0r\0k\0e\0d\0").contains("NUL"));
        assert!(error(b"\xff\xfe\0\0a\0\0\0").contains("NUL"));
        assert!(error(b"\xff\xfea\0b").contains("not UTF-16LE"));
    }
}
