//! The orders of an attempt through the host: what each follower computes, and whom it sends to.
//!
//! The gradient is cut into slices, and each slice has an *owner* that adds it up. Only the owners
//! get the whole roster of who has which subtree, which keeps the orders small in a large cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::WorkerId;
use flockstep_core::message::comm::{Peer, Reduction, Roster};
use flockstep_core::message::control::Order;
use flockstep_core::tree::Node;

use super::{Attempt, Leases, Run};

/// A gradient gets one more owner for each this many bytes, so that small ones open few links.
const BYTES_PER_OWNER: usize = 256 << 10;

/// Orders an attempt at the step that was `started` then. Its owners are among the `able` workers.
pub(super) fn send(
    run: &mut Run,
    leases: &Leases,
    able: &[WorkerId],
    started: Duration,
) -> Attempt {
    let reductions = reductions(run, leases.cover(), leases.leaves().count(), able);
    let (round, followers) = (run.cluster.next_round(), run.cluster.members.followers());
    let attempt = Attempt::new(round, started, &Vec::from_iter(followers));
    for (worker, reduction) in reductions {
        run.cluster.send(worker, round, Order::Step(reduction));
    }
    attempt
}

/// Each follower's part in adding up the `cover` of a tree of so many `leaves`.
pub(super) fn reductions(
    run: &Run,
    cover: Vec<(Node, WorkerId)>,
    leaves: u32,
    able: &[WorkerId],
) -> Vec<(WorkerId, Reduction)> {
    let (elements, cluster) = (run.history.model().outline.elements, &run.cluster);
    let owners = (elements * size_of::<f32>() / BYTES_PER_OWNER).clamp(1, able.len());
    let mut owners = Vec::from_iter(able[..owners].iter().map(|&it| cluster.members[it].peer));
    // Each host's members take turns to deal with the owners, and so share those of another.
    owners.sort_by_key(|owner| owner.address.ip());
    let owning = BTreeSet::from_iter(owners.iter().map(|peer| peer.id));
    let owners = Arc::<[Peer]>::from(owners);

    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    cover.iter().for_each(|&(node, worker)| nodes.entry(worker).or_default().push(node));
    let mut roster = Roster::new(cluster.members.followers().collect(), cover);
    roster.has_neighbours = true;
    let roster = Arc::new(roster);
    let is_shared = |host: &Roster| (2..roster.members.len()).contains(&host.members.len());
    let hosts = roster.by_host().into_iter().filter(|(_, host)| is_shared(host));
    let hosts = BTreeMap::from_iter(hosts.map(|(address, host)| (address, Arc::new(host))));

    let part = |Peer { id, address }: &Peer| {
        let mut reduction = Reduction::new(elements, leaves, Arc::clone(&owners));
        reduction.neighbours = hosts.get(&address.ip()).cloned();
        reduction.nodes = nodes.remove(id).unwrap_or_default();
        reduction.roster = owning.contains(id).then(|| Arc::clone(&roster));
        (*id, reduction)
    };
    roster.members.iter().map(part).collect()
}
