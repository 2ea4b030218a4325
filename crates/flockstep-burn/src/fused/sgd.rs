//! SGD, with Burn's weight decay, momentum, dampening and Nesterov's variant.

use std::ops::{Add, Mul, Sub};

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    LearningRate, ModuleOptimizer, Optimizer, RecordState, SgdConfig, StateSink, StateSource,
};
use burn::tensor::{Device, Tensor};
use serde::Deserialize;

use super::{Fuse, fields, pass, with_clipping};

/// Burn's [`Sgd`](burn::optim::Sgd) in one pass. [`Fuse`] makes one.
#[derive(Clone, Copy)]
pub struct FusedSgd {
    penalty: Option<f32>,
    momentum: Option<Momentum>,
}

#[derive(Clone, Copy)]
struct Momentum {
    kept: f32,
    undamped: f32,
    nesterov: bool,
}

#[derive(Deserialize)]
struct Settings {
    weight_decay: Option<WeightDecayConfig>,
    momentum: Option<MomentumConfig>,
    gradient_clipping: Option<GradientClippingConfig>,
}

/// The velocity, under the name that it has in Burn's own state, which keeps it private.
#[derive(Clone)]
pub struct SgdState<const D: usize>(Option<Tensor<D>>);

const VELOCITY: &str = "momentum.velocity";

impl<const D: usize> RecordState for SgdState<D> {
    fn state_flatten(&self, prefix: &str, sink: &mut StateSink) {
        self.0.iter().for_each(|velocity| sink.push_tensor(prefix, VELOCITY, velocity.to_data()));
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        Some(Self(source.take_tensor(prefix, VELOCITY).map(|data| Tensor::from_data(data, device))))
    }
}

impl Fuse for SgdConfig {
    type Fused = FusedSgd;

    fn build_fused(&self) -> FusedSgd {
        // As in Burn, a setting that is not finite makes every update so.
        let Some(Settings { weight_decay, momentum, .. }) = fields(self) else {
            return FusedSgd { penalty: Some(f32::NAN), momentum: None };
        };
        let momentum = momentum.map(|config| Momentum {
            kept: config.momentum as f32,
            undamped: (1.0 - config.dampening) as f32,
            nesterov: config.nesterov,
        });
        FusedSgd { penalty: weight_decay.map(|config| config.penalty), momentum }
    }

    fn init_fused(&self) -> ModuleOptimizer {
        match fields::<Settings>(self) {
            Some(settings) => with_clipping(self.build_fused(), settings.gradient_clipping),
            None => self.init(),
        }
    }
}

/// One element, or a whole tensor on any device.
trait Values: Clone + Add<Output = Self> + Sub<Output = Self> + Mul<f32, Output = Self> {}

impl Values for f32 {}

impl<const D: usize> Values for Tensor<D> {}

impl FusedSgd {
    /// The new value, and the new velocity if there is momentum.
    #[inline(always)]
    fn rule<V: Values>(
        self,
        rate: f32,
        gradient: V,
        value: V,
        velocity: Option<V>,
    ) -> (V, Option<V>) {
        let gradient = match self.penalty {
            Some(penalty) => value.clone() * penalty + gradient,
            None => gradient,
        };
        let Some(Momentum { kept, undamped, nesterov }) = self.momentum else {
            return (value - gradient * rate, velocity);
        };
        let velocity = match velocity {
            Some(velocity) => gradient.clone() * undamped + velocity * kept,
            None => gradient.clone(),
        };
        let direction =
            if nesterov { velocity.clone() * kept + gradient } else { velocity.clone() };
        (value - direction * rate, Some(velocity))
    }
}

impl Optimizer for FusedSgd {
    type State<const D: usize> = SgdState<D>;

    fn step<const D: usize>(
        &self,
        rate: LearningRate,
        tensor: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<SgdState<D>>,
    ) -> (Tensor<D>, Option<SgdState<D>>) {
        let (sgd, rate) = (*self, rate as f32);
        let velocity = state.and_then(|state| state.0);
        let (tensor, velocity) = match (pass::suits(&tensor), velocity, self.momentum) {
            (true, None, None) => {
                let rule =
                    move |gradient, [value]: [f32; 1]| [sgd.rule(rate, gradient, value, None).0];
                let [tensor] = pass::run(gradient, [tensor], rule);
                (tensor, None)
            }
            (true, Some(velocity), Some(_)) => {
                let [tensor, velocity] =
                    pass::run(gradient, [tensor, velocity], move |gradient, [value, old]| {
                        let (value, velocity) = sgd.rule(rate, gradient, value, Some(old));
                        [value, velocity.unwrap_or(old)]
                    });
                (tensor, Some(velocity))
            }
            (_, velocity, _) => sgd.rule(rate, gradient, tensor, velocity),
        };
        (tensor, Some(SgdState(velocity)))
    }

    fn to_device<const D: usize>(state: SgdState<D>, device: &Device) -> SgdState<D> {
        SgdState(state.0.map(|velocity| velocity.to_device(device)))
    }
}
