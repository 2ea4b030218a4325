//! The run's secret.
//!
//! Invariant: its text leaves through [`Secret::expose`] alone.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::{constant_time, hmac};
use zeroize::Zeroizing;

use crate::SecurityError;

pub(crate) const LENGTHS: RangeInclusive<usize> = 16..=1024;
/// Far more than a bundle of certificates takes.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// The text that all processes of a run share. It can be neither displayed nor serialised.
#[derive(Clone)]
pub struct Secret(Arc<Zeroizing<String>>);

impl Secret {
    /// Takes from 16 to 1,024 printable ASCII characters, less any white space around them.
    pub fn new(text: &str) -> Result<Self, SecurityError> {
        let text = text.trim();
        if !LENGTHS.contains(&text.len()) || !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(SecurityError::BadSecret);
        }
        Ok(Self(Arc::new(Zeroizing::new(text.into()))))
    }

    /// Takes the text of a file, as [`new`](Self::new) does.
    pub fn from_file(path: &Path) -> Result<Self, SecurityError> {
        Self::new(str::from_utf8(&read(path)?).unwrap_or_default())
            .map_err(|error| SecurityError::BadFile { path: path.into(), cause: error.to_string() })
    }

    /// 256 random bits, in hexadecimal.
    pub fn generate() -> Result<Self, SecurityError> {
        let bits = random().map_err(|error| SecurityError::Generate(error.to_string()))?;
        Ok(Self(Arc::new(Zeroizing::new(hex(&bits)))))
    }

    /// The text, to be handed to another process in a file or in its environment.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The HMAC-SHA256 of `parts`, one after another.
    pub(crate) fn sign(&self, parts: &[&[u8]]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes()), &parts.concat())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Compares in a time that does not depend on where they differ.
pub(crate) fn same(one: &[u8], other: &[u8]) -> bool {
    constant_time::verify_slices_are_equal(one, other).is_ok()
}

pub(crate) fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file of credentials, which may be a pipe.
pub(crate) fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>, SecurityError> {
    let mut bytes = Zeroizing::new(Vec::new());
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= MAX_FILE_BYTES => Ok(bytes),
        Ok(_) => Err(io::ErrorKind::FileTooLarge.into()),
        Err(error) => Err(error),
    }
    .map_err(|cause| SecurityError::Read { path: path.into(), cause })
}
