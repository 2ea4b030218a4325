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

use super::io::Channel;
use super::{Action, Machine};
use crate::executor::{self, Gathered, Job};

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

    /// The job that applies this merge as `step`, if it is the whole result of `attempt`.
    pub(super) fn job(&self, attempt: Option<Round>, step: u64) -> Option<Job> {
        let merged = self.slices.iter().map(|slice| slice.merged.clone()).collect::<Option<_>>()?;
        let age = self.plan.contributions.iter().map(|(_, by)| by.age).max()?;
        (attempt == Some(self.round)).then_some(Job::Absorb { step, merged, age })
    }
}

impl Machine {
    pub(super) fn begin_merge(&mut self, round: Round, plan: Arc<MergePlan>) -> Result<(), Ending> {
        self.head_at(round)?;
        self.drop_attempt();
        let (Some(built), me) = (&self.built, self.identity.peer) else { return Ok(()) };
        let elements = built.outline.elements;
        let parameters = elements - built.outline.buffer_elements;
        let ranges = executor::slices(parameters, elements, &self.config).into_iter();
        let owners = plan.contributions.iter().cycle().map(|(peer, _)| *peer);
        let slices = Vec::from_iter(ranges.zip(owners).map(|(range, owner)| Slice {
            is_buffers: range.start >= parameters,
            inputs: vec![None; if owner == me { plan.contributions.len() } else { 0 }],
            range,
            owner,
            merged: None,
        }));
        let owners = Vec::from_iter(slices.iter().map(|slice| slice.owner));
        self.merge = Some(Merge { round, plan: Arc::clone(&plan), slices, tasks: BTreeMap::new() });

        for (slice, owner) in owners.into_iter().enumerate() {
            for (index, (from, by)) in plan.contributions.iter().enumerate() {
                let own = self.windows.delta(by.lease).and_then(|delta| delta.get(slice).cloned());
                match own.filter(|_| *from == me) {
                    None if *from == me => {
                        return Err(Ending::Failed(
                            "a merge names a window that this worker lacks".into(),
                        ));
                    }
                    Some(own) if owner == me => self.gathered(slice, index, own),
                    own if *from == me || owner == me => {
                        self.broadcast(slice, Leg::Up(index), *from, [*from, owner].into(), own);
                    }
                    _ => {}
                }
            }
            if owner != me {
                self.broadcast(slice, Leg::Down, owner, Arc::clone(&plan.members), None);
            }
        }
        Ok(())
    }

    fn broadcast(
        &mut self,
        index: usize,
        leg: Leg,
        root: Peer,
        group: Arc<[Peer]>,
        data: Option<Arc<Buffer>>,
    ) {
        let Some(merge) = &mut self.merge else { return };
        let slice = &merge.slices[index];
        let root = group.iter().position(|peer| *peer == root).unwrap_or(0) as u32;
        let (pattern, elements) = (Pattern::Broadcast { root }, slice.range.len());
        let mut collective = Collective::new(pattern, group, DType::F32, elements);
        collective.data = data;
        let from = if let Leg::Up(from) = leg { Some(from as u32) } else { None };
        let tag = Channel::Merge { slice: index as u32, from }.tag(merge.round);
        let mut task = Task::new(tag, Operation::Collective(collective), Priority::High);
        // Buffers are values, not deltas: a variance that is rounded to 0 never recovers.
        task.compression =
            if slice.is_buffers { Compression::None } else { self.config.compression };
        merge.tasks.insert(tag, (index, leg));
        self.actions.push(Action::Submit(task));
    }

    fn gathered(&mut self, index: usize, from: usize, values: Arc<Buffer>) {
        let Some(merge) = &mut self.merge else { return };
        let Slice { inputs, is_buffers, .. } = &mut merge.slices[index];
        let Some(input) = inputs.get_mut(from) else { return };
        *input = Some(values);
        if inputs.iter().all(Option::is_some) {
            let (plan, inputs) = (Arc::clone(&merge.plan), inputs.drain(..).flatten().collect());
            let gathered = Gathered { plan, inputs, is_buffers: *is_buffers };
            self.actions.push(Action::Merge(merge.round, index, gathered));
        }
    }

    pub(super) fn merged(
        &mut self,
        round: Round,
        slice: usize,
        result: Result<Arc<Buffer>, WorkloadError>,
    ) -> Result<(), Ending> {
        let Some(merge) = self.merge.as_ref().filter(|merge| merge.round == round) else {
            return Ok(());
        };
        let failed =
            |error| Ending::Failed(format!("the merge of step {} failed: {error}", round.step + 1));
        let members = Arc::clone(&merge.plan.members);
        self.broadcast(
            slice,
            Leg::Down,
            self.identity.peer,
            members,
            Some(result.map_err(failed)?),
        );
        Ok(())
    }

    pub(super) fn slice_moved(
        &mut self,
        tag: Tag,
        result: Result<Arc<Buffer>, CommError>,
    ) -> Result<(), Ending> {
        let Some(merge) = &mut self.merge else { return Ok(()) };
        let (round, Some((slice, leg))) = (merge.round, merge.tasks.remove(&tag)) else {
            return Ok(());
        };
        match (result, leg) {
            (Ok(values), Leg::Up(from)) => self.gathered(slice, from, values),
            (Ok(values), Leg::Down) => {
                merge.slices[slice].merged = Some(values);
                if merge.slices.iter().all(|slice| slice.merged.is_some()) {
                    self.answer(round, Answer::Reduced);
                }
            }
            (Err(error), _) => return self.attempt_failed(round, error),
        }
        Ok(())
    }

    pub(super) fn drop_merge(&mut self) {
        let Some(Merge { round, slices, tasks, .. }) = self.merge.take() else { return };
        // An owner submits a slice's way down last, when its peers have long announced it.
        let unsent = (0..).zip(slices).filter(|(_, slice)| slice.merged.is_none());
        let down = unsent.map(|(slice, _)| Channel::Merge { slice, from: None }.tag(round));
        BTreeSet::from_iter(tasks.into_keys().chain(down))
            .into_iter()
            .for_each(|tag| self.cancel(tag));
    }
}
