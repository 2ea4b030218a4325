//! WebDataset: a tar file in which neighbours whose names agree up to the first dot are a sample.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use rmp::encode as pack;

use super::{Each, Input, LARGEST_SAMPLE, Sample};
use crate::error::Flaw;

const BLOCK: u64 = 512;
/// More zeros than this are no padding, but what an unfinished download has left.
const MOST_PADDING: u64 = 66 << 10;
const UNFILLED: &str = "it has a long run of zeros, so it was cut short";

struct Group {
    key: String,
    /// By their endings, so that their order in the file does not matter.
    members: BTreeMap<String, Vec<u8>>,
    bytes: Range<u64>,
}

/// Gives each sample as a MessagePack map, from `__key__` and from each member's ending.
pub(super) fn read(mut input: Input, first: u64, each: Each) -> Result<(), Flaw> {
    let mut number = first;
    let read = groups(&mut input, &mut |group| {
        each(Sample { content: &group.pack()?, line: number, bytes: group.bytes });
        number += 1;
        Ok(())
    });
    let cause = match read {
        Ok(end) if input.is_whole() && input.offset() < end + BLOCK => "it was cut short".into(),
        Ok(end) if input.offset() > end + MOST_PADDING => UNFILLED.into(),
        Ok(_) => return Ok(()),
        Err(error) => match error.downcast::<Flaw>() {
            Ok(flaw) => return Err(flaw),
            // The library quotes what it took for a name.
            Err(error) => error.to_string().escape_debug().take(200).collect::<String>(),
        },
    };
    Err(Flaw::whole(format_args!("record {number} cannot be read from the tar file: {cause}")))
}

/// Returns where the last entry ends.
fn groups(input: &mut Input, each: &mut dyn FnMut(Group) -> io::Result<()>) -> io::Result<u64> {
    let (base, is_whole) = (input.offset(), input.is_whole());
    let mut archive = tar::Archive::new(input);
    // Files that were joined have an end in their middle.
    archive.set_ignore_zeros(true);
    let (mut open, mut end) = (None::<Group>, base);
    for entry in archive.entries()? {
        let (mut entry, start) = (entry?, end);
        if base + entry.raw_header_position() > start + MOST_PADDING {
            return Err(io::Error::other(UNFILLED));
        }
        end = (base + entry.raw_file_position())
            .saturating_add(entry.size().div_ceil(BLOCK).saturating_mul(BLOCK));
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let path = path.trim_start_matches("./");
        let (kind, name) = (entry.header().entry_type(), path.rsplit('/').next().unwrap_or(path));
        if kind.is_dir()
            || kind.is_pax_global_extensions()
            || name.starts_with('.')
            || path.starts_with("__MACOSX/")
            || path.split('/').next().is_some_and(|it| it.starts_with("__") && it.ends_with("__"))
        {
            continue;
        }
        if !kind.is_file() {
            return Err(io::Error::other(format!("{path} is a link or a device, and not a file")));
        }
        let Some((_, ending)) = name.split_once('.') else {
            if is_whole {
                tracing::warn!("{path} in a tar file has no ending, so it is part of no sample");
            }
            continue;
        };
        let key = &path[..path.len() - ending.len() - 1];
        open.take_if(|group| group.key != key).map(&mut *each).transpose()?;
        let new = || Group { key: key.into(), members: BTreeMap::new(), bytes: start..end };
        let group = open.get_or_insert_with(new);
        group.bytes.end = end;
        if end - group.bytes.start > LARGEST_SAMPLE as u64 {
            let limit = LARGEST_SAMPLE >> 20;
            return Err(io::Error::other(format!("{key} is larger than {limit} MiB")));
        }
        let mut content = vec![0; entry.size() as usize];
        entry.read_exact(&mut content).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other(format!("it was cut short in {path}")),
            _ => error,
        })?;
        if group.members.insert(ending.to_lowercase(), content).is_some() {
            return Err(io::Error::other(format!("{path} is in it twice")));
        }
    }
    open.map(each).transpose()?;
    Ok(end)
}

impl Group {
    fn pack(&self) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        pack::write_map_len(&mut out, self.members.len() as u32 + 1)?;
        pack::write_str(&mut out, "__key__")?;
        pack::write_str(&mut out, &self.key)?;
        for (ending, content) in &self.members {
            pack::write_str(&mut out, ending)?;
            pack::write_bin(&mut out, content)?;
        }
        Ok(out)
    }
}
