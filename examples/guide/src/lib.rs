//! A digit classifier in the shape of Burn's guide: a model, a dataset, a batcher and two steps.
//!
//! Nothing here knows of Flockstep. `learner` trains it with Burn's `Learner`, `guide` and
//! `one_process` train it with Flockstep, and `infer` loads the result with Burn alone.

pub mod data;
pub mod model;
