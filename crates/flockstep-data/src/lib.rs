//! Data for Flockstep: where samples come from, and which of them make which batch.
//!
//! A [`Pipeline`] gives samples by index. The sharded kind reads the files of a [`Registration`]:
//! they lie at an [`Upstream`], a [`Plan`] cuts them into microshards, and each is verified by its
//! hash and may be kept in a [`Cache`].
//!
//! ```
//! use flockstep_data::{Csv, Pipeline};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("points.csv");
//! std::fs::write(&path, "x;y\r\n1,5;3\r\n2;4\r\n")?;
//! let points = Pipeline::scan(path, Csv::new())?;
//! let points = points.map(|row| Ok([row.number("x")?, row.number("y")?]));
//! assert_eq!(points.get(&[1, 0])?, [[2.0, 4.0], [1.5, 3.0]]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The [`SampleOrder`] is a pure function of the run's settings and a place in its history. Any
//! worker can therefore compute any micro-batch, and a lost one can be leased again.

mod cache;
mod error;
mod format;
mod index;
mod lanes;
mod manifest;
mod microshards;
mod order;
mod packed;
mod permutation;
mod pipeline;
mod record;
mod registration;
mod scan;
mod starts;
mod upstream;
mod windows;

pub use cache::Cache;
pub use error::DataError;
pub use format::{Columns, Csv, Format, TokenType, Tokens};
pub use order::SampleOrder;
pub use pipeline::{Descriptor, Kind, Pipeline};
pub use record::{Column, Record};
pub use registration::{Plan, Registration};
pub use upstream::Upstream;
