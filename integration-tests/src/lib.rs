//! Real clusters of real processes, for the tests, the chaos run and the recovery benchmark.
//!
//! They all train [`toy`], whose result shows any change in the order of samples or additions. The
//! [`harness`] starts the processes and scripts their faults. Whatever it does to a run, the run
//! must equal the [`reference`](mod@reference), a serial loop that uses none of the actors.

pub mod chaos;
pub mod harness;
pub mod items;
pub mod reference;
pub mod toy;
