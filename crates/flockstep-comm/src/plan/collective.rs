//! The plans of the operations of a group.
//!
//! A small operation takes one round: everyone sends everything, and all do the same arithmetic.
//! A large one is cut into parts. Each part is gathered at its owner and spread from there, and
//! passes through one delegate on each other host, so that it crosses between hosts once each way.
//!
//! ```text
//!  member --GATHER--> delegate --REDUCE--> owner --SPREAD--> delegate --SHARE--> member
//! ```
//!
//! Members with the same IP address are taken to be one host: all can see that without asking.

use std::net::IpAddr;

use flockstep_core::message::comm::{Collective, Pattern, Peer, ReduceOp};
use flockstep_core::tree::Node;
use flockstep_core::{DType, WorkerId};

use super::{BufferId, Part, Place, Plan, Source, StreamId, Value, merges, split};
use crate::kernel::Format;

/// The most that a member sends in all, if it is to be done in one round.
const ONE_ROUND_BYTES: usize = 32 << 10;
/// Two ranks send the same bytes in one round as in two, and pay only by adding twice as much.
const ONE_ROUND_BYTES_IN_A_PAIR: usize = 2 << 20;

const GATHER: u8 = 0;
const REDUCE: u8 = 1;
const SPREAD: u8 = 2;
const SHARE: u8 = 3;

pub(super) fn plan(plan: &mut Plan, collective: Collective, me: WorkerId) -> Result<(), String> {
    let rank = check(&collective, me)?;
    let Collective { pattern, group, elements, data, .. } = collective;
    plan.peers.extend(&*group);
    if elements == 0 || pattern == Pattern::Barrier {
        return Ok(());
    }
    let input = plan.slot(BufferId::Given(data.unwrap_or_default()));
    if group.len() == 1 {
        plan.answer = Some(input);
        return Ok(());
    }

    let limit = if group.len() == 2 { ONE_ROUND_BYTES_IN_A_PAIR } else { ONE_ROUND_BYTES };
    let small = plan.plain().bytes(elements) * (group.len() - 1) <= limit
        && plan.signature.compression.is_none();
    let mut planner = Planner { hosts: hosts(&group, small), plan, group: &group, rank, input };
    match pattern {
        Pattern::AllReduce(op) if small => planner.all_reduce_at_once(op, elements),
        Pattern::AllReduce(op) => planner.all_reduce(op, elements),
        Pattern::ReduceScatter(op) => planner.reduce_scatter(op, elements),
        Pattern::AllGather => planner.all_gather(elements),
        Pattern::Broadcast { root } => planner.broadcast(root as usize, elements, small),
        Pattern::Transfer => planner.transfer(elements),
        Pattern::Barrier => unreachable!("a barrier has no data to plan for"),
    }
    Ok(())
}

/// This worker's rank, if the task makes sense.
fn check(collective: &Collective, me: WorkerId) -> Result<usize, String> {
    let Collective { pattern, group, dtype, elements, data, .. } = collective;
    let rank = (group.iter().position(|member| member.id == me))
        .ok_or("it is not a member of the task's group")?;
    let mut ids: Vec<_> = group.iter().map(|member| member.id).collect();
    ids.sort_unstable();
    if let Some(pair) = ids.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(format!("{} is in the group twice", pair[0]));
    }
    let reducible = [DType::F32, DType::F64, DType::Bf16, DType::F16, DType::I32, DType::I64];
    let gives = match *pattern {
        Pattern::AllReduce(_) | Pattern::ReduceScatter(_) if !reducible.contains(dtype) => {
            return Err(format!("{} cannot be reduced", dtype.name()));
        }
        Pattern::Broadcast { root } if root as usize >= group.len() => {
            return Err(format!("a group of {} has no rank {root}", group.len()));
        }
        Pattern::Transfer if group.len() != 2 => {
            return Err(format!("a transfer needs 2 members, not {}", group.len()));
        }
        Pattern::Broadcast { root } => root as usize == rank,
        Pattern::Transfer => rank == 0,
        Pattern::Barrier => false,
        _ => true,
    };
    let bytes = data.as_ref().map_or(0, |data| data.len());
    if gives && bytes != elements * dtype.size() {
        return Err(format!("{bytes} bytes are not {elements} elements of {}", dtype.name()));
    }
    Ok(rank)
}

/// The ranks on each host. With one host, or when rounds cost more than bytes, each stands alone.
fn hosts(group: &[Peer], small: bool) -> Vec<Vec<usize>> {
    let ip = |rank: usize| -> IpAddr { group[rank].address.ip() };
    let flat = small || (1..group.len()).all(|rank| ip(rank) == ip(0));
    let mut hosts: Vec<Vec<usize>> = Vec::new();
    for rank in 0..group.len() {
        match hosts.iter_mut().find(|host| !flat && ip(host[0]) == ip(rank)) {
            Some(host) => host.push(rank),
            None => hosts.push(vec![rank]),
        }
    }
    hosts
}

/// The member of `host` through which `part` passes.
fn delegate(host: &[usize], part: &Part) -> usize {
    if host.contains(&part.owner) { part.owner } else { host[part.index % host.len()] }
}

struct Planner<'a> {
    plan: &'a mut Plan,
    group: &'a [Peer],
    hosts: Vec<Vec<usize>>,
    rank: usize,
    input: usize,
}

impl Planner<'_> {
    fn all_reduce_at_once(&mut self, op: ReduceOp, elements: usize) {
        let (output, part) = (self.plan.output(elements), self.whole(self.rank, elements));
        let own = self.plan.input(self.input, &part.range);
        let ranks: Vec<_> = (0..self.group.len()).collect();
        self.send_all(&ranks, REDUCE, &part, own);
        let operands = self.collect(&ranks, own, REDUCE, &part);
        let divisor = self.reduce_by(op);
        self.plan.fold(operands, divisor, &part, Some(output));
    }

    fn all_reduce(&mut self, op: ReduceOp, elements: usize) {
        let (output, divisor) = (self.plan.output(elements).slot, self.reduce_by(op));
        for part in self.plan.parts(self.group.len(), 1) {
            let home = self.plan.at(output, part.range.start);
            let rest = self.gather(&part, divisor);
            let value = rest.map(|(all, divisor)| self.plan.fold(all, divisor, &part, Some(home)));
            self.spread(&part, value, home);
        }
    }

    fn reduce_scatter(&mut self, op: ReduceOp, elements: usize) {
        let (size, divisor) = (self.group.len(), self.reduce_by(op));
        for owner in 0..size.min(elements) {
            let range = split(elements, size, owner);
            let part = Part { index: owner, owner, range, wire: self.plan.wire() };
            if let Some((operands, divisor)) = self.gather(&part, divisor) {
                let home = self.plan.output(part.range.len());
                let part = Part { wire: self.plan.plain(), ..part };
                self.plan.fold(operands, divisor, &part, Some(home));
            }
        }
    }

    fn all_gather(&mut self, elements: usize) {
        let output = self.plan.output(elements * self.group.len()).slot;
        for owner in 0..self.group.len() {
            let part = Part { index: owner, ..self.whole(owner, elements) };
            let value = (owner == self.rank).then(|| self.own_encoded(&part));
            self.spread(&part, value, self.plan.at(output, owner * elements));
        }
    }

    /// The root deals the parts out to the members on other hosts, who spread them among
    /// themselves. Its own host takes everything from it.
    fn broadcast(&mut self, root: usize, elements: usize, small: bool) {
        let exact = self.plan.signature.compression.is_none();
        let output = if self.rank == root && exact {
            self.plan.answer = Some(self.input);
            None
        } else {
            Some(self.plan.output(elements).slot)
        };
        let (mut near, parts);
        if small {
            near = (0..self.group.len()).collect();
            parts = vec![self.whole(root, elements)];
        } else {
            near = Vec::new();
            self.hosts.retain(|host| {
                near.extend(host.iter().filter(|_| host.contains(&root)));
                !host.contains(&root)
            });
            let far = self.hosts.concat();
            let owned = |part: Part| Part { owner: far[part.owner], ..part };
            parts = self.plan.parts(far.len(), 1).into_iter().map(owned).collect();
        }
        for part in parts {
            let home = output.map(|slot| self.plan.at(slot, part.range.start));
            let value = if self.rank == root {
                let value = self.own_encoded(&part);
                self.send_all(&near, GATHER, &part, value);
                self.send_all(&[part.owner], GATHER, &part, value);
                Some(value)
            } else {
                let direct = self.rank == part.owner || near.contains(&self.rank);
                direct.then(|| self.receive(root, GATHER, &part))
            };
            match (value, home) {
                (Some(value), Some(home)) if near.contains(&self.rank) => {
                    self.plan.store(value, home);
                }
                (value, Some(home)) => self.spread(&part, value, home),
                (_, None) => {}
            }
        }
    }

    fn transfer(&mut self, elements: usize) {
        let part = self.whole(0, elements);
        if self.rank == 0 {
            let value = self.own_encoded(&part);
            self.send_all(&[1], SPREAD, &part, value);
        } else {
            let (value, home) = (self.receive(0, SPREAD, &part), self.plan.output(elements));
            self.plan.store(value, home);
        }
    }

    /// Brings `part` to its owner, and returns there what is left to combine and to divide by.
    fn gather(&mut self, part: &Part, divisor: u32) -> Option<(Vec<(Value, u8)>, u32)> {
        let host = self.own_host();
        let given = Part { wire: self.plan.plain(), ..part.clone() };
        let mut value = self.plan.input(self.input, &part.range);
        if delegate(&host, part) != self.rank {
            self.send_all(&[delegate(&host, part)], GATHER, part, value);
            return None;
        }

        // A host's sum can be too large for `f16` when the result is not. So it crosses as `f32`,
        // or is divided first if the caller has asked for few bytes.
        let hosts_add = self.hosts.len() < self.group.len() && self.plan.signature.kind.adds();
        let wide = Part { wire: Format::Plain(DType::F32), ..part.clone() };
        let (within, between, first) = match part.wire {
            Format::Plain(DType::F16) if hosts_add => (&wide, &wide, 1),
            Format::SaturatedF16 if hosts_add => (&given, part, divisor),
            _ => (&given, part, 1),
        };
        if host.len() > 1 || first > 1 {
            let operands = self.collect(&host, value, GATHER, &given);
            value = self.plan.fold(operands, first, within, None);
        }
        if part.owner != self.rank {
            let value = self.plan.encode(value, between);
            self.send_all(&[part.owner], REDUCE, part, value);
            return None;
        }
        Some((self.collect(&self.delegates(part), value, REDUCE, between), divisor / first))
    }

    /// Brings `part`, which is `value` on its owner, to everyone's `home`.
    fn spread(&mut self, part: &Part, value: Option<Value>, home: Place) {
        let host = self.own_host();
        if delegate(&host, part) != self.rank {
            let local = Part { wire: self.plan.plain(), ..part.clone() };
            let value = self.receive(delegate(&host, part), SHARE, &local);
            self.plan.store(value, home);
            return;
        }
        let value = match value {
            Some(mut value) => {
                if matches!(value.source, Source::Inflow(_)) {
                    value = self.plan.fold(vec![(value, 0)], 1, part, Some(home));
                }
                self.send_all(&self.delegates(part), SPREAD, part, value);
                value
            }
            None => self.receive(part.owner, SPREAD, part),
        };
        let plain = self.plan.store(value, home);
        self.send_all(&host, SHARE, part, plain);
    }

    /// The values of `ranks` as operands of a balanced tree, with `own` for this rank's.
    fn collect(&mut self, ranks: &[usize], own: Value, stage: u8, part: &Part) -> Vec<(Value, u8)> {
        let leaves = ranks.len() as u32;
        let order = merges((0..leaves).map(Node::leaf), leaves).map(|it| it.1).unwrap_or_default();
        let value = |&rank| if rank == self.rank { own } else { self.receive(rank, stage, part) };
        ranks.iter().map(value).zip(order).collect()
    }

    fn send_all(&mut self, ranks: &[usize], stage: u8, part: &Part, value: Value) {
        for &rank in ranks.iter().filter(|&&rank| rank != self.rank) {
            self.plan.send(self.group[rank].id, StreamId::new(stage, part.index), value);
        }
    }

    fn receive(&mut self, rank: usize, stage: u8, part: &Part) -> Value {
        let id = StreamId::new(stage, part.index);
        self.plan.receive(self.group[rank].id, id, part.wire, part.range.len())
    }

    fn own_encoded(&mut self, part: &Part) -> Value {
        self.plan.encode(self.plan.input(self.input, &part.range), part)
    }

    /// Sets the plan's operation, and returns the divisor of the last step.
    fn reduce_by(&mut self, op: ReduceOp) -> u32 {
        self.plan.op = op;
        if op == ReduceOp::Mean { self.group.len() as u32 } else { 1 }
    }

    fn whole(&self, owner: usize, elements: usize) -> Part {
        Part { index: 0, owner, range: 0..elements, wire: self.plan.wire() }
    }

    fn own_host(&self) -> Vec<usize> {
        self.hosts.iter().find(|host| host.contains(&self.rank)).cloned().unwrap_or_default()
    }

    fn delegates(&self, part: &Part) -> Vec<usize> {
        self.hosts.iter().map(|host| delegate(host, part)).collect()
    }
}
