//! Writes that pass the page cache by. A chunk is synced at once and seldom read, so caching it
//! would only cost a copy into fresh pages, and push the training data out.

use std::fs::File;
use std::io::{self, Write};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

/// What direct I/O asks of addresses and lengths, on nearly every disk. `PAGE` in
/// `flockstep-python/src/state.rs` aligns a snapshot's tensors to it.
const BLOCK: usize = 4096;

/// Writes `bytes` to the empty `file`: directly as far as their alignment and the file system
/// allow, and the rest as usual. The file must still be synced.
pub(super) fn write_all(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    let (blocks, usual) = (&bytes[..bytes.len() - bytes.len() % BLOCK], fcntl_getfl(file)?);
    let suits = !blocks.is_empty() && blocks.as_ptr().addr().is_multiple_of(BLOCK);
    let mut written = 0;
    if suits && fcntl_setfl(file, usual | OFlags::DIRECT).is_ok() {
        written = match file.write(blocks) {
            Err(error) if is_refusal(&error) => 0,
            written => written?,
        };
        fcntl_setfl(file, usual)?;
    }
    file.write_all(&bytes[written..])
}

/// Whether the same write may yet succeed through the cache.
fn is_refusal(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(
        Errno::from_io_error(error),
        Some(Errno::INVAL | Errno::INTR | Errno::FAULT | Errno::NOTSUP)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_whatever_its_alignment_and_length() {
        let mut memory = vec![0; 5 * BLOCK];
        fastrand::Rng::with_seed(1).fill(&mut memory);
        let aligned = &memory[memory.as_ptr().align_offset(BLOCK)..];
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("chunk");
        for start in [0, 1, 512] {
            for length in [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 7] {
                let bytes = &aligned[start..][..length];
                write_all(&File::create(&path).unwrap(), bytes).unwrap();
                assert_eq!(std::fs::read(&path).unwrap(), bytes, "{length} bytes from {start}");
            }
        }
    }
}
