//! What a scan learns of a dataset, and what a saved registration holds.

use std::fmt::Display;
use std::ops::Range;

use flockstep_core::Digest;
use serde::{Deserialize, Serialize};

use crate::error::Flaw;
use crate::format::{Dialect, Format};
use crate::packed::Packed;

pub(crate) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) version: u32,
    pub(crate) identity: Digest,
    #[serde(flatten)]
    pub(crate) format: Format,
    pub(crate) files: Vec<File>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct File {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) dialect: Dialect,
    pub(crate) shards: Vec<Microshard>,
    /// With it, the microshards are ranges of what the file unpacks to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) packed: Option<Packed>,
}

/// A range of one file that holds whole samples.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Microshard {
    pub(crate) bytes: Range<u64>,
    pub(crate) line: u64,
    pub(crate) samples: u64,
    pub(crate) hash: Digest,
}

impl Manifest {
    pub(crate) fn parse(text: &[u8]) -> Result<Self, Flaw> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(text).map_err(damaged)?;
        if version != VERSION {
            return Err(damaged(format_args!("it has version {version}, and this is {VERSION}")));
        }
        let manifest: Self = serde_json::from_slice(text).map_err(damaged)?;
        match manifest.files.iter().find(|file| !file.is_sound()) {
            Some(File { name, .. }) => Err(damaged(format_args!("see its entry for {name:?}"))),
            None => Ok(manifest),
        }
    }
}

impl File {
    /// The numbers of microshards in each run that is best read in order.
    pub(crate) fn runs(&self) -> impl Iterator<Item = u32> {
        let section = |shard: &Microshard| Some(self.packed.as_ref()?.section(shard.bytes.start));
        let runs =
            self.shards.chunk_by(move |a, b| section(a).is_some() && section(a) == section(b));
        runs.map(|run| run.len() as u32)
    }

    fn is_sound(&self) -> bool {
        let fits = |Microshard { bytes, .. }: &Microshard| {
            bytes.start <= bytes.end && (self.packed.is_some() || bytes.end <= self.size)
        };
        !self.name.split('/').any(|part| ["", ".."].contains(&part))
            && self.shards.iter().all(fits)
            && self.dialect.table().is_none_or(|table| table.width() > 0)
    }
}

fn damaged(cause: impl Display) -> Flaw {
    Flaw::whole(format_args!("it is not a sound registration: {cause}"))
}
