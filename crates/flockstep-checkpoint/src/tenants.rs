//! The run directories that have had a store, one after another, and which checkpoints are whose.

use std::path::PathBuf;

use flockstep_core::message::checkpoint::CheckpointError;
use serde::{Deserialize, Serialize};

use crate::Store;
use crate::backend::{Area, Key};
use crate::catalog::Catalog;
use crate::error::{cannot, split};

/// A run directory that took the store. The checkpoints after step `from` are its own, up to the
/// next tenant's `from`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    /// The run's id, as it is printed.
    pub run: String,
    /// Where the directory was, with no symbolic link in its path.
    pub dir: PathBuf,
    /// The step of the newest checkpoint when it came, or 0.
    pub from: u64,
}

impl Store {
    /// Its tenants, the present one last.
    pub fn tenants(&self) -> Result<Vec<Tenant>, CheckpointError> {
        let files = self.files();
        if !self.patiently(|| files.list(Area::Root))?.contains_key(&Key::Tenants) {
            return Ok(Vec::new());
        }
        let unread = |cause: String| cannot("read", files.path(Key::Tenants))(cause);
        let bytes = self
            .patiently(|| split(files.get(Key::Tenants)))?
            .map_err(|it| unread(format!("it {it}")))?;
        serde_json::from_slice(&bytes).map_err(|error| unread(error.to_string()))
    }

    /// Replaces the list. Only the claimant may.
    pub fn set_tenants(&self, tenants: &[Tenant]) -> Result<(), CheckpointError> {
        let failed = cannot("write", self.files().path(Key::Tenants));
        let bytes = serde_json::to_vec(tenants).map_err(|error| failed(error.to_string()))?;
        self.keeper()?.put(Key::Tenants, bytes.into())
    }

    /// Pins all that it holds, so that no later save deletes any of it.
    pub fn pin_all(&self) -> Result<(), CheckpointError> {
        let Catalog { ids, pins } = Catalog::read(self.files())?;
        ids.difference(&pins)
            .try_for_each(|&id| self.keeper()?.put(Key::Pin(id), [].as_slice().into()))
    }
}
