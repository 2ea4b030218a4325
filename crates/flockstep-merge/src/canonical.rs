//! The model that all replicas share, and how a merge changes it.

use flockstep_core::Config;
use flockstep_core::config::Mode;

/// The canonical model, as a layout's values: the parameters, and then the float buffers.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Canonical {
    /// The values.
    pub values: Vec<f32>,
    /// The outer optimizer's momentum for each parameter. It is empty in a mode that has none.
    pub momentum: Vec<f32>,
    /// How many of the values are parameters.
    pub parameters: usize,
}

impl Canonical {
    /// The model before any merge.
    pub fn new(values: Vec<f32>, parameters: usize, mode: Mode) -> Self {
        let momentum = vec![0.0; if mode == Mode::Diloco { parameters } else { 0 }];
        Self { values, momentum, parameters }
    }

    /// Takes a merge: the parameters' `merged` delta, and then the buffers' merged values. `age` is
    /// that of its oldest contribution.
    pub fn absorb(&mut self, merged: &[f32], age: u64, config: &Config) {
        let discount = if config.mode == Mode::Async { discount(age) } else { 1.0 };
        let share = config.windows.root_ema * discount;
        let (values, buffers) = self.values.split_at_mut(self.parameters);
        let (delta, merged_buffers) = merged.split_at(self.parameters);
        blend(buffers, merged_buffers, share);

        // `(1 - a) * base + a * (base + delta)` is `base + a * delta`.
        let delta = delta.iter().map(|delta| share as f32 * delta);
        if self.momentum.is_empty() {
            return values.iter_mut().zip(delta).for_each(|(value, delta)| *value += delta);
        }
        // Nesterov's step as PyTorch's SGD takes it, on the gradient `-delta`.
        let [rate, keep] =
            [config.windows.outer_lr, config.windows.outer_momentum].map(|x| x as f32);
        for ((value, momentum), delta) in values.iter_mut().zip(&mut self.momentum).zip(delta) {
            *momentum = keep * *momentum - delta;
            *value -= rate * (keep * *momentum - delta);
        }
    }
}

/// The share of an asynchronous update that counts. When `n` equal workers take turns, each update
/// is `n - 1` merges old, so a turn of all adds up to their mean.
fn discount(age: u64) -> f64 {
    1.0 / (1.0 + age as f64)
}

/// Makes `own` into `(1 - weight) * own + weight * other`. Equal values keep their bits.
pub fn blend(own: &mut [f32], other: &[f32], weight: f64) {
    if weight == 1.0 {
        return own.copy_from_slice(other);
    }
    for (own, &other) in own.iter_mut().zip(other).filter(|(own, other)| **own != **other) {
        *own = ((1.0 - weight) * f64::from(*own) + weight * f64::from(other)) as f32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A parameter of 8 and a buffer of 4, after merges of a delta, a buffer's value and an age.
    fn after(mode: Mode, change: fn(&mut Config), merges: &[(f32, f32, u64)]) -> Vec<f32> {
        let (mut config, mut model) = (Config::default(), Canonical::new(vec![8.0, 4.0], 1, mode));
        config.mode = mode;
        change(&mut config);
        merges
            .iter()
            .for_each(|&(delta, buffer, age)| model.absorb(&[delta, buffer], age, &config));
        model.values
    }

    #[test]
    fn the_root_average_is_applied_once_to_parameters_and_buffers() {
        assert_eq!(after(Mode::Local, |_| {}, &[(-4.0, 12.0, 1)]), [4.0, 12.0]);
        // 0.75 * 8 + 0.25 * 4, and 0.75 * 4 + 0.25 * 12.
        let quarter = |config: &mut Config| config.windows.root_ema = 0.25;
        assert_eq!(after(Mode::Local, quarter, &[(-4.0, 12.0, 0)]), [7.0, 6.0]);
    }

    #[test]
    fn an_asynchronous_update_is_discounted_by_its_age() {
        assert_eq!(after(Mode::Async, |_| {}, &[(-4.0, 12.0, 0)]), [4.0, 12.0]);
        assert_eq!(after(Mode::Async, |_| {}, &[(-4.0, 12.0, 3)]), [7.0, 6.0]);
    }

    #[test]
    fn the_outer_optimizer_is_nesterovs_and_leaves_buffers_to_the_average() {
        let halves = |config: &mut Config| {
            (config.windows.outer_lr, config.windows.outer_momentum) = (0.5, 0.5);
        };
        // The gradients are 4 and 2, so the momentum is 4 twice: steps of 0.5 * 6 and 0.5 * 4.
        assert_eq!(after(Mode::Diloco, halves, &[(-4.0, 1.0, 0)]), [5.0, 1.0]);
        assert_eq!(after(Mode::Diloco, halves, &[(-4.0, 1.0, 0), (-2.0, 3.0, 0)]), [3.0, 3.0]);
    }

    #[test]
    fn a_blend_has_its_stated_weight_and_keeps_a_mask() {
        let mut own = [8.0, f32::NEG_INFINITY];
        blend(&mut own, &[0.0, f32::NEG_INFINITY], 0.25);
        assert_eq!(own, [6.0, f32::NEG_INFINITY]);
    }
}
