//! Train [Burn](https://burn.dev) modules with Flockstep.
//!
//! A [`Builder`] turns a [`Model`], a [`Dataset`], a batcher, a [`Loss`] and an optimizer into a
//! workload, and `flockstep::main` gives that workload a command line.
//!
//! ```no_run
//! use flockstep::{Context, Workload, WorkloadError};
//! use flockstep_burn::burn::{nn::LinearConfig, optim::SgdConfig, prelude::*};
//! use flockstep_burn::{Builder, Dataset, Loss, Model};
//!
//! fn workload(context: &Context) -> Result<impl Workload + use<>, WorkloadError> {
//!     let model = Model::init(context, |device| LinearConfig::new(1, 1).init(device))?;
//!     let points = Dataset::from_items((0..100).map(|x| [x as f32 / 100.0, x as f32 / 50.0]))?;
//!     let batcher = |points: Vec<[f32; 2]>, device: &Device| {
//!         Tensor::<1>::from_floats(points.as_flattened(), device).reshape([points.len(), 2])
//!     };
//!     Builder::new(model, points, batcher, |line, points| {
//!         let error = line.forward(points.clone().narrow(1, 0, 1)) - points.narrow(1, 1, 1);
//!         Ok(Loss::mean(error.square().mean()))
//!     })
//!     .optimizer(SgdConfig::new().init(), context.get("lr", 0.1)?)
//!     .build()
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     flockstep::main(workload)
//! }
//! ```
//!
//! [`Builder::from_steps`] takes a model that was written for Burn's `Learner` as it is.
//!
//! A [`data::Pipeline`] may stand wherever a [`Dataset`] does, to train on files of any size.
//!
//! The features `wgpu` and `cuda` add the GPU backends that `--device` chooses among.
//!
//! Burn's derive macros name the path `burn`, so a module that uses them needs
//! `use flockstep_burn::burn;`, and no dependency on Burn.

mod backend;
mod builder;
mod dataset;
mod error;
mod forward;
mod fused;
mod host;
mod integers;
mod inventory;
mod loss;
mod model;
mod optimizer_state;
mod rates;
mod readings;
mod recipe;
mod replica;
mod rotary;
mod schedule;
mod slots;
mod steps;
mod subtree;
mod training;
mod trial;
mod walk;
mod weighting;
mod workload;

pub use builder::Builder;
pub use burn;
pub use dataset::Dataset;
pub use flockstep_data as data;
pub use fused::{Fuse, FusedAdamW, FusedSgd};
pub use host::{ConversionError, from_buffer, to_buffer};
pub use loss::Loss;
pub use model::Model;
pub use rotary::rotary;
pub use schedule::warmup_cosine;
pub use workload::BurnWorkload;
