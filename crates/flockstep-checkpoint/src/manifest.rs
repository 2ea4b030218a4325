//! The file that makes an artifact exist.
//!
//! These types are the stored format, so they borrow none of core's, whose fields may change. In
//! every version a manifest starts with its checksum and has a `format`. The checksum covers the
//! version, so a flipped bit is never mistaken for a newer release.

use std::collections::BTreeMap;
use std::ops::Range;

use flockstep_core::audit::Trust;
use flockstep_core::config::Length;
use flockstep_core::message::checkpoint::{CheckpointError, Descriptor, FORMAT};
use flockstep_core::window::Ledger;
use flockstep_core::workload::Hashes;
use flockstep_core::{DType, Digest, Head, Lead, Position, WorkerId};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ArtifactId;
use crate::backend::LARGEST_CHUNK;
use crate::error::{Damage, Fault, Result, refused};
use crate::weights::DTYPES;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u32,
    pub(crate) id: String,
    pub(crate) commit: Commit,
    pub(crate) digest: Digest,
    pub(crate) revision: Value,
    patches: Value,
    schedule: Option<Span>,
    workers: Vec<u32>,
    /// Floats are the shortest decimals that read back as the same. JSON's have no infinity.
    metrics: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) base: Option<Base>,
    pub(crate) values: BTreeMap<String, String>,
    pub(crate) aliases: BTreeMap<String, String>,
    pub(crate) tensors: Sections<Entries>,
}

/// A stored [`Head`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Commit {
    term: u64,
    step: u64,
    epoch: u64,
    offset: u64,
    pub(crate) chain: Digest,
    loss: Option<String>,
    reproducible: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    windows: Option<Windows>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    lead: Option<Streak>,
    #[serde(default)]
    attempt: u64,
    /// A checkpoint that has none is taken on trust.
    #[serde(default)]
    audits: Option<Audits>,
}

/// A stored [`Trust`].
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Audits {
    last: u64,
    marks: [u64; 2],
    #[serde(default)]
    next: u64,
    audited: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Streak {
    of: u64,
    score: Option<String>,
    waited: u32,
}

/// A stored [`Ledger`]: all windows below the `cursor` are merged, but for the `outstanding`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Windows {
    cursor: u64,
    outstanding: Vec<Range<u64>>,
}

/// A stored [`Length`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Span {
    Steps(u64),
    Epochs(u64),
}

/// What a delta says of the checkpoint that it changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Base {
    pub(crate) chain: Digest,
    pub(crate) digest: Digest,
    pub(crate) removed: Sections<Vec<String>>,
}

/// Something for each of the three kinds of tensor.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Sections<T> {
    pub(crate) model: T,
    pub(crate) state: T,
    pub(crate) frozen: T,
}

impl<T> Sections<T> {
    pub(crate) fn each(&self) -> [&T; 3] {
        [&self.model, &self.state, &self.frozen]
    }

    pub(crate) fn each_mut(&mut self) -> [&mut T; 3] {
        [&mut self.model, &mut self.state, &mut self.frozen]
    }
}

pub(crate) type Entries = BTreeMap<String, Entry>;

impl Sections<Entries> {
    /// The digest of the state that has these tensors and `values`.
    pub(crate) fn digest(&self, values: &BTreeMap<String, String>) -> Digest {
        self.hashes(values).digest()
    }

    pub(crate) fn hashes(&self, values: &BTreeMap<String, String>) -> Hashes {
        let hash = |(name, entry): (&String, &Entry)| (name.clone(), entry.digest);
        let tensors = [&self.model, &self.state].map(|all| all.iter().map(hash).collect());
        Hashes { tensors, ..Hashes::new(values) }
    }
}

/// A stored tensor, whose bytes are its pieces end to end.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) dtype: String,
    pub(crate) shape: Vec<usize>,
    /// Its [`Tensor::digest`](flockstep_core::Tensor::digest), unless it is frozen.
    pub(crate) digest: Option<Digest>,
    pub(crate) pieces: Vec<Piece>,
}

/// A run of bytes in a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub(crate) chunk: Digest,
    pub(crate) offset: usize,
    pub(crate) length: usize,
}

impl Entry {
    pub(crate) fn dtype(&self) -> Result<DType, Damage> {
        let known = DTYPES.iter().map(|&(dtype, _)| dtype).find(|dtype| dtype.name() == self.dtype);
        known.ok_or_else(|| format!("there is no type {:?}", self.dtype))
    }

    /// The bytes that its type and shape call for.
    pub(crate) fn size(&self) -> Result<usize, Damage> {
        let size = self.shape.iter().try_fold(self.dtype()?.size(), |size, &n| size.checked_mul(n));
        size.ok_or_else(|| "its shape is too large".into())
    }

    pub(crate) fn check(&self) -> Result<(), Damage> {
        if self.pieces.iter().any(|p| p.offset.saturating_add(p.length) > LARGEST_CHUNK) {
            return Err("a piece lies outside its chunk".into());
        }
        if self.pieces.iter().map(|piece| piece.length).sum::<usize>() != self.size()? {
            return Err("its pieces do not fill its shape".into());
        }
        Ok(())
    }
}

impl Manifest {
    /// The manifest of a checkpoint, as yet with nothing in it.
    pub(crate) fn new(descriptor: &Descriptor) -> Result<Self> {
        let ledger = descriptor.head.windows;
        let windows = (ledger != Ledger::EMPTY)
            .then(|| Windows { cursor: ledger.cursor(), outstanding: ledger.outstanding() });
        let Head {
            term,
            step,
            position: Position { epoch, offset },
            chain,
            loss,
            reproducible,
            ..
        } = descriptor.head;
        let loss = loss.map(|loss| format!("{loss:?}"));
        let lead = descriptor.head.lead.map(|Lead { of, score, waited }| Streak {
            of,
            score: score.map(|score| format!("{score:?}")),
            waited,
        });
        let (attempt, Trust { last, marks, audited, next }) =
            (descriptor.head.attempt, descriptor.head.trust);
        let audits = Some(Audits { last, marks, audited, next });
        let span = |length| match length {
            Length::Steps(steps) => Span::Steps(steps),
            Length::Epochs(epochs) => Span::Epochs(epochs),
        };
        Ok(Self {
            format: FORMAT,
            id: ArtifactId::full(step).to_string(),
            commit: Commit {
                term,
                step,
                epoch,
                offset,
                chain,
                loss,
                reproducible,
                windows,
                lead,
                attempt,
                audits,
            },
            digest: descriptor.digest,
            revision: serde_json::to_value(&descriptor.revision).map_err(refused)?,
            patches: serde_json::to_value(&descriptor.patches).map_err(refused)?,
            schedule: descriptor.schedule_length.map(span),
            workers: descriptor.workers.iter().map(|worker| worker.0).collect(),
            metrics: descriptor
                .metrics
                .iter()
                .map(|(k, v)| (k.clone(), format!("{v:?}")))
                .collect(),
            base: None,
            values: BTreeMap::new(),
            aliases: BTreeMap::new(),
            tensors: Sections::default(),
        })
    }

    /// The descriptor, but for its pin, which is a file of its own.
    pub(crate) fn descriptor(&self) -> Result<Descriptor, Damage> {
        let Commit {
            term, step, epoch, offset, chain, ref loss, reproducible, ref windows, ..
        } = self.commit;
        let Windows { cursor, outstanding } = windows.clone().unwrap_or_default();
        let windows = Ledger::new(cursor, &outstanding)
            .ok_or_else(|| "its windows are too far apart".to_owned())?;
        let float = |text: &String| text.parse::<f64>().map_err(malformed);
        let loss = loss.as_ref().map(float).transpose()?;
        let mut head = Head::START;
        (head.term, head.step, head.position) = (term, step, Position { epoch, offset });
        (head.windows, head.chain, head.loss, head.reproducible) =
            (windows, chain, loss, reproducible);
        if let Some(Streak { of, ref score, waited }) = self.commit.lead {
            head.lead = Some(Lead { of, score: score.as_ref().map(float).transpose()?, waited });
        }
        (head.attempt, head.trust) = (self.commit.attempt, Trust::at(step));
        if let Some(Audits { last, marks, audited, next }) = self.commit.audits {
            head.trust = Trust { last, marks, audited, next };
        }
        let mut descriptor = Descriptor::new(head, self.digest);
        descriptor.revision = Deserialize::deserialize(&self.revision).map_err(malformed)?;
        descriptor.patches = Deserialize::deserialize(&self.patches).map_err(malformed)?;
        descriptor.schedule_length = self.schedule.as_ref().map(|span| match *span {
            Span::Steps(steps) => Length::Steps(steps),
            Span::Epochs(epochs) => Length::Epochs(epochs),
        });
        descriptor.workers = self.workers.iter().copied().map(WorkerId).collect();
        for (name, value) in &self.metrics {
            descriptor.metrics.insert(name.clone(), float(value)?);
        }
        Ok(descriptor)
    }

    /// Every piece, with the name of its tensor.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (&String, &Piece)> {
        let entries = self.tensors.each().into_iter().flatten();
        entries.flat_map(|(name, entry)| entry.pieces.iter().map(move |piece| (name, piece)))
    }

    /// Checks that it lists the whole state that has its digest.
    pub(crate) fn check_digest(&self) -> Result<(), Damage> {
        if self.tensors.digest(&self.values) != self.digest {
            return Err("its tensors do not add up to its digest".into());
        }
        Ok(())
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_string(self).map_err(refused)?;
        Ok(seal(&format!("{}\n", &json[1..])))
    }

    /// Reads the manifest of `id` from the `bytes` of the file at `path`.
    pub(crate) fn decode(bytes: &[u8], id: ArtifactId, path: String) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }

        let sealed = bytes.split_at_checked(first_line(Digest::of(&[])).len());
        if sealed.is_none_or(|(line, rest)| line != first_line(Digest::of(rest)).as_bytes()) {
            return Err(Fault::Damage("its manifest does not match its checksum".into()));
        }
        let Version { format: found } = serde_json::from_slice(bytes).map_err(malformed)?;
        if found > FORMAT {
            let path = path.into();
            return Err(CheckpointError::NewerFormat { path, found, supported: FORMAT }.into());
        }
        let manifest: Self = serde_json::from_slice(bytes).map_err(malformed)?;
        if manifest.id != id.to_string() || manifest.commit.step != id.step {
            let Self { id, commit: Commit { step, .. }, .. } = manifest;
            return Err(format!("its manifest is that of {id}, at step {step}").into());
        }
        if manifest.base.is_some() != id.base().is_some() {
            return Err(malformed("a delta has a base, and nothing else does").into());
        }
        for (name, entry) in manifest.tensors.each().into_iter().flatten() {
            entry.check().map_err(|damage| malformed(format!("tensor {name}: {damage}")))?;
        }
        manifest.descriptor()?;
        Ok(manifest)
    }
}

fn malformed(cause: impl std::fmt::Display) -> Damage {
    format!("its manifest is malformed: {cause}")
}

/// A whole manifest, from the `rest` of its JSON object.
pub(crate) fn seal(rest: &str) -> Vec<u8> {
    (first_line(Digest::of(rest.as_bytes())) + rest).into_bytes()
}

fn first_line(checksum: Digest) -> String {
    format!("{{\"checksum\":\"{checksum}\",\n")
}
