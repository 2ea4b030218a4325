//! One [group](flockstep_core::message::group), from the order to join it until it is left.
//!
//! ```text
//! Forming -> Formed -> Trying -> Ready
//! ```
//!
//! Steps go through the host until it is ready. One of them is its trial: the members add up the
//! start of that step's gradient once more, through the group, and compare the bits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::control::Order;
use flockstep_core::message::group::{GroupOrder, Library, News, Plan, Seat};
use flockstep_core::{Round, WorkerId};

use super::{Attempt, Leases, Run};
use crate::training::replica::Cluster;

/// A library gets so many times `--heartbeat-timeout` to connect. The scheduler waits for one
/// more, so that the library's own reason comes first.
const TIMEOUTS_TO_CONNECT: u32 = 5;

#[derive(Debug)]
pub(super) struct Group {
    pub(super) id: Round,
    pub(super) library: Library,
    ranks: BTreeMap<WorkerId, u32>,
    stage: Stage,
    /// The plan that the members have.
    plan: Option<Arc<Plan>>,
    /// The steps that it has carried.
    pub(super) steps: u64,
}

#[derive(Debug)]
enum Stage {
    Forming(Wait),
    /// It waits for the commit of an attempt that is marked as its `trial`.
    Formed {
        trial: bool,
    },
    Trying(Wait),
    Ready,
}

#[derive(Debug)]
struct Wait {
    workers: BTreeSet<WorkerId>,
    since: Duration,
}

impl Group {
    /// Tells the `members` to join. Their ranks are in that order.
    pub(super) fn form(run: &mut Run, members: &[WorkerId], library: Library) -> Self {
        let patience = run.config().heartbeat_timeout * TIMEOUTS_TO_CONNECT;
        let described = members.iter().map(|&worker| &run.cluster.members[worker]);
        let described = Vec::from_iter(described.map(|it| (it.peer.address.ip(), &it.libraries)));
        let first = Seat::first(library, &described, patience);
        let id = run.cluster.next_round();
        let ranks = BTreeMap::from_iter(members.iter().copied().zip(0..));
        for (&worker, &rank) in &ranks {
            let seat = Seat { rank, ..first };
            run.cluster.send(worker, id, Order::Group(GroupOrder::Join(seat)));
        }
        let wait = Wait { workers: ranks.keys().copied().collect(), since: run.now() };
        Self { id, library, ranks, stage: Stage::Forming(wait), plan: None, steps: 0 }
    }

    pub(super) fn has(&self, worker: WorkerId) -> bool {
        self.ranks.contains_key(&worker)
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self.stage, Stage::Ready)
    }

    /// A member for which it has waited too long to get ready.
    pub(super) fn overdue(&self, run: &Run) -> Option<WorkerId> {
        let (Stage::Forming(wait) | Stage::Trying(wait)) = &self.stage else { return None };
        let patience = run.config().heartbeat_timeout * (TIMEOUTS_TO_CONNECT + 1);
        wait.workers.first().copied().filter(|_| run.now() - wait.since > patience)
    }

    /// Takes a member's news. An error is the group's end.
    pub(super) fn hear(
        &mut self,
        cluster: &mut Cluster,
        worker: WorkerId,
        news: News,
    ) -> Result<(), String> {
        let is_last = |wait: &mut Wait| wait.workers.remove(&worker) && wait.workers.is_empty();
        match (news, &mut self.stage) {
            (News::Failed(cause), _) => return Err(format!("on {worker}: {cause}")),
            (News::Published(note), _) => _ = self.tell(cluster, &GroupOrder::Note(note)),
            (News::Formed, Stage::Forming(wait)) => {
                if is_last(wait) {
                    self.stage = Stage::Formed { trial: false };
                }
            }
            (News::Passed { .. }, Stage::Trying(wait)) => {
                if is_last(wait) {
                    self.stage = Stage::Ready;
                }
            }
            (News::Formed | News::Passed { .. } | News::Reduced, _) => {}
        }
        Ok(())
    }

    /// Marks the attempt that is about to go through the host as its trial, if it needs one.
    pub(super) fn prepare_trial(&mut self, cluster: &mut Cluster, leases: &Leases) {
        if matches!(self.stage, Stage::Formed { .. }) {
            self.stage = Stage::Formed { trial: true };
            self.send_plan(cluster, leases);
            self.tell(cluster, &GroupOrder::Try);
        }
    }

    pub(super) fn after_commit(&mut self, now: Duration) {
        if matches!(self.stage, Stage::Formed { trial: true }) {
            let workers = self.ranks.keys().copied().collect();
            self.stage = Stage::Trying(Wait { workers, since: now });
        }
    }

    /// Orders an attempt at the step that was `started` then.
    pub(super) fn attempt(
        &mut self,
        cluster: &mut Cluster,
        leases: &Leases,
        started: Duration,
    ) -> Attempt {
        self.send_plan(cluster, leases);
        let round = self.tell(cluster, &GroupOrder::Step);
        Attempt::new(round, started, &Vec::from_iter(cluster.members.followers()))
    }

    pub(super) fn disband(&self, cluster: &mut Cluster) {
        self.tell(cluster, &GroupOrder::Leave);
    }

    /// Every member needs the whole plan. Leases seldom change, so most steps send none.
    fn send_plan(&mut self, cluster: &mut Cluster, leases: &Leases) {
        let cover = leases.cover().into_iter().map(|(node, worker)| (node, self.ranks[&worker]));
        let plan = Plan { leaves: leases.leaves().count(), cover: cover.collect() };
        if self.plan.as_deref() != Some(&plan) {
            let plan = Arc::clone(self.plan.insert(Arc::new(plan)));
            self.tell(cluster, &GroupOrder::Plan(plan));
        }
    }

    fn tell(&self, cluster: &mut Cluster, order: &GroupOrder) -> Round {
        let round = cluster.next_round();
        for &worker in self.ranks.keys() {
            cluster.send(worker, round, Order::Group(order.clone()));
        }
        round
    }
}
