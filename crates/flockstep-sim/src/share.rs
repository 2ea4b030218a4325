//! The model's optimizer: a moment for each parameter, of which a worker may hold only some.

use bytes::Bytes;
use flockstep_core::workload::{Settlement, Sharing, UnitSet};
use flockstep_core::{Buffer, Pool, Snapshot, Tensor, Tensors, WorkloadError};

use crate::workload::{Model, PARAMETERS, Values};

/// What a unit is said to need.
pub(crate) const BYTES: u64 = 100;

pub(crate) fn name(unit: usize) -> String {
    format!("moment.{unit}")
}

/// Those that it does not hold are `None`.
pub(crate) struct Share([Option<f32>; PARAMETERS.len()]);

impl Default for Share {
    fn default() -> Self {
        Self([Some(0.0); _])
    }
}

impl Share {
    pub(crate) fn step(&mut self, unit: usize, gradient: f32) -> Option<f32> {
        self.0[unit] = self.0[unit].map(|moment| 0.25 * moment + 0.75 * gradient);
        self.0[unit]
    }

    pub(crate) fn tensors(&self) -> Tensors {
        let absent = || Tensor { bytes: Bytes::new(), ..Tensor::from_f32([1], &[0.0]) };
        let tensor = |it: Option<f32>| it.map_or_else(absent, |it| Tensor::from_f32([1], &[it]));
        self.0.iter().enumerate().map(|(unit, &moment)| (name(unit), tensor(moment))).collect()
    }

    pub(crate) fn load(&mut self, snapshot: &Snapshot) {
        for (unit, moment) in self.0.iter_mut().enumerate() {
            *moment = moment.map(|_| stored(snapshot, unit));
        }
    }
}

/// A NaN shows that a holder was never given its state.
fn stored(snapshot: &Snapshot, unit: usize) -> f32 {
    let values = snapshot.state.get(&name(unit)).and_then(Tensor::to_f32);
    values.and_then(|values| values.first().copied()).unwrap_or(f32::NAN)
}

impl Sharing for Model {
    fn hold(&mut self, units: &UnitSet) -> Result<(), WorkloadError> {
        for (moment, unit) in self.share.0.iter_mut().zip(0..) {
            *moment = units.contains(&unit).then(|| moment.unwrap_or(f32::NAN));
        }
        Ok(())
    }

    fn publish(&mut self, units: &UnitSet, pool: &Pool) -> Result<(Buffer, String), WorkloadError> {
        let mut values: Values = [-0.0; _];
        for places in units.iter().map(|&unit| PARAMETERS[unit as usize].clone()) {
            values[places.clone()].copy_from_slice(&self.state[places]);
        }
        Ok((pool.copy_of(&values)?, String::new()))
    }

    fn settle(&mut self, settlement: Settlement<'_>) -> Result<(), WorkloadError> {
        for (places, _) in PARAMETERS.into_iter().zip(self.share.0).filter(|it| it.1.is_none()) {
            let weights = settlement.weights.as_ref().expect("it needs the others' weights");
            self.state[places.clone()].copy_from_slice(&weights.as_slice()[places]);
        }
        for (units, state) in &settlement.gains {
            for &unit in units {
                self.share.0[unit as usize] = Some(stored(state, unit as usize));
            }
        }
        Ok(())
    }
}
