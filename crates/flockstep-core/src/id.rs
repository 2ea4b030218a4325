//! Names for runs, workers, connections, and points in a run's history.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::audit::Trust;
use crate::window::Ledger;
use crate::{Digest, Position};

/// Names one run directory. Workers of different runs refuse each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId(pub u64);

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Names one worker for as long as it lives. The worker brings its id, so the id outlasts a
/// scheduler; a replacement gets a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u32);

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {}", self.0)
    }
}

/// Names one ordered, reliable connection between a worker and a scheduler.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SessionId(pub u64);

/// The fence on every command and report. Rounds only grow, so a lesser one is stale.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Round {
    /// The scheduler's term: larger for each scheduler that a run has had.
    pub term: u64,
    /// Counts the orders of this term. It is not reset by a new step, because a run that loses
    /// every worker goes back to an earlier one.
    pub attempt: u64,
    /// The steps that were committed when the order was given.
    pub step: u64,
}

/// The latest commit of a history.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Head {
    /// The term of the scheduler that made the commit.
    pub term: u64,
    /// The [attempt](Round::attempt) within that term, under `--mode sync`.
    pub attempt: u64,
    /// The steps committed so far.
    pub step: u64,
    /// Where the next step starts in the data.
    pub position: Position,
    /// The windows that are merged, in the modes that have them.
    pub windows: Ledger,
    /// The hash chain over every commit so far.
    pub chain: Digest,
    /// The mean loss of the latest step that had one.
    pub loss: Option<f64>,
    /// Whether every step so far would give the same bits again.
    pub reproducible: bool,
    /// How the metric of `--keep-best` has fared in the evaluations of earlier steps.
    #[serde(default)]
    pub lead: Option<Lead>,
    /// Whether the step's new weights have yet to be [spread](crate::message::spread).
    #[serde(default)]
    pub is_open: bool,
    /// How far audits have vouched for it.
    pub trust: Trust,
}

/// The score to beat, and how long it has stood.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Lead {
    /// A hash of the metric and the workload, as the scores of two do not compare.
    pub of: u64,
    /// The last [score](crate::config::Best::score) that was an improvement.
    pub score: Option<f64>,
    /// The evaluations since then.
    pub waited: u32,
}

impl Head {
    /// The history of a model that is as its factory built it.
    pub const START: Self = Self {
        term: 0,
        attempt: 0,
        step: 0,
        position: Position::START,
        windows: Ledger::EMPTY,
        chain: Digest::ZERO,
        loss: None,
        reproducible: true,
        lead: None,
        is_open: false,
        trust: Trust::at(0),
    };

    /// The head after one more commit, which had the mean `loss` and ended at `position`.
    #[must_use]
    pub fn next(&self, term: u64, position: Position, loss: Option<f64>) -> Self {
        let step = self.step + 1;
        let link = [step, position.epoch, position.offset, loss.map_or(u64::MAX, f64::to_bits)];
        let link = link.map(u64::to_le_bytes);
        let chain = Digest::of_parts([self.chain.as_bytes().as_slice(), link.as_flattened()]);
        Self {
            term,
            attempt: 0,
            step,
            position,
            windows: self.windows,
            chain,
            loss: loss.or(self.loss),
            reproducible: self.reproducible,
            lead: self.lead,
            is_open: false,
            trust: self.trust,
        }
    }

    /// The head after the merge of `round`, which brought the ledger to `windows`. What a merge
    /// holds depends on timing, so no other round makes the same history.
    #[must_use]
    pub fn merged(
        &self,
        round: Round,
        windows: Ledger,
        position: Position,
        loss: Option<f64>,
    ) -> Self {
        let next = self.next(round.term, position, loss);
        let round = [round.term, round.attempt].map(u64::to_le_bytes);
        let chain = Digest::of_parts([next.chain.as_bytes().as_slice(), round.as_flattened()]);
        Self { windows, chain, reproducible: false, ..next }
    }

    /// Whether both heads end the same history, whichever schedulers made them.
    pub fn same_history(&self, other: &Self) -> bool {
        (self.chain, self.is_open) == (other.chain, other.is_open)
    }
}
