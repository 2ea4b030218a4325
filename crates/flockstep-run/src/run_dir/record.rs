//! `run.json`: what a run must remember, beside its checkpoints.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::Path;

use flockstep_core::config::Length;
use flockstep_core::message::checkpoint::Descriptor;
use flockstep_core::patch::Patches;
use flockstep_core::{Revision, RunId};
use serde::{Deserialize, Serialize};

use super::replace::{Fence, replace_json};
use super::{RECORD, RunDirError, refresh};
use crate::placement::Kind;

/// The version of the run directory's layout.
pub(super) const FORMAT: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    #[serde(with = "hex")]
    pub run: RunId,
    /// The term of the latest scheduler.
    pub term: u64,
    /// Where that scheduler listens, if it does.
    pub address: Option<SocketAddr>,
    /// The length that the run was first launched with.
    pub schedule_length: Length,
    /// Every revision that the run has had, the current one last.
    pub revisions: Vec<Revision>,
    pub patches: Patches,
    /// Its `--store`.
    pub store: Option<String>,
    /// What it was last launched on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    /// Whether it was made from a store's checkpoint, and has yet to become that store's tenant.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_continuing: bool,
}

impl Record {
    pub fn new(schedule_length: Length) -> Self {
        let run = RunId(fastrand::u64(..));
        let (revisions, patches) = Default::default();
        Self {
            format: FORMAT,
            run,
            term: 0,
            address: None,
            schedule_length,
            revisions,
            patches,
            store: None,
            kind: None,
            is_continuing: false,
        }
    }

    /// The record of a run that goes on from a checkpoint, with no directory of its own so far.
    pub(crate) fn continuing(saved: Descriptor, schedule_length: Length) -> Self {
        let new = Self::new(saved.schedule_length.unwrap_or(schedule_length));
        Self {
            term: saved.head.term,
            revisions: vec![saved.revision],
            patches: saved.patches,
            is_continuing: true,
            ..new
        }
    }

    /// The record in `dir`, if it has one.
    pub fn read(dir: &Path) -> Result<Option<Self>, RunDirError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }

        refresh(dir);
        let path = dir.join(RECORD);
        let bytes = match fs::read(&path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(cause) => return Err(RunDirError::Unusable { path: dir.into(), cause }),
        };
        let damaged = |cause| RunDirError::Damaged { path: path.clone(), cause };
        match serde_json::from_slice(&bytes).map_err(damaged)? {
            Versioned { format } if format > FORMAT => Err(RunDirError::Newer { path, format }),
            _ => serde_json::from_slice(&bytes).map_err(damaged),
        }
    }

    pub fn write(&self, dir: &Path, fence: &dyn Fence) -> Result<(), RunDirError> {
        replace_json(dir, RECORD, self, fence)
    }
}

/// Many readers of JSON round integers above 2^53, so the id is stored as it is printed.
mod hex {
    use flockstep_core::RunId;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(crate) fn serialize<S: Serializer>(run: &RunId, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(run)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<RunId, D::Error> {
        u64::from_str_radix(&String::deserialize(from)?, 16).map(RunId).map_err(de::Error::custom)
    }
}
