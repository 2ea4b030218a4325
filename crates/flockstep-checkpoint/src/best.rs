//! The checkpoints with the best evaluation.

use std::collections::BTreeMap;

use flockstep_core::BestStep;
use flockstep_core::config::Best;
use flockstep_core::message::checkpoint::{BestCheckpoint, CheckpointError, Descriptor};
use flockstep_core::workload::Selection;

use crate::error::split;
use crate::{Artifact, ArtifactId, Kind, Store, read};

/// The earliest best of each workload, by the step at which that began. The metrics of two
/// workloads do not compare.
pub(crate) fn of_each_workload<'a>(
    by: &Best,
    oldest_first: impl Iterator<Item = &'a Descriptor>,
) -> BTreeMap<u64, &'a Descriptor> {
    let mut leaders = BTreeMap::new();
    for descriptor in oldest_first.filter(|it| by.score(&it.metrics).is_some()) {
        let leader = leaders.entry(workload(descriptor)).or_insert(descriptor);
        if by.score(&descriptor.metrics) > by.score(&leader.metrics) {
            *leader = descriptor;
        }
    }
    leaders
}

fn workload(descriptor: &Descriptor) -> u64 {
    descriptor.patches.in_force(descriptor.head.step).start()
}

/// The checkpoint that `--keep-best` makes the final model, among all that a store [lists](Store::list).
pub fn best_of<'a>(by: &Best, artifacts: &'a [Artifact]) -> Option<&'a Descriptor> {
    let checkpoints = artifacts.iter().filter(|artifact| artifact.id.kind == Kind::Full);
    let descriptors = checkpoints.filter_map(|artifact| artifact.descriptor.as_ref());
    let latest = workload(descriptors.clone().next_back()?);
    of_each_workload(by, descriptors).remove(&latest)
}

impl Store {
    /// Reads the `wanted` tensors of the [best](best_of) checkpoint, if any has the metric.
    pub fn restore_best(
        &self,
        by: &Best,
        wanted: &Selection,
    ) -> Result<Option<BestCheckpoint>, CheckpointError> {
        let artifacts = self.list()?;
        let Some(Descriptor { head, metrics, .. }) = best_of(by, &artifacts) else {
            return Ok(None);
        };
        let id = ArtifactId::full(head.step);
        let checkpoint = split(read::checkpoint(self.files(), id, wanted))?
            .map_err(|cause| CheckpointError::Damaged { id: id.to_string(), cause })?;
        let step = BestStep { step: head.step, evaluation: metrics.clone() };
        Ok(Some(BestCheckpoint { step, snapshot: checkpoint.snapshot }))
    }
}
