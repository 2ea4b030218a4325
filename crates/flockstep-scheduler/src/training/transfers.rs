//! Healing: bringing workers to the run's state while training goes on.
//!
//! A stale worker *fetches* the state in parts from current workers, its *donors*. It follows the
//! run from that moment, and applies the commits that it has kept once the state has come.

use std::collections::BTreeMap;

use flockstep_core::message::checkpoint::{Portion, Share};
use flockstep_core::message::control::Order;
use flockstep_core::{Event, Head, Round, WorkerId};

use super::history::History;
use super::replica::{Cluster, Member, Standing};
use super::run::Run;
use crate::cluster::OrderId;

/// The most donors that share one transfer.
const DONORS: usize = 4;
/// A follower keeps the gradient of each commit that it has yet to apply. The run waits for it
/// rather than let those exceed this many bytes, within the bounds below.
const BACKLOG_BYTES: u64 = 256 << 20;
const BACKLOG_STEPS: (u64, u64) = (2, 64);

/// Makes followers of the stale members that hold the run's `head` after all, and says whether
/// there were any.
pub(super) fn follow_those_on_head(cluster: &mut Cluster, head: Head) -> bool {
    let mut any = false;
    // A late one may have been set aside just now, for being too far behind.
    for member in cluster.members.iter_mut().filter(|member| !member.late) {
        if matches!(member.standing, Standing::Stale { head: Some(its) } if its.same_history(&head))
        {
            member.standing = Standing::Unchecked;
            any = true;
        }
    }
    any
}

/// Starts a transfer to each stale member that is free to take one, and says whether there were any.
pub(super) fn start(run: &mut Run) -> bool {
    let (head, joiners) = (run.history.head(), run.cluster.members.ids(Member::awaits_transfer));
    let lacks_holders = || run.config().is_sharded() && !run.is_covered_by(Member::is_prompt);
    if joiners.is_empty() || head.is_open || lacks_holders() {
        return false;
    }
    for joiner in joiners {
        let donors = run.holders(Member::is_prompt).unwrap_or_else(|| least_busy_donors(run));
        start_one(&mut run.cluster, head, joiner, donors);
    }
    true
}

/// Several share a transfer only if they are equal replicas, on one kind of device.
fn least_busy_donors(run: &Run) -> Vec<(WorkerId, Portion)> {
    let members = &run.cluster.members;
    let mut donors = members.able();
    let kind = donors.first().map(|&senior| &members[senior].kind);
    donors.retain(|&donor| Some(&members[donor].kind) == kind);
    let mut load = BTreeMap::<WorkerId, u32>::new();
    members.iter().flat_map(donors_of).for_each(|&donor| *load.entry(donor).or_default() += 1);
    donors.sort_by_key(|donor| load.get(donor).copied());
    let (most, portion) =
        if run.equal_replicas { (DONORS, Portion::Even) } else { (1, Portion::Whole) };
    donors.into_iter().take(most).map(|donor| (donor, portion.clone())).collect()
}

fn start_one(
    cluster: &mut Cluster,
    head: Head,
    joiner: WorkerId,
    shares: Vec<(WorkerId, Portion)>,
) {
    let donors = Vec::from_iter(shares.iter().map(|share| share.0));
    cluster.emit(Event::TransferStarted {
        worker: joiner,
        step: head.step,
        donors: donors.clone(),
    });
    let peers = donors.iter().map(|&donor| cluster.members[donor].peer).collect();
    let fetch = cluster.order(joiner, Order::Fetch { head, donors: peers }).round;
    let (to, count) = (cluster.members[joiner].peer, donors.len() as u32);
    for (index, (donor, portion)) in (0..).zip(shares) {
        cluster.send(
            donor,
            fetch,
            Order::Donate { fetch, to, share: Share { index, count }, portion },
        );
    }
    let member = &mut cluster.members[joiner];
    member.standing = Standing::Fetching { round: fetch, donors };
    member.progress.applied = head.step;
    member.held.clear();
}

fn donors_of(member: &Member) -> &[WorkerId] {
    if let Standing::Fetching { donors, .. } = &member.standing { donors } else { &[] }
}

/// The worker whose transfer has `round`, if that is still under way.
pub(super) fn fetcher(cluster: &Cluster, round: Round) -> Option<WorkerId> {
    let fetches =
        |it: &&Member| matches!(it.standing, Standing::Fetching { round: its, .. } if its == round);
    cluster.members.iter().find(fetches).map(Member::id)
}

/// Takes a worker's word that it has loaded the state, and says whether that was awaited.
pub(super) fn fetched(cluster: &mut Cluster, from: OrderId) -> bool {
    let is_awaited = fetcher(cluster, from.round) == Some(from.worker);
    if is_awaited {
        cluster.members[from.worker].standing = Standing::Unchecked;
    }
    is_awaited
}

/// Gives `worker` a `standing` that does not follow the run, and ends any transfer to it.
pub(super) fn stop_following(cluster: &mut Cluster, worker: WorkerId, standing: Standing) {
    let old = std::mem::replace(&mut cluster.members[worker].standing, standing);
    if let Standing::Fetching { round, donors } = old {
        for donor in donors {
            cluster.order(donor, Order::Revoke { fetch: round });
        }
    }
}

/// Gives up the transfers that rely on `donor`. They start again from the others.
pub(super) fn abort_from(cluster: &mut Cluster, donor: WorkerId) {
    for joiner in cluster.members.ids(|member| donors_of(member).contains(&donor)) {
        stop_following(cluster, joiner, Standing::Stale { head: None });
    }
}

/// The followers that have as many commits to apply as they may, or had and are not through them.
pub(super) fn laggards(cluster: &Cluster, history: &History) -> Vec<WorkerId> {
    let gradient = (history.model().outline.elements * size_of::<f32>()).max(1) as u64;
    let limit = (BACKLOG_BYTES / gradient).clamp(BACKLOG_STEPS.0, BACKLOG_STEPS.1);
    cluster.members.ids(|it| it.follows() && (it.awaited || it.lag(history.step()) >= limit))
}

/// A laggard for which the run still pauses, because it has not caught up with `step` entirely.
pub(super) fn awaited_laggard(cluster: &mut Cluster, step: u64) -> Option<WorkerId> {
    for member in cluster.members.iter_mut() {
        member.awaited &= member.follows() && member.lag(step) > 0;
    }
    cluster.members.iter().find(|member| member.awaited).map(Member::id)
}
