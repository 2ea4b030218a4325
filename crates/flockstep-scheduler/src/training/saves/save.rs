//! One checkpoint on its way to the store. If every writer holds a copy of the whole state, a share
//! whose writer is lost goes to another. If each has only a part, the save is given up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flockstep_core::message::admin::{SaveState, SaveStatus, ShareStatus};
use flockstep_core::message::checkpoint::{Descriptor, Destination, Portion, Receipt, Share};
use flockstep_core::message::control::Order;
use flockstep_core::workload::Hashes;
use flockstep_core::{Digest, Event, Head, Round, WorkerId};

use crate::cluster::OrderId;
use crate::io::{Action, StoreRequest};
use crate::training::history::History;
use crate::training::replica::Cluster;

#[derive(Debug)]
pub(super) struct Save {
    pub(super) id: Round,
    pub(super) to: Destination,
    /// The time from which its timeout counts.
    pub(super) started: Duration,
    head: Head,
    /// The digest that a check found at this step, if there was one.
    checked: Option<Digest>,
    metrics: BTreeMap<String, f64>,
    holders: BTreeSet<WorkerId>,
    /// The writer of each share, with its receipt.
    shares: Vec<(WorkerId, Option<Receipt>)>,
    /// The shares that have no receipt yet.
    awaited: BTreeMap<OrderId, Share>,
    committing: bool,
    /// What the first writer copies. The others' portions are of its kind.
    portion: Portion,
}

impl Save {
    /// Has each of the `writers` write one share, with the model's `constants` if they are needed.
    pub(super) fn start(
        cluster: &mut Cluster,
        head: Head,
        writers: Vec<(WorkerId, Portion)>,
        checked: Option<Digest>,
        constants: bool,
        to: Destination,
    ) -> Self {
        let (writers, portions): (Vec<_>, Vec<_>) = writers.into_iter().unzip();
        let (id, count) = (cluster.next_round(), writers.len() as u32);
        let share = |(index, &worker)| (OrderId { worker, round: id }, Share { index, count });
        let save = Self {
            id,
            to,
            started: cluster.now(),
            head,
            checked,
            metrics: BTreeMap::new(),
            holders: writers.iter().copied().collect(),
            shares: writers.iter().map(|&worker| (worker, None)).collect(),
            awaited: (0..).zip(&writers).map(share).collect(),
            committing: false,
            portion: portions.first().cloned().unwrap_or(Portion::Whole),
        };
        cluster.act(Action::Store(to, StoreRequest::Begin));
        cluster.emit(Event::CheckpointStarted {
            step: head.step,
            id: save.name(),
            workers: writers,
        });
        for (order, &share) in &save.awaited {
            let portion = portions[share.index as usize].clone();
            cluster.send(order.worker, id, Order::Save { share, portion, constants, to });
        }
        save
    }

    pub(super) fn step(&self) -> u64 {
        self.head.step
    }

    fn name(&self) -> String {
        format!("{}-{}.{}", self.head.step, self.id.term, self.id.attempt)
    }

    pub(super) fn status(&self, location: &str) -> SaveStatus {
        let state = if self.committing { SaveState::Committing } else { SaveState::Writing };
        let mut status = SaveStatus::new(self.name(), &self.head, location.into(), state);
        let shares = self.shares.iter();
        status.workers.extend(shares.map(|(id, receipt)| ShareStatus::new(*id, receipt.is_some())));
        status
    }

    pub(super) fn set_metrics(&mut self, metrics: BTreeMap<String, f64>) {
        self.metrics = metrics;
    }

    pub(super) fn awaits(&self, worker: WorkerId) -> bool {
        self.awaited.keys().any(|order| order.worker == worker)
    }

    pub(super) fn awaits_order(&self, order: OrderId) -> bool {
        self.awaited.contains_key(&order)
    }

    pub(super) fn has_other_holders(&self) -> bool {
        self.holders.len() > 1 && self.portion == Portion::Whole
    }

    /// A writer whose part the others would have to wait for, though they could save without it.
    pub(super) fn stuck_with_a_part(
        &self,
        cluster: &Cluster,
        patience: Duration,
    ) -> Option<WorkerId> {
        let awaited = self.awaited.keys().filter(|_| self.portion == Portion::Even);
        awaited.map(|order| order.worker).find(|&writer| {
            let member = &cluster.members[writer];
            member.late && member.is_stuck(patience, cluster.now())
        })
    }

    /// Whether every share is durable, and the store has yet to be asked to commit them.
    pub(super) fn is_written(&self) -> bool {
        self.awaited.is_empty() && !self.committing
    }

    /// Takes the receipt of an order, and says whether it was the last.
    pub(super) fn add_receipt(&mut self, order: OrderId, receipt: Receipt) -> bool {
        if let Some(share) = self.awaited.remove(&order) {
            self.shares[share.index as usize].1 = Some(receipt);
        }
        self.awaited.is_empty()
    }

    /// Moves the shares of `worker` to the holders that owe least, and says whether that worked.
    pub(super) fn relieve(&mut self, cluster: &mut Cluster, worker: WorkerId) -> bool {
        if !self.holders.remove(&worker) {
            return true;
        }
        cluster.order(worker, Order::Release);
        for (_, share) in Vec::from_iter(self.awaited.extract_if(.., |it, _| it.worker == worker)) {
            let mut load = BTreeMap::from_iter(self.holders.iter().map(|&id| (id, 0)));
            self.awaited.keys().for_each(|order| *load.entry(order.worker).or_default() += 1);
            let heirs = load.into_iter().filter(|_| self.portion == Portion::Whole);
            let Some((to, _)) = heirs.min_by_key(|&(_, load)| load) else {
                return false;
            };
            cluster.emit(Event::ShareMoved { step: self.head.step, from: worker, to });
            self.awaited.insert(cluster.order(to, Order::Write { share }), share);
            self.shares[share.index as usize].0 = to;
        }
        true
    }

    /// Who has taken too long, in words, if the save is older than `limit`.
    pub(super) fn overdue(&self, limit: Duration, now: Duration) -> Option<String> {
        (now - self.started > limit).then(|| {
            let mut late = Vec::from_iter(self.awaited.keys().map(|it| it.worker.to_string()));
            late.dedup();
            let late = if late.is_empty() { "the store".into() } else { late.join(", ") };
            format!("{late} took over {limit:?} (--checkpoint-timeout)")
        })
    }

    /// Asks the store to commit the shares, and says whether it did. It does not if they come from
    /// states that differ.
    pub(super) fn commit(&mut self, cluster: &mut Cluster, history: &History) -> bool {
        let receipts = Vec::from_iter(self.shares.iter().filter_map(|share| share.1.clone()));
        let union = Hashes::union(receipts.iter().filter_map(|receipt| receipt.part.as_ref()));
        let digest = union.map_or(receipts[0].digest, |union| union.digest());
        // The holders of a shared optimizer differ by design, and a check has compared them.
        let agree = matches!(self.portion, Portion::Units(_))
            || receipts.iter().all(|receipt| receipt.digest == receipts[0].digest);
        if !agree || self.checked.is_some_and(|checked| checked != digest) {
            return false;
        }
        let (mut descriptor, config) =
            (Box::new(Descriptor::new(self.head, digest)), history.config());
        descriptor.revision = cluster.revision().cloned().unwrap_or_default();
        descriptor.patches = history.patches().clone();
        descriptor.schedule_length = config.schedule_length.or(Some(config.length));
        descriptor.workers = self.shares.iter().map(|share| share.0).collect();
        descriptor.metrics = std::mem::take(&mut self.metrics);
        descriptor.pinned = history.patches().switches_after(self.head.step);
        self.committing = true;
        cluster.act(Action::Store(
            self.to,
            StoreRequest::Commit { id: self.id, descriptor, receipts },
        ));
        self.release_holders(cluster);
        true
    }

    pub(super) fn release_holders(&mut self, cluster: &mut Cluster) {
        for worker in std::mem::take(&mut self.holders) {
            cluster.order(worker, Order::Release);
        }
    }
}
