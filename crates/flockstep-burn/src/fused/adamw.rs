//! AdamW, with Burn's AMSGrad and cautious weight decay.

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::{
    AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, LearningRate, ModuleOptimizer, Optimizer,
};
use burn::tensor::{Device, Tensor};
use serde::Deserialize;

use super::{Fuse, fields, pass, with_clipping};

/// Burn's [`AdamW`] in one pass. [`Fuse`] makes one.
#[derive(Clone)]
pub struct FusedAdamW {
    settings: Option<Settings>,
    burn: AdamW,
}

#[derive(Clone, Deserialize)]
struct Settings {
    beta_1: f32,
    beta_2: f32,
    epsilon: f32,
    weight_decay: f32,
    cautious_weight_decay: bool,
    amsgrad: bool,
    grad_clipping: Option<GradientClippingConfig>,
}

impl Fuse for AdamWConfig {
    type Fused = FusedAdamW;

    fn build_fused(&self) -> FusedAdamW {
        FusedAdamW { settings: fields(self), burn: self.build() }
    }

    fn init_fused(&self) -> ModuleOptimizer {
        match fields::<Settings>(self) {
            Some(settings) => with_clipping(self.build_fused(), settings.grad_clipping),
            None => self.init(),
        }
    }
}

impl Optimizer for FusedAdamW {
    type State<const D: usize> = AdamWState<D>;

    fn step<const D: usize>(
        &self,
        rate: LearningRate,
        tensor: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<AdamWState<D>>,
    ) -> (Tensor<D>, Option<AdamWState<D>>) {
        // Burn's first step makes the state, which is most of its time.
        let (settings, old) = match (self.settings.as_ref().filter(|_| pass::suits(&tensor)), state)
        {
            (Some(settings), Some(state)) => (settings, state.momentum),
            (_, state) => return self.burn.step(rate, tensor, gradient, state),
        };
        let AdaptiveMomentumState { time, moment_1, moment_2, max_moment_2 } = old;
        let rule = Rule::new(settings, rate, time + 1);
        let ([tensor, moment_1, moment_2], max_moment_2) = if settings.amsgrad {
            let most = max_moment_2.unwrap_or_else(|| moment_2.zeros_like());
            let [tensor, first, second, most] = pass::run(
                gradient,
                [tensor, moment_1, moment_2, most],
                move |gradient, [value, first, second, most]| {
                    let [first, second] = rule.moments(gradient, first, second);
                    let most = most.max(second);
                    [rule.value(value, first, most), first, second, most]
                },
            );
            ([tensor, first, second], Some(most))
        } else {
            let updated = pass::run(
                gradient,
                [tensor, moment_1, moment_2],
                move |gradient, [value, first, second]| {
                    let [first, second] = rule.moments(gradient, first, second);
                    [rule.value(value, first, second), first, second]
                },
            );
            (updated, max_moment_2)
        };
        let momentum = AdaptiveMomentumState { time: time + 1, moment_1, moment_2, max_moment_2 };
        (tensor, Some(AdamWState { momentum }))
    }

    fn to_device<const D: usize>(state: AdamWState<D>, device: &Device) -> AdamWState<D> {
        AdamW::to_device(state, device)
    }
}

/// The numbers of one step.
#[derive(Clone, Copy)]
struct Rule {
    betas: [f32; 2],
    /// The reciprocals of the bias corrections. Two more divisions would be slower than memory.
    corrections: [f32; 2],
    epsilon: f32,
    rate: f32,
    decay: f32,
    kept: f32,
    cautious: bool,
}

impl Rule {
    fn new(settings: &Settings, rate: LearningRate, time: usize) -> Self {
        let betas = [settings.beta_1, settings.beta_2];
        let time = time.try_into().unwrap_or(i32::MAX);
        let decay = rate * f64::from(settings.weight_decay);
        Self {
            betas,
            corrections: betas.map(|beta| (1.0 - beta.powi(time)).recip()),
            epsilon: settings.epsilon,
            rate: rate as f32,
            decay: decay as f32,
            kept: (1.0 - decay) as f32,
            cautious: settings.cautious_weight_decay,
        }
    }

    #[inline(always)]
    fn moments(self, gradient: f32, first: f32, second: f32) -> [f32; 2] {
        let [beta_1, beta_2] = self.betas;
        [
            first * beta_1 + gradient * (1.0 - beta_1),
            second * beta_2 + gradient * gradient * (1.0 - beta_2),
        ]
    }

    #[inline(always)]
    fn value(self, value: f32, first: f32, second: f32) -> f32 {
        let decayed = match self.cautious {
            false => value * self.kept,
            true if (value >= 0.0) == (first >= 0.0) => value - value * self.decay,
            true => value,
        };
        let spread = (second * self.corrections[1]).sqrt() + self.epsilon;
        decayed - first * self.corrections[0] / spread * self.rate
    }
}
