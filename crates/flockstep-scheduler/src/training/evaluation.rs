//! Evaluation, spread over the workers.
//!
//! The validation data is cut into blocks that depend on the data and the batch size alone, and
//! the blocks' sums are added in order. If the blocks have predictions, one worker then gathers
//! them, in order too. So the result has the same bits on any cluster.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use flockstep_core::message::control::Order;
use flockstep_core::workload::Measure;
use flockstep_core::{Round, WorkerId};

use super::history::History;
use super::replica::{Cluster, LEAST_GRACE};
use super::verdicts::Metrics;
use crate::cluster::OrderId;

/// A validation set is cut into about this many blocks.
const BLOCKS: u64 = 32;
/// It gets more blocks if one would have more batches than this.
const MOST_BATCHES: u64 = 16;
/// The most bytes of predictions that the scheduler holds.
const MOST_PREDICTIONS: usize = 1 << 30;

/// The evaluation that is under way.
#[derive(Debug)]
pub(super) struct Evaluation {
    pub(super) started: Duration,
    blocks: Vec<Block>,
    /// The metrics over each validation set's predictions.
    gathered: BTreeMap<u32, Metrics>,
    /// The blocks that have no answer yet, and the bytes of predictions in the others.
    unmeasured: usize,
    predictions: usize,
    queue: VecDeque<Task>,
    assigned: BTreeMap<WorkerId, Assigned>,
    longest_block: Option<Duration>,
    deadline: Option<Duration>,
}

#[derive(Debug)]
struct Block {
    split: u32,
    samples: Range<u64>,
    measure: Measure,
}

#[derive(Debug, Clone, Copy)]
enum Task {
    Measure(usize),
    /// Take the predictions of block `at`, in a set that begins with block `first`.
    Gather {
        first: usize,
        at: usize,
    },
}

#[derive(Debug, Clone, Copy)]
struct Assigned {
    task: Task,
    round: Round,
    since: Duration,
}

impl Evaluation {
    pub(super) fn new(history: &History, started: Duration) -> Self {
        let (batch, mut blocks) = (u64::from(history.config().micro_batch_size), Vec::new());
        for (split, set) in (0..).zip(&history.model().outline.validation) {
            let size = batch * set.len.div_ceil(batch * BLOCKS).clamp(1, MOST_BATCHES);
            let samples = (0..set.len).step_by(size as usize).map(|at| at..set.len.min(at + size));
            blocks.extend(samples.map(|samples| Block {
                split,
                samples,
                measure: Measure::default(),
            }));
        }
        Self {
            started,
            gathered: BTreeMap::new(),
            unmeasured: blocks.len(),
            predictions: 0,
            queue: (0..blocks.len()).map(Task::Measure).collect(),
            blocks,
            assigned: BTreeMap::new(),
            longest_block: None,
            deadline: None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub(super) fn awaited(&self) -> Vec<WorkerId> {
        self.assigned.keys().copied().collect()
    }

    pub(super) fn is_complete(&self) -> bool {
        self.queue.is_empty() && self.assigned.is_empty()
    }

    /// Why it cannot be completed.
    pub(super) fn refusal(&self) -> Option<&'static str> {
        (self.predictions > MOST_PREDICTIONS).then_some(
            "an evaluation's predictions take over 1 GiB: return only what the metrics need, such \
             as the argmax of the logits",
        )
    }

    /// Adds up a complete evaluation.
    pub(super) fn metrics(&mut self, history: &History) -> Metrics {
        let mut metrics = Metrics::new();
        for (split, set) in (0..).zip(&history.model().outline.validation) {
            let mut total = Measure::default();
            for block in self.blocks.iter_mut().filter(|block| block.split == split) {
                block.measure.predictions = String::new();
                total.add(&block.measure);
            }
            let sums = total.metrics.into_iter().chain([("loss".into(), total.loss)]);
            let own = sums.map(|(name, sum)| (name, sum / total.weight));
            let own = own.chain([("count".into(), total.count as f64)]);
            let own = own.chain(self.gathered.remove(&split).unwrap_or_default());
            let prefix = if split == 0 { String::new() } else { format!("{}/", set.name) };
            metrics.extend(own.map(|(name, value)| (format!("{prefix}{name}"), value)));
        }
        metrics
    }

    pub(super) fn take_back(&mut self, worker: WorkerId) {
        self.queue.extend(self.assigned.remove(&worker).map(|assigned| match assigned.task {
            Task::Gather { first, .. } => Task::Gather { first, at: first },
            task => task,
        }));
    }

    /// Takes a worker's answer, and gives it its next task. Says whether the run must look.
    pub(super) fn answered(
        &mut self,
        cluster: &mut Cluster,
        from: OrderId,
        measure: Measure,
    ) -> bool {
        let awaited = self.assigned.get(&from.worker).filter(|it| it.round == from.round);
        let Some(&Assigned { task, since, .. }) = awaited else { return false };
        self.assigned.remove(&from.worker);
        match task {
            Task::Measure(block) => {
                self.predictions += measure.predictions.len();
                self.blocks[block].measure = measure;
                self.longest_block = self.longest_block.max(Some(cluster.now() - since));
                self.unmeasured -= 1;
                if self.unmeasured == 0 {
                    self.queue_gathering();
                }
            }
            Task::Gather { at, .. } if self.ends_its_set(at) => {
                self.gathered.insert(self.blocks[at].split, measure.metrics);
            }
            Task::Gather { first, at } => self.queue.push_front(Task::Gather { first, at: at + 1 }),
        }
        self.refusal().is_some() || !self.assign(cluster, from.worker) || self.unmeasured == 0
    }

    fn queue_gathering(&mut self) {
        let mut first = 0;
        for set in self.blocks.chunk_by(|one, next| one.split == next.split) {
            if set.iter().any(|block| !block.measure.predictions.is_empty()) {
                self.queue.push_back(Task::Gather { first, at: first });
            }
            first += set.len();
        }
    }

    fn ends_its_set(&self, block: usize) -> bool {
        self.blocks.get(block + 1).is_none_or(|next| next.split != self.blocks[block].split)
    }

    /// Gives `worker` the next task, and says whether there was one.
    pub(super) fn assign(&mut self, cluster: &mut Cluster, worker: WorkerId) -> bool {
        let round = cluster.next_round();
        let Some(task) = self.queue.pop_front() else { return false };
        self.assigned.insert(worker, Assigned { task, round, since: cluster.now() });
        let order = match task {
            Task::Measure(block) => {
                let Block { split, samples: Range { start, end }, .. } = self.blocks[block];
                Order::Evaluate { split, start, end }
            }
            Task::Gather { first, at } => Order::Gather {
                predictions: self.blocks[at].measure.predictions.clone(),
                first: at == first,
                last: self.ends_its_set(at),
            },
        };
        cluster.send(worker, round, order);
        true
    }

    /// The idle workers that can each have a block, and any worker whose block was taken back. That
    /// happens when a block takes far longer than any other, and a worker would be left idle.
    pub(super) fn plan(&mut self, cluster: &Cluster) -> (Vec<WorkerId>, Option<WorkerId>) {
        let mut idle = cluster.members.able();
        idle.retain(|worker| !self.assigned.contains_key(worker));
        let longest = self.longest_block.filter(|_| idle.len() > self.queue.len());
        // Nothing says how long the metrics over all predictions may take.
        let blocks = self.assigned.iter().filter(|(_, it)| matches!(it.task, Task::Measure(_)));
        let oldest = blocks.map(|(&worker, it)| (it.since, worker)).min();
        self.deadline =
            oldest.zip(longest).map(|((since, _), time)| since + 4 * time + LEAST_GRACE);
        let is_overdue = self.deadline.is_some_and(|deadline| deadline <= cluster.now());
        let late = oldest.filter(|_| is_overdue).map(|(_, worker)| worker);
        late.into_iter().for_each(|worker| self.take_back(worker));
        idle.truncate(self.queue.len());
        (idle, late)
    }
}
