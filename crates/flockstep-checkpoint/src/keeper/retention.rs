//! Which artifacts are kept: a pure function of what the store holds.

use std::collections::{BTreeMap, BTreeSet};

use flockstep_core::config::Best;
use flockstep_core::message::checkpoint::Descriptor;

use crate::{ArtifactId, Kind, best};

pub(super) struct Policy {
    pub(super) last: u32,
    pub(super) best: Option<Best>,
}

/// Each artifact, with its descriptor if nothing is known to be wrong with it.
pub(super) type Holdings = BTreeMap<ArtifactId, Option<Descriptor>>;

impl Policy {
    /// What is kept, given that the checkpoint of step `verified` is intact.
    ///
    /// Invariant 6: the last checkpoints are counted down from that one. Later steps, which a resume
    /// fell back from, are neither counted nor dropped. Nor does a damaged one count.
    pub(super) fn kept(
        &self,
        holdings: &Holdings,
        pins: &BTreeSet<ArtifactId>,
        verified: u64,
    ) -> BTreeSet<ArtifactId> {
        let mut kept: BTreeSet<_> =
            holdings.keys().copied().filter(|id| pins.contains(id)).collect();
        let checkpoints = holdings.iter().filter(|(id, _)| id.kind == Kind::Full);
        let mut counted = 1;
        for (&id, descriptor) in checkpoints.clone().rev() {
            if id.step >= verified || counted < self.last {
                counted += u32::from(id.step < verified && descriptor.is_some());
                kept.insert(id);
            }
        }
        // What the run would go back to, if an audit found a wrong device.
        let newest = holdings.get(&ArtifactId::full(verified)).into_iter().flatten();
        for step in newest.flat_map(|descriptor| descriptor.head.trust.steps()) {
            let before = checkpoints.clone().rfind(|(id, it)| id.step <= step && it.is_some());
            kept.extend(before.map(|(&id, _)| id));
        }
        if let Some(by) = &self.best {
            let descriptors = checkpoints.filter_map(|(_, descriptor)| descriptor.as_ref());
            let best = best::of_each_workload(by, descriptors).into_values();
            kept.extend(best.map(|descriptor| ArtifactId::full(descriptor.head.step)));
        }
        let bases: Vec<_> = kept.iter().filter_map(|id| id.base()).collect();
        kept.extend(bases);
        kept
    }
}
