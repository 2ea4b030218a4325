//! A dataset in files: where they are, what they hold, and how they are cut.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use crate::error::Flaw;
use crate::format::Input;
use crate::manifest::{File, Manifest, VERSION};
use crate::record::Origin;
use crate::upstream::Client;
use crate::{DataError, Format, Record, Upstream};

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
    link: Client,
    folder: String,
    manifest: Manifest,
    /// For each microshard, its file and its place among that file's.
    shards: Vec<(usize, usize)>,
}

impl Registration {
    /// The name under which [`load`](Self::load) looks for a saved registration.
    pub const FILE: &str = "flockstep.json";

    /// Reads all of `upstream` once, and checks every sample.
    pub fn scan(upstream: impl Into<Upstream>, plan: impl Into<Plan>) -> Result<Self, DataError> {
        let (link, plan) = (upstream.into().connect()?, plan.into());
        let found = link.select(plan.format.extensions())?;
        let manifest = Manifest::scan(&link, &found.folder, found.files, plan)?;
        Ok(Self::new(link, found.folder, manifest))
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
        Self::new(link, folder, manifest).checked()
    }

    /// The registration that is saved at `saved`, whose files are in the folder `upstream`.
    pub fn load_from(
        saved: impl Into<Upstream>,
        upstream: impl Into<Upstream>,
    ) -> Result<Self, DataError> {
        let (saved, link) = (saved.into().connect()?, upstream.into().connect()?);
        let (manifest, folder) = (read_manifest(&saved, saved.path())?, link.folder());
        Self::new(link, folder, manifest).checked()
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

    fn new(link: Client, folder: String, manifest: Manifest) -> Self {
        let files = manifest.files.iter().enumerate();
        let shards = files.flat_map(|(at, file)| (0..file.shards.len()).map(move |n| (at, n)));
        Self { shards: shards.collect(), link, folder, manifest }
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

    pub(crate) fn sizes(&self) -> Vec<u64> {
        self.manifest.files.iter().flat_map(|file| &file.shards).map(|s| s.samples).collect()
    }

    /// Fetches, verifies and reads microshard `number`.
    pub(crate) fn read(&self, number: usize) -> Result<Samples, DataError> {
        let (file, place) = self.shards[number];
        let file = &self.manifest.files[file];
        let (shard, path) = (&file.shards[place], format!("{}{}", self.folder, file.name));
        let raw = self.link.fetch(number, &path, shard.bytes.clone(), shard.hash)?;

        let origin = Origin { location: self.link.show(&path), dialect: file.dialect.clone() };
        let (mut contents, mut ends) = (Vec::with_capacity(raw.len()), Vec::new());
        let input = Input::of(shard.bytes.start, raw);
        let read = self.format().read(&file.dialect, input, shard.line, &mut |sample| {
            contents.extend_from_slice(sample.content);
            ends.push((contents.len(), sample.line));
        });
        read.map_err(|flaw| flaw.of(&origin.location))?;
        Ok(Samples { contents: contents.into(), ends: ends.into(), origin: Arc::new(origin) })
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Registration");
        fields.field("upstream", &self.upstream()).field("identity", &self.identity()).finish()
    }
}

fn read_manifest(link: &Client, path: &str) -> Result<Manifest, DataError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let location = link.show(path);
    let missing = || DataError::setup(format_args!("there is no registration at {location}"));
    let text = link.read(path, 0..link.size(path)?.ok_or_else(missing)?)?;
    let damaged = |cause: &dyn fmt::Display| {
        Flaw::whole(format_args!("it is not a sound registration: {cause}")).of(&location)
    };
    let Versioned { version } = serde_json::from_slice(&text).map_err(|error| damaged(&error))?;
    if version != VERSION {
        return Err(damaged(&format_args!("it has version {version}, and this is {VERSION}")));
    }
    let manifest: Manifest = serde_json::from_slice(&text).map_err(|error| damaged(&error))?;
    for File { name, size, dialect, shards } in &manifest.files {
        let sound = !name.split('/').any(|part| ["", ".."].contains(&part))
            && shards.iter().all(|shard| shard.bytes.end <= *size)
            && dialect.table().is_none_or(|table| table.width() > 0);
        if !sound {
            return Err(damaged(&format_args!("see its entry for {name:?}")));
        }
    }
    Ok(manifest)
}

/// The samples of one microshard, packed.
pub(crate) struct Samples {
    contents: Box<[u8]>,
    /// Where each sample ends, and the line that it starts on.
    ends: Box<[(usize, u64)]>,
    origin: Arc<Origin>,
}

impl crate::pipeline::Payload for Samples {
    type Sample = Record;

    fn len(&self) -> usize {
        self.ends.len()
    }

    fn sample(&self, index: usize) -> Record {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before].0);
        let (end, line) = self.ends[index];
        Record { content: self.contents[start..end].into(), line, origin: self.origin.clone() }
    }
}
