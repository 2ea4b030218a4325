//! From a place in the history to samples and seeds.

use std::ops::Range;

use flockstep_core::workload::{Dataset, EvalBatch, MicroBatch};
use flockstep_core::{Batching, Config, Head, derive_seed};

use crate::lanes::Lanes;
use crate::permutation::Permutation;
use crate::windows::Windows;

/// The order in which a run visits its samples. Each epoch visits each sample once.
#[derive(Debug, Clone)]
pub struct SampleOrder {
    batching: Batching,
    seed: u64,
    batch_size: u64,
    shuffle: Shuffle,
}

#[derive(Debug, Clone)]
enum Shuffle {
    None,
    /// Any of this many samples may follow any other.
    Whole(u64),
    Lanes(Lanes),
    Windows(Windows),
}

impl SampleOrder {
    /// The order of `train` under `config`.
    pub fn new(config: &Config, train: &Dataset) -> Self {
        Self {
            batching: Batching::new(config, train),
            seed: config.seed,
            batch_size: config.micro_batch_size.max(1).into(),
            shuffle: match (train.len.filter(|_| train.shuffle), &train.shards) {
                (None, _) => Shuffle::None,
                (Some(len), None) => Shuffle::Whole(len),
                (Some(_), Some(shards)) if config.edition == 1 => {
                    Shuffle::Windows(Windows::new(shards))
                }
                (Some(_), Some(shards)) => Shuffle::Lanes(Lanes::new(config, shards)),
            },
        }
    }

    /// Micro-batch `index` of the step that follows `head`.
    pub fn micro_batch(&self, head: &Head, index: u32) -> MicroBatch {
        let at = self.batching.settle(head.position);
        let key = derive_seed(self.seed, "order", &[at.epoch]);
        let offsets = self.batching.offsets(at, index);

        let mut batch = MicroBatch::default();
        batch.step = head.step + 1;
        batch.epoch = at.epoch;
        batch.index = index;
        batch.seed = derive_seed(self.seed, "micro-batch", &[batch.step, index.into()]);
        batch.samples = match &self.shuffle {
            Shuffle::None => offsets.collect(),
            Shuffle::Whole(len) => offsets.map(|at| Permutation::new(*len, key).get(at)).collect(),
            Shuffle::Lanes(lanes) => {
                let samples;
                (samples, batch.nearby) = lanes.samples(key, offsets);
                samples
            }
            Shuffle::Windows(windows) => windows.samples(key, offsets),
        };
        batch
    }

    /// The batches that hold `samples` of validation set `split`, in order.
    pub fn eval_batches(
        &self,
        split: u32,
        samples: Range<u64>,
    ) -> impl Iterator<Item = EvalBatch> + use<> {
        let Self { seed, batch_size, .. } = *self;
        let end = samples.end;
        samples.step_by(batch_size as usize).map(move |start| {
            let mut batch = EvalBatch::default();
            batch.split = split as usize;
            batch.seed = derive_seed(seed, "evaluation", &[split.into(), start]);
            batch.samples = (start..end.min(start + batch_size)).collect();
            batch
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The micro-batches of two epochs of nine samples, at two micro-batches of four a step.
    fn two_epochs(seed: u64) -> Vec<MicroBatch> {
        let mut config = Config::default();
        (config.seed, config.micro_batches, config.micro_batch_size) = (seed, 2, 4);
        let order = SampleOrder::new(&config, &Dataset::new(9, "nine"));
        let (mut head, mut batches) = (Head::START, Vec::new());
        while head.position.epoch < 2 {
            let indices = 0..order.batching.micro_batches(head.position);
            batches.extend(indices.map(|index| order.micro_batch(&head, index)));
            head = head.next(1, order.batching.after(head.position), None);
        }
        batches
    }

    fn samples(batches: &[MicroBatch]) -> Vec<u64> {
        batches.iter().flat_map(|batch| batch.samples.clone()).collect()
    }

    #[test]
    fn each_epoch_has_each_sample_once_in_a_new_order() {
        let batches = two_epochs(0);
        let mut epochs = [samples(&batches[..3]), samples(&batches[3..])];
        assert_ne!(epochs[0], epochs[1]);
        for epoch in &mut epochs {
            epoch.sort_unstable();
            assert_eq!(*epoch, [0, 1, 2, 3, 4, 5, 6, 7, 8]);
        }
    }

    #[test]
    fn seeds_differ_between_micro_batches_and_between_runs() {
        let (first, second) = (two_epochs(0), two_epochs(1));
        let seeds: BTreeSet<_> = first.iter().chain(&second).map(|batch| batch.seed).collect();
        assert_eq!(seeds.len(), 12);
        assert_ne!(samples(&first), samples(&second));
    }

    /// A run that an earlier release saved must go on with the same samples and seeds.
    #[test]
    fn the_order_never_changes() {
        let batches = two_epochs(0);
        assert_eq!(
            (samples(&batches[..3]), batches[0].seed),
            (vec![6, 2, 3, 7, 0, 1, 5, 8, 4], 6_620_154_205_714_427_082)
        );
    }
}
