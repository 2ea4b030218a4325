//! This worker as a member of a [group](flockstep_core::message::group).

use std::net::Ipv4Addr;
use std::sync::Arc;

use flockstep_core::message::group::{GroupMsg, Plan, Seat};
use flockstep_core::tree::Node;
use flockstep_core::workload::DeviceSum;
use flockstep_core::{Buffer, Round};

use crate::machine::{Action, Worker};

/// A trial adds up so much of the start of a gradient, which covers a small first bucket.
const TRIAL_ELEMENTS: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Member {
    pub(super) group: Round,
    seat: Seat,
    pub(super) plan: Option<Arc<Plan>>,
    /// Whether the next attempt through the host is the group's trial.
    pub(super) trial_is_next: bool,
}

/// The places on the device that one attempt through a group uses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Places {
    pub(super) subtrees: Vec<(Node, DeviceSum)>,
    pub(super) sum: DeviceSum,
}

impl Places {
    pub(super) fn of(&self, node: Node) -> Option<&DeviceSum> {
        self.subtrees.iter().find(|held| held.0 == node).map(|held| &held.1)
    }
}

impl Member {
    pub(super) fn new(group: Round, seat: Seat) -> Self {
        Self { group, seat, plan: None, trial_is_next: false }
    }

    pub(super) fn join(&self, worker: &mut Worker) {
        // A group that may not leave its host opens no port that another could reach.
        let address = match worker.identity.has_tls && !worker.config.exchange_without_tls {
            true => Ipv4Addr::LOCALHOST.into(),
            false => worker.identity.peer.address.ip(),
        };
        let join = GroupMsg::Join { group: self.group, seat: self.seat, address };
        worker.actions.push(Action::Group(join));
    }

    /// Starts the reduction of the attempt of `round`, which waits for each bucket to be computed.
    pub(super) fn reduce(&self, worker: &mut Worker, round: Round) -> Option<Places> {
        let plan = self.plan.clone()?;
        let nodes = plan.nodes_of(self.seat.rank);
        let subtrees =
            Vec::from_iter((1..=nodes.len()).map(|number| DeviceSum::new(round, number)));
        // To write the sum over a subtree saves a gradient's memory, and costs its work in a redo.
        let replaced = subtrees.last().filter(|_| worker.config.accumulate > 1);
        let sum = replaced.cloned().unwrap_or_else(|| DeviceSum::new(round, 0));
        let places = Places {
            subtrees: nodes.into_iter().zip(subtrees.clone()).collect(),
            sum: sum.clone(),
        };
        let compression = worker.config.compression;
        worker.actions.push(Action::Group(GroupMsg::Reduce { plan, subtrees, sum, compression }));
        Some(places)
    }

    /// Has the group add up this worker's `subtrees` again, whose `sum` the host has made.
    pub(super) fn try_out(
        &self,
        worker: &mut Worker,
        subtrees: Vec<Arc<Buffer>>,
        sum: Arc<Buffer>,
    ) {
        let elements = (sum.len() / size_of::<f32>()).min(TRIAL_ELEMENTS);
        let trial = self.plan.clone().map(|plan| GroupMsg::Try { plan, subtrees, sum, elements });
        worker.actions.extend(trial.map(Action::Group));
    }
}
