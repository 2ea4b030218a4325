//! The actor around a [`Store`].

use std::time::Instant;

use flockstep_core::message::checkpoint::{CheckpointError, CheckpointMsg};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::task::spawn_blocking;

use crate::Store;
use crate::keeper::Keeper;

/// Serves [`CheckpointMsg`]s from a [`Store`], one at a time and off the async threads.
///
/// A request that fails is answered with its error, and the actor goes on.
#[derive(Debug, Clone, Copy, Default)]
pub struct CheckpointActor;

impl Actor for CheckpointActor {
    type Msg = CheckpointMsg;
    type State = Store;
    type Arguments = Store;

    async fn pre_start(
        &self,
        _: ActorRef<CheckpointMsg>,
        store: Store,
    ) -> Result<Store, ActorProcessingErr> {
        Ok(store)
    }

    async fn handle(
        &self,
        _: ActorRef<CheckpointMsg>,
        message: CheckpointMsg,
        store: &mut Store,
    ) -> Result<(), ActorProcessingErr> {
        let (store, message) = match message {
            CheckpointMsg::Rescue(message) => (store.rescue()?, *message),
            message => (store.clone(), message),
        };
        match message {
            CheckpointMsg::Begin => store.begin(),
            // Not awaited: the workers of the next save start without waiting for its `Begin`,
            // which must get here in time to stop the deletions.
            CheckpointMsg::Abort => {
                store.keeper()?.set_saving(false);
                spawn_blocking(move || store.keeper().map(Keeper::sweep));
            }
            // Awaiting the thread keeps the answers in order, and brings its panic to the supervisor.
            message => spawn_blocking(move || serve(&store, message)).await??,
        }
        Ok(())
    }
}

fn serve(store: &Store, message: CheckpointMsg) -> Result<(), ActorProcessingErr> {
    match message {
        CheckpointMsg::Write { state, share, reply } => {
            let written = measured("write", || store.write(&state, share));
            // Before the answer, so that the next capture never finds this one in memory.
            drop(state);
            reply.send(written);
        }
        CheckpointMsg::Commit { descriptor, receipts, reply } => {
            let start = Instant::now();
            let answer = |result| reply.send(record("commit", start, result));
            let durable = || {
                store.drop_rescued();
                answer(Ok(()));
            };
            if let Err(error) = store.keeper()?.commit(&descriptor, &receipts, durable) {
                answer(Err(error));
            }
        }
        CheckpointMsg::Restore { reply } => reply.send(measured("restore", || store.restore())),
        CheckpointMsg::RestorePart { wanted, latest, reply } => {
            reply.send(measured("restore", || store.restore_part(&wanted, latest)));
        }
        CheckpointMsg::RestoreBest { by, wanted, reply } => {
            reply.send(measured("restore", || store.restore_best(&by, &wanted)));
        }
        CheckpointMsg::SetAside { patches, reply } => reply.send(store.set_aside(&patches)),
        CheckpointMsg::Export { weights, reply } => {
            reply.send(measured("export", || store.export_model(&weights)));
        }
        CheckpointMsg::Begin | CheckpointMsg::Abort | CheckpointMsg::Rescue(_) => {
            return Err("the actor handles this message itself".into());
        }
    }
    Ok(())
}

fn measured<T>(
    operation: &'static str,
    work: impl FnOnce() -> Result<T, CheckpointError>,
) -> Result<T, CheckpointError> {
    record(operation, Instant::now(), work())
}

fn record<T>(
    operation: &'static str,
    start: Instant,
    result: Result<T, CheckpointError>,
) -> Result<T, CheckpointError> {
    let outcome = if result.is_ok() { "ok" } else { "error" };
    let labels = [("operation", operation), ("outcome", outcome)];
    metrics::counter!("flockstep_checkpoint_operations_total", &labels).increment(1);
    metrics::histogram!("flockstep_checkpoint_seconds", &labels).record(start.elapsed());
    result
}
