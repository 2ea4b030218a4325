//! How the subtrees of an attempt become the step's sum.

use flockstep_core::config::{Exchange, Transport};
use flockstep_core::message::comm::Reduction;

use super::member::Places;
use crate::machine::Worker;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Form {
    /// This worker has the whole tree, and nobody else needs its sum.
    Alone,
    /// The communication actors add them up in host memory, as their buckets arrive there.
    Host,
    /// The same for whole subtrees, which the sum then replaces. That saves a gradient's memory,
    /// and a later attempt must compute them again.
    HostInPlace,
    /// The same as `Host` with no compression, so that a new group can be compared with it.
    HostForTrial,
    /// The workloads add them up on their devices.
    Group(Places),
}

impl Form {
    /// That of a `reduction` which is not a group's.
    pub(super) fn of(worker: &Worker, reduction: &Reduction, is_trial: bool) -> Self {
        let Reduction { nodes, roster, .. } = reduction;
        let alone = nodes.len() == 1 && roster.as_ref().is_some_and(|it| it.members.len() == 1);
        if alone && worker.config.exchange != Exchange::Host {
            Self::Alone
        } else if is_trial {
            Self::HostForTrial
        } else if worker.config.accumulate > 1 && shares_memory(worker, reduction) {
            Self::HostInPlace
        } else {
            Self::Host
        }
    }

    pub(super) fn is_through_host(&self) -> bool {
        matches!(self, Self::Host | Self::HostInPlace | Self::HostForTrial)
    }

    pub(super) fn places(&self) -> Option<&Places> {
        if let Self::Group(places) = self { Some(places) } else { None }
    }
}

/// Only then is the host's memory the scarce kind, and no time is lost by sending late.
pub(super) fn shares_memory(worker: &Worker, reduction: &Reduction) -> bool {
    let host = worker.identity.peer.address.ip();
    worker.built.as_ref().is_some_and(|built| !built.on_device)
        && worker.config.transport != Transport::Tcp
        && reduction.owners.iter().all(|owner| owner.address.ip() == host)
}
