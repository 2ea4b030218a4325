//! What a run has recorded of the steps that stand.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use flockstep_checkpoint::{Kind, Store};
use flockstep_core::{Digest, Event};
use flockstep_device::Replay;
use flockstep_run::run_dir::{EVENTS, RunDirError};
use flockstep_run::{Error, os};

#[derive(Default)]
pub(super) struct History {
    pub(super) reached: u64,
    pub(super) losses: BTreeMap<u64, Option<f64>>,
    pub(super) digests: BTreeMap<u64, Digest>,
    pub(super) evaluations: BTreeMap<u64, BTreeMap<String, f64>>,
}

impl History {
    pub(super) fn read(dir: &Path, store: &Store) -> Result<Self, Error> {
        let mut history = Self::default();
        let journal =
            BufReader::new(File::open(dir.join(EVENTS)).map_err(os("read the run's events"))?);
        for line in journal.split(b'\n') {
            match serde_json::from_slice(&line.map_err(os("read the run's events"))?) {
                Ok(Event::StepCommitted { step, loss, .. }) => {
                    _ = history.losses.insert(step, loss)
                }
                Ok(Event::ReplicasChecked { step, digest, .. }) => {
                    _ = history.digests.insert(step, digest)
                }
                Ok(Event::Evaluated { step, metrics }) => {
                    drop(history.evaluations.insert(step, metrics))
                }
                Ok(Event::TrainingStarted { step, .. } | Event::Rewound { to: step, .. }) => {
                    history.losses.split_off(&(step + 1));
                    history.digests.split_off(&(step + 1));
                }
                _ => {}
            }
        }
        let checkpoints = store
            .list()
            .map_err(RunDirError::from)?
            .into_iter()
            .filter(|it| it.id.kind == Kind::Full);
        history
            .digests
            .extend(checkpoints.filter_map(|it| Some((it.id.step, it.descriptor?.digest))));
        let ends = [history.losses.keys().next_back(), history.digests.keys().next_back()];
        history.reached = ends.into_iter().flatten().copied().fold(0, u64::max);
        Ok(history)
    }

    /// How the `step` that `replay` has just made with this `loss` differs, if it does.
    pub(super) fn compare(
        &self,
        step: u64,
        loss: Option<f64>,
        replay: &mut Replay,
    ) -> Result<Result<(), String>, Error> {
        let show = |loss: Option<f64>| loss.map_or("none".into(), |loss| loss.to_string());
        Ok(match (self.losses.get(&step), self.digests.get(&step)) {
            (Some(&was), _) if was != loss => {
                Err(format!("the loss of step {step} is {}, and was {}", show(loss), show(was)))
            }
            (_, Some(&was)) if was != replay.digest()? => {
                Err(format!("the state of step {step} has another digest"))
            }
            _ => Ok(()),
        })
    }
}
