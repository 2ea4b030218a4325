//! The training step of `gpt` with Burn alone, which `cargo xtask bench burn` measures Flockstep
//! against, as `bench gpu` does. It takes a device, a text file, the micro-batches in a step and the
//! sequences in each, and trains until it is ended.

mod step_log;

use std::error::Error;

use burn::module::{ModuleVisitor, Param};
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::prelude::*;
use flockstep_burn::burn;
use gpt::model::{Gpt, Size, batch, optimizer};
use gpt::text::Text;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, device, path, parts, sequences] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: plain_loop DEVICE TEXT MICRO_BATCHES SEQUENCES".into());
    };
    let (parts, sequences): (usize, usize) = (parts.parse()?, sequences.parse()?);
    // One compute thread, and no hand-over to it: the same as a worker has.
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global()?;

    let plain = match device.as_str() {
        "cpu" => Device::flex(),
        #[cfg(feature = "wgpu")]
        "wgpu" => Device::wgpu(Default::default()),
        #[cfg(feature = "cuda")]
        "cuda" => Device::cuda(0),
        other => return Err(format!("this build has no device {other}").into()),
    };
    let (text, size, device) =
        (Text::read(path.as_ref())?, Size::default(), plain.clone().autodiff());
    let mut windows = text.tokens.chunks_exact(size.context + 1).map(<[_]>::to_vec).cycle();
    let mut gpt = Gpt::new(size, text.alphabet.len(), &device);
    let mut optimizer = optimizer();
    for step in 1..u32::MAX {
        let (mut sum, mut total) = (GradientsAccumulator::new(), Tensor::<1>::zeros([1], &plain));
        for _ in 0..parts {
            let batch = batch(windows.by_ref().take(sequences).collect(), &device);
            let loss = gpt.loss(batch) / parts as f32;
            sum.accumulate(&gpt, GradientsParams::from_grads(loss.backward(), &gpt));
            total = total + loss.inner();
        }
        let mut gradients = sum.grads();
        clip(&gpt, &mut gradients, 1.0);
        gpt = optimizer.step(1e-3 * (f64::from(step) / 101.0).min(1.0), gpt, gradients);
        if !total.into_scalar::<f32>().is_finite() {
            return Err(format!("the loss of step {step} is not finite").into());
        }
        step_log::note();
    }
    Ok(())
}

/// Limits the norm of the whole gradient. Burn's own clipping limits each tensor by itself.
fn clip(gpt: &Gpt, gradients: &mut GradientsParams, limit: f32) {
    let mut squares = Squares(gradients, Vec::new());
    gpt.visit(&mut squares);
    let norm = Tensor::cat(squares.1, 0).sum().into_scalar::<f32>().sqrt();
    if norm > limit {
        gpt.visit(&mut Scale(gradients, limit / norm));
    }
}

struct Squares<'a>(&'a GradientsParams, Vec<Tensor<1>>);

impl ModuleVisitor for Squares<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) = self.0.get::<D>(param.id) {
            self.1.push(gradient.square().sum());
        }
    }
}

struct Scale<'a>(&'a mut GradientsParams, f32);

impl ModuleVisitor for Scale<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) = self.0.remove::<D>(param.id) {
            self.0.register(param.id, gradient * self.1);
        }
    }
}
