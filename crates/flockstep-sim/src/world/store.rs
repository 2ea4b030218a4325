//! A model of the store. It holds each commit to the shares that were really written.

use std::collections::BTreeMap;

use flockstep_core::message::checkpoint::{
    BestCheckpoint, Checkpoint, CheckpointError, Descriptor, Receipt, Restored, Share,
};
use flockstep_core::{BestStep, Digest, Snapshot};
use flockstep_device::machine::{StoreReply, StoreRequest};

use super::World;
use crate::oracle::Violation;

#[derive(Debug, Default)]
pub(super) struct Store {
    pub(super) newest: Option<Checkpoint>,
    /// Every state of which a share was written.
    states: BTreeMap<Digest, Snapshot>,
    /// The checkpoints that have metrics, by step.
    rated: BTreeMap<u64, BestCheckpoint>,
    /// The next write or commit fails.
    pub(super) is_full: bool,
}

impl Store {
    pub(super) fn newest_step(&self) -> Option<u64> {
        self.newest.as_ref().map(|checkpoint| checkpoint.head.step)
    }

    fn make_room(&mut self) -> Result<(), CheckpointError> {
        let (action, cause) = ("write".into(), "the disk is full".into());
        let full = CheckpointError::Io { action, path: "checkpoints".into(), cause };
        if std::mem::take(&mut self.is_full) { Err(full) } else { Ok(()) }
    }
}

fn contents(share: Share) -> Vec<u8> {
    [share.index, share.count].map(u32::to_le_bytes).concat()
}

impl World<'_> {
    pub(super) fn serve_worker(&mut self, request: StoreRequest) -> Result<StoreReply, Violation> {
        Ok(match request {
            StoreRequest::Write(state, share) => StoreReply::Written(
                self.store.make_room().and_then(|()| state.snapshot()).map(|snapshot| {
                    let digest = snapshot.digest();
                    self.store.states.insert(digest, snapshot.clone());
                    Receipt::new(digest, contents(share))
                }),
            ),
            StoreRequest::Restore => {
                self.oracle.restoring(self.store.newest_step().unwrap_or(0))?;
                StoreReply::Restored(Box::new(Ok(self.store.newest.clone().map(Restored::new))))
            }
            StoreRequest::RestoreBest(by) => {
                let rated = self.store.rated.values();
                let best = rated.reduce(|best, next| {
                    let [old, new] = [best, next].map(|it| by.score(&it.step.evaluation));
                    if new > old { next } else { best }
                });
                StoreReply::Best(Ok(best.cloned()))
            }
            StoreRequest::Export(_) => StoreReply::Exported(Ok(())),
        })
    }

    pub(super) fn commit_checkpoint(
        &mut self,
        term: u64,
        descriptor: &Descriptor,
        receipts: &[Receipt],
    ) -> Result<Result<(), CheckpointError>, Violation> {
        let Descriptor { head, digest, .. } = *descriptor;
        let count = descriptor.workers.len() as u32;
        let whole = (0..count).map(|index| Receipt::new(digest, contents(Share { index, count })));
        let snapshot =
            self.store.states.get(&digest).filter(|_| whole.eq(receipts.iter().cloned()));
        let snapshot = snapshot.cloned().ok_or(Violation::TornCheckpoint { step: head.step })?;
        let checkpoint = Checkpoint::new(head, digest, snapshot);
        self.oracle.saved(term, &checkpoint, &descriptor.patches)?;
        Ok(self.store.make_room().map(|()| {
            if !descriptor.metrics.is_empty() {
                let step = BestStep { step: head.step, evaluation: descriptor.metrics.clone() };
                let snapshot = checkpoint.snapshot.clone();
                self.store.rated.insert(head.step, BestCheckpoint { step, snapshot });
            }
            if self.store.newest_step() <= Some(head.step) {
                self.store.newest = Some(checkpoint);
            }
        }))
    }
}
