//! The store, as a run uses it. Its tools are in `tools.rs`.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use flockstep_core::message::checkpoint::{
    Capture, Checkpoint, CheckpointError, Descriptor, Receipt, Restored, Share,
};
use flockstep_core::patch::Patches;
use flockstep_core::rewind::SetAside;
use flockstep_core::workload::Selection;
use flockstep_core::{Config, Constants, Tensors};

use crate::backend::{self, Files};
use crate::catalog::{self, Catalog};
use crate::error::{Result, cannot, refused, split};
use crate::keeper::Keeper;
use crate::relay::{self, Access, Relay};
use crate::{read, share, weights};

/// The least and the most time between two tries of a store that is away.
const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(15));

/// The artifacts and the final model of one run. Its methods block, and its clones are one store.
///
/// Any number of processes may read it and [write](Self::write) shares. Only the holder of the run
/// directory's lock may commit, abort, pin, derive or collect, other than through a relay.
#[derive(Clone)]
pub struct Store {
    pub(crate) reach: Arc<Reach>,
    /// The store in the run directory that takes a save which this one has failed.
    rescue: Option<Arc<Reach>>,
    access: Access,
    /// How long a read or a claim waits for a store that is away. A save fails at once, as its
    /// scheduler knows better what to do.
    patience: Duration,
}

pub(crate) enum Reach {
    Direct(Keeper),
    Relayed(Relay),
}

impl Store {
    /// The store that `config` names. Nothing is read or created until it is needed.
    pub fn open(config: &Config) -> Result<Self, CheckpointError> {
        let direct = |config: &Config| Keeper::open(config).map(Reach::Direct).map(Arc::new);
        let mut own = config.clone();
        (own.keep_checkpoints, own.keep_best) = (1, None);
        own.store = Some(config.rescue_dir().display().to_string());
        let (reach, patience) = (direct(config)?, config.checkpoint_timeout);
        Ok(Self { reach, rescue: Some(direct(&own)?), access: Access::Write, patience })
    }

    /// A store in another process, which errors will call `location`.
    ///
    /// `call` must bring its bytes to that store's [`serve`](Self::serve), and return the answer or
    /// fail within a bounded time. Both are under 12 MiB. A few threads call it at once.
    pub fn relayed(
        location: impl Into<String>,
        call: impl Fn(Vec<u8>) -> io::Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        let relay = Relay::new(location.into(), Arc::new(call));
        let [rescue, reach] = [relay.to_rescue(), relay].map(Reach::Relayed).map(Arc::new);
        Self { reach, rescue: Some(rescue), access: Access::Write, patience: Duration::ZERO }
    }

    /// This relayed store, but with its files read and its chunks written directly if what `config`
    /// names here is the same store, and writable. It finds that out when it is first used.
    #[must_use]
    pub fn or_direct(self, config: &Config) -> Self {
        let Reach::Relayed(relay) = &*self.reach else { return self };
        let reach = Arc::new(Reach::Relayed(relay.beside(backend::open(config).ok())));
        Self { reach, patience: config.checkpoint_timeout, ..self }
    }

    /// This store, but it [serves](Self::serve) only reads. It is for a process that does not hold
    /// the run directory's lock.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { access: Access::Read, ..self }
    }

    /// Answers one call of a [relayed](Self::relayed) store. Any bytes are safe to pass.
    pub fn serve(&self, call: &[u8]) -> Vec<u8> {
        match (call, self.rescue()) {
            ([relay::RESCUE, call @ ..], Ok(rescue)) => rescue.serve(call),
            _ => relay::serve(self.keeper(), self.access, call),
        }
    }

    pub(crate) fn rescue(&self) -> Result<Self> {
        let reach = self.rescue.clone().ok_or_else(|| refused("a rescue has none of its own"))?;
        Ok(Self { reach, rescue: None, ..*self })
    }

    /// Does `work` again, with longer and longer pauses, while the store is away.
    pub(crate) fn patiently<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            let (result, waited) = (work(), started.elapsed());
            let (Err(error @ CheckpointError::Away { .. }), Some(left)) =
                (&result, self.patience.checked_sub(waited))
            else {
                return result;
            };
            tracing::warn!("{error}; it is tried for {left:.0?} more (--checkpoint-timeout)");
            thread::sleep(waited.clamp(PAUSES.0, PAUSES.1).min(left));
        }
    }

    /// Its folder or URL.
    pub fn location(&self) -> &str {
        match &*self.reach {
            Reach::Direct(keeper) => keeper.backend.location(),
            Reach::Relayed(relay) => relay.location(),
        }
    }

    pub(crate) fn files(&self) -> &dyn Files {
        match &*self.reach {
            Reach::Direct(keeper) => &*keeper.backend,
            Reach::Relayed(relay) => relay.files(),
        }
    }

    pub(crate) fn keeper(&self) -> Result<&Keeper> {
        match &*self.reach {
            Reach::Direct(keeper) => Ok(keeper),
            Reach::Relayed(_) => Err(refused("only the scheduler's own store can do that")),
        }
    }

    /// Takes the store over. Whoever had it before can no longer commit or delete.
    pub fn claim(&self) -> Result<(), CheckpointError> {
        self.latest_step()?;
        self.patiently(|| self.keeper()?.claim())
    }

    /// The same for a claimant that was elected, and knows whether it still `leads`. For that long
    /// it takes the store back from a predecessor whose claim comes late, and after that never.
    pub fn claim_while(
        &self,
        leads: impl Fn() -> bool + Send + 'static,
    ) -> Result<(), CheckpointError> {
        self.keeper()?.elect(Box::new(leads));
        self.claim()
    }

    /// Whether a run has ever [claimed](Self::claim) it.
    pub fn is_claimed(&self) -> Result<bool, CheckpointError> {
        Ok(!self.keeper()?.backend.claims()?.is_empty())
    }

    /// What the newest checkpoint with a readable manifest is of. Its chunks may be damaged.
    pub fn latest(&self) -> Result<Option<Descriptor>, CheckpointError> {
        let catalog = Catalog::read(self.files())?;
        for id in catalog.checkpoints() {
            let manifest = split(catalog::manifest(self.files(), id))?;
            if let Ok(mut descriptor) = manifest.and_then(|manifest| manifest.descriptor()) {
                descriptor.pinned = catalog.pins.contains(&id);
                return Ok(Some(descriptor));
            }
        }
        Ok(None)
    }

    /// The step of the newest checkpoint that was completed, which may since have been damaged.
    /// It is an error if a newer release wrote it.
    pub fn latest_step(&self) -> Result<Option<u64>, CheckpointError> {
        self.patiently(|| {
            let newest = Catalog::read(self.files())?.checkpoints().next();
            newest.map(|id| split(catalog::manifest(self.files(), id)).map(|_| id.step)).transpose()
        })
    }

    /// Opens a save: no chunk is collected until it is committed or aborted. It does not block.
    pub fn begin(&self) {
        self.keeper().iter().for_each(|keeper| keeper.set_saving(true));
    }

    /// Stores the chunks of one `share` of `state`.
    pub fn write(&self, state: &Capture, share: Share) -> Result<Receipt, CheckpointError> {
        share::write(self.files(), state, share)
    }

    /// Ends the open save: it becomes the checkpoint of its step, in place of any other, if the
    /// `receipts` cover the state and every chunk is there. What is no longer kept is then deleted.
    pub fn commit(
        &self,
        descriptor: &Descriptor,
        receipts: &[Receipt],
    ) -> Result<(), CheckpointError> {
        self.keeper()?.commit(descriptor, receipts, || ())
    }

    /// Gives up the open save, and frees what it wrote.
    pub fn abort(&self) {
        if let Ok(keeper) = self.keeper() {
            keeper.set_saving(false);
            keeper.sweep();
        }
    }

    /// Turns the checkpoints that `patches` abandon into pinned artifacts from which no run resumes.
    pub fn set_aside(&self, patches: &Patches) -> Result<SetAside, CheckpointError> {
        let inherited = self.tenants()?.last().map_or(0, |own| own.from);
        self.patiently(|| self.keeper()?.set_aside(patches, inherited))
    }

    /// A whole save in one call, of a model with no frozen or tied tensors.
    pub fn save(&self, checkpoint: &Checkpoint) -> Result<(), CheckpointError> {
        let Checkpoint { head, digest, snapshot, .. } = checkpoint.clone();
        let state = Capture::new(|| Ok(snapshot), Some(Constants::default()));
        self.keeper()?.set_saving(true);
        let receipt =
            self.write(&state, Share { index: 0, count: 1 }).inspect_err(|_| self.abort())?;
        self.commit(&Descriptor::new(head, digest), &[receipt])
    }

    /// The newest intact checkpoint, with what is wrong with each newer one. It is `None` only if
    /// no checkpoint was ever completed. It changes nothing.
    pub fn restore(&self) -> Result<Option<Restored>, CheckpointError> {
        self.restore_part(&Selection::default(), u64::MAX)
    }

    /// The same up to step `latest`, with all but the `wanted` tensors absent.
    pub fn restore_part(
        &self,
        wanted: &Selection,
        latest: u64,
    ) -> Result<Option<Restored>, CheckpointError> {
        self.patiently(|| read::restore(self.files(), wanted, latest))
    }

    /// Writes `weights` as the run directory's `model.safetensors`, whole or not at all.
    pub fn export_model(&self, weights: &Tensors) -> Result<(), CheckpointError> {
        let model = match &*self.reach {
            Reach::Direct(keeper) => keeper.model(),
            Reach::Relayed(relay) => return relay.export_model(weights),
        };
        model.write(|file| {
            weights::write(weights, &mut |bytes| {
                file.write_all(bytes).map_err(cannot("write", &model.path))
            })
        })
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.location()).finish()
    }
}
