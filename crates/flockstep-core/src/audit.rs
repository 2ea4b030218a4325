//! Audits: several workers compute one micro-batch, and must get the same bits.

use serde::{Deserialize, Serialize};

use crate::Digest;

/// What one worker has got for a micro-batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opinion {
    /// The hash of its gradient, buffers, loss and count.
    pub digest: Digest,
    /// False if a kernel ran whose bits may differ from one time to the next.
    pub reproducible: bool,
}

/// The steps to which a run goes back if a device turns out to be wrong. It keeps a checkpoint
/// from no later than each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trust {
    /// The step after which all workers last passed an audit.
    pub last: u64,
    /// The same for two earlier audits, with [`DEPTH`](Self::DEPTH) micro-batches between them.
    pub marks: [u64; 2],
    /// The micro-batches that were audited since the later of those.
    pub audited: u32,
    /// The step after which an audit began that goes on beside the steps, or else `last`.
    pub next: u64,
}

impl Trust {
    /// A device that is wrong only now and then may have passed audits while it did harm. One that
    /// is wrong in one micro-batch of ten passes this many about once in a million times.
    pub const DEPTH: u32 = 128;

    /// That of a state which is taken on trust.
    pub const fn at(step: u64) -> Self {
        Self { last: step, marks: [step; 2], audited: 0, next: step }
    }

    /// After an audit of so many `micro_batches` that all have passed after `step`.
    #[must_use]
    pub fn after(self, step: u64, micro_batches: u32) -> Self {
        match self.audited.saturating_add(micro_batches) {
            audited @ ..Self::DEPTH => Self { last: step, audited, next: step, ..self },
            _ => Self { marks: [self.marks[1], step], ..Self::at(step) },
        }
    }

    /// The step up to which the work of a wrong device is taken to be sound.
    pub fn sound_until(self, is_always_wrong: bool) -> u64 {
        if is_always_wrong { self.last } else { self.marks[0] }
    }

    /// The steps that it may come to name.
    pub fn steps(self) -> [u64; 4] {
        [self.marks[0], self.marks[1], self.last, self.next]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rare_fault_is_undone_from_one_to_two_depths_of_audits_back() {
        let (mut trust, depth) = (Trust::at(0), u64::from(Trust::DEPTH));
        for step in 1..1000 {
            trust = trust.after(step, 1);
            assert_eq!(trust.sound_until(true), step);
            assert!((depth.min(step)..2 * depth).contains(&(step - trust.sound_until(false))));
        }
    }
}
