//! What a run is doing.

use super::attempt::Attempt;
use super::audits::Audit;
use super::checks::Check;
use super::evaluation::Evaluation;
use super::rendezvous::Rendezvous;
use super::shares::Restore;
use super::shutdown::Dismissal;
use crate::cluster::OrderId;

/// State transfers, saves and windows go on beside the phases.
///
/// ```text
/// Rendezvous --> Restoring            Checking, Auditing, Evaluating, Training
///      |             |                       ^    |
///      +-------------+------------------->  Boundary --> Finishing --> Ended --> Stopped
/// ```
///
/// A run that loses every replica goes back to `Rendezvous`, and any phase can lead to `Ended`.
#[derive(Debug)]
pub(super) enum Phase {
    /// Nobody is known to hold the latest state. Workers are heard before one history is adopted.
    Rendezvous(Rendezvous),
    /// A worker loads the newest checkpoint.
    Restoring(OrderId),
    /// Each worker loads its share of it.
    RestoringShares(Restore),
    /// The run is between two steps, and picks what to do next or waits until it can.
    Boundary,
    /// The workers hash their state, to show that they agree.
    Checking(Check),
    /// The workers compute the same micro-batches, to show that their devices are right.
    Auditing(Box<Audit>),
    /// The workers measure the validation data.
    Evaluating(Evaluation),
    /// The workers make the next commit.
    Training(Attempt),
    /// A worker writes the final model.
    Finishing(OrderId),
    /// The workers are dismissed, and have a moment to go.
    Ended(Dismissal),
    Stopped,
}

impl Phase {
    /// The attempt in flight, if `order` was part of it.
    pub(super) fn attempt(&mut self, order: OrderId) -> Option<&mut Attempt> {
        let Self::Training(attempt) = self else { return None };
        (attempt.round() == order.round).then_some(attempt)
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Stopped)
    }
}
