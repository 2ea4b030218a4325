//! The device's requests to the checkpoint actor, and the state that it holds for a save.

use std::time::Duration;

use flockstep_core::message::checkpoint::{Capture, CheckpointError, Destination, Portion, Share};
use flockstep_core::message::control::{Answer, Ending};
use flockstep_core::workload::{Selection, UnitSet};
use flockstep_core::{Head, Round};

use super::{Action, Machine, StoreReply, StoreRequest};
use crate::executor::Instruction;

/// This worker's part in a save. If it holds the whole state, it can take over any share.
#[derive(Debug)]
pub(super) struct Saving {
    round: Round,
    to: Destination,
    state: Option<Capture>,
    /// The shares that wait for the state, each with the round of its order.
    shares: Vec<(Round, Share)>,
}

/// A request that the store has yet to answer.
#[derive(Debug)]
pub(super) struct Asked {
    round: Round,
    at: Duration,
    is_write: bool,
}

impl Machine {
    pub(super) fn ask_store(&mut self, round: Round, request: StoreRequest) {
        let is_write = matches!(request, StoreRequest::Write(..));
        self.storing.push_back(Asked { round, at: self.worker.now, is_write });
        self.worker.actions.push(Action::Store(round, request));
    }

    pub(super) fn save(
        &mut self,
        round: Round,
        part: (Share, Portion),
        constants: bool,
        to: Destination,
    ) {
        self.release();
        self.saving = Some(Saving { round, to, state: None, shares: vec![(round, part.0)] });
        self.worker.compute.push(Instruction::Save { round, part, constants });
    }

    pub(super) fn write(&mut self, round: Round, share: Share) {
        match &mut self.saving {
            Some(Saving { state: Some(state), to, .. }) => {
                let request = StoreRequest::Write(state.clone(), share, *to);
                self.ask_store(round, request);
            }
            Some(saving) => saving.shares.push((round, share)),
            None => self.worker.answer(round, Answer::Written(Err(CheckpointError::Abandoned))),
        }
    }

    pub(super) fn captured(&mut self, round: Round, state: Capture) {
        let Some(saving) = self.saving.as_mut().filter(|saving| saving.round == round) else {
            return;
        };
        saving.state = Some(state);
        for (round, share) in std::mem::take(&mut saving.shares) {
            self.write(round, share);
        }
    }

    pub(super) fn release(&mut self) {
        self.saving.take().and_then(|saving| saving.state).inspect(Capture::abandon);
        self.worker.compute.retain(|instruction| !matches!(instruction, Instruction::Save { .. }));
    }

    pub(super) fn restore(&mut self, round: Round, units: Option<UnitSet>, latest: u64) {
        self.abandon_state();
        self.restoring = Some((round, units.clone()));
        let request = units.map(|units| StoreRequest::RestorePart(self.needed_for(units), latest));
        self.ask_store(round, request.unwrap_or(StoreRequest::Restore));
    }

    /// What the holder of `units` reads of a checkpoint.
    fn needed_for(&self, units: UnitSet) -> Selection {
        let built = self.worker.built.as_ref().filter(|_| self.worker.config.is_sharded());
        built.map(|built| built.roles.needed_by(units)).unwrap_or_default()
    }

    /// Starts to write the final model.
    pub(super) fn finish(&mut self, round: Round) {
        match self.worker.config.keep_best.clone() {
            Some(by) => self
                .ask_store(round, StoreRequest::RestoreBest(by, self.needed_for(UnitSet::new()))),
            None => self.worker.compute.push(Instruction::Export { round, best: Ok(None) }),
        }
    }

    pub(super) fn stored(&mut self, round: Round, reply: StoreReply) -> Result<(), Ending> {
        self.storing.retain(|request| request.round != round);
        match reply {
            StoreReply::Written(Err(error @ CheckpointError::Snapshot { .. })) => {
                return Err(Ending::Failed(error.to_string()));
            }
            StoreReply::Written(result) => self.worker.answer(round, Answer::Written(result)),
            StoreReply::Best(best) => self.worker.compute.push(Instruction::Export { round, best }),
            StoreReply::Exported(Ok(())) => self.worker.compute.push(Instruction::Finish { round }),
            StoreReply::Exported(Err(error)) => {
                self.worker.answer(round, Answer::Finished(Err(error)))
            }
            StoreReply::Restored(_) if self.restoring.as_ref().is_none_or(|it| it.0 != round) => {}
            StoreReply::Restored(result) => match *result {
                Ok(restored) => {
                    self.set_head(Some(
                        restored.as_ref().map_or(Head::START, |r| r.checkpoint.head),
                    ));
                    let (restored, units) =
                        (restored.map(Box::new), self.restoring.take().and_then(|it| it.1));
                    self.worker.held = units.clone().unwrap_or_default();
                    self.worker.compute.push(Instruction::Restore { round, restored, units });
                }
                Err(error) => {
                    self.worker.answer(round, Answer::RestoreFailed { cause: error.to_string() })
                }
            },
        }
        Ok(())
    }

    /// A write that hangs keeps this worker out of later saves, but training goes on. Any other
    /// request that hangs ends the worker.
    pub(super) fn watch_store(&mut self) -> Result<(), Ending> {
        let limit = self.worker.config.compute_timeout;
        if self.storing.iter().any(|asked| !asked.is_write && self.worker.now - asked.at > limit) {
            return Err(Ending::Failed(format!(
                "the checkpoint store has not answered after {limit:?} (--compute-timeout)"
            )));
        }
        let stuck = self.storing.front().is_some_and(|asked| {
            self.worker.now - asked.at > self.worker.config.checkpoint_timeout
        });
        if let Some(Saving { round, state: None, .. }) = self.saving.as_ref().filter(|_| stuck) {
            self.worker.answer(*round, Answer::Written(Err(CheckpointError::Stuck)));
            self.release();
        }
        Ok(())
    }
}
