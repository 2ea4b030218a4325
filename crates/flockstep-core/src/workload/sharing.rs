//! An optimizer's state that is shared out among the workers, under `--shard optimizer`.
//!
//! Each parameter is a [`Unit`]. Every replica has all of the weights, and knows the names and
//! shapes of all of the state. Only a unit's *holders* have the bytes of its state, and step it. So
//! a step has two halves: the holders update their units, and the others then take the new weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Storage, Workload, WorkloadError};
use crate::{Buffer, Constants, DType, Digest, Pool, Snapshot};

/// Units, by their places in the layout.
pub type UnitSet = BTreeSet<u32>;

/// Waits, on any thread, for a part that is being copied, and for a checksum of the whole state.
pub type PendingPart = Box<dyn FnOnce() -> Result<(Snapshot, Digest), WorkloadError> + Send>;

/// Reads only some of its state, and steps only some of its parameters.
///
/// An update leaves it *open*, with its hooks yet to run, until it is [settled](Self::settle). Its
/// snapshots list the state of other units as [absent](crate::Tensor::is_absent), and have their
/// weights as the model does, with no master.
pub trait Sharing: Workload {
    /// Drops the state of all but these units. One that is new to it has the state that it was
    /// built with, until a snapshot is loaded.
    fn hold(&mut self, units: &UnitSet) -> Result<(), WorkloadError>;

    /// A snapshot in which all but the `wanted` tensors are absent.
    fn part(&mut self, wanted: &Selection) -> Result<Snapshot, WorkloadError> {
        let mut snapshot = self.snapshot()?;
        snapshot.narrow(wanted);
        Ok(snapshot)
    }

    /// The same for a checkpoint, as [`Storage::begin_snapshot`]. The checksum shows whether
    /// replicas differ, and matters only until the workload is told what to [hold](Self::hold).
    fn begin_part(&mut self, wanted: &Selection) -> Result<PendingPart, WorkloadError> {
        let part = (self.part(wanted)?, self.snapshot()?.digest());
        Ok(Box::new(|| Ok(part)))
    }

    /// Its constants, with all but the `wanted` ones left out or absent.
    fn part_of_constants(&mut self, wanted: &Selection) -> Result<Constants, WorkloadError> {
        let mut constants = self.storage().map_or(Ok(Constants::default()), Storage::constants)?;
        constants.frozen.retain(|name, _| wanted.has(Section::Model, name));
        Ok(constants)
    }

    /// The hashes of such a part.
    fn hash(&mut self, wanted: &Selection) -> Result<Hashes, WorkloadError> {
        Ok(self.part(wanted)?.hashes())
    }

    /// A sum that has the new weights of `units`, and `-0.0` in every other place. With it come
    /// notes on how the update has changed the names and shapes of their state.
    fn publish(&mut self, units: &UnitSet, pool: &Pool) -> Result<(Buffer, String), WorkloadError>;

    /// Ends an open update.
    fn settle(&mut self, settlement: Settlement<'_>) -> Result<(), WorkloadError>;
}

/// What the other holders have made of a step.
#[derive(Debug)]
pub struct Settlement<'a> {
    /// All that was published, added up. There is none if every worker holds every unit.
    pub weights: Option<Arc<Buffer>>,
    /// The publishers' notes, end to end.
    pub notes: &'a str,
    /// Further units to hold from now on, each set with the tensors of their state.
    pub gains: Vec<(UnitSet, Snapshot)>,
}

/// The state of one parameter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unit {
    /// What the names of its tensors in [`Snapshot::state`] start with. None starts with another.
    pub prefix: String,
    /// The type of the weight, if its tensor in [`Snapshot::model`] is a wider master.
    pub rounded_to: Option<DType>,
    /// About how much its holder needs for both.
    pub bytes: u64,
}

/// One of the two sets of tensors in a snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    /// [`Snapshot::model`].
    Model,
    /// [`Snapshot::state`].
    State,
}

/// What a tensor is to the units.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The optimizer's state for a unit.
    State(u32),
    /// The master of a unit's weight.
    Master(u32),
    /// A weight that has no master, and so is the same in every replica.
    Weight(u32),
    /// Anything else, such as a buffer.
    Common,
}

/// Finds the roles of a workload's tensors.
#[derive(Debug, Clone, Default)]
pub struct Roles {
    /// Those of the weights by their names, and those of the state by its prefixes.
    by_name: Arc<[BTreeMap<String, Role>; 2]>,
    rounded_to: Arc<[Option<DType>]>,
}

impl Roles {
    /// Those of the parameters with these `names`.
    pub fn new<'a>(names: impl IntoIterator<Item = &'a String>, units: &[Unit]) -> Self {
        let [mut weights, mut prefixes] = [const { BTreeMap::new() }; 2];
        for ((name, unit), number) in names.into_iter().zip(units).zip(0..) {
            let role = if unit.rounded_to.is_some() { Role::Master } else { Role::Weight };
            weights.insert(name.clone(), role(number));
            prefixes.insert(unit.prefix.clone(), Role::State(number));
        }
        let rounded_to = units.iter().map(|unit| unit.rounded_to).collect();
        Self { by_name: Arc::new([weights, prefixes]), rounded_to }
    }

    /// The role of one tensor.
    pub fn of(&self, section: Section, name: &str) -> Role {
        let [weights, prefixes] = &*self.by_name;
        let found = match section {
            Section::Model => weights.get(name),
            Section::State => {
                let before = prefixes.range(..=name.to_owned()).next_back();
                before.filter(|(prefix, _)| name.starts_with(*prefix)).map(|(_, role)| role)
            }
        };
        found.copied().unwrap_or(Role::Common)
    }

    /// The tensors that are `wanted`, by their roles and names.
    pub fn select(&self, wanted: impl Fn(Role, &str) -> bool + Send + Sync + 'static) -> Selection {
        let roles = self.clone();
        let test = move |section, name: &str| wanted(roles.of(section, name), name);
        Selection { test: Some(Arc::new(test)), rounded: Arc::default() }
    }

    /// All that the holder of `units` needs: their state, and every weight. Of the masters that others
    /// hold, it needs only the [rounded](Selection::rounding) values.
    pub fn needed_by(&self, units: UnitSet) -> Selection {
        let rounded = self.by_name[0].iter().filter_map(|(name, role)| match *role {
            Role::Master(unit) if !units.contains(&unit) => {
                Some((name.clone(), self.rounded_to[unit as usize]?))
            }
            _ => None,
        });
        let rounded = Arc::new(rounded.collect());
        let wanted = move |role, _: &str| !matches!(role, Role::State(it) if !units.contains(&it));
        Selection { rounded, ..self.select(wanted) }
    }
}

/// Some of a state's tensors. The default is all of them.
#[derive(Clone, Default)]
pub struct Selection {
    test: Option<Arc<Test>>,
    rounded: Arc<BTreeMap<String, DType>>,
}

type Test = dyn Fn(Section, &str) -> bool + Send + Sync;

impl Selection {
    /// Whether it has this tensor.
    pub fn has(&self, section: Section, name: &str) -> bool {
        self.test.as_ref().is_none_or(|test| test(section, name))
    }

    /// The type that this tensor is wanted in, if it is a master whose other bits are of no use.
    pub fn rounding(&self, section: Section, name: &str) -> Option<DType> {
        self.rounded.get(name).copied().filter(|_| section == Section::Model)
    }
}

impl fmt::Debug for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Selection")
    }
}

/// The [digest](crate::Tensor::digest) of each tensor of a state, unless it is absent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hashes {
    /// Those of the model, and those of the state.
    pub tensors: [BTreeMap<String, Option<Digest>>; 2],
    /// That of the values.
    pub values: Digest,
}

impl Hashes {
    /// Those of a state that has `values`, as yet with no tensors.
    pub fn new(values: &BTreeMap<String, String>) -> Self {
        let values = Digest::of_parts(values.iter().flat_map(|(key, value)| [key, value]));
        Self { tensors: Default::default(), values }
    }

    /// With no tensor absent, this is the state's digest. Checkpoints store it, so it never changes.
    pub fn digest(&self) -> Digest {
        let [model, state] = self
            .tensors
            .each_ref()
            .map(|section| Digest::of_parts(section.values().flatten().map(Digest::as_bytes)));
        Digest::of_parts([model, state, self.values].iter().map(Digest::as_bytes))
    }

    /// Makes all but the `wanted` tensors absent.
    pub fn narrow(&mut self, wanted: &Selection) {
        for (tensors, section) in self.tensors.iter_mut().zip([Section::Model, Section::State]) {
            for (name, hash) in tensors {
                hash.take_if(|_| !wanted.has(section, name));
            }
        }
    }

    /// Those of the state that `parts` make together.
    pub fn union<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        parts.into_iter().cloned().reduce(|mut whole, part| {
            whole.tensors.iter_mut().zip(part.tensors).for_each(|(all, own)| {
                all.extend(own.into_iter().filter(|(_, hash)| hash.is_some()));
            });
            whole
        })
    }

    /// Takes what it lacks from `other`, and says whether they agree on what both have.
    pub fn merge(&mut self, other: &Self) -> bool {
        self.tensors.iter_mut().zip(&other.tensors).all(|(own, theirs)| {
            let agrees = |(name, hash): (&String, &Option<Digest>)| match (own.get_mut(name), hash)
            {
                (Some(own), Some(hash)) => own.get_or_insert(*hash) == hash,
                (own, _) => own.is_some(),
            };
            theirs.iter().all(agrees)
        })
    }
}
