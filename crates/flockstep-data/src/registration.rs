//! A dataset in files: where they are, what they hold, and how they are cut.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use flockstep_core::Digest;

use crate::index::Index;
use crate::manifest::{File, Manifest};
use crate::upstream::Client;
use crate::{Cache, DataError, Format, Upstream, scan};

/// Files of fewer bytes in all are scanned in less time than it is worth to keep an index.
const LEAST_INDEXED: u64 = 1 << 20;
/// The requests that are made at once to check a registration's files.
const CHECKS: usize = 16;

/// How files are read and cut into microshards. It converts from a format.
#[derive(Debug, Clone)]
#[must_use]
pub struct Plan {
    pub(crate) format: Format,
    pub(crate) encoding: Option<String>,
    pub(crate) shard_size: u64,
}

impl Plan {
    /// Reads files of `format` in UTF-8, and cuts them every 2 MiB.
    pub fn new(format: impl Into<Format>) -> Self {
        Self { format: format.into(), encoding: None, shard_size: 2 << 20 }
    }

    /// Sets the encoding of text that has no byte-order mark, such as `windows-1252`.
    pub fn encoding(self, name: impl Into<String>) -> Self {
        Self { encoding: Some(name.into()), ..self }
    }

    /// Ends a microshard once its samples take this many bytes in memory.
    pub fn shard_size(self, bytes: u64) -> Self {
        Self { shard_size: bytes, ..self }
    }
}

impl<F: Into<Format>> From<F> for Plan {
    fn from(format: F) -> Self {
        Self::new(format)
    }
}

/// A dataset's upstream, the identity of its content, and the hash of each of its microshards.
pub struct Registration {
    pub(crate) link: Arc<Client>,
    pub(crate) folder: String,
    pub(crate) manifest: Manifest,
}

impl Registration {
    /// The name under which [`load`](Self::load) looks for a saved registration.
    pub const FILE: &str = "flockstep.json";

    /// Reads all of `upstream` once, and checks every sample. The result is kept, so that no other
    /// worker and no later run reads the same files for it again.
    pub fn scan(upstream: impl Into<Upstream>, plan: impl Into<Plan>) -> Result<Self, DataError> {
        let (link, plan) = (Arc::new(upstream.into().connect()?), plan.into());
        let found = link.select(&plan.format)?;
        let index = link.index.get_or_init(|| {
            if found.files.iter().map(|(_, stat)| stat.size).sum::<u64>() < LEAST_INDEXED {
                return Index::default();
            }
            let all = (env!("CARGO_PKG_VERSION"), link.location(), &plan, &found.files);
            let cache = link.cache.clone().unwrap_or_else(|| Cache::for_user(0));
            Index::new(Digest::of(format!("{all:?}").as_bytes()), cache.folder())
        });
        let manifest = index.get(|progress| scan::all(&link, &found, &plan, progress))?;
        Ok(Self { link, folder: found.folder, manifest })
    }

    /// Writes this to `path`, so that workers need not scan. It holds no location and no secret.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), DataError> {
        let path = path.as_ref();
        let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
        let write = || {
            std::fs::write(&partial, serde_json::to_vec(&self.manifest)?)?;
            std::fs::rename(&partial, path)
        };
        write().map_err(|error| {
            _ = std::fs::remove_file(&partial);
            DataError::setup(format_args!("cannot write {}: {error}", path.display()))
        })
    }

    /// The registration that is saved as [`FILE`](Self::FILE) in the folder `upstream`.
    pub fn load(upstream: impl Into<Upstream>) -> Result<Self, DataError> {
        let link = upstream.into().connect()?;
        let folder = link.folder();
        let manifest = read_manifest(&link, &format!("{folder}{}", Self::FILE))?;
        Self { link: link.into(), folder, manifest }.checked()
    }

    /// The registration that is saved at `saved`, whose files are in the folder `upstream`.
    pub fn load_from(
        saved: impl Into<Upstream>,
        upstream: impl Into<Upstream>,
    ) -> Result<Self, DataError> {
        let (saved, link) = (saved.into().connect()?, upstream.into().connect()?);
        let (manifest, folder) = (read_manifest(&saved, saved.path())?, link.folder());
        Self { link: link.into(), folder, manifest }.checked()
    }

    /// A hash of the samples, in order. It does not depend on how or where the files were saved.
    pub fn identity(&self) -> String {
        format!("{:.32}", self.manifest.identity)
    }

    /// How its files are read.
    pub fn format(&self) -> &Format {
        &self.manifest.format
    }

    /// The names of a table's columns. There are none without a header.
    pub fn columns(&self) -> &[String] {
        let table = self.manifest.files.first().and_then(|file| file.dialect.table());
        table.map_or(&[], |table| &table.names)
    }

    /// Finds files that are missing or of another size. Other changes show when a hash fails.
    fn checked(self) -> Result<Self, DataError> {
        let check = |file: &File| {
            let path = format!("{}{}", self.folder, file.name);
            let cause = match self.link.size(&path)? {
                Some(size) if size == file.size => return Ok(()),
                Some(size) => format!("it has {size} bytes, not {}", file.size),
                None => "it is gone".into(),
            };
            Err(DataError::Changed { file: self.link.show(&path), cause })
        };
        let files = &self.manifest.files;
        std::thread::scope(|scope| {
            let shares = files.chunks(files.len().div_ceil(CHECKS).max(1));
            let checks: Vec<_> =
                shares.map(|share| scope.spawn(|| share.iter().try_for_each(check))).collect();
            checks.into_iter().try_for_each(|check| check.join().expect("a check does not panic"))
        })?;
        Ok(self)
    }

    pub(crate) fn upstream(&self) -> String {
        self.link.location()
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Registration");
        fields.field("upstream", &self.upstream()).field("identity", &self.identity()).finish()
    }
}

fn read_manifest(link: &Client, path: &str) -> Result<Manifest, DataError> {
    let location = link.show(path);
    let missing = || DataError::setup(format_args!("there is no registration at {location}"));
    let text = link.read(path, 0..link.size(path)?.ok_or_else(missing)?)?;
    Manifest::parse(&text).map_err(|flaw| flaw.of(&location))
}
