//! Evaluation, spread over the workers.
//!
//! The validation data is cut into blocks that depend on the data and the batch size alone, and
//! the blocks' sums are added in order. So the result has the same bits on any cluster.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use flockstep_core::config::Interval;
use flockstep_core::message::control::Order;
use flockstep_core::workload::Measure;
use flockstep_core::{Event, Round, WorkerId};

use super::history::History;
use super::replica::{Cluster, LEAST_GRACE};
use crate::cluster::OrderId;

/// A validation set is cut into about this many blocks.
const BLOCKS: u64 = 32;
/// It gets more blocks if one would have more batches than this.
const MOST_BATCHES: u64 = 16;

/// When the next evaluation is due, and what the last one found.
#[derive(Debug, Default)]
pub(super) struct Evaluations {
    due: bool,
    last: Duration,
    /// The metrics of the head, if it has been evaluated.
    result: Option<BTreeMap<String, f64>>,
}

impl Evaluations {
    pub(super) fn is_due(&self) -> bool {
        self.due && self.result.is_none()
    }

    pub(super) fn want(&mut self) {
        self.due = true;
    }

    pub(super) fn result(&self) -> Option<&BTreeMap<String, f64>> {
        self.result.as_ref()
    }

    /// An adopted head on the interval is evaluated again, unless it comes from the `saved` step.
    pub(super) fn adopt(&mut self, history: &History, saved: u64, now: Duration) {
        let (step, every) = (history.step(), history.config().eval_every);
        let on_interval =
            matches!(every, Some(Interval::Steps(steps)) if step.is_multiple_of(steps));
        *self = Self { due: on_interval && step > saved, last: now, result: None };
    }

    pub(super) fn after_commit(&mut self, history: &History, now: Duration) {
        let is_due = |every: Interval| every.is_due(history.step(), now - self.last);
        (self.due, self.result) = (history.config().eval_every.is_some_and(is_due), None);
    }

    /// Adds up a complete evaluation. It is an error if `--keep-best` names none of its metrics.
    pub(super) fn conclude(
        &mut self,
        evaluation: &Evaluation,
        cluster: &mut Cluster,
        history: &History,
    ) -> Result<(), String> {
        let (mut metrics, mut names) = (BTreeMap::new(), BTreeSet::new());
        for (split, set) in (0..).zip(&history.model().outline.validation) {
            let mut total = Measure::default();
            let blocks = evaluation.blocks.iter().filter(|block| block.split == split);
            blocks.for_each(|block| total.add(&block.measure));
            let mut values = total.clone().with_metric("loss", total.loss).mean_metrics();
            values.insert("count".into(), total.count as f64);
            let prefix = if split == 0 { String::new() } else { format!("{}/", set.name) };
            // A metric that is not finite now has a name all the same.
            let own = total.metrics.keys().map(String::as_str).chain(["loss", "count"]);
            names.extend(own.map(|name| format!("{prefix}{name}")));
            metrics
                .extend(values.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)));
        }
        if !metrics.is_empty() {
            cluster.emit(Event::Evaluated { step: history.step(), metrics: metrics.clone() });
            cluster.record_time("evaluate", evaluation.started);
        }
        (self.result, self.last) = (Some(metrics), cluster.now());
        match history.config().keep_best.as_ref().map(|best| best.metric()) {
            Some(metric) if !names.contains(metric) => {
                let names = Vec::from_iter(names).join(", ");
                Err(format!("--keep-best: no metric is called {metric} (there are {names})"))
            }
            _ => Ok(()),
        }
    }
}

/// The evaluation that is under way.
#[derive(Debug)]
pub(super) struct Evaluation {
    started: Duration,
    blocks: Vec<Block>,
    queue: VecDeque<usize>,
    assigned: BTreeMap<WorkerId, AssignedBlock>,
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
struct AssignedBlock {
    block: usize,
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
        let (queue, assigned) = ((0..blocks.len()).collect(), BTreeMap::new());
        Self { started, blocks, queue, assigned, longest_block: None, deadline: None }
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

    pub(super) fn take_back(&mut self, worker: WorkerId) {
        self.queue.extend(self.assigned.remove(&worker).map(|assigned| assigned.block));
    }

    /// Takes a block's sums, and gives the worker the next block. Says whether it is left idle.
    pub(super) fn answered(
        &mut self,
        cluster: &mut Cluster,
        from: OrderId,
        measure: Measure,
    ) -> bool {
        let awaited = self.assigned.get(&from.worker).filter(|it| it.round == from.round);
        let Some(&AssignedBlock { block, since, .. }) = awaited else { return false };
        self.assigned.remove(&from.worker);
        self.blocks[block].measure = measure;
        self.longest_block = self.longest_block.max(Some(cluster.now() - since));
        !self.assign(cluster, from.worker)
    }

    /// Gives `worker` the next block, and says whether there was one.
    pub(super) fn assign(&mut self, cluster: &mut Cluster, worker: WorkerId) -> bool {
        let round = cluster.next_round();
        let Some(block) = self.queue.pop_front() else { return false };
        self.assigned.insert(worker, AssignedBlock { block, round, since: cluster.now() });
        let Block { split, samples: Range { start, end }, .. } = self.blocks[block];
        cluster.send(worker, round, Order::Evaluate { split, start, end });
        true
    }

    /// The idle workers that can each have a block, and any worker whose block was taken back. That
    /// happens when a block takes far longer than any other, and a worker would be left idle.
    pub(super) fn plan(&mut self, cluster: &Cluster) -> (Vec<WorkerId>, Option<WorkerId>) {
        let mut idle = cluster.members.able();
        idle.retain(|worker| !self.assigned.contains_key(worker));
        let longest = self.longest_block.filter(|_| idle.len() > self.queue.len());
        let oldest = self.assigned.iter().map(|(&worker, it)| (it.since, worker)).min();
        self.deadline =
            oldest.zip(longest).map(|((since, _), time)| since + 4 * time + LEAST_GRACE);
        let is_overdue = self.deadline.is_some_and(|deadline| deadline <= cluster.now());
        let late = oldest.filter(|_| is_overdue).map(|(_, worker)| worker);
        late.into_iter().for_each(|worker| self.take_back(worker));
        idle.truncate(self.queue.len());
        (idle, late)
    }
}
