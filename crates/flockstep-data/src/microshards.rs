//! Fetches, checks and reads the microshards of a registration.

use std::sync::{Arc, Weak};

use flockstep_core::Digest;
use memmap2::MmapMut;
use parking_lot::Mutex;

use crate::error::Flaw;
use crate::format::Input;
use crate::manifest::{File, Microshard};
use crate::packed::{Cursor, Packed, Pieces};
use crate::pipeline::Payload;
use crate::record::Origin;
use crate::starts::Starts;
use crate::{DataError, Record, Registration};

/// A cursor at the end of a microshard. It lasts as long as that is in memory, or until a later
/// microshard of the same run takes it.
type Parked = Mutex<Option<Cursor>>;
/// The cursors of one run, by the microshards that they follow.
type Cursors = Vec<(usize, Weak<Parked>)>;

pub(crate) struct Microshards {
    registration: Registration,
    files: Starts,
    runs: Starts,
    /// One microshard of a run is read at a time, or the next would start from the beginning.
    parked: Vec<Mutex<Cursors>>,
}

impl Microshards {
    pub(crate) fn new(registration: Registration) -> Self {
        let files = &registration.manifest.files;
        let runs = Starts::new(files.iter().flat_map(File::runs).map(u64::from));
        let parked = (0..runs.runs()).map(|_| Mutex::default()).collect();
        let files = Starts::new(files.iter().map(|file| file.shards.len() as u64));
        Self { registration, files, runs, parked }
    }

    /// The samples in each.
    pub(crate) fn sizes(&self) -> Vec<u64> {
        let files = self.registration.manifest.files.iter();
        files.flat_map(|file| &file.shards).map(|shard| shard.samples).collect()
    }

    /// The microshards in each run.
    pub(crate) fn runs(&self) -> Vec<u32> {
        (0..self.runs.runs()).map(|run| self.runs.size(run) as u32).collect()
    }

    pub(crate) fn read(&self, number: usize) -> Result<Samples, DataError> {
        let Registration { link, folder, manifest } = &self.registration;
        let (file, place) = self.files.locate(number as u64).expect("the pipeline has its number");
        let file = &manifest.files[file];
        let (shard, path) = (&file.shards[place as usize], format!("{folder}{}", file.name));
        let origin = Origin { location: link.show(&path), dialect: file.dialect.clone() };
        let (raw, cursor) = match &file.packed {
            None => {
                let what = format!("microshard {number}");
                (link.fetch(&what, &path, shard.bytes.clone(), shard.hash)?, Arc::default())
            }
            Some(packed) => {
                let pieces =
                    Pieces::new(link.clone(), path, file.size, Some(packed.pieces.clone()));
                self.unpack(number, shard, packed, pieces)
                    .map_err(|flaw| flaw.of(&origin.location))?
            }
        };

        let (mut contents, mut ends) = (Vec::with_capacity(raw.len()), Vec::new());
        let input = Input::of(shard.bytes.start, raw);
        let read = manifest.format.read(&file.dialect, input, shard.line, &mut |sample| {
            contents.extend_from_slice(sample.content);
            ends.push((contents.len(), sample.line));
        });
        read.map_err(|flaw| flaw.of(&origin.location))?;
        let mut pages = MmapMut::map_anon(contents.len()).map_err(DataError::setup)?;
        pages.copy_from_slice(&contents);
        Ok(Samples {
            contents: pages,
            ends: ends.into(),
            origin: Arc::new(origin),
            _cursor: cursor,
        })
    }

    fn unpack(
        &self,
        number: usize,
        shard: &Microshard,
        packed: &Packed,
        pieces: Pieces,
    ) -> Result<(Vec<u8>, Arc<Parked>), Flaw> {
        let (run, _) = self.runs.locate(number as u64).expect("runs cover the microshards");
        let mut parked = self.parked[run].lock();
        parked.retain(|(_, cursor)| cursor.strong_count() > 0);
        parked.sort_unstable_by_key(|(after, _)| *after);
        let before = parked.iter().rev().filter(|(after, _)| *after < number);
        let found = before.filter_map(|(_, cursor)| cursor.upgrade()?.lock().take()).next();
        let open = || packed.open(self.registration.format(), pieces, shard.bytes.start);
        let locate = |flaw| match flaw {
            Flaw::Input(DataError::Unavailable { what, cause }) => {
                let what =
                    format!("microshard {number}, from record {}, as it needs {what}", shard.line);
                Flaw::Input(DataError::Unavailable { what, cause })
            }
            flaw => flaw,
        };
        let mut cursor = found.map_or_else(open, Ok).map_err(locate)?;
        let raw = cursor.read(shard.bytes.clone()).map_err(locate)?;
        if Digest::of(&raw) != shard.hash {
            return Err(Flaw::unregistered());
        }
        let goes_on = number as u64 + 1 < self.runs.range(run).end;
        let cursor = Arc::new(Mutex::new(goes_on.then_some(cursor)));
        parked.push((number, Arc::downgrade(&cursor)));
        Ok((raw, cursor))
    }
}

/// The samples of one microshard, end to end.
pub(crate) struct Samples {
    /// In pages of their own: on the heap, those that have gone would leave holes that add up.
    contents: MmapMut,
    /// Where each sample ends, and the line that it starts on.
    ends: Box<[(usize, u64)]>,
    origin: Arc<Origin>,
    _cursor: Arc<Parked>,
}

impl Payload for Samples {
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
