//! One attempt at a merge, on one device: slices up to their owners, and the results down to all.
//!
//! Both ways are broadcasts, whose root keeps the values as they were rounded for the others. So
//! every member has the same bits under any compression.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use flockstep_core::config::Compression;
use flockstep_core::message::comm::{
    Collective, CommError, Operation, Pattern, Peer, Priority, Tag, Task,
};
use flockstep_core::message::control::{Answer, Ending};
use flockstep_core::window::MergePlan;
use flockstep_core::{Buffer, DType, Round, WorkloadError};

use super::leases::Leases;
use super::merger::{self, Gathered};
use crate::executor::Instruction;
use crate::machine::{Action, Channel, Worker};

#[derive(Debug)]
pub(super) struct Merge {
    round: Round,
    plan: Arc<MergePlan>,
    slices: Vec<Slice>,
    /// The tasks that have not ended, each with its slice and any contribution that it brings here.
    tasks: BTreeMap<Tag, (usize, Leg)>,
}

#[derive(Debug)]
struct Slice {
    range: Range<usize>,
    is_buffers: bool,
    owner: Peer,
    /// At its owner, one for each contribution, until they are merged.
    inputs: Vec<Option<Arc<Buffer>>>,
    merged: Option<Arc<Buffer>>,
}

#[derive(Debug, Clone, Copy)]
enum Leg {
    /// The contribution of this index, on its way to the owner.
    Up(usize),
    Down,
}

impl Merge {
    pub(super) fn awaits(&self, tag: Tag) -> bool {
        self.tasks.contains_key(&tag)
    }

    pub(super) fn in_hand(&self) -> u32 {
        self.tasks.len() as u32
    }

    /// The instruction that applies this merge as `step`, if it is the whole result of `round`.
    pub(super) fn instruction(&self, round: Round, step: u64) -> Option<Instruction> {
        let merged = self.slices.iter().map(|slice| slice.merged.clone()).collect::<Option<_>>()?;
        let age = self.plan.contributions.iter().map(|(_, by)| by.age).max()?;
        (round == self.round).then_some(Instruction::Absorb { step, merged, age })
    }

    pub(super) fn new(worker: &Worker, round: Round, plan: Arc<MergePlan>) -> Result<Self, Ending> {
        let unbuilt = || Ending::Failed("a merge came before a model".into());
        let (built, me) = (worker.built.as_ref().ok_or_else(unbuilt)?, worker.identity.peer);
        let elements = built.outline.elements;
        let parameters = elements - built.outline.buffer_elements;
        let ranges = merger::slices(parameters, elements, &worker.config).into_iter();
        let owners = plan.contributions.iter().cycle().map(|(peer, _)| *peer);
        let slices = Vec::from_iter(ranges.zip(owners).map(|(range, owner)| Slice {
            is_buffers: range.start >= parameters,
            inputs: vec![None; if owner == me { plan.contributions.len() } else { 0 }],
            range,
            owner,
            merged: None,
        }));
        Ok(Self { round, plan, slices, tasks: BTreeMap::new() })
    }

    /// Sends this worker's own deltas to their owners, and asks for all that it is to receive.
    pub(super) fn start(&mut self, worker: &mut Worker, leases: &Leases) -> Result<(), Ending> {
        let (plan, me) = (Arc::clone(&self.plan), worker.identity.peer);
        let owners = Vec::from_iter(self.slices.iter().map(|slice| slice.owner));
        for (slice, owner) in owners.into_iter().enumerate() {
            for (index, (from, by)) in plan.contributions.iter().enumerate() {
                let own = leases.delta(by.lease).and_then(|delta| delta.get(slice).cloned());
                match own.filter(|_| *from == me) {
                    None if *from == me => {
                        return Err(Ending::Failed(
                            "a merge names a window that this worker lacks".into(),
                        ));
                    }
                    Some(own) if owner == me => self.gathered(worker, slice, index, own),
                    own if *from == me || owner == me => {
                        self.broadcast(
                            worker,
                            slice,
                            Leg::Up(index),
                            *from,
                            [*from, owner].into(),
                            own,
                        );
                    }
                    _ => {}
                }
            }
            if owner != me {
                self.broadcast(worker, slice, Leg::Down, owner, Arc::clone(&plan.members), None);
            }
        }
        Ok(())
    }

    fn broadcast(
        &mut self,
        worker: &mut Worker,
        index: usize,
        leg: Leg,
        root: Peer,
        group: Arc<[Peer]>,
        data: Option<Arc<Buffer>>,
    ) {
        let slice = &self.slices[index];
        let root = group.iter().position(|peer| *peer == root).unwrap_or(0) as u32;
        let (pattern, elements) = (Pattern::Broadcast { root }, slice.range.len());
        let mut collective = Collective::new(pattern, group, DType::F32, elements);
        collective.data = data;
        let from = if let Leg::Up(from) = leg { Some(from as u32) } else { None };
        let tag = Channel::Merge { slice: index as u32, from }.tag(self.round);
        let mut task = Task::new(tag, Operation::Collective(collective), Priority::High);
        // Buffers are values, not deltas: a variance that is rounded to 0 never recovers.
        task.compression =
            if slice.is_buffers { Compression::None } else { worker.config.compression };
        self.tasks.insert(tag, (index, leg));
        worker.actions.push(Action::Submit(task));
    }

    fn gathered(&mut self, worker: &mut Worker, index: usize, from: usize, values: Arc<Buffer>) {
        let Slice { inputs, is_buffers, .. } = &mut self.slices[index];
        let Some(input) = inputs.get_mut(from) else { return };
        *input = Some(values);
        if inputs.iter().all(Option::is_some) {
            let (plan, inputs) = (Arc::clone(&self.plan), inputs.drain(..).flatten().collect());
            let gathered = Gathered { plan, inputs, is_buffers: *is_buffers };
            worker.actions.push(Action::Merge(self.round, index, gathered));
        }
    }

    pub(super) fn merged(
        &mut self,
        worker: &mut Worker,
        round: Round,
        slice: usize,
        result: Result<Arc<Buffer>, WorkloadError>,
    ) -> Result<(), Ending> {
        if round != self.round {
            return Ok(());
        }
        let failed =
            |error| Ending::Failed(format!("the merge of step {} failed: {error}", round.step + 1));
        let members = Arc::clone(&self.plan.members);
        self.broadcast(
            worker,
            slice,
            Leg::Down,
            worker.identity.peer,
            members,
            Some(result.map_err(failed)?),
        );
        Ok(())
    }

    pub(super) fn slice_moved(
        &mut self,
        worker: &mut Worker,
        tag: Tag,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        let (round, Some((slice, leg))) = (self.round, self.tasks.remove(&tag)) else {
            return Ok(());
        };
        match (result, leg) {
            (Ok(values), Leg::Up(from)) => self.gathered(worker, slice, from, values),
            (Ok(values), Leg::Down) => {
                self.slices[slice].merged = Some(values);
                if self.slices.iter().all(|slice| slice.merged.is_some()) {
                    worker.answer(round, Answer::Reduced);
                }
            }
            (Err(error), _) => return worker.attempt_failed(round, error),
        }
        Ok(())
    }

    pub(super) fn cancel(self, worker: &mut Worker) {
        let Self { round, slices, tasks, .. } = self;
        // An owner submits a slice's way down last, when its peers have long announced it.
        let unsent = (0..).zip(slices).filter(|(_, slice)| slice.merged.is_none());
        let down = unsent.map(|(slice, _)| Channel::Merge { slice, from: None }.tag(round));
        BTreeSet::from_iter(tasks.into_keys().chain(down))
            .into_iter()
            .for_each(|tag| worker.cancel(tag));
    }
}
