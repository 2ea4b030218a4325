//! What every part of the device's machine works with.

use std::time::Duration;

use flockstep_core::message::comm::{CommError, CommMsg, Tag};
use flockstep_core::message::control::{Answer, Ending, Report};
use flockstep_core::patch::Patches;
use flockstep_core::workload::UnitSet;
use flockstep_core::{Config, Head, Round};

use super::compute::ComputeQueue;
use super::io::{Action, Identity};
use super::session::Session;
use crate::executor::Description;

#[derive(Debug)]
pub(crate) struct Worker {
    pub(crate) config: Config,
    pub(crate) identity: Identity,
    pub(crate) now: Duration,
    /// What the machine returns for the input in hand.
    pub(crate) actions: Vec<Action>,
    /// What the workload is, once it is built.
    pub(crate) built: Option<Description>,
    /// The history after every instruction that is queued. It is `None` with no whole state.
    pub(crate) head: Option<Head>,
    /// The units that it holds then, if the optimizer is shared out.
    pub(crate) held: UnitSet,
    pub(crate) patches: Patches,
    pub(crate) compute: ComputeQueue,
    pub(super) session: Session,
}

impl Worker {
    /// A report with no open session is dropped, as the next registration says all that matters.
    pub(super) fn report(&mut self, report: Report) {
        self.actions.extend(self.session.id().map(|session| Action::Report(session, report)));
    }

    pub(crate) fn answer(&mut self, round: Round, answer: Answer) {
        self.report(Report::Answer { round, answer });
    }

    pub(crate) fn cancel(&mut self, tag: Tag) {
        self.actions.push(Action::Comm(CommMsg::Cancel { tag }));
    }

    /// A communication task of the attempt of `round` has failed.
    pub(crate) fn attempt_failed(&mut self, round: Round, error: CommError) -> Result<(), Ending> {
        match link_failure(error) {
            Ok(unreachable) => self.answer(round, unreachable),
            // That peer has a newer attempt, or has lost the scheduler. Either way one is coming.
            Err(CommError::Cancelled { .. }) => {}
            Err(error) => {
                return Err(Ending::Failed(format!(
                    "step {} cannot be reduced: {error}",
                    round.step + 1
                )));
            }
        }
        Ok(())
    }
}

/// The answer for a task that failed on a link. Any other error is given back.
pub(super) fn link_failure(error: CommError) -> Result<Answer, CommError> {
    let CommError::Unreachable { from, peer, cause } = error else { return Err(error) };
    Ok(Answer::Unreachable { from, peer, cause })
}
