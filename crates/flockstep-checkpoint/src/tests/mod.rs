//! What the store's tests share: states to save, and a hook before each change to the disk.

mod artifacts;
mod damage;
mod interruption;
mod relay;
mod shares;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use flockstep_core::message::checkpoint::{
    Capture, Checkpoint, CheckpointError, Descriptor, Receipt, Share,
};
use flockstep_core::{Config, Constants, Head, Position, Snapshot, Tensor};
use tempfile::TempDir;

use crate::backend::folder::names;
use crate::backend::{Area, Key};
use crate::error::Result;
use crate::layout::CHUNK;
use crate::{ArtifactId, Kind, Store, catalog, read_weights};

type Hook = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// For each store's folder, the changes that it may still make before the hook runs.
static PLANNED: Mutex<BTreeMap<PathBuf, (usize, Hook)>> = Mutex::new(BTreeMap::new());

pub(crate) fn before_change(root: &Path) -> io::Result<()> {
    let mut planned = PLANNED.lock().unwrap();
    match planned.remove(root) {
        Some((0, hook)) => {
            drop(planned);
            return hook();
        }
        Some((left, hook)) => drop(planned.insert(root.into(), (left - 1, hook))),
        None => {}
    }
    Ok(())
}

fn tensor(bytes: usize, seed: u64) -> Tensor {
    let values: Vec<_> = (0..bytes / 4).map(|i| (seed * 10_000) as f32 + i as f32).collect();
    Tensor::from_f32([values.len()], &values)
}

/// A checkpoint of `step` in 4 chunks. Those of the same `weights` share them, and all share one.
fn checkpoint_with(step: u64, weights: u64) -> Checkpoint {
    let mut snapshot = Snapshot::default();
    snapshot.model.insert("constant".into(), tensor(CHUNK / 2, 0));
    snapshot.model.insert("weight".into(), tensor(CHUNK * 3 / 2, weights));
    snapshot.state.insert("moment".into(), tensor(12, weights));
    snapshot.values.insert("updates".into(), step.to_string());
    at_step(step, snapshot)
}

fn at_step(step: u64, snapshot: Snapshot) -> Checkpoint {
    let position = Position { epoch: 1, offset: 8 * step };
    let mut head = Head::START.next(2, position, Some(0.1 + 0.2));
    head.step = step;
    Checkpoint::new(head, snapshot.digest(), snapshot)
}

fn checkpoint(step: u64) -> Checkpoint {
    checkpoint_with(step, step)
}

/// A frozen tensor of 3 chunks, and a second name for each kind of weight.
fn constants() -> Constants {
    let mut constants = Constants::default();
    constants.frozen.insert("frozen".into(), tensor(3 * CHUNK, 99));
    constants.aliases =
        [("head", "weight"), ("ice", "frozen")].map(|(a, b)| (a.into(), b.into())).into();
    constants
}

fn descriptor(checkpoint: &Checkpoint) -> Descriptor {
    Descriptor::new(checkpoint.head, checkpoint.digest)
}

fn capture(checkpoint: &Checkpoint, constants: Option<Constants>) -> Capture {
    let snapshot = checkpoint.snapshot.clone();
    Capture::new(|| Ok(snapshot), constants)
}

fn write(store: &Store, state: &Capture, count: u32) -> Result<Vec<Receipt>> {
    (0..count).map(|index| store.write(state, Share { index, count })).collect()
}

/// A save in `count` shares, as a scheduler orders it.
fn save(
    store: &Store,
    checkpoint: &Checkpoint,
    constants: Option<Constants>,
    count: u32,
) -> Result<()> {
    store.begin();
    let receipts =
        write(store, &capture(checkpoint, constants), count).inspect_err(|_| store.abort())?;
    store.commit(&descriptor(checkpoint), &receipts)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, why: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(why), "{why:?} is not in {error:?}");
}

fn flip(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 1 << (at % 8);
    fs::write(path, bytes).unwrap();
}

/// Copies what a kill would leave. Other lanes of the writer may move files meanwhile.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return crate::error::if_found(fs::copy(from, to)).map(drop);
    }
    fs::create_dir_all(to)?;
    names(from).unwrap().iter().try_for_each(|name| copy(&from.join(name), &to.join(name)))
}

struct Run {
    config: Config,
    store: Store,
    _dir: TempDir,
}

impl Run {
    /// A run that keeps `keep` checkpoints, and has saved `steps`.
    fn new(keep: u32, steps: &[u64]) -> Self {
        let run = Self::with(|config| config.keep_checkpoints = keep);
        steps.iter().for_each(|&step| run.store.save(&checkpoint(step)).unwrap());
        run
    }

    fn with(change: impl FnOnce(&mut Config)) -> Self {
        let (dir, mut config) = (TempDir::new().unwrap(), Config::default());
        config.run_dir = dir.path().into();
        change(&mut config);
        Self { store: Store::open(&config).unwrap(), config, _dir: dir }
    }

    /// The same store in another process of this run.
    fn reopen(&self) -> Store {
        Store::open(&self.config).unwrap()
    }

    /// Another run directory on this run's store.
    fn rival(&self) -> Self {
        Self::with(|config| {
            config.store = Some(self.store.location().into());
            config.keep_checkpoints = self.config.keep_checkpoints;
        })
    }

    /// What `cp -r` makes of its run directory.
    fn copy(&self) -> Self {
        let twin = Self::with(|config| config.store.clone_from(&self.config.store));
        copy(&self.config.run_dir, &twin.config.run_dir).unwrap();
        twin
    }

    fn root(&self) -> PathBuf {
        self.store.location().into()
    }

    fn manifest(&self, step: u64) -> PathBuf {
        self.store.files().path(Key::Manifest(ArtifactId::full(step))).into()
    }

    /// The chunks of `step`, starting with the one that all checkpoints share.
    fn chunks_of(&self, step: u64) -> Vec<PathBuf> {
        let manifest = catalog::manifest(self.store.files(), ArtifactId::full(step)).unwrap();
        manifest
            .pieces()
            .map(|(_, p)| self.store.files().path(Key::Chunk(p.chunk)).into())
            .collect()
    }

    fn chunks(&self) -> usize {
        self.store.files().list(Area::Chunks).unwrap().len()
    }

    fn steps(&self) -> Vec<u64> {
        let all = self.store.list().unwrap().into_iter();
        all.filter(|artifact| artifact.id.kind == Kind::Full)
            .map(|artifact| artifact.id.step)
            .collect()
    }

    /// The newest checkpoint, which must be intact.
    #[track_caller]
    fn newest(&self) -> Checkpoint {
        let restored = self.store.restore().unwrap().unwrap();
        assert_eq!(restored.skipped, [""; 0]);
        restored.checkpoint
    }

    fn damage(&self) -> Vec<String> {
        self.store.verify(None).unwrap().into_iter().flat_map(|artifact| artifact.damage).collect()
    }

    fn exported(&self, id: ArtifactId) -> Result<flockstep_core::Tensors> {
        let path = self.config.run_dir.join("exported");
        self.store.export(id, &path).and_then(|()| read_weights(path))
    }

    /// Runs `work` with `hook` before its change number `at`. `None` if it made fewer changes.
    fn interrupted<T>(
        &self,
        at: usize,
        hook: impl FnOnce() -> io::Result<()> + Send + 'static,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        PLANNED.lock().unwrap().insert(self.root(), (at, Box::new(hook)));
        let result = work();
        PLANNED.lock().unwrap().remove(&self.root()).is_none().then_some(result)
    }
}
