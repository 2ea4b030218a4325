//! The runtime's shuffle, for data with an index that Python reads as a stream.

use flockstep_core::workload::{Dataset, MicroBatch};
use flockstep_core::{Config, Head, Position};
use flockstep_data::SampleOrder;
use serde::Deserialize;

use crate::build::Plan;

/// A stream's lanes are the micro-batches of a step, and its blocks are the steps.
#[derive(Deserialize)]
pub(super) struct Wanted {
    len: u64,
    shuffle: bool,
    shards: Option<Plan>,
    seed: u64,
    lanes: u32,
    block: u32,
}

pub(super) struct Order {
    order: SampleOrder,
    step_size: u64,
    len: u64,
}

impl Order {
    pub(super) fn new(Wanted { len, shuffle, shards, seed, lanes, block }: Wanted) -> Self {
        let (mut config, mut data) = (Config::default(), Dataset::new(len, ""));
        (config.seed, config.micro_batches, config.micro_batch_size) = (seed, lanes, block);
        (data.shuffle, data.shards) = (shuffle, shards.as_ref().map(Plan::shards));
        let step_size = u64::from(lanes) * u64::from(block);
        Self { order: SampleOrder::new(&config, &data), step_size, len }
    }

    /// It is empty after the lane's last.
    pub(super) fn block(&self, epoch: u64, lane: u32, number: u64) -> MicroBatch {
        let mut head = Head::START;
        (head.step, head.position) =
            (number, Position { epoch, offset: number.saturating_mul(self.step_size) });
        match head.position.offset < self.len {
            true => self.order.micro_batch(&head, lane),
            false => MicroBatch::default(),
        }
    }
}
