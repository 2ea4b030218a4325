//! The model that a run ends with: its last state, or under `--keep-best` an earlier one.

use flockstep_core::message::checkpoint::{BestCheckpoint, CheckpointError};
use flockstep_core::message::control::FinalModel;
use flockstep_core::{Tensors, Workload, WorkloadError};

use super::Tools;
use crate::strategy::RunState;

#[derive(Default)]
pub(super) struct Ending {
    best: Option<BestCheckpoint>,
    /// Why the best state is not to be had. The last is then written, so that there is a model.
    failure: Option<CheckpointError>,
}

impl Ending {
    pub(super) fn new(best: Result<Option<BestCheckpoint>, CheckpointError>) -> Self {
        Self { failure: best.as_ref().err().cloned(), best: best.ok().flatten() }
    }

    pub(super) fn weights(
        &self,
        run_state: &mut dyn RunState,
        tools: Tools<'_>,
    ) -> Result<Tensors, WorkloadError> {
        self.with_model(run_state, tools, |workload| workload.weights())
    }

    pub(super) fn finish(
        &self,
        run_state: &mut dyn RunState,
        tools: Tools<'_>,
    ) -> Result<Result<FinalModel, CheckpointError>, WorkloadError> {
        if let Some(away @ CheckpointError::Away { .. }) = &self.failure {
            return Ok(Err(away.clone()));
        }
        let run_dir = &tools.config.run_dir;
        let note = self.with_model(run_state, tools, |workload| {
            workload.hooks().map_or(Ok(None), |hooks| hooks.finish(run_dir))
        })?;
        let warning = self.failure.as_ref().map(|error| {
            format!("the model is that of the last step, as the best cannot be read: {error}\n")
        });
        let note = warning.into_iter().chain(note).reduce(|warning, note| warning + &note);
        Ok(Ok(FinalModel { best: self.best.as_ref().map(|best| best.step.clone()), note }))
    }

    /// The replica gets its own state back, as the run may yet need it for its last checkpoint.
    fn with_model<T>(
        &self,
        run_state: &mut dyn RunState,
        Tools { replica, config, pool }: Tools<'_>,
        read: impl FnOnce(&mut dyn Workload) -> Result<T, WorkloadError>,
    ) -> Result<T, WorkloadError> {
        let Some(best) = &self.best else { return read(replica.built.workload.as_mut()) };
        let own = run_state.state(replica)?;
        run_state.load(Tools { replica, config, pool }, best.snapshot.clone())?;
        run_state.show_model(Tools { replica, config, pool })?;
        let result = read(replica.built.workload.as_mut());
        run_state.load(Tools { replica, config, pool }, own)?;
        result
    }
}
