//! What a replica does as the holder of some [units](flockstep_core::workload::Sharing).

use std::sync::Arc;

use flockstep_core::message::control::Answer;
use flockstep_core::workload::{
    PendingSnapshot, Role, Roles, Selection, Settlement, Sharing, UnitSet,
};
use flockstep_core::{Buffer, Pool, Round, Snapshot, WorkloadError};

use super::{Replica, transfer};

/// What a worker sends in a spread.
#[derive(Debug)]
pub struct Publication {
    pub(crate) round: Round,
    pub(crate) weights: Option<Arc<Buffer>>,
    pub(crate) notes: String,
    /// The state of the units of each handover.
    pub(crate) gifts: Vec<Arc<Buffer>>,
}

/// A worker's part of what several send or save together.
#[derive(Debug, Clone)]
pub struct Portion {
    pub(crate) units: UnitSet,
    /// Whether it also has the tensors that belong to no unit.
    pub(crate) is_first: bool,
}

/// What the holder of `units` reads of a checkpoint.
pub(crate) fn to_restore(roles: &Roles, units: UnitSet) -> Selection {
    roles.select(move |role| !matches!(role, Role::State(unit) if !units.contains(&unit)))
}

/// What it then has of it.
fn as_held(roles: &Roles, units: UnitSet) -> Selection {
    roles.select(move |role| match role {
        Role::State(unit) | Role::Master(unit) => units.contains(&unit),
        Role::Weight(_) | Role::Common => true,
    })
}

impl Replica {
    fn sharing(&mut self) -> Result<&mut dyn Sharing, WorkloadError> {
        let lacks = || WorkloadError::usage("the workload has no Workload::sharing");
        self.built.workload.sharing().ok_or_else(lacks)
    }

    pub(super) fn hold(&mut self, units: UnitSet) -> Result<(), WorkloadError> {
        self.pristine = false;
        self.sharing()?.hold(&units)?;
        self.held = Some(units);
        Ok(())
    }

    /// The answer to a check, if it holds a share.
    pub(super) fn check_share(&mut self) -> Result<Option<Answer>, WorkloadError> {
        let Some(units) = self.held.clone() else { return Ok(None) };
        let own = as_held(&self.roles, units);
        let hashes = self.sharing()?.hash(&own)?;
        let mut common = hashes.clone();
        common.narrow(&as_held(&self.roles, UnitSet::new()));
        Ok(Some(Answer::CheckedShare(common.digest(), Box::new(hashes))))
    }

    /// Loads what it has read of a checkpoint, and says whether it then has just that.
    pub(super) fn restore_share(&mut self, snapshot: Snapshot) -> Result<bool, WorkloadError> {
        let own = as_held(&self.roles, self.held.clone().unwrap_or_default());
        let mut expected = snapshot.hashes();
        expected.narrow(&own);
        self.load(snapshot)?;
        Ok(self.sharing()?.hash(&own)? == expected)
    }

    pub(super) fn begin_saving(&mut self, own: Portion) -> Result<PendingSnapshot, WorkloadError> {
        let wanted = self.roles.select(move |role| match role {
            Role::State(unit) | Role::Master(unit) | Role::Weight(unit) => {
                own.units.contains(&unit)
            }
            Role::Common => own.is_first,
        });
        self.sharing()?.begin_part(&wanted)
    }

    /// Its part of what a joiner needs, which holds no unit at first.
    pub(super) fn donation(&mut self, own: Portion) -> Result<Buffer, WorkloadError> {
        let wanted = self.roles.select(move |role| match role {
            Role::Master(unit) | Role::Weight(unit) => own.units.contains(&unit),
            Role::State(_) => false,
            Role::Common => own.is_first,
        });
        self.encode(&wanted)
    }

    pub(super) fn take_donations(&mut self, parts: Vec<Arc<Buffer>>) -> Result<(), WorkloadError> {
        let mut parts = parts.into_iter().map(|part| transfer::decode(vec![part]));
        let mut whole = parts.next().transpose()?.unwrap_or_default();
        parts.try_for_each(|part| part.map(|part| whole.merge(part)))?;
        self.hold(UnitSet::new())?;
        self.load(whole)
    }

    /// It is rare and has no usual size, so no lasting pool is made to keep its memory.
    fn encode(&mut self, wanted: &Selection) -> Result<Buffer, WorkloadError> {
        transfer::encode(&self.sharing()?.part(wanted)?, 0, 1, &Pool::new())
    }

    pub(super) fn publish(
        &mut self,
        round: Round,
        units: &UnitSet,
        gifts: Vec<UnitSet>,
        pool: &Pool,
    ) -> Result<Publication, WorkloadError> {
        let own = (!units.is_empty()).then(|| self.sharing()?.publish(units, pool)).transpose()?;
        let (weights, notes) = own.map(|(weights, notes)| (Arc::new(weights), notes)).unzip();
        let gift = |units: UnitSet| {
            let wanted = self.roles.select(
                move |role| matches!(role, Role::State(it) | Role::Master(it) if units.contains(&it)),
            );
            self.encode(&wanted).map(Arc::new)
        };
        let gifts = gifts.into_iter().map(gift).collect::<Result<_, _>>()?;
        Ok(Publication { round, weights, notes: notes.unwrap_or_default(), gifts })
    }

    pub(super) fn settle(
        &mut self,
        notes: &str,
        weights: Option<Arc<Buffer>>,
        gains: Vec<(UnitSet, Arc<Buffer>)>,
    ) -> Result<(), WorkloadError> {
        self.held.get_or_insert_default().extend(gains.iter().flat_map(|gain| &gain.0));
        let gain = |(units, state)| Ok((units, transfer::decode(vec![state])?));
        let gains = gains.into_iter().map(gain).collect::<Result<_, WorkloadError>>()?;
        self.sharing()?.settle(Settlement { weights, notes, gains })
    }
}
