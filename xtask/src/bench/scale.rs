//! How the scheduler's time for a step grows with the workers, in the simulator.

use std::process::Command;

use anyhow::Result;

use super::{Bar, Options, Row};
use crate::shell;

pub(super) const METHOD: &str = "The scheduler's own work for a step, in the simulator, beside \
    its time with 64 workers grown as n log n.";

const BASE: u32 = 64;
const ROUNDS: usize = 5;

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let sim = shell::build_release(&["flockstep-sim"])?.join("flockstep-sim");
    let micros = |workers: u32| -> Result<f64> {
        Ok(shell::output(Command::new(&sim).args(["--time-scheduler", &workers.to_string()]))?
            .trim()
            .parse()?)
    };
    let n_log_n = |workers: u32| f64::from(workers) * f64::from(workers).log2();

    let mut rows = Vec::new();
    for workers in [256, 1024] {
        let name = format!("scheduler's step, {workers} workers, beside n log n from {BASE}");
        if options.wants(&name) {
            let growth = n_log_n(workers) / n_log_n(BASE);
            let rounds = (0..ROUNDS).map(|_| Ok((micros(workers)?, growth * micros(BASE)?)));
            let rounds: Vec<_> = rounds.collect::<Result<_>>()?;
            rows.push(Row::of_rounds(name, rounds, "us", Bar::AtMost(1.0)));
        }
    }
    Ok(rows)
}
