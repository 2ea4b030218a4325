//! Files of token ids: raw little-endian integers, or NumPy's `.npy`.

use serde::{Deserialize, Serialize};

use super::{Each, Input, LARGEST_SAMPLE, Sample, Tokens};
use crate::error::Flaw;

/// The integers in a token file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenType {
    /// Bytes, which make any file a token file.
    U8,
    /// For vocabularies of up to 65,536.
    U16,
    /// NumPy's `uint32` and `int32`.
    U32,
    /// NumPy's `int64` and `uint64`. Each value must fit in 32 bits.
    I64,
}

impl TokenType {
    fn width(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            Self::U32 => 4,
            Self::I64 => 8,
        }
    }
}

/// The integers in a file of `size` bytes that starts with `head`, and the first one's offset.
pub(super) fn sniff(tokens: &Tokens, head: &[u8], size: u64) -> Result<(TokenType, u64), Flaw> {
    let (kind, start, declared) = match head.strip_prefix(b"\x93NUMPY") {
        Some(rest) => npy(rest).map(|(kind, start, count)| (kind, start, Some(count)))?,
        None => {
            let cause = "it is not a .npy file, so give the type of its tokens, such as u16";
            (tokens.kind.ok_or_else(|| Flaw::whole(cause))?, 0, None)
        }
    };
    let (bytes, width) = (size - start, kind.width() as u64);
    if declared.is_some_and(|count| count.saturating_mul(width) != bytes) {
        return Err(Flaw::whole(
            "its size is not what its header says: it was cut short or joined",
        ));
    }
    if !bytes.is_multiple_of(width) {
        return Err(Flaw::whole(format_args!(
            "its {bytes} bytes are not a whole number of {width}-byte tokens: it was cut short, \
             or has another type"
        )));
    }
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    if declared.is_none() && width > 1 && head.len() >= 256 && head.iter().all(is_text) {
        return Err(Flaw::whole(
            "it is text: tokenize it first, or read its bytes with the type u8",
        ));
    }
    Ok((kind, start))
}

/// The type, the offset and the number of the values, from what follows a `.npy` file's magic.
fn npy(rest: &[u8]) -> Result<(TokenType, u64, u64), Flaw> {
    let parsed = (|| {
        let (len, rest, prefix) = match *rest {
            [1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]), rest, 10),
            [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest, 12),
            _ => return None,
        };
        let header = str::from_utf8(rest.get(..len as usize)?).ok()?.replace(' ', "");
        let between = |open, close| Some(header.split_once(open)?.1.split_once(close)?.0);
        let mut shape = between("'shape':(", ')')?.split_terminator(',');
        let count = shape.try_fold(1u64, |count, n| count.checked_mul(n.parse().ok()?))?;
        let by_column = header.contains("'fortran_order':True");
        Some((between("'descr':'", '\'')?.to_owned(), by_column, prefix + u64::from(len), count))
    })();
    let (dtype, by_column, start, count) =
        parsed.ok_or_else(|| Flaw::whole("its .npy header is damaged"))?;
    let kind = match dtype.as_str() {
        _ if by_column => return Err(Flaw::whole("it is in Fortran order: save it in C order")),
        "|u1" => TokenType::U8,
        "<u2" => TokenType::U16,
        "<u4" | "<i4" => TokenType::U32,
        "<u8" | "<i8" => TokenType::I64,
        other => {
            return Err(Flaw::whole(format_args!(
                "its dtype is {other}: save it as uint8, uint16, uint32, int32 or int64"
            )));
        }
    };
    Ok((kind, start, count))
}

/// Gives each whole sample as little-endian `u32`s.
pub(super) fn read(
    tokens: &Tokens,
    kind: TokenType,
    mut input: Input,
    each: Each,
) -> Result<(), Flaw> {
    let Tokens { length, overlap, vocabulary, .. } = *tokens;
    if overlap >= length || length as usize > LARGEST_SAMPLE / 8 {
        return Err(Flaw::whole(format_args!(
            "a sample's length is {length}, but must be above its overlap of {overlap}, and at \
             most {}",
            LARGEST_SAMPLE / 8
        )));
    }
    // A negative `int32`, such as the label -100, is beyond this too.
    let limit = i64::from(vocabulary.unwrap_or(1 << 31));
    let (width, mut content) = (kind.width(), Vec::new());
    let len = length as usize * width;
    loop {
        let start = input.offset();
        let Some(raw) = input.peek(len)?.get(..len) else { return Ok(()) };
        content.clear();
        for (raw, at) in raw.chunks_exact(width).zip((start..).step_by(width)) {
            let token = raw.iter().rev().fold(0, |high: i64, &low| high << 8 | i64::from(low));
            if !(0..limit).contains(&token) {
                return Err(Flaw::whole(format_args!(
                    "the token at byte {at} is {token}, but must be from 0 to {}: check the \
                     file's type and the vocabulary",
                    limit - 1
                )));
            }
            content.extend((token as u32).to_le_bytes());
        }
        each(Sample { content: &content, line: 0, bytes: start..start + len as u64 });
        input.consume((length - overlap) as usize * width);
    }
}
