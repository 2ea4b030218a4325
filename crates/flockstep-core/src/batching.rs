//! How epochs are cut into steps, and steps into micro-batches. The workers play no part in it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::config::{Config, Length};
use crate::tree::Leaves;
use crate::workload::Dataset;

/// A place in the order in which samples are visited.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The epochs completed.
    pub epoch: u64,
    /// The samples of this epoch that are committed.
    pub offset: u64,
}

impl Position {
    /// Before the first sample.
    pub const START: Self = Self { epoch: 0, offset: 0 };
}

/// The arithmetic of steps, for one dataset and one batch size.
#[derive(Debug, Clone, Copy)]
pub struct Batching {
    samples: u64,
    micro_batch_size: u64,
    step_size: u64,
    accumulate: u32,
    drop_last: bool,
    /// Whether a sample that would be alone in the last micro-batch gets company, as BatchNorm needs.
    pairs_up: bool,
}

impl Batching {
    /// The steps of `train` under `config`. A dataset with no length is one endless epoch.
    pub fn new(config: &Config, train: &Dataset) -> Self {
        let micro_batch_size = u64::from(config.micro_batch_size.max(1));
        Self {
            samples: train.len.unwrap_or(u64::MAX),
            micro_batch_size,
            step_size: micro_batch_size * u64::from(config.micro_batches.max(1)),
            accumulate: config.accumulate.max(1),
            drop_last: train.drop_last,
            pairs_up: config.edition > 1,
        }
    }

    /// The samples in the step that starts `at`. An epoch's last step may be short.
    pub fn samples(&self, at: Position) -> u64 {
        self.step_size.min(self.samples.saturating_sub(at.offset))
    }

    /// The micro-batches in the step that starts `at`.
    pub fn micro_batches(&self, at: Position) -> u32 {
        self.cut(self.samples(at)) as u32
    }

    /// The leaves of the tree of the step that starts `at`.
    pub fn leaves(&self, at: Position) -> Leaves {
        Leaves { micro_batches: self.micro_batches(at), chain: self.accumulate }
    }

    /// The offsets in its epoch of micro-batch `index` of the step that starts `at`.
    pub fn offsets(&self, at: Position, index: u32) -> Range<u64> {
        let samples = self.samples(at);
        let start = |index: u64| match index * self.micro_batch_size {
            _ if index >= self.cut(samples) => samples,
            start => start - u64::from(start + 1 == samples && self.has_lone_sample(samples)),
        };
        at.offset + start(index.into())..at.offset + start(u64::from(index) + 1)
    }

    fn has_lone_sample(&self, samples: u64) -> bool {
        self.pairs_up && samples > 1 && samples % self.micro_batch_size == 1
    }

    /// The micro-batches in a step of `samples`. A pair has no sample to spare, and takes a third.
    fn cut(&self, samples: u64) -> u64 {
        let joins_a_pair = self.micro_batch_size == 2 && self.has_lone_sample(samples);
        samples.div_ceil(self.micro_batch_size) - u64::from(joins_a_pair)
    }

    /// Where the step after the one that starts `at` starts.
    pub fn after(&self, at: Position) -> Position {
        self.settle(Position { offset: at.offset + self.samples(at), ..at })
    }

    /// `at`, or the start of the next epoch if no step fits there.
    pub fn settle(&self, at: Position) -> Position {
        match self.steps_in_epoch(at.offset) {
            0 => Position { epoch: at.epoch + 1, offset: 0 },
            _ => at,
        }
    }

    /// The steps that a run of `length` has in all, if its first `step` steps ended `at`.
    pub fn total_steps(&self, length: Length, step: u64, at: Position) -> u64 {
        match length {
            Length::Steps(steps) => steps.max(step),
            Length::Epochs(epochs) if at.epoch >= epochs => step,
            Length::Epochs(epochs) => (epochs - at.epoch - 1)
                .saturating_mul(self.steps_in_epoch(0))
                .saturating_add(step)
                .saturating_add(self.steps_in_epoch(at.offset)),
        }
    }

    /// The micro-batches in a run of `length`.
    pub fn total_micro_batches(&self, length: Length) -> u64 {
        let (steps, each) = self.epoch();
        match length {
            Length::Epochs(epochs) => epochs.saturating_mul(each),
            Length::Steps(all) => (all / steps).saturating_mul(each).saturating_add(
                (all % steps).saturating_mul(self.step_size / self.micro_batch_size),
            ),
        }
    }

    /// Where the run's micro-batch `number` lies: the steps before it, where its own step starts,
    /// and its index in that step.
    pub fn locate(&self, number: u64) -> (u64, Position, u32) {
        let ((steps, each), in_step) = (self.epoch(), self.step_size / self.micro_batch_size);
        let (epoch, within) = (number / each, number % each);
        let position = Position { epoch, offset: within / in_step * self.step_size };
        (epoch * steps + within / in_step, position, (within % in_step) as u32)
    }

    /// The steps and the micro-batches in an epoch.
    fn epoch(&self) -> (u64, u64) {
        let steps = self.steps_in_epoch(0).max(1);
        let samples = self.samples.min(steps.saturating_mul(self.step_size));
        let short = samples % self.step_size;
        (steps, ((samples - short) / self.micro_batch_size + self.cut(short)).max(1))
    }

    pub(crate) fn steps_in_epoch(&self, offset: u64) -> u64 {
        let left = self.samples.saturating_sub(offset);
        if self.drop_last { left / self.step_size } else { left.div_ceil(self.step_size) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nine_samples(drop_last: bool) -> Batching {
        let config = Config { micro_batches: 2, micro_batch_size: 4, ..Config::default() };
        Batching::new(&config, &Dataset { drop_last, ..Dataset::new(9, "nine") })
    }

    #[test]
    fn the_last_step_of_an_epoch_is_short() {
        let batching = nine_samples(false);
        let second = batching.after(Position::START);
        assert_eq!(batching.offsets(Position::START, 1), 4..8);
        assert_eq!((batching.micro_batches(second), batching.offsets(second, 0)), (1, 8..9));
        assert_eq!(batching.after(second), Position { epoch: 1, offset: 0 });
        assert_eq!(batching.total_steps(Length::Epochs(3), 0, Position::START), 6);
        assert_eq!(batching.total_steps(Length::Epochs(3), 1, second), 6);
    }

    #[test]
    fn micro_batches_are_numbered_in_the_order_of_the_steps() {
        for batching in [nine_samples(false), nine_samples(true)] {
            let (mut at, mut number) = (Position::START, 0);
            for step in 0..7 {
                assert_eq!(batching.total_micro_batches(Length::Steps(step)), number);
                for index in 0..batching.micro_batches(at) {
                    assert_eq!(batching.locate(number), (step, at, index));
                    number += 1;
                }
                at = batching.after(at);
            }
        }
    }

    #[test]
    fn no_sample_is_alone_in_a_step_that_has_more() {
        let sizes = |edition, micro_batch_size, len| {
            let config =
                Config { edition, micro_batches: 4, micro_batch_size, ..Config::default() };
            let batching = Batching::new(&config, &Dataset::new(len, ""));
            let at = batching.after(Position::START);
            let count = batching.micro_batches(at);
            assert_eq!(batching.total_micro_batches(Length::Epochs(1)), 4 + u64::from(count));
            Vec::from_iter((0..count).map(|index| batching.offsets(at, index)))
        };
        assert_eq!(sizes(2, 6, 31), [24..29, 29..31]);
        assert_eq!(sizes(2, 2, 13), [8..10, 10..13]);
        assert_eq!(sizes(2, 1, 6), [4..5, 5..6]);
        assert_eq!(sizes(1, 6, 31), [24..30, 30..31]);
    }

    #[test]
    fn drop_last_leaves_the_short_step_out() {
        let batching = nine_samples(true);
        assert_eq!(batching.after(Position::START), Position { epoch: 1, offset: 0 });
        assert_eq!(batching.total_steps(Length::Epochs(3), 0, Position::START), 3);
    }
}
