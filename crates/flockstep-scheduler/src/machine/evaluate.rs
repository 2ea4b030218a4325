//! Evaluation, spread over the workers.
//!
//! The validation data is cut into blocks that depend on the data and the batch size alone, and
//! the blocks' sums are added in order. So the result has the same bits on any cluster.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use flockstep_core::message::control::Order;
use flockstep_core::workload::Measure;
use flockstep_core::{Event, Round, WorkerId};

use super::commit::means;
use super::member::Member;
use super::straggler::LEAST_GRACE;
use super::{Errand, Machine, Phase};

/// A set is cut into about this many blocks,
const BLOCKS: u64 = 32;
/// or into more where a block would have more batches than this.
const MOST_BATCHES: u64 = 16;

#[derive(Debug)]
pub(super) struct Evaluation {
    started: Duration,
    blocks: Vec<Block>,
    queue: VecDeque<usize>,
    pub(super) assigned: BTreeMap<WorkerId, Assignment>,
    longest_block: Option<Duration>,
    pub(super) deadline: Option<Duration>,
}

#[derive(Debug)]
struct Block {
    split: u32,
    samples: Range<u64>,
    measure: Measure,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Assignment {
    block: usize,
    round: Round,
    since: Duration,
}

impl Evaluation {
    pub(super) fn take_back(&mut self, worker: WorkerId) {
        self.queue.extend(self.assigned.remove(&worker).map(|assignment| assignment.block));
    }
}

impl Machine {
    pub(super) fn start_evaluation(&mut self) {
        let batch = u64::from(self.config.micro_batch_size);
        let mut blocks = Vec::new();
        for (split, set) in (0..).zip(&self.model().outline.validation) {
            let size = batch * set.len.div_ceil(batch * BLOCKS).clamp(1, MOST_BATCHES);
            let block = |start| Block {
                split,
                samples: start..set.len.min(start + size),
                measure: Measure::default(),
            };
            blocks.extend((0..set.len).step_by(size as usize).map(block));
        }
        let queue = (0..blocks.len()).collect();
        self.enter(Phase::Evaluating(Evaluation {
            started: self.now,
            blocks,
            queue,
            assigned: BTreeMap::new(),
            longest_block: None,
            deadline: None,
        }));
    }

    pub(super) fn evaluated(&mut self, from: Errand, measure: Measure) {
        let Phase::Evaluating(evaluation) = &mut self.phase else { return };
        let Some(&done) =
            evaluation.assigned.get(&from.worker).filter(|asked| asked.round == from.round)
        else {
            return;
        };
        evaluation.assigned.remove(&from.worker);
        evaluation.blocks[done.block].measure = measure;
        evaluation.longest_block = evaluation.longest_block.max(Some(self.now - done.since));
        self.assign_block(from.worker);
    }

    fn assign_block(&mut self, worker: WorkerId) {
        let round = self.next_round();
        let Phase::Evaluating(evaluation) = &mut self.phase else { return };
        let Some(block) = evaluation.queue.pop_front() else {
            self.stirred = true;
            return;
        };
        evaluation.assigned.insert(worker, Assignment { block, round, since: self.now });
        let Block { split, samples: Range { start, end }, .. } = evaluation.blocks[block];
        self.send(worker, round, Order::Evaluate { split, start, end });
    }

    pub(super) fn review_evaluation(&mut self) {
        if self.must_wind_down() {
            return self.enter(Phase::Boundary);
        }
        let mut idle = self.members.prompt(Member::is_current);
        let Phase::Evaluating(evaluation) = &mut self.phase else { return };
        if evaluation.queue.is_empty() && evaluation.assigned.is_empty() {
            return self.conclude_evaluation();
        }

        // A block that takes far longer than any other goes to an idle worker.
        idle.retain(|worker| !evaluation.assigned.contains_key(worker));
        let patience = evaluation
            .longest_block
            .filter(|_| idle.len() > evaluation.queue.len())
            .map(|time| 4 * time + LEAST_GRACE);
        let oldest = evaluation.assigned.iter().map(|(&worker, asked)| (asked.since, worker)).min();
        evaluation.deadline = oldest.zip(patience).map(|((since, _), patience)| since + patience);
        let late =
            oldest.filter(|_| evaluation.deadline.is_some_and(|deadline| deadline <= self.now));
        if let Some((_, worker)) = late {
            evaluation.take_back(worker);
        }
        idle.truncate(evaluation.queue.len());
        late.into_iter().for_each(|(_, worker)| self.mark_late(worker));
        self.stirred |= !idle.is_empty();
        idle.into_iter().for_each(|worker| self.assign_block(worker));
    }

    fn conclude_evaluation(&mut self) {
        let Phase::Evaluating(evaluation) = std::mem::replace(&mut self.phase, Phase::Boundary)
        else {
            return;
        };
        let (mut metrics, mut names) = (BTreeMap::new(), BTreeSet::new());
        for (split, set) in (0..).zip(&self.model().outline.validation) {
            let mut total = Measure::default();
            evaluation
                .blocks
                .iter()
                .filter(|block| block.split == split)
                .for_each(|block| total.add(&block.measure));
            let loss = total.loss;
            let mut values = means(&total.clone().with_metric("loss", loss));
            values.insert("count".into(), total.count as f64);
            let prefix = if split == 0 { String::new() } else { format!("{}/", set.name) };
            // A metric that is not finite now has a name all the same.
            let own = total.metrics.keys().map(String::as_str).chain(["loss", "count"]);
            names.extend(own.map(|name| format!("{prefix}{name}")));
            metrics
                .extend(values.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)));
        }
        if !metrics.is_empty() {
            self.emit(Event::Evaluated { step: self.head.step, metrics: metrics.clone() });
            self.record_phase("evaluate", evaluation.started);
        }
        if let Some(best) = self.config.keep_best.as_ref().filter(|it| !names.contains(it.metric()))
        {
            let (metric, names) = (best.metric(), Vec::from_iter(names).join(", "));
            self.refuse(&format!("--keep-best: no metric is called {metric} (there are {names})"));
        }
        self.saves.note_evaluation(self.head.step, &metrics);
        self.at_head.evaluation = Some(metrics);
        self.cadence.evaluated = self.now;
        self.stirred = true;
    }
}
