//! A replica's share of what several save, or send to a joiner, together.

use std::cmp::Reverse;

use flockstep_core::message::checkpoint::{Capture, CheckpointError, Portion, Share};
use flockstep_core::workload::{Entry, Role, Selection, UnitSet};
use flockstep_core::{Buffer, WorkloadError, derive_seed};

use super::{Replica, soundness, transfer};
use crate::strategy::RunState;

impl Replica {
    /// Starts the copy for the checkpoint of `step`. The store's thread waits for it and checks it.
    pub(super) fn capture(
        &mut self,
        run_state: &dyn RunState,
        step: u64,
        (share, portion): (Share, Portion),
        constants: bool,
    ) -> Result<Capture, WorkloadError> {
        let (copy, constants): (Box<dyn FnOnce() -> _ + Send>, _) = if portion == Portion::Whole {
            let pending = run_state.begin_snapshot(self)?;
            let constants = constants.then(|| self.built.workload.constants());
            (Box::new(|| pending().map(|whole| (whole, None))), constants)
        } else {
            let wanted = self.select(share, portion, true);
            let pending = self.sharing()?.begin_part(&wanted)?;
            let constants = constants.then(|| self.sharing()?.part_of_constants(&wanted));
            (Box::new(|| pending().map(|(part, checksum)| (part, Some(checksum)))), constants)
        };
        let layout = self.built.spec.layout.clone();
        let checked = move || {
            copy()
                .and_then(|copied| soundness::check(&copied.0, &layout, step).map(|()| copied))
                .map_err(|error| CheckpointError::Snapshot { cause: error.to_string() })
        };
        Ok(Capture::part(checked, constants.transpose()?))
    }

    /// Its share of what a joiner needs. One that joins a shared optimizer holds no unit at first.
    pub(super) fn donation(
        &mut self,
        run_state: &dyn RunState,
        (share, portion): (Share, Portion),
    ) -> Result<Buffer, WorkloadError> {
        let is_whole = portion == Portion::Whole;
        let wanted = self.select(share, portion, self.held.is_none());
        let mut part = match self.built.workload.sharing().filter(|_| !is_whole) {
            Some(sharing) => sharing.part(&wanted)?,
            None => {
                let mut state = run_state.state(self)?;
                state.narrow(&wanted);
                state
            }
        };
        if self.held.is_some() {
            part.narrow(&self.roles.needed_by(UnitSet::new()));
        }
        transfer::encode(part)
    }

    fn select(&self, share: Share, portion: Portion, with_state: bool) -> Selection {
        let units = match portion {
            Portion::Units(units) => units,
            Portion::Whole | Portion::Even => even(self.built.spec.layout.parameters(), share),
        };
        self.roles.select(move |role, name| match role {
            Role::State(unit) => with_state && units.contains(&unit),
            Role::Master(unit) | Role::Weight(unit) => units.contains(&unit),
            // Their sizes are not known here, but a large model has many of them.
            Role::Common => {
                derive_seed(0, name, &[]) % u64::from(share.count) == u64::from(share.index)
            }
        })
    }
}

/// The units of `share`, when each in turn, from the largest on, goes to the share that has least.
fn even(parameters: &[Entry], share: Share) -> UnitSet {
    let mut units = Vec::from_iter(parameters.iter().map(|it| it.range.len()).zip(0..));
    units.sort_by_key(|&(size, _)| Reverse(size));
    let mut loads = Vec::from_iter((0..share.count).map(|index| (0, index)));
    units.retain(|&(size, _)| {
        loads.iter_mut().min().is_some_and(|(load, index)| {
            *load += size;
            *index == share.index
        })
    });
    units.into_iter().map(|(_, unit)| unit).collect()
}

#[cfg(test)]
mod tests {
    use flockstep_core::workload::Layout;

    use super::*;

    #[test]
    fn each_unit_is_in_one_of_the_even_shares() {
        let layout = Layout::new([1, 9, 4, 5, 1].map(|size| (size.to_string(), vec![size])), []);
        let shares = [0, 1].map(|index| even(layout.parameters(), Share { index, count: 2 }));
        assert_eq!(shares, [UnitSet::from([0, 1]), UnitSet::from([2, 3, 4])]);
    }
}
