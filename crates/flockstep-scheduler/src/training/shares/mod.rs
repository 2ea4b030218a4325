//! Who holds the optimizer's state, under `--shard optimizer`.
//!
//! Each member has the [units](flockstep_core::workload::Sharing) that it registered with, was
//! restored with, or has taken in a spread. Some members *cover* the state if they have every unit.
//!
//! # Invariants
//!
//! 1. The run goes on only while the members that have its head cover the state.
//! 2. A copy is dropped only once a check has found it equal to those that replace it.
//! 3. A wrong holder gives its weights to everyone. So if holders differ, the run goes back to a
//!    checkpoint, and each checkpoint follows a check.
//! 4. A run starts only with room for every copy. Survivors that cover the state but lack that room
//!    save it, and go on with as many copies as fit.

mod placement;
mod restore;

use std::collections::{BTreeMap, BTreeSet};

use flockstep_core::config::{Bytes, Mode};
use flockstep_core::message::checkpoint::Portion;
use flockstep_core::message::control::{Order, Registration};
use flockstep_core::message::spread::Handover;
use flockstep_core::workload::UnitSet;
use flockstep_core::{Config, Event, WorkerId};
use placement::Holder;
pub(super) use restore::Restore;

use super::replica::{Cluster, Member};
use super::run::Run;

/// In one step, a worker gives and takes at most this part of a gradient's bytes, or else one unit.
const HANDED_OVER: u64 = 8;

type Placement = fn(&[u64], &[Holder<'_>], usize) -> Vec<UnitSet>;
pub(super) type Shares = BTreeMap<WorkerId, UnitSet>;

/// The shares that the members should come to have.
#[derive(Debug, Default)]
pub(super) struct Plan {
    ranks: Vec<u32>,
    shares: Shares,
    /// Why they cannot, if there are too few of them.
    pub(super) shortage: Option<String>,
    is_reached: bool,
}

impl Plan {
    fn new(run: &Run, members: &[&Member], place: Placement) -> Self {
        let (sizes, base) = (run.units(), run.history.model().outline.base_bytes);
        let holders = Vec::from_iter(members.iter().map(|member| {
            let room = member.memory.map_or(u64::MAX, |memory| memory.saturating_sub(base));
            Holder { host: member.peer.address.ip(), room, held: &member.held }
        }));
        let shares = place(sizes, &holders, run.config().shard_copies as usize);
        let mut loads = shares.iter().map(|share| bytes(sizes, share)).zip(&holders);
        let shortage = loads.find(|(load, holder)| *load > holder.room).map(|(load, holder)| {
            let (count, whole) = (members.len() as u64, sizes.iter().sum::<u64>());
            let least = (u64::from(run.config().shard_copies) * whole).div_ceil(holder.room.max(1));
            format!(
                "at least {} workers (--workers, or more ranks), or fewer --shard-copies: with \
                 {count}, one would hold {} of the optimizer, and has room for {}",
                least.max(count + 1),
                Bytes(load),
                Bytes(holder.room)
            )
        });
        let ranks = members.iter().map(|member| member.rank).collect();
        let shares = members.iter().map(|member| member.id()).zip(shares).collect();
        Self { ranks, shares, shortage, is_reached: false }
    }

    fn lacking<'a>(&'a self, cluster: &'a Cluster) -> impl Iterator<Item = (&'a Member, u32)> {
        let members =
            self.shares.iter().filter_map(|(&id, it)| Some((cluster.members.get(id)?, it)));
        members.flat_map(|(member, share)| {
            share.difference(&member.held).map(move |&unit| (member, unit))
        })
    }
}

fn bytes(sizes: &[u64], units: &UnitSet) -> u64 {
    units.iter().map(|&unit| sizes[unit as usize]).sum()
}

/// Whether the `members` have all of so many `units`.
pub(super) fn cover<'a>(units: usize, members: impl IntoIterator<Item = &'a Member>) -> bool {
    let mut has = vec![false; units];
    for &unit in members.into_iter().flat_map(|member| &member.held) {
        has.get_mut(unit as usize).into_iter().for_each(|has| *has = true);
    }
    !has.contains(&false)
}

/// The least memory that a worker of the run needs, and why `new` lacks it, if it does.
pub(super) fn needs(config: &Config, new: &Registration) -> Result<u64, String> {
    let (units, base) = (new.outline.units.iter(), new.outline.base_bytes);
    let [whole, least] = [units.clone().sum(), units.max().map_or(0, |it| *it)].map(|it| base + it);
    let needed = if config.is_sharded() { least } else { whole };
    let memory = new.probe.as_ref().and_then(|probe| probe.memory);
    let Some(memory) = memory.filter(|&memory| memory < needed) else { return Ok(needed) };
    let advice = match (memory.checked_sub(least), config.shard_copies) {
        (Some(_), copies) if config.mode == Mode::Sync => {
            let workers = (u64::from(copies) * (whole - base)).div_ceil((memory - base).max(1));
            format!(
                "Give --shard optimizer, and at least {workers} workers on devices of their own"
            )
        }
        _ => "Use 16-bit weights, or freeze a part".into(),
    };
    Err(format!("it needs {} of memory, and has {}. {advice}", Bytes(needed), Bytes(memory)))
}

impl Run {
    /// The bytes of each unit. There are none unless the state is shared out.
    pub(super) fn units(&self) -> &[u64] {
        let outline = self.history.first_outline().filter(|_| self.config().is_sharded());
        outline.map_or(&[], |outline| &outline.units)
    }

    /// Why `--shard` keeps `new` out of the run, if it does.
    pub(super) fn objection_to_holder(&self, new: &Registration) -> Option<String> {
        let kind = new.probe.as_ref().map_or("", |probe| &probe.kind);
        let other = self.cluster.members.iter().next().map(|it| &it.kind).filter(|it| *it != kind);
        match (self.config().is_sharded(), other) {
            (is_sharded, _) if is_sharded != new.held.is_some() => {
                Some("it was started under another --shard: start it again".into())
            }
            (true, Some(other)) => {
                Some(format!("--shard needs one kind of device: {other}, and not {kind}"))
            }
            (true, None) if self.history.patches().switch_for(u64::MAX).is_some() => {
                Some("a run that switches its workload cannot have --shard".into())
            }
            _ => None,
        }
    }

    pub(super) fn is_covered_by(&self, wanted: impl Fn(&Member) -> bool) -> bool {
        let members = self.cluster.members.iter().filter(|member| wanted(member));
        self.units().is_empty() || cover(self.units().len(), members)
    }

    /// Whether the current members have every unit, in a state whose digest is known (invariant 3).
    pub(super) fn shares_are_checked(&self) -> bool {
        self.units().is_empty()
            || (self.checks.digest().is_some() && self.is_covered_by(Member::is_current))
    }

    /// Gives each unit to one of its holders among the `eligible`, and to a prompt one if it can.
    pub(super) fn divide_units(&self, eligible: impl Fn(&Member) -> bool) -> Shares {
        let mut holders = vec![Vec::new(); self.units().len()];
        for member in self.cluster.members.iter().filter(|member| eligible(member)) {
            member.held.iter().for_each(|&unit| holders[unit as usize].push(member));
        }
        let (mut shares, mut loads) = (Shares::new(), BTreeMap::<WorkerId, u64>::new());
        for ((holders, size), unit) in holders.into_iter().zip(self.units()).zip(0..) {
            let cost = |it: &&Member| (it.late, !it.is_current(), loads.get(&it.id()).copied());
            if let Some(holder) = holders.into_iter().min_by_key(cost) {
                *loads.entry(holder.id()).or_default() += size;
                shares.entry(holder.id()).or_default().insert(unit);
            }
        }
        shares
    }

    /// Who supplies which units for a save or a transfer, if the state is shared out.
    pub(super) fn holders(
        &self,
        eligible: fn(&Member) -> bool,
    ) -> Option<Vec<(WorkerId, Portion)>> {
        let shares = self.config().is_sharded().then(|| self.divide_units(eligible))?;
        Some(shares.into_iter().map(|(holder, units)| (holder, Portion::Units(units))).collect())
    }

    /// Between two steps: follows the members with the plan, and ends it once it is carried out.
    pub(super) fn tend_shares(&mut self) {
        if !self.config().is_sharded() {
            return;
        }
        let members = self.cluster.members.iter().filter(|it| it.is_current() && !it.leaving);
        let members = Vec::from_iter(members);
        if members.is_empty() {
            return;
        }
        if !members.iter().map(|member| &member.rank).eq(&self.plan.ranks) {
            let mut plan = Plan::new(self, &members, placement::plan);
            // Invariant 4.
            if plan.shortage.is_some() && cover(self.units().len(), members.iter().copied()) {
                plan = Plan::new(self, &members, placement::top_up);
                self.saves.want(self.history.step());
            }
            self.plan = plan;
        }
        if self.plan.shortage.is_some() {
            return self.saves.want(self.history.step());
        }
        if self.plan.is_reached || self.plan.lacking(&self.cluster).next().is_some() {
            return;
        }
        let mut surplus = self.plan.shares.clone();
        surplus.retain(|&worker, share| self.cluster.members[worker].held != *share);
        // Invariant 2.
        if !surplus.is_empty() && self.checks.digest().is_none() {
            return self.checks.want();
        }
        for (worker, share) in surplus {
            self.cluster.members[worker].held.clone_from(&share);
            self.cluster.order(worker, Order::Hold(share));
        }
        self.plan.is_reached = true;
        let shares = self.plan.shares.iter().map(|(&id, share)| (id, bytes(self.units(), share)));
        let (step, shares) = (self.history.step(), Vec::from_iter(shares));
        let mut places = vec![Vec::new(); self.units().len()];
        for (&worker, share) in &self.plan.shares {
            let host = self.cluster.members[worker].peer.address.ip();
            share.iter().for_each(|&unit| places[unit as usize].push(host));
        }
        let copies = places.iter().map(Vec::len).min().unwrap_or(0) as u32;
        let hosts = places.iter().map(|it| BTreeSet::from_iter(it).len()).min().unwrap_or(0) as u32;
        self.cluster.emit(Event::SharesHeld { step, copies, hosts, shares });
    }

    /// The next of the copies that the plan lacks.
    pub(super) fn handovers(&self) -> Vec<Handover> {
        if self.plan.is_reached {
            return Vec::new();
        }
        let limit = (self.history.model().outline.elements * size_of::<f32>()) as u64 / HANDED_OVER;
        let (mut given, mut taken) = (BTreeMap::new(), BTreeMap::new());
        let mut pairs = BTreeMap::<_, UnitSet>::new();
        for (to, unit) in self.plan.lacking(&self.cluster).filter(|(to, _)| to.is_current()) {
            let size = self.units()[unit as usize];
            let is_full = |own: &BTreeMap<WorkerId, u64>, member: &Member| {
                own.get(&member.id()).is_some_and(|bytes| bytes + size > limit)
            };
            if is_full(&taken, to) {
                continue;
            }
            let holders = self.cluster.members.iter().filter(|it| it.held.contains(&unit));
            let free = holders.filter(|it| it.is_prompt() && !is_full(&given, it));
            if let Some(from) = free.min_by_key(|it| given.get(&it.id())) {
                *given.entry(from.id()).or_default() += size;
                *taken.entry(to.id()).or_default() += size;
                pairs.entry([from.id(), to.id()]).or_default().insert(unit);
            }
        }
        let handover = |((ends, units), number): (([WorkerId; 2], _), _)| {
            let [from, to] = ends.map(|worker| self.cluster.members[worker].peer);
            Handover { number, from, to, units }
        };
        pairs.into_iter().zip(0..).map(handover).collect()
    }
}

#[cfg(test)]
mod tests {
    use flockstep_core::config::Shard;
    use flockstep_core::message::comm::Peer;
    use flockstep_core::workload::{Dataset, Layout, Probe, Spec};
    use flockstep_core::{Revision, RunId};

    use super::*;

    #[test]
    fn a_worker_that_cannot_fit_is_told_what_would() {
        let needs = |shard, memory: u64| {
            let mut outline = Spec::new(Layout::new([], []), Dataset::new(1, "")).outline();
            (outline.units, outline.base_bytes) = (vec![1 << 30; 8], 8 << 30);
            let peer = Peer { id: WorkerId(0), address: ([127, 0, 0, 1], 1).into() };
            let mut new = Registration::new(RunId(1), peer, 1, outline, Revision::default());
            new.probe.insert(Probe::new("", "", None)).memory = Some(memory << 30);
            let mut config = Config::default();
            config.shard = shard;
            needs(&config, &new)
        };
        assert_eq!(needs(Shard::None, 16), Ok(16 << 30));
        assert!(needs(Shard::None, 12).unwrap_err().contains("optimizer, and at least 4 workers"));
        assert_eq!(needs(Shard::Optimizer, 12), Ok(9 << 30));
        assert!(needs(Shard::Optimizer, 8).unwrap_err().contains("16-bit"));
    }
}
