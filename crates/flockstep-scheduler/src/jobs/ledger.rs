//! What is left of one job, and what is done.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::job::{self, Assignment, Completed, Part};

/// Consecutive items of one assignment.
#[derive(Debug)]
pub(super) struct Stretch {
    assignment: usize,
    pub(super) items: Range<u64>,
    /// How often it has failed. One that has is a single batch.
    pub(super) tries: u32,
}

impl Stretch {
    pub(super) fn len(&self) -> u64 {
        self.items.end - self.items.start
    }
}

#[derive(Debug)]
pub(super) struct Ledger {
    pub(super) batch_size: u64,
    assignments: Vec<Assignment>,
    /// No queue is empty.
    queues: BTreeMap<WorkerId, VecDeque<Stretch>>,
    /// What has lost its device. Batches that have failed come first.
    orphans: VecDeque<Stretch>,
    /// The finished batches, by their first item.
    batches: BTreeMap<u64, (usize, Part, Vec<Vec<u8>>)>,
    pub(super) done: u64,
    pub(super) total: u64,
    pub(super) bytes: u64,
}

impl Ledger {
    pub(super) fn new(assignments: Vec<Assignment>, batch_size: u64) -> Self {
        let (mut queues, mut total) = (BTreeMap::<_, VecDeque<_>>::new(), 0);
        for (assignment, Assignment { device, items, .. }) in assignments.iter().enumerate() {
            let stretch = Stretch { assignment, items: items.clone(), tries: 0 };
            total += stretch.len();
            queues.entry(*device).or_default().push_back(stretch);
        }
        let (orphans, batches) = Default::default();
        Self { batch_size, assignments, queues, orphans, batches, done: 0, total, bytes: 0 }
    }

    /// The devices that have items queued, each with their number.
    pub(super) fn backlogs(&self) -> impl Iterator<Item = (WorkerId, u64)> {
        self.queues.iter().map(|(&worker, queue)| (worker, queue.iter().map(Stretch::len).sum()))
    }

    /// The items that no device has in hand yet.
    pub(super) fn waiting(&self) -> u64 {
        self.queues.values().flatten().chain(&self.orphans).map(Stretch::len).sum()
    }

    pub(super) fn has_queue(&self, worker: WorkerId) -> bool {
        self.queues.contains_key(&worker)
    }

    /// The orphans, each with the memory that it needs.
    pub(super) fn orphans(&self) -> impl Iterator<Item = (&Stretch, Option<u64>)> {
        self.orphans.iter().map(|orphan| (orphan, self.assignments[orphan.assignment].memory))
    }

    pub(super) fn take_orphan(&mut self, index: usize) -> Option<Stretch> {
        first_batch(&mut self.orphans, index, self.batch_size)
    }

    pub(super) fn take_first(&mut self, worker: WorkerId) -> Option<Stretch> {
        self.take(worker, |queue, size| first_batch(queue, 0, size))
    }

    pub(super) fn take_last(&mut self, worker: WorkerId) -> Option<Stretch> {
        self.take(worker, |queue, size| {
            let stretch = queue.back_mut()?;
            let (start, end) = (stretch.items.start, stretch.items.end);
            let cut = start + (stretch.len() - 1) / size * size;
            if cut == start {
                return queue.pop_back();
            }
            stretch.items.end = cut;
            Some(Stretch { items: cut..end, ..*stretch })
        })
    }

    fn take(
        &mut self,
        worker: WorkerId,
        cut: impl FnOnce(&mut VecDeque<Stretch>, u64) -> Option<Stretch>,
    ) -> Option<Stretch> {
        let queue = self.queues.get_mut(&worker)?;
        let batch = cut(queue, self.batch_size);
        if queue.is_empty() {
            self.queues.remove(&worker);
        }
        batch
    }

    /// Offers all that is queued for `worker` to any device.
    pub(super) fn disown(&mut self, worker: WorkerId) {
        self.orphans.extend(self.queues.remove(&worker).unwrap_or_default());
    }

    pub(super) fn give_back(&mut self, batch: Stretch) {
        self.orphans.push_front(batch);
    }

    pub(super) fn finish(
        &mut self,
        batch: Stretch,
        worker: WorkerId,
        time: Duration,
        outputs: Vec<Vec<u8>>,
    ) {
        self.done += batch.len();
        self.bytes += job::weight(&outputs);
        let part = Part::new(worker, batch.items, time);
        self.batches.insert(part.items.start, (batch.assignment, part, outputs));
    }

    pub(super) fn into_results(self) -> Vec<Completed> {
        let mut results = Vec::from_iter(self.assignments.into_iter().map(Completed::new));
        for (assignment, part, outputs) in self.batches.into_values() {
            let result = &mut results[assignment];
            result.outputs.extend(outputs);
            match result.parts.last_mut().filter(|last| last.device == part.device) {
                Some(last) => {
                    (last.items.end, last.time) =
                        (part.items.end, last.time.saturating_add(part.time))
                }
                None => result.parts.push(part),
            }
        }
        results
    }
}

/// Cuts the first `size` items off `stretches[index]`.
fn first_batch(stretches: &mut VecDeque<Stretch>, index: usize, size: u64) -> Option<Stretch> {
    let stretch = stretches.get_mut(index)?;
    if stretch.len() <= size {
        return stretches.remove(index);
    }
    let start = stretch.items.start;
    stretch.items.start += size;
    Some(Stretch { items: start..start + size, ..*stretch })
}
