//! What a replica does as the holder of some [units](flockstep_core::workload::Sharing).

use std::sync::Arc;

use flockstep_core::message::control::Answer;
use flockstep_core::workload::{Role, Roles, Selection, Settlement, Sharing, UnitSet};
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

/// What the holder of `units` has of the state, bit for bit.
fn as_held(roles: &Roles, units: UnitSet) -> Selection {
    roles.select(move |role, _| match role {
        Role::State(unit) | Role::Master(unit) => units.contains(&unit),
        Role::Weight(_) | Role::Common => true,
    })
}

impl Replica {
    pub(super) fn sharing(&mut self) -> Result<&mut dyn Sharing, WorkloadError> {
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
                move |role, _| matches!(role, Role::State(it) | Role::Master(it) if units.contains(&it)),
            );
            transfer::encode(self.sharing()?.part(&wanted)?).map(Arc::new)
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
        let gain = |(units, state)| Ok((units, transfer::decode([state])?));
        let gains = gains.into_iter().map(gain).collect::<Result<_, WorkloadError>>()?;
        self.sharing()?.settle(Settlement { weights, notes, gains })
    }
}
