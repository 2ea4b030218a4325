//! A model of the communication actors, true to the contract of their messages.
//!
//! A task ends once its counterparts are there and its links work. Each worker learns of that at
//! its own time, so some may hold a gradient that others never get.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::config::Compression;
use flockstep_core::message::comm::{
    Collective, CommError, CommMsg, Operation, Pattern, Peer, ReduceOp, Reduction, Roster, Tag,
    Task,
};
use flockstep_core::tree::{Node, TreeSum};
use flockstep_core::{Buffer, Prefix, WorkerId};
use flockstep_device::machine::Input;

use super::{Happening, ToWorker, World};

/// How often tasks that wait on a silent link are looked at.
const POLL: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct Fabric {
    exchanges: BTreeMap<Tag, Exchange>,
    /// The tags for which a `Settle` is queued.
    settling: BTreeSet<Tag>,
    /// The links that are down, each with the time at which it is back.
    pub(super) cut: Vec<([WorkerId; 2], Duration)>,
}

/// All workers' tasks under one tag.
#[derive(Debug, Default)]
struct Exchange {
    pending: BTreeMap<WorkerId, Pending>,
    submitted: BTreeSet<WorkerId>,
    cancelled_by: Option<WorkerId>,
    roster: Option<Arc<Roster>>,
    subtrees: BTreeMap<(Node, WorkerId), Arc<Buffer>>,
    /// The start of each subtree that was contributed in parts.
    starts: BTreeMap<(Node, WorkerId), Prefix>,
    /// The members' parts in a collective.
    parts: BTreeMap<WorkerId, Collective>,
    /// What the receivers get, once it is known.
    result: Option<Arc<Buffer>>,
}

#[derive(Debug)]
struct Pending {
    operation: Operation,
    silent_since: Option<Duration>,
}

/// The peers that a task talks to.
fn partners(operation: &Operation) -> &[Peer] {
    match operation {
        Operation::TreeReduce(Reduction { roster: Some(roster), .. }) => &roster.members,
        Operation::TreeReduce(Reduction { owners: peers, .. }) | Operation::Probe { peers } => {
            peers
        }
        Operation::Send { to: peer, .. } | Operation::Receive { from: peer } => {
            std::slice::from_ref(peer)
        }
        Operation::Collective(collective) => &collective.group,
    }
}

impl Exchange {
    /// Takes a member's part in a collective, and returns the result once all have given theirs.
    fn collect(&mut self, worker: WorkerId, part: &Collective) -> Option<Vec<f32>> {
        let Collective { pattern, group, elements, .. } = part;
        let agrees = |other: &Collective| {
            (&other.pattern, &other.group, &other.elements) == (pattern, group, elements)
        };
        assert!(self.parts.values().all(agrees), "{worker} disagrees on {part:?}");
        assert!(group.iter().any(|peer| peer.id == worker), "{worker} is not in {part:?}");
        self.parts.insert(worker, part.clone());
        let parts = std::mem::take(Some(&mut self.parts).filter(|all| all.len() == group.len())?);
        let values = |peer: &Peer| {
            let values = parts[&peer.id].data.as_ref().map(|data| data.as_slice::<f32>());
            values.filter(|values| values.len() == *elements).expect("a member gives its elements")
        };
        Some(match *pattern {
            Pattern::Broadcast { root } => values(&group[root as usize]).to_vec(),
            Pattern::AllReduce(ReduceOp::Mean) => (0..*elements)
                .map(|at| {
                    group.iter().map(|peer| values(peer)[at]).sum::<f32>() / group.len() as f32
                })
                .collect(),
            other => panic!("the fabric has no model of {other:?}"),
        })
    }
}

impl World<'_> {
    pub(super) fn submit(&mut self, worker: WorkerId, task: Task) {
        let Task { tag, operation, compression, .. } = task;
        let exchange = self.fabric.exchanges.entry(tag).or_default();
        assert!(exchange.submitted.insert(worker), "{worker} used {tag:?} twice");
        match &operation {
            Operation::TreeReduce(Reduction { roster: Some(roster), .. }) => {
                exchange.roster = Some(Arc::clone(roster))
            }
            Operation::Send { data, .. } => exchange.result = Some(Arc::clone(data)),
            Operation::Collective(part) => {
                // Any compression keeps a value's upper half, at the root too.
                let kept = if compression == Compression::None { !0 } else { !0 << 16 };
                exchange.result = exchange.collect(worker, part).map(|mut values| {
                    values
                        .iter_mut()
                        .for_each(|value| *value = f32::from_bits(value.to_bits() & kept));
                    Arc::new(self.pool.copy_of(&values).expect("a tiny buffer"))
                });
            }
            _ => {}
        }
        exchange.pending.insert(worker, Pending { operation, silent_since: None });
        self.settle_soon(tag, self.scenario.latency);
    }

    pub(super) fn tell_fabric(&mut self, worker: WorkerId, message: CommMsg) {
        match message {
            CommMsg::Contribute { tag, node, data } => {
                let exchange = self.fabric.exchanges.entry(tag).or_default();
                let start = exchange.starts.remove(&(node, worker));
                assert!(start.is_none_or(|start| start.is_of(&data)), "{worker} changed {node:?}");
                exchange.subtrees.insert((node, worker), data);
                self.settle_soon(tag, self.scenario.latency);
            }
            CommMsg::ContributePart { tag, node, data } => {
                let starts = &mut self.fabric.exchanges.entry(tag).or_default().starts;
                let earlier = starts.insert((node, worker), data.clone());
                assert!(earlier.is_none_or(|it| data.extends(&it)), "{worker} changed {node:?}");
            }
            CommMsg::Cancel { tag } => self.cancel(worker, tag),
            CommMsg::Retire { below } => {
                let retired =
                    self.fabric.exchanges.range(Tag { term: 0, sequence: 0, ..below }..below);
                let running =
                    retired.filter(|(_, exchange)| exchange.pending.contains_key(&worker));
                running
                    .map(|(&tag, _)| tag)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|tag| self.cancel(worker, tag));
            }
            other => panic!("the fabric has no model of {other:?}"),
        }
    }

    fn cancel(&mut self, worker: WorkerId, tag: Tag) {
        if let Some(exchange) = self
            .fabric
            .exchanges
            .get_mut(&tag)
            .filter(|exchange| exchange.pending.contains_key(&worker))
        {
            exchange.cancelled_by = Some(worker);
            self.end_task(worker, tag, Err(CommError::Cancelled { by: worker }));
            self.settle_soon(tag, self.scenario.latency);
        }
    }

    /// Looks at every task again, as a worker or a link has failed.
    pub(super) fn disturb_fabric(&mut self) {
        let running =
            self.fabric.exchanges.iter().filter(|(_, exchange)| !exchange.pending.is_empty());
        let tags: Vec<_> = running.map(|(&tag, _)| tag).collect();
        tags.into_iter().for_each(|tag| self.settle_soon(tag, self.scenario.latency));
    }

    fn settle_soon(&mut self, tag: Tag, delay: Duration) {
        if self.fabric.settling.insert(tag) {
            self.after(delay, Happening::Settle(tag));
        }
    }

    pub(super) fn settle(&mut self, tag: Tag) {
        self.fabric.settling.remove(&tag);
        let Some(mut exchange) = self.fabric.exchanges.remove(&tag) else { return };
        exchange.pending.retain(|worker, _| self.workers.contains_key(worker));
        self.reduce(&mut exchange);
        let mut ended = Vec::new();
        for (&worker, pending) in &mut exchange.pending {
            let others = || {
                partners(&pending.operation)
                    .iter()
                    .map(|peer| peer.id)
                    .filter(|&peer| peer != worker)
            };
            let silent = others().find(|&peer| !self.link_works(worker, peer));
            let awake = self.workers[&worker].frozen_until <= self.now;
            pending.silent_since =
                silent.filter(|_| awake).map(|_| pending.silent_since.unwrap_or(self.now));
            let timed_out = pending
                .silent_since
                .is_some_and(|since| self.now - since > self.scenario.config.heartbeat_timeout);
            let lost = others()
                .find(|peer| !self.workers.contains_key(peer))
                .or(silent.filter(|_| timed_out));
            let is_probe = matches!(pending.operation, Operation::Probe { .. });
            let result = match (exchange.cancelled_by, lost, &exchange.result) {
                (Some(by), ..) => Err(CommError::Cancelled { by }),
                (_, Some(peer), _) => {
                    Err(CommError::Unreachable { from: worker, peer, cause: "no answer".into() })
                }
                _ if silent.is_some() => {
                    self.settle_soon(tag, POLL);
                    continue;
                }
                _ if is_probe => Ok(Arc::default()),
                (.., Some(result)) if others().all(|peer| exchange.submitted.contains(&peer)) => {
                    Ok(Arc::clone(result))
                }
                _ => continue,
            };
            ended.push((worker, result));
        }
        self.fabric.exchanges.insert(tag, exchange);
        ended.into_iter().for_each(|(worker, result)| self.end_task(worker, tag, result));
    }

    /// Finishes the tree, once every subtree has reached the owners.
    fn reduce(&self, exchange: &mut Exchange) {
        let Some(roster) = exchange.roster.as_ref().filter(|_| exchange.result.is_none()) else {
            return;
        };
        let owner =
            exchange.pending.iter().find_map(|(&worker, pending)| match &pending.operation {
                Operation::TreeReduce(Reduction { roster: Some(_), leaves, .. }) => {
                    Some((worker, *leaves))
                }
                _ => None,
            });
        let Some((owner, leaves)) = owner else { return };
        let mut sum = TreeSum::<Vec<f32>>::new(leaves);
        for &(node, holder) in &roster.cover {
            let Some(subtree) =
                exchange.subtrees.get(&(node, holder)).filter(|_| self.link_works(owner, holder))
            else {
                return;
            };
            sum.push(node, subtree.as_slice().to_vec(), |left, right| {
                left.iter().zip(right).map(|(a, b)| a + b).collect()
            });
        }
        let root = sum.finish().expect("the roster covers the tree");
        exchange.result = Some(Arc::new(self.pool.copy_of(&root).expect("a tiny buffer")));
        exchange.subtrees.clear();
    }

    pub(super) fn link_works(&self, one: WorkerId, other: WorkerId) -> bool {
        let answers = |id| {
            self.workers
                .get(&id)
                .is_some_and(|worker| worker.frozen_until.max(worker.isolated_until) <= self.now)
        };
        let is_cut = |(ends, until): &([WorkerId; 2], Duration)| {
            *until > self.now && ends.contains(&one) && ends.contains(&other)
        };
        one == other || (answers(one) && answers(other) && !self.fabric.cut.iter().any(is_cut))
    }

    fn end_task(&mut self, worker: WorkerId, tag: Tag, result: Result<Arc<Buffer>, CommError>) {
        let pending = self
            .fabric
            .exchanges
            .get_mut(&tag)
            .and_then(|exchange| exchange.pending.remove(&worker));
        let delay = match pending.map(|pending| pending.operation) {
            Some(Operation::Receive { .. }) if result.is_ok() => self.scenario.bulk,
            _ => self.scenario.latency.mul_f64(2.0 * self.random.f64()),
        };
        self.after(
            delay,
            Happening::Worker(worker, ToWorker::Input(Input::Communicated(tag, result))),
        );
    }
}
