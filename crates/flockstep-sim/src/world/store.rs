//! A model of the store. It holds each commit to the shares that were really written.

use std::collections::BTreeMap;

use flockstep_core::message::checkpoint::{
    BestCheckpoint, Checkpoint, CheckpointError, Descriptor, Receipt, Restored, Share,
};
use flockstep_core::patch::Patches;
use flockstep_core::rewind::SetAside;
use flockstep_core::{BestStep, Digest, Snapshot};
use flockstep_device::machine::{StoreReply, StoreRequest};

use super::World;
use crate::oracle::Violation;

#[derive(Debug, Default)]
pub(super) struct Store {
    checkpoints: BTreeMap<u64, Checkpoint>,
    /// Every state of which a share was written.
    states: BTreeMap<Digest, Snapshot>,
    /// Every part that was written.
    parts: Vec<Snapshot>,
    /// The checkpoints that have metrics, by step.
    rated: BTreeMap<u64, BestCheckpoint>,
    /// The next write or commit fails.
    pub(super) is_full: bool,
}

impl Store {
    pub(super) fn newest_step(&self) -> Option<u64> {
        self.checkpoints.keys().next_back().copied()
    }

    fn newest(&self) -> Option<Checkpoint> {
        self.checkpoints.values().next_back().cloned()
    }

    pub(super) fn set_aside(&mut self, patches: &Patches) -> SetAside {
        let abandoned = self.checkpoints.extract_if(.., |_, it| patches.abandon(&it.head));
        let kept = Vec::from_iter(abandoned.map(|(step, _)| step));
        self.rated.retain(|step, _| !kept.contains(step));
        SetAside { kept, latest: self.newest_step() }
    }

    fn union(&self, receipts: &[Receipt]) -> Option<Snapshot> {
        let part = |receipt: &Receipt| {
            self.parts.get(usize::from_le_bytes(*receipt.contents.first_chunk()?) - 1).cloned()
        };
        let mut parts = receipts.iter().map(part);
        let mut whole = parts.next()??;
        parts.try_for_each(|part| part.map(|part| whole.merge(part)))?;
        Some(whole)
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
            StoreRequest::Write(state, share, _) => StoreReply::Written(
                self.store.make_room().and_then(|()| state.snapshot()).map(|snapshot| {
                    if let Some(checksum) = state.checksum() {
                        self.store.parts.push(snapshot.clone());
                        let number = self.store.parts.len().to_le_bytes();
                        let mut receipt = Receipt::new(checksum, number.into());
                        receipt.part = Some(snapshot.hashes());
                        return receipt;
                    }
                    let digest = snapshot.digest();
                    self.store.states.insert(digest, snapshot.clone());
                    Receipt::new(digest, contents(share))
                }),
            ),
            StoreRequest::Restore => {
                self.oracle.restoring(self.store.newest_step().unwrap_or(0))?;
                StoreReply::Restored(Box::new(Ok(self.store.newest().map(Restored::new))))
            }
            StoreRequest::RestorePart(wanted, _) => {
                self.oracle.restoring(self.store.newest_step().unwrap_or(0))?;
                let mut newest = self.store.newest();
                newest.iter_mut().for_each(|checkpoint| checkpoint.snapshot.narrow(&wanted));
                StoreReply::Restored(Box::new(Ok(newest.map(Restored::new))))
            }
            StoreRequest::RestoreBest(by, wanted) => {
                let rated = self.store.rated.values();
                let best = rated.reduce(|best, next| {
                    let [old, new] = [best, next].map(|it| by.score(&it.step.evaluation));
                    if new > old { next } else { best }
                });
                let mut best = best.cloned();
                best.iter_mut().for_each(|best| best.snapshot.narrow(&wanted));
                StoreReply::Best(Ok(best))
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
        let snapshot = match receipts.iter().any(|receipt| receipt.part.is_some()) {
            true => self.store.union(receipts).filter(|whole| whole.digest() == digest),
            false => snapshot.cloned(),
        };
        let snapshot = snapshot.ok_or(Violation::TornCheckpoint { step: head.step })?;
        let checkpoint = Checkpoint::new(head, digest, snapshot);
        // One whose commit was under way when the run went back is about to be set aside.
        if !self.outcome.patches.abandon(&head) {
            self.oracle.saved(term, &checkpoint, &descriptor.patches)?;
        }
        Ok(self.store.make_room().map(|()| {
            if !descriptor.metrics.is_empty() {
                let step = BestStep { step: head.step, evaluation: descriptor.metrics.clone() };
                let snapshot = checkpoint.snapshot.clone();
                self.store.rated.insert(head.step, BestCheckpoint { step, snapshot });
            }
            self.store.checkpoints.insert(head.step, checkpoint);
        }))
    }
}
