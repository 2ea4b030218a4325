//! Files in a folder.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::{Stat, Store, is_hidden};

/// Deeper than any dataset, so a link that leads back to its own folder is an error.
const DEEPEST: usize = 32;

#[derive(Debug)]
pub(super) struct Local;

impl Store for Local {
    fn stat(&self, path: &str) -> io::Result<Option<Stat>> {
        let metadata = fs::metadata(if path.is_empty() { "." } else { path })?;
        if !metadata.is_dir() && !metadata.is_file() {
            let cause = "it is a pipe or a device, which cannot be read twice: give a file";
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        }
        Ok(metadata.is_file().then(|| stat(&metadata)))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<(String, Stat)>> {
        let mut files = Vec::new();
        walk(&Path::new(".").join(folder), "", &mut files)?;
        Ok(files)
    }

    fn read(&self, path: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        File::open(path)?.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }
}

/// A copy may keep a file's time of modification, but not that of its last change.
fn stat(file: &fs::Metadata) -> Stat {
    Stat { size: file.len(), version: format!("{} {}", file.ctime(), file.ctime_nsec()) }
}

fn walk(root: &Path, below: &str, files: &mut Vec<(String, Stat)>) -> io::Result<()> {
    let refuse = |cause: String| io::Error::new(io::ErrorKind::Unsupported, cause);
    if below.matches('/').count() > DEEPEST {
        return Err(refuse(format!("{below} is more than {DEEPEST} folders deep")));
    }
    for entry in fs::read_dir(root.join(below))? {
        let name = entry?.file_name().into_string();
        let name = name.map_err(|name| refuse(format!("the name {name:?} is not UTF-8")))?;
        let path = format!("{below}{name}");
        if is_hidden(&name) {
            continue;
        }
        match fs::metadata(root.join(&path)) {
            Ok(metadata) if metadata.is_dir() => walk(root, &format!("{path}/"), files)?,
            Ok(metadata) => files.push((path, stat(&metadata))),
            Err(error) => return Err(io::Error::new(error.kind(), format!("{path}: {error}"))),
        }
    }
    Ok(())
}
