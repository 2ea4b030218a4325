//! Replaces the run directory's files whole, even against a leader that was deposed meanwhile.
//!
//! An elected writer makes its draft, checks that it leads, and only then renames the draft. Its
//! successor deletes all drafts before it writes. So a writer that froze after its check finds
//! nothing to rename.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::Serialize;

use super::{RunDirError, failed_to};

const DRAFT: &str = ".flockstep";
/// A leader's draft is gone only if a deposed one woke up and swept, which each does once.
const TRIES: u32 = 3;

/// The right to write, which may end at any moment.
pub trait Fence: std::fmt::Debug {
    /// Fails once it has ended.
    fn check(&self) -> Result<(), RunDirError>;
    /// Whether another may be writing too, so that each draft needs a name of its own.
    fn has_rivals(&self) -> bool {
        true
    }
}

pub(crate) fn replace_json(
    dir: &Path,
    name: &str,
    value: &impl Serialize,
    fence: &dyn Fence,
) -> Result<(), RunDirError> {
    let text = serde_json::to_string_pretty(value).map_err(io::Error::from);
    replace(dir, name, &(text.map_err(failed_to("write", &dir.join(name)))? + "\n"), fence)
}

/// Makes `text` the durable content of the file `name`, whole or not at all.
pub fn replace(dir: &Path, name: &str, text: &str, fence: &dyn Fence) -> Result<(), RunDirError> {
    let path = dir.join(name);
    let own = fence.has_rivals().then(|| format!(".{:016x}", fastrand::u64(..)));
    let draft = dir.join(format!(".{name}{}{DRAFT}", own.unwrap_or_default()));
    let failed = failed_to("write", &path);
    let write = || {
        let mut tries = 1;
        loop {
            let mut file = File::create(&draft).map_err(&failed)?;
            file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).map_err(&failed)?;
            fence.check()?;
            match fs::rename(&draft, &path) {
                Err(error) if error.kind() == ErrorKind::NotFound && tries < TRIES => tries += 1,
                renamed => {
                    return renamed.and_then(|()| File::open(dir)?.sync_all()).map_err(&failed);
                }
            }
        }
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Deletes the drafts of all earlier writers, dead or deposed.
pub(crate) fn sweep(dir: &Path) -> Result<(), RunDirError> {
    for entry in fs::read_dir(dir).map_err(failed_to("list", dir))? {
        let path = entry.map_err(failed_to("list", dir))?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_draft = [super::RECORD, super::CONFIG, super::SUMMARY]
            .iter()
            .any(|file| name.starts_with(&format!(".{file}.")) && name.ends_with(DRAFT));
        match is_draft.then(|| fs::remove_file(&path)) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => {
                return Err(failed_to("remove", &path)(error));
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::run_dir::RECORD;

    /// Its first check passes, and then `meanwhile` happens.
    struct Frozen<'a> {
        meanwhile: Cell<Option<&'a dyn Fn()>>,
        still_leads: bool,
    }

    impl std::fmt::Debug for Frozen<'_> {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("Frozen")
        }
    }

    impl Fence for Frozen<'_> {
        fn check(&self) -> Result<(), RunDirError> {
            let first = self.meanwhile.take().map(|meanwhile| meanwhile()).is_some();
            let deposed = || RunDirError::Deposed("its lease is over".into());
            (first || self.still_leads).then_some(()).ok_or_else(deposed)
        }
    }

    #[test]
    fn a_writer_that_was_deposed_after_its_check_changes_nothing_and_a_leader_is_not_stopped() {
        for (still_leads, survivor) in [(false, "the other's"), (true, "its own")] {
            let dir = tempfile::tempdir().unwrap();
            let other = || {
                sweep(dir.path()).unwrap();
                replace(
                    dir.path(),
                    RECORD,
                    "the other's",
                    &Frozen { meanwhile: Cell::new(None), still_leads: true },
                )
                .unwrap();
            };
            let fence = Frozen { meanwhile: Cell::new(Some(&other)), still_leads };
            let result = replace(dir.path(), RECORD, "its own", &fence);
            assert_eq!(matches!(result, Err(RunDirError::Deposed(_))), !still_leads);
            assert_eq!(fs::read_to_string(dir.path().join(RECORD)).unwrap(), survivor);
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        }
    }
}
