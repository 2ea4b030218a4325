//! The plan of a training step's reduction: subtrees go to the owners, and roots to everyone.
//!
//! Members that share a host deal with an owner elsewhere through one of them, their *gateway* to
//! it. That one adds up their subtrees as far as the tree allows, and passes the root on.

use std::collections::BTreeMap;
use std::net::IpAddr;

use flockstep_core::WorkerId;
use flockstep_core::message::comm::{Peer, Reduction, Roster};
use flockstep_core::tree::{Node, TreeSum};

use super::{BufferId, Part, Place, Plan, Step, StreamId, Value, merges};

/// Each owner has a part in each stripe of the values, so that all are busy while subtrees are
/// still arriving from their start to their end. There are at most this many stripes,
const STRIPES: usize = 8;
/// with at most this many parts in all, unless there are more owners,
const PARTS: usize = 32;
/// and at least this many elements in a part.
const PART_ELEMENTS: usize = 1 << 17;

/// The stages of a part's streams: to a gateway, to the owner, from it, and from a gateway.
const GATHER: u8 = 0;
const UP: u8 = 1;
const DOWN: u8 = 2;
const SPREAD: u8 = 3;

/// Subtrees, each with the member that holds it.
type Held = Vec<(Node, WorkerId)>;

/// The members of one host, and the largest subtrees that theirs add up to.
struct Host {
    members: Vec<Peer>,
    sums: Vec<(Node, Held)>,
}

impl Host {
    fn new(roster: &Roster, leaves: u32) -> Self {
        let mut sums = TreeSum::new(leaves);
        for &(node, holder) in roster.cover.iter().filter(|(node, _)| node.start < node.end) {
            sums.push(node, vec![(node, holder)], |left, right| [left, right].concat());
        }
        Self { members: roster.members.clone(), sums: sums.complete().to_vec() }
    }

    fn gateway(&self, part: &Part) -> WorkerId {
        self.members[part.owner % self.members.len()].id
    }

    /// Who sends the sum of `held` to the owner of `part`.
    fn sender(&self, held: &Held, part: &Part) -> WorkerId {
        if let [(_, only)] = held[..] { only } else { self.gateway(part) }
    }
}

struct Planner<'a> {
    plan: &'a mut Plan,
    me: WorkerId,
    leaves: u32,
    /// This worker's subtrees. The slot of each is its index.
    nodes: Vec<Node>,
}

pub(super) fn plan(plan: &mut Plan, reduction: &Reduction, me: WorkerId) -> Result<(), String> {
    let Reduction { elements, leaves, owners, .. } = reduction;
    if owners.is_empty() {
        return Err("the reduction has no owner".into());
    }
    let mut nodes = reduction.nodes.clone();
    nodes.sort_unstable();
    if nodes.windows(2).any(|pair| pair[0].end > pair[1].start || pair[0].start == pair[1].start) {
        return Err("its subtrees overlap".into());
    }
    plan.slots.extend(nodes.iter().copied().map(BufferId::Awaited));
    plan.peers.extend(&**owners);

    let mut hosts = BTreeMap::<IpAddr, Host>::new();
    if owners.iter().any(|owner| owner.id == me) {
        let roster = reduction.roster.as_deref().ok_or("an owner needs the roster")?;
        check(roster, owners, &nodes, me)?;
        merges(roster.cover.iter().map(|(node, _)| *node), *leaves)
            .filter(|(root, _)| *root == Node { start: 0, end: *leaves })
            .ok_or_else(|| format!("its subtrees do not cover {leaves} leaves in order"))?;
        if roster.members.len() == 1 {
            if nodes.len() == 1 {
                plan.answer = Some(0);
                return Ok(());
            }
            plan.signature.compression = None;
        }
        plan.peers.extend(&roster.members);
        hosts.extend(roster.by_host().iter().map(|(&at, host)| (at, Host::new(host, *leaves))));
    }
    let gateways = reduction.roster.as_ref().is_some_and(|roster| roster.has_neighbours);
    let neighbours = reduction.neighbours.as_deref();
    if let Some(neighbours) = neighbours {
        check(neighbours, &[], &nodes, me)?;
        plan.peers.extend(&neighbours.members);
    }
    let neighbours = neighbours.map(|roster| Host::new(roster, *leaves));

    let output = match reduction.in_place && !nodes.is_empty() {
        true => *plan.answer.insert(0),
        false => plan.output(*elements).slot,
    };
    let stripes = (elements / PART_ELEMENTS).min(PARTS) / owners.len();
    let parts = plan.parts(owners.len(), stripes.clamp(1, STRIPES));
    let mut planner = Planner { plan, me, leaves: *leaves, nodes };
    for part in parts {
        let (owner, home) = (owners[part.owner], planner.plan.at(output, part.range.start));
        let is_here = |host: &&Host| host.members.contains(&owner);
        let root = match neighbours.as_ref().filter(|host| !is_here(host)) {
            _ if owner.id == me => {
                planner.own(&part, home, owner.address.ip(), (&hosts, gateways))?
            }
            Some(host) => planner.through_gateway(&part, home, owner.id, host)?,
            None => planner.directly(&part, owner.id),
        };
        // The owner too keeps what it sent, rounded as it was, so that all have the same bits.
        planner.plan.store(root, home);
    }
    Ok(())
}

impl Planner<'_> {
    /// Finishes the tree for a part that this worker owns, and sends the root out.
    fn own(
        &mut self,
        part: &Part,
        home: Place,
        here: IpAddr,
        (hosts, gateways): (&BTreeMap<IpAddr, Host>, bool),
    ) -> Result<Value, String> {
        let (mut sent, mut receivers) = (Held::new(), Vec::new());
        for (&address, host) in hosts {
            if address == here || !gateways || host.members.len() == 1 {
                sent.extend(host.sums.iter().flat_map(|(_, held)| held));
                receivers.extend(host.members.iter().map(|member| member.id));
            } else {
                sent.extend(host.sums.iter().map(|(sum, held)| (*sum, host.sender(held, part))));
                receivers.push(host.gateway(part));
            }
        }
        sent.sort_unstable();
        let operands = self.operands(&sent, UP, part)?;
        let root = self.plan.fold(operands, 1, part, Some(home));
        for receiver in receivers.into_iter().filter(|&receiver| receiver != self.me) {
            self.plan.send(receiver, StreamId::new(DOWN, part.index), root);
        }
        Ok(root)
    }

    fn directly(&mut self, part: &Part, owner: WorkerId) -> Value {
        for node in self.nodes.clone() {
            self.send_own(node, owner, UP, part);
        }
        self.plan.receive(owner, StreamId::new(DOWN, part.index), part.wire, part.range.len())
    }

    fn through_gateway(
        &mut self,
        part: &Part,
        home: Place,
        owner: WorkerId,
        host: &Host,
    ) -> Result<Value, String> {
        let (me, gateway, elements) = (self.me, host.gateway(part), part.range.len());
        // Within a host nothing is compressed on its way up, so a sum is rounded once.
        let exact = Part { wire: self.plan.plain(), ..part.clone() };
        for (sum, held) in &host.sums {
            let own = held.iter().filter(|(_, holder)| *holder == me).map(|(node, _)| *node);
            if held.len() == 1 {
                own.for_each(|node| self.send_own(node, owner, UP, part));
            } else if gateway != me {
                own.for_each(|node| self.send_own(node, gateway, GATHER, &exact));
            } else {
                let operands = self.operands(held, GATHER, &exact)?;
                let value = self.plan.fold(operands, 1, part, None);
                self.plan.send(owner, stream(UP, part, *sum), value);
            }
        }
        let spread = StreamId::new(SPREAD, part.index);
        if gateway != me {
            return Ok(self.plan.receive(gateway, spread, part.wire, elements));
        }
        let root = self.plan.receive(owner, StreamId::new(DOWN, part.index), part.wire, elements);
        let is_plain = part.wire == exact.wire;
        let result = if is_plain { home } else { self.plan.scratch(root.bytes()) };
        let root = self.plan.push(Step::copy(root, result, part.wire));
        for member in host.members.iter().filter(|member| member.id != me) {
            self.plan.send(member.id, spread, root);
        }
        Ok(root)
    }

    fn send_own(&mut self, node: Node, to: WorkerId, stage: u8, part: &Part) {
        if let Ok(slot) = self.nodes.binary_search(&node) {
            let slice = self.plan.encode(self.plan.input(slot, &part.range), part);
            self.plan.send(to, stream(stage, part, node), slice);
        }
    }

    /// The `part` of each of the subtrees, which make up one, with the merges that follow it.
    fn operands(
        &mut self,
        held: &Held,
        stage: u8,
        part: &Part,
    ) -> Result<Vec<(Value, u8)>, String> {
        let (_, order) = merges(held.iter().map(|(node, _)| *node), self.leaves)
            .ok_or("the subtrees of a host do not fit the tree")?;
        let values = held.iter().map(|&(node, holder)| match self.nodes.binary_search(&node) {
            Ok(slot) if holder == self.me => self.plan.input(slot, &part.range),
            _ => self.plan.receive(holder, stream(stage, part, node), part.wire, part.range.len()),
        });
        Ok(values.zip(order).collect())
    }
}

fn stream(stage: u8, part: &Part, node: Node) -> StreamId {
    StreamId { node: node.start, ..StreamId::new(stage, part.index) }
}

fn check(roster: &Roster, owners: &[Peer], nodes: &[Node], me: WorkerId) -> Result<(), String> {
    let mut members: Vec<_> = roster.members.iter().map(|member| member.id).collect();
    members.sort_unstable();
    if let Some(pair) = members.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(format!("{} is in the roster twice", pair[0]));
    }
    let holders = roster.cover.iter().map(|&(_, holder)| holder);
    let mut named = holders.chain(owners.iter().map(|owner| owner.id)).chain([me]);
    if let Some(stranger) = named.find(|id| members.binary_search(id).is_err()) {
        return Err(format!("{stranger} holds a subtree or a slice, but is not a member"));
    }
    let own = roster.cover.iter().filter(|&&(_, holder)| holder == me).map(|(node, _)| node);
    if !own.eq(nodes) {
        return Err("the roster gives this worker other subtrees than it has".into());
    }
    Ok(())
}
