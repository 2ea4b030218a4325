//! A share of the optimizer, as requests to Python's `shares.py`.

use flockstep_core::workload::{Hashes, PendingPart, Selection, Settlement, Sharing, UnitSet};
use flockstep_core::{Buffer, Constants, Pool, Snapshot, WorkloadError};

use crate::lending::{self, Term};
use crate::protocol::{Part, Remarked, Request};
use crate::state;
use crate::workload::PythonWorkload;

impl Sharing for PythonWorkload {
    fn hold(&mut self, units: &UnitSet) -> Result<(), WorkloadError> {
        self.is_holder = true;
        Ok(self.python.call(&Request::Hold { units }, None)?)
    }

    fn part(&mut self, wanted: &Selection) -> Result<Snapshot, WorkloadError> {
        // What is kept for the next save makes room for this copy.
        self.copies = state::Copies::default();
        Ok(state::snapshot(&mut self.python, Part::State, wanted)?)
    }

    fn begin_part(&mut self, wanted: &Selection) -> Result<PendingPart, WorkloadError> {
        // A holder is short of memory, so it keeps none between saves.
        let copies = if self.is_holder { &mut state::Copies::default() } else { &mut self.copies };
        Ok(state::begin_snapshot(&mut self.python, copies, wanted, !self.is_holder)?)
    }

    fn part_of_constants(&mut self, wanted: &Selection) -> Result<Constants, WorkloadError> {
        let Snapshot { model, values, .. } =
            state::snapshot(&mut self.python, Part::Constants, wanted)?;
        let mut constants = Constants::default();
        (constants.frozen, constants.aliases) = (model, values);
        Ok(constants)
    }

    fn hash(&mut self, wanted: &Selection) -> Result<Hashes, WorkloadError> {
        let usual = self.sum_bytes();
        Ok(state::hash(&mut self.python, (&self.pool, usual), wanted)?)
    }

    fn publish(&mut self, units: &UnitSet, pool: &Pool) -> Result<(Buffer, String), WorkloadError> {
        let bytes = self.sum_bytes();
        let buffer = lending::take(pool, bytes)?;
        let notes =
            self.python.call(&Request::Publish { units }, Some((&buffer, Term::Lasting)))?;
        Ok((if lending::is_exact(bytes) { buffer } else { pool.copy_of(&buffer[..bytes])? }, notes))
    }

    fn settle(&mut self, settlement: Settlement<'_>) -> Result<(), WorkloadError> {
        let Settlement { weights, notes, gains } = settlement;
        if !notes.is_empty() {
            self.python.call::<()>(&Request::Follow { notes }, None)?;
        }
        for (units, state) in gains {
            state::take(&mut self.python, &units, state)?;
        }
        let weights = weights.map(|weights| self.writable(weights)).transpose()?;
        let lent = weights.as_ref().map(|buffer| (buffer, Term::Lasting));
        let remarks: Remarked =
            self.python.call(&Request::Settle, lent).map_err(|error| self.explain(error))?;
        remarks.add_to(&mut self.remarks);
        Ok(())
    }
}
