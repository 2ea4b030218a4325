//! Saves during PyTorch training on two workers, beside `torch.distributed.checkpoint.async_save`.
//!
//! `xtask/peers/checkpoint.py` runs each side, and says what the figures are.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Better, Options, Row, median};
use crate::{peers, shell};

pub(super) const METHOD: &str = "The mlp trains on two workers all the while, with a state of 98 \
    MiB and, widened, of ten times that. The peer is DDP with \
    `torch.distributed.checkpoint.async_save`, which keeps its plans and syncs its files. With a \
    stager it copies on a thread into memory that it keeps, as Flockstep does. A round's figure \
    is the median of its saves but the first, which sets up plans and memory. The stall is the \
    time for which the slower worker cannot train. The throughput lost also counts the cores' \
    time that a save takes from training.";

struct Case {
    name: &'static str,
    /// Of the mlp's hidden layers.
    width: u32,
    /// The steps between two saves, which leave time for some with none under way.
    every: u32,
    saves: u32,
}

/// The sides take turns, so that a drift in the machine's speed falls on all.
const ROUNDS: usize = 2;
const CASES: [Case; 2] = [
    Case { name: "98 MiB", width: 2048, every: 20, saves: 5 },
    Case { name: "975 MiB", width: 6507, every: 10, saves: 2 },
];

/// Seconds, for each save.
#[derive(Deserialize)]
struct Run {
    stall: Vec<f64>,
    durable: Vec<f64>,
    lost: Vec<f64>,
    /// A step with no save under way.
    step: f64,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for case in CASES.iter().filter(|case| options.wants(case.name)) {
        let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
        rows.extend(case.measure(&flockstep)?);
    }
    Ok(rows)
}

impl Case {
    fn measure(&self, flockstep: &Path) -> Result<Vec<Row>> {
        let arguments = format!("{} {} {}", self.width, self.every, self.saves);
        let sides = [OsStr::new("dcp"), flockstep.as_ref(), OsStr::new("dcp-stager")];
        let mut runs: [Vec<Run>; 3] = Default::default();
        for _ in 0..ROUNDS {
            for (side, runs) in sides.iter().zip(&mut runs) {
                runs.push(peers::measure("checkpoint.py", side, &arguments)?);
            }
        }
        let [plain, ours, staged] = runs;

        let mut rows = Vec::new();
        for (peer, theirs, [stall, durable, lost]) in [
            ("async_save", &plain, [0.2, 1.0, 1.0].map(Bar::AtMost)),
            ("async_save with a stager", &staged, [Bar::None; 3]),
        ] {
            let mut row = |what: &str, unit, bar, figure: &dyn Fn(&Run) -> f64| {
                let name = format!("{}: {what}, beside {peer}", self.name);
                let rounds = ours.iter().map(figure).zip(theirs.iter().map(figure));
                rows.push(Row::of_rounds(name, rounds, unit, bar).against_rival(Better::Lower));
            };
            let ms = |seconds: &[f64]| 1e3 * median(seconds.iter().copied());
            row("stall", "ms", stall, &|run| ms(&run.stall));
            row("durable", "ms", durable, &|run| ms(&run.durable));
            let what = format!("throughput lost at a save in {} steps", self.every);
            row(&what, "%", lost, &|run| {
                100.0 * ms(&run.lost) / (ms(&run.lost) + 1e3 * run.step * f64::from(self.every))
            });
        }
        Ok(rows)
    }
}
