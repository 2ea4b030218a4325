//! A checkpoint actor of our own. Any actor that answers [`CheckpointMsg`] will do.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use flockstep_core::message::checkpoint::{
    Checkpoint, CheckpointError, CheckpointMsg, Descriptor, Receipt, Restored,
};
use flockstep_core::{Snapshot, Tensors};
use ractor::{Actor, ActorProcessingErr, ActorRef};

/// What outlasts a run, in place of a run directory.
#[derive(Clone, Default)]
pub(crate) struct Shelf(Arc<Mutex<Contents>>);

#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) checkpoint: Option<Checkpoint>,
    pub(crate) model: Tensors,
    draft: Option<Snapshot>,
    term: u64,
}

impl Shelf {
    pub(crate) fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A term greater than that of every earlier scheduler.
    pub(crate) fn new_term(&self) -> u64 {
        let mut contents = self.contents();
        contents.term += 1;
        contents.term
    }
}

/// Keeps the newest checkpoint on a [`Shelf`].
pub(crate) struct MemoryStore;

impl Actor for MemoryStore {
    type Msg = CheckpointMsg;
    type State = Shelf;
    type Arguments = Shelf;

    async fn pre_start(
        &self,
        _: ActorRef<CheckpointMsg>,
        shelf: Shelf,
    ) -> Result<Shelf, ActorProcessingErr> {
        Ok(shelf)
    }

    async fn handle(
        &self,
        _: ActorRef<CheckpointMsg>,
        message: CheckpointMsg,
        shelf: &mut Shelf,
    ) -> Result<(), ActorProcessingErr> {
        let mut contents = shelf.contents();
        match message {
            CheckpointMsg::Begin | CheckpointMsg::Abort => contents.draft = None,
            // A store may cut a state as it likes. Here the first share is all of it.
            CheckpointMsg::Write { state, share, reply } => {
                // A large model would be waited for, and hashed, in `spawn_blocking`.
                reply.send(state.snapshot().map(|snapshot| {
                    if share.index == 0 {
                        contents.draft = Some(snapshot.clone());
                    }
                    Receipt::new(snapshot.digest(), Vec::new())
                }));
            }
            CheckpointMsg::Commit { descriptor, reply, .. } => {
                let Descriptor { head, digest, .. } = *descriptor;
                let draft = contents.draft.take().filter(|draft| draft.digest() == digest);
                reply.send(draft.ok_or(CheckpointError::Abandoned).map(|snapshot| {
                    contents.checkpoint = Some(Checkpoint::new(head, digest, snapshot));
                }));
            }
            CheckpointMsg::Restore { reply } => {
                reply.send(Ok(contents.checkpoint.clone().map(Restored::new)));
            }
            // It keeps only the latest.
            CheckpointMsg::RestoreBest { reply, .. } => reply.send(Ok(None)),
            CheckpointMsg::Export { weights, reply } => {
                contents.model = weights;
                reply.send(Ok(()));
            }
            #[allow(unreachable_patterns, reason = "a later release may have more messages")]
            other => return Err(format!("this store cannot serve {other:?}").into()),
        }
        Ok(())
    }
}
