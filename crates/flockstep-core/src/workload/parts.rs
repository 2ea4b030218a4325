//! The things that only some workloads do, each with what the runtime does for the others.

use std::collections::BTreeMap;
use std::path::Path;

use super::{MicroBatch, Remarks, Workload, WorkloadError};
use crate::{Constants, Digest, Snapshot, Tensors};

/// Waits, on any thread, for a snapshot that is being copied.
pub type PendingSnapshot = Box<dyn FnOnce() -> Result<Snapshot, WorkloadError> + Send>;

/// Loads data before it is needed.
pub trait Prefetch {
    /// How many micro-batches [`prefetch`](Self::prefetch) wants to hear of.
    fn lookahead(&self) -> usize;

    /// Called before each micro-batch with those that are likely to follow it here, in order.
    /// Others may come instead.
    fn prefetch(&mut self, upcoming: &[MicroBatch]) -> Result<(), WorkloadError>;
}

/// Has tensors beyond a [snapshot](Workload::snapshot)'s, or reads its state with less copying.
pub trait Storage: Workload {
    /// The model's frozen parameters, and the further names of its tied ones.
    fn constants(&mut self) -> Result<Constants, WorkloadError>;

    /// Replaces all the [frozen](Constants::frozen) parameters with tensors of their shapes and
    /// types. It is called only under `--init`, before [`spec`](Workload::spec), and only if there
    /// are any.
    fn load_frozen(&mut self, frozen: Tensors) -> Result<(), WorkloadError>;

    /// The tensors of `model.safetensors`.
    fn weights(&mut self) -> Result<Tensors, WorkloadError> {
        Ok(self.constants()?.complete(self.snapshot()?.model))
    }

    /// The digest of a snapshot.
    fn digest(&mut self) -> Result<Digest, WorkloadError> {
        Ok(self.snapshot()?.digest())
    }

    /// Starts a snapshot of the present state for a checkpoint. Training stands still only for this
    /// call. A workload may copy behind the micro-batches that follow, and then makes whatever
    /// changes the state wait for the copy. The result may be dropped unused.
    fn begin_snapshot(&mut self) -> Result<PendingSnapshot, WorkloadError> {
        self.snapshot().map(ready)
    }
}

/// Acts on evaluations and at the end of a run, or follows its events.
pub trait Hooks {
    /// Runs on one worker when the run is finished. It may write more files to `run_dir`, and
    /// return text to show the user.
    fn finish(&mut self, run_dir: &Path) -> Result<Option<String>, WorkloadError>;

    /// Called by the process that owns the run, on a workload that will not train. One that
    /// answers true follows `journal` from byte `start`, and is dropped after the last event.
    fn observe(&mut self, journal: &Path, start: u64) -> Result<bool, WorkloadError> {
        let _ = (journal, start);
        Ok(false)
    }

    /// Asked after each commit and each check. It gives what it has logged only once.
    fn remarks(&mut self) -> Remarks {
        Remarks::default()
    }

    /// Takes part of the [predictions](super::Measure::predictions) for one validation set, which
    /// come in the order of the samples. After the `last` part it gives the metrics over all since
    /// the `first`. It must not change the state.
    fn gather(
        &mut self,
        predictions: &str,
        first: bool,
        last: bool,
    ) -> Result<BTreeMap<String, f64>, WorkloadError> {
        let _ = (predictions, first, last);
        Ok(BTreeMap::new())
    }

    /// Acts on the `metrics` of the present state, if the spec [reads](super::Spec::reads) them.
    /// Every replica is told the same, as the first thing of the next commit.
    fn evaluated(&mut self, metrics: &BTreeMap<String, f64>) -> Result<(), WorkloadError> {
        let _ = metrics;
        Ok(())
    }
}

/// What [`Storage`] gives, of any workload.
impl dyn Workload + '_ {
    /// See [`Storage::constants`].
    pub fn constants(&mut self) -> Result<Constants, WorkloadError> {
        self.storage().map_or_else(|| Ok(Constants::default()), Storage::constants)
    }

    /// See [`Storage::weights`].
    pub fn weights(&mut self) -> Result<Tensors, WorkloadError> {
        self.storage().map(Storage::weights).unwrap_or_else(|| Ok(self.snapshot()?.model))
    }

    /// See [`Storage::digest`].
    pub fn digest(&mut self) -> Result<Digest, WorkloadError> {
        self.storage().map(Storage::digest).unwrap_or_else(|| Ok(self.snapshot()?.digest()))
    }

    /// See [`Storage::begin_snapshot`].
    pub fn begin_snapshot(&mut self) -> Result<PendingSnapshot, WorkloadError> {
        self.storage().map(Storage::begin_snapshot).unwrap_or_else(|| self.snapshot().map(ready))
    }
}

fn ready(snapshot: Snapshot) -> PendingSnapshot {
    Box::new(move || Ok(snapshot))
}
