//! Which files a location names.

use std::collections::HashSet;

use super::{Client, Stat, is_hidden};
use crate::{DataError, Format};

const COMPRESSED: [&str; 4] = [".gz", ".gzip", ".zst", ".zstd"];

/// Files, and the folder that their names start from.
pub(crate) struct Selection {
    /// It is empty, or ends in a slash.
    pub(crate) folder: String,
    pub(crate) files: Vec<(String, Stat)>,
}

impl Client {
    /// The files to read, in the order of their names. A folder gives those of `format`.
    pub(crate) fn select(&self, format: &Format) -> Result<Selection, DataError> {
        let (folder, leaf) = self.split()?;
        if !leaf.is_empty() && !leaf.contains('*') {
            let stat = self.stat(&self.path)?.unwrap_or_default();
            return Ok(Selection { folder, files: vec![(leaf.into(), stat)] });
        }
        let mut all = self.open_step(&folder, || self.store.list(&folder))?;
        all.retain(|(name, _)| {
            !name.split('/').any(is_hidden) && name != crate::Registration::FILE
        });
        all.sort_unstable();
        let mut extensions = format.extensions();
        // Many JSON Lines are saved as `.json`, but so is what describes them.
        if *format == Format::JsonLines && !all.iter().any(|(name, _)| has_ending(name, extensions))
        {
            extensions = &["jsonl", "ndjson", "json"];
        }
        let names = HashSet::<String>::from_iter(all.iter().map(|(name, _)| name.clone()));
        if leaf.is_empty() && names.contains("dataset_dict.json") {
            let location = self.show(&self.path);
            return Err(DataError::setup(format_args!(
                "{location} has a folder for each split: name one, such as train"
            )));
        }
        // A file that is there in several packings counts once. The plain one comes first.
        let mut seen = HashSet::new();
        let wanted = |(name, _): &(String, Stat)| match leaf {
            "" => {
                has_ending(name, extensions)
                    && !is_scratch(name, &names)
                    && seen.insert(unpacked(name).unwrap_or(name).to_owned())
            }
            _ => !name.contains('/') && matches(leaf, name),
        };
        let (files, others): (Vec<_>, Vec<_>) = all.into_iter().partition(wanted);
        let (location, endings) = (self.show(&self.path), extensions.join(" or ."));
        match (files.is_empty(), leaf.is_empty(), others.first()) {
            (true, true, Some((other, _))) => Err(DataError::setup(format_args!(
                "{location} has no .{endings} file; to read others, such as {other}, end the \
                 location with a pattern, such as /*"
            ))),
            (true, ..) => Err(DataError::setup(format_args!("there is no file at {location}"))),
            (false, true, Some((other, _))) => {
                let count = others.len();
                tracing::warn!("{location}: {count} files, such as {other}, are left out");
                Ok(Selection { folder, files })
            }
            _ => Ok(Selection { folder, files }),
        }
    }

    /// The location's folder, and the file or the pattern in it, if it names one.
    fn split(&self) -> Result<(String, &str), DataError> {
        let path = &self.path;
        let (folder, leaf) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        if leaf.is_empty() || leaf.contains('*') || self.size(path)?.is_some() {
            Ok((folder.into(), leaf))
        } else {
            Ok((self.folder(), ""))
        }
    }
}

/// The name of a compressed file without its last ending.
pub(crate) fn unpacked(name: &str) -> Option<&str> {
    let (stem, ending) = name.split_at(name.rfind('.')?);
    COMPRESSED.iter().any(|known| ending.eq_ignore_ascii_case(known)).then_some(stem)
}

/// Whether it is what Hugging Face's `map` or `shuffle` has left beside a saved dataset.
fn is_scratch(name: &str, all: &HashSet<String>) -> bool {
    let (folder, leaf) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
    leaf.starts_with("cache-") && all.contains(&format!("{folder}dataset_info.json"))
}

fn has_ending(name: &str, endings: &[&str]) -> bool {
    let own = unpacked(name).unwrap_or(name).rsplit_once('.');
    own.is_some_and(|(_, own)| endings.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let (first, last) = (parts.next().unwrap_or_default(), parts.next_back().unwrap_or_default());
    let middle = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}
