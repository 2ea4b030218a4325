//! Times an optimizer on 8.5 M parameters and one thread, for `cargo xtask bench optimizer`. It
//! prints the seconds of each warm step as a JSON list.

use std::error::Error;
use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamWConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use flockstep_burn::{Fuse, burn};

// Burn's own optimizers allocate a tensor for each operation, and this allocator keeps the memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const WARM_UP_STEPS: usize = 5;
const TIMED_STEPS: usize = 20;

fn main() -> Result<(), Box<dyn Error>> {
    let sgd = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
    let mut optimizer = match Vec::from_iter(std::env::args().skip(1)).join(" ").as_str() {
        "AdamW burn" => AdamWConfig::new().init(),
        "AdamW fused" => AdamWConfig::new().init_fused(),
        "SGD burn" => sgd.init(),
        "SGD fused" => sgd.init_fused(),
        _ => return Err("usage: optimizer AdamW|SGD burn|fused".into()),
    };
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global()?;

    let layers = [(64, 2048), (2048, 2048), (2048, 2048), (2048, 10)];
    let layer = |(from, to)| LinearConfig::new(from, to).init(&Device::flex().autodiff());
    let (mut model, noise): ([Linear; 4], _) = (layers.map(layer), layers.map(layer).valid());
    let mut seconds = Vec::new();
    for _ in 0..WARM_UP_STEPS + TIMED_STEPS {
        // New tensors, as a backward pass would make.
        let mut gradients = GradientsParams::new();
        for (layer, noise) in model.iter().zip(&noise) {
            gradients.register(layer.weight.id, noise.weight.val() * 2.0);
            for (bias, noise) in layer.bias.iter().zip(&noise.bias) {
                gradients.register(bias.id, noise.val() * 2.0);
            }
        }
        let started = Instant::now();
        model = optimizer.step(1e-3, model, gradients);
        seconds.push(started.elapsed().as_secs_f64());
    }
    println!("{}", serde_json::to_string(&seconds[WARM_UP_STEPS..])?);
    Ok(())
}
