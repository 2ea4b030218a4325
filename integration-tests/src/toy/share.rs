//! The toy as the holder of some of its momentum.

use flockstep::workload::{Settlement, Sharing, UnitSet};
use flockstep::{Buffer, Pool, WorkloadError};

use super::model::Toy;
use super::script::Point;

impl Sharing for Toy {
    fn hold(&mut self, units: &UnitSet) -> Result<(), WorkloadError> {
        self.away =
            (0..self.spec.units.len()).filter(|&it| !units.contains(&(it as u32))).collect();
        for &entry in &self.away {
            self.momentum[self.spec.layout.span(entry..entry + 1)].fill(f32::NAN);
        }
        Ok(())
    }

    fn publish(&mut self, units: &UnitSet, pool: &Pool) -> Result<(Buffer, String), WorkloadError> {
        let mut sum = vec![-0.0; self.values.len()];
        for entry in units.iter().map(|&unit| &self.spec.layout.entries()[unit as usize]) {
            sum[entry.range.clone()].copy_from_slice(&self.values[entry.range.clone()]);
        }
        Ok((pool.copy_of(&sum)?, String::new()))
    }

    fn settle(&mut self, settlement: Settlement<'_>) -> Result<(), WorkloadError> {
        let (entries, lacks) =
            (self.spec.layout.entries(), || WorkloadError::failed("too little came"));
        for range in self.away.iter().map(|&entry| entries[entry].range.clone()) {
            let weights = settlement.weights.as_ref().ok_or_else(lacks)?;
            self.values[range.clone()].copy_from_slice(&weights.as_slice()[range]);
        }
        for (units, given) in &settlement.gains {
            self.script.ask(Point::TakeOver)?;
            for unit in units.iter().map(|&unit| unit as usize) {
                let momentum = given.state[&entries[unit].name].to_f32().ok_or_else(lacks)?;
                self.momentum[entries[unit].range.clone()].copy_from_slice(&momentum);
                self.away.remove(&unit);
            }
        }
        Ok(())
    }
}
