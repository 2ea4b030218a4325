//! Burn's AdamW and SGD, each as one vectorised pass over a parameter on the CPU.
//!
//! # Invariants
//!
//! 1. An element goes through plain `f32` operations, with no fused multiply-add. So the result
//!    depends on neither the vector width nor the number of threads.
//! 2. The state has the names of Burn's own, so either optimizer resumes from the other.

mod adamw;
mod pass;
mod sgd;

pub use adamw::FusedAdamW;
use burn::grad_clipping::GradientClippingConfig;
use burn::optim::{ModuleOptimizer, Optimizer};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use sgd::FusedSgd;

/// The settings of one of Burn's optimizers that has a fused twin.
///
/// The twin updates a parameter and its state in place and in one pass, where Burn makes a new
/// tensor for each operation. On a GPU it does just what Burn's own does.
///
/// ```
/// use flockstep_burn::Fuse;
/// use flockstep_burn::burn::optim::AdamWConfig;
///
/// let optimizer = AdamWConfig::new().with_weight_decay(0.1).init_fused();
/// ```
pub trait Fuse {
    /// The twin.
    type Fused: Optimizer;

    /// As the config's `build`: the bare optimizer, for a parameter group.
    fn build_fused(&self) -> Self::Fused;

    /// As the config's `init`: the optimizer of a whole module, with any gradient clipping.
    fn init_fused(&self) -> ModuleOptimizer;
}

/// The fields of one of Burn's configs, which are private but for their serialised form. `None` if
/// one is not finite.
fn fields<T: DeserializeOwned>(config: &impl Serialize) -> Option<T> {
    serde_json::to_value(config).and_then(serde_json::from_value).ok()
}

fn with_clipping(
    optimizer: impl Optimizer,
    clipping: Option<GradientClippingConfig>,
) -> ModuleOptimizer {
    let optimizer = ModuleOptimizer::from(optimizer);
    match clipping {
        Some(clipping) => optimizer.with_grad_clipping(clipping.init()),
        None => optimizer,
    }
}
