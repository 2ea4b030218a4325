//! Learning rates, which depend on the committed step alone.

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::ParamGroup;

use crate::error::{RunError, SetupError};
use crate::inventory::{Inventory, Role};

/// The learning rate of each parameter at each step. It has no state that needs saving.
#[derive(Default)]
pub(crate) struct Rates {
    pub(crate) base: f64,
    pub(crate) schedule: Option<Box<dyn Fn(u64) -> f64>>,
    /// Multiples of the base rate. Where several groups match, the last one holds.
    pub(crate) groups: Vec<(ParamGroup, f64)>,
    /// Takes the place of all the others.
    pub(crate) scheduler: Option<Replay>,
}

/// One of Burn's schedulers as a function of the step: it is stepped up to the one that is asked for.
pub(crate) struct Replay {
    fresh: ModuleLrScheduler,
    current: ModuleLrScheduler,
    stepped: u64,
}

impl Replay {
    pub(crate) fn new(fresh: ModuleLrScheduler) -> Self {
        Self { current: fresh.clone(), fresh, stepped: 0 }
    }

    fn after(&mut self, completed: u64) -> ModuleLearningRate {
        if self.stepped > completed {
            (self.current, self.stepped) = (self.fresh.clone(), 0);
        }
        (self.stepped..completed).for_each(|_| drop(self.current.step()));
        self.stepped = completed + 1;
        self.current.step()
    }
}

impl Rates {
    pub(crate) fn check(&self, inventory: &Inventory) -> Result<(), SetupError> {
        let rate = |what, value| match is_rate(value) {
            true => Ok(()),
            false => Err(SetupError::BadRate { what, value }),
        };
        if self.scheduler.is_some() && (self.schedule.is_some() || !self.groups.is_empty()) {
            return Err(SetupError::TwoSchedules);
        }
        rate("the learning rate", self.base)?;
        for (group, ratio) in &self.groups {
            rate("a group's ratio to the learning rate", *ratio)?;
            let parameters = || inventory.with_role(Role::Parameter).map(|(_, item)| item);
            if !parameters().any(|item| group.matches(&item.id, Some(&item.path))) {
                let paths: Vec<_> = parameters().map(|item| item.path.as_str()).collect();
                return Err(SetupError::EmptyGroup(paths.join(", ")));
            }
        }
        Ok(())
    }

    /// The rates of `step`, which counts from 1, with the `patched` base rate if there is one.
    pub(crate) fn at(
        &mut self,
        step: u64,
        patched: Option<f64>,
    ) -> Result<ModuleLearningRate, RunError> {
        let completed = step.saturating_sub(1);
        let burns = self.scheduler.as_mut().map(|scheduler| scheduler.after(completed));
        let own = || self.schedule.as_ref().map_or(1.0, |schedule| schedule(completed));
        let value = burns.as_ref().map_or_else(own, ModuleLearningRate::base);
        if !is_rate(value) {
            return Err(RunError::BadSchedule { completed, value });
        }
        if let Some(rates) = burns {
            return Ok(rates);
        }
        let rate = patched.unwrap_or(self.base) * value;
        // Burn makes rates for groups only through a scheduler, so this is a constant one.
        let with_group =
            |all: ModuleLrScheduler, (group, ratio): (_, f64)| all.with_group(group, rate * ratio);
        Ok(self.groups.iter().cloned().fold(ModuleLrScheduler::new(rate), with_group).step())
    }
}

fn is_rate(value: f64) -> bool {
    value.is_finite() && value >= 0.0
}
