//! A linear model in plain Rust, with everything that makes training hard to repeat: dropout,
//! momentum, a schedule, buffers, uneven counts, and parameters that get no gradient.
//!
//! | `--set` | Default | Meaning |
//! |---|---|---|
//! | `size` | 16 | The number of weights |
//! | `samples`, `validation` | 100, 7 | The sizes of the two datasets |
//! | `tokens` | `[1, 3, 2]` | The targets in each sample, in rotation |
//! | `shuffle` | true | Whether epochs are shuffled |
//! | `dropout` | 0.1 | The share of features dropped. It is hot |
//! | `decay` | 0.01 | The weight decay. It is warm |
//! | `momentum` | 0.9 | The optimizer's momentum |
//! | `lr`, `warmup` | 0.02, 10 | The rate rises for `warmup` steps, and halves by the last step |
//! | `clip` | none | The limit on the gradient's norm |
//! | `spike` | none | A sample whose targets are far too large |
//! | `detached` | false | No parameter gets a gradient |
//!
//! These do not change the run's revision:
//!
//! | `--set` | Meaning |
//! |---|---|
//! | `compute-ms` | Each micro-batch also waits this long |
//! | `fault`, `fault-step` | The [`Verdict`] on micro-batch 0 of that step, such as `panic` |
//! | `director` | A Unix socket that is told of each [`Call`], and answers with a [`Verdict`] |
//! | `drift` | Each update adds this to the unused parameter, whose value is then a metric |
//! | `scale-deltas` | A snapshot multiplies the weights' change since the last load by this |
//! | `data` | A file that must exist |
//! | `stale` | Added to every target, as if this host had another copy of the data |
//! | `gpus`, `memory` | How many `cuda` devices it claims to find, and the bytes of each |
//!
//! On `--device wgpu` and `cuda` it still computes on the CPU, but its sums leave in buckets. On
//! `cuda` its updates also round another way.

mod data;
mod model;
mod script;
mod share;

use flockstep::Factory;
use flockstep::window::Delta;
pub use script::{Call, Point, Verdict};

pub(crate) const DEFAULTS: &str = "steps = 20\nmicro-batches = 7\nmicro-batch-size = 2";

/// The toy workload. By default it trains for 20 steps of 7 micro-batches of 2 samples. A second
/// workload, `brief`, is the same on 30 samples. Its own merge policy is the sum of the deltas.
pub fn factory() -> Factory {
    let brief = Factory::new("brief", model::Toy::new)
        .with_defaults(format!("{DEFAULTS}\n[set]\nsamples = 30"));
    Factory::new("toy", model::Toy::new).with_defaults(DEFAULTS).with_merge(add_up).or(brief)
}

fn add_up(deltas: &[Delta<'_>], merged: &mut [f32]) {
    for delta in deltas {
        merged.iter_mut().zip(delta.values).for_each(|(sum, value)| *sum += value);
    }
}
