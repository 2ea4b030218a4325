//! Every worker reads its own share of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use flockstep_core::message::control::Order;
use flockstep_core::{Event, Head, Round, WorkerId};

use super::{Plan, bytes, placement};
use crate::cluster::OrderId;
use crate::training::links;
use crate::training::replica::Standing;
use crate::training::run::Run;

#[derive(Debug)]
pub(in crate::training) struct Restore {
    round: Round,
    awaited: BTreeSet<WorkerId>,
    heads: BTreeMap<WorkerId, Head>,
    /// What is wrong with the checkpoints that any worker has passed over.
    pub(in crate::training) skipped: BTreeSet<String>,
}

impl Restore {
    /// Has the members that stay read a checkpoint of no later than step `latest`, or says what the
    /// run must wait for. It is `None` if none stays.
    pub(in crate::training) fn start(run: &mut Run, latest: u64) -> Option<Result<Self, String>> {
        let mut readers = Vec::from_iter(run.cluster.members.iter().filter(|it| !it.leaving));
        if readers.iter().any(|member| !member.is_partitioned()) {
            readers.retain(|member| !member.is_partitioned());
        }
        readers.first()?;
        let Plan { shares, shortage, .. } = Plan::new(run, &readers, placement::plan);
        if let Some(shortage) = shortage {
            return Some(Err(shortage));
        }
        let largest = shares.values().map(|share| bytes(run.units(), share)).max().unwrap_or(0);
        let bytes = run.history.model().outline.base_bytes + largest;
        run.cluster.emit(Event::MemoryPlanned { bytes });
        let (round, awaited) = (run.cluster.next_round(), shares.keys().copied().collect());
        for (worker, units) in shares {
            links::readmit(&mut run.cluster, worker);
            let member = &mut run.cluster.members[worker];
            (member.standing, member.held) = (Standing::Stale { head: None }, units.clone());
            run.cluster.send(worker, round, Order::RestoreShare { units, latest });
        }
        run.plan = Plan::default();
        Some(Ok(Self { round, awaited, heads: BTreeMap::new(), skipped: BTreeSet::new() }))
    }

    pub(in crate::training) fn awaited(&self) -> Vec<WorkerId> {
        self.awaited.iter().copied().collect()
    }

    pub(in crate::training) fn awaits(&self, order: OrderId) -> bool {
        order.round == self.round && self.awaited.contains(&order.worker)
    }

    pub(in crate::training) fn restored(&mut self, worker: WorkerId, head: Head) {
        self.awaited.remove(&worker);
        self.heads.insert(worker, head);
    }

    pub(in crate::training) fn forget(&mut self, worker: WorkerId) {
        self.awaited.remove(&worker);
        self.heads.remove(&worker);
    }

    /// Once all have answered, the heads that they have read. Only its reader sees a damaged share,
    /// so those may differ.
    pub(in crate::training) fn heads(&self) -> Option<&BTreeMap<WorkerId, Head>> {
        self.awaited.is_empty().then_some(&self.heads)
    }
}
