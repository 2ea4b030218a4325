//! A PyTorch step beside `torchrun` DDP: the same model, global batch and fused optimizer.
//!
//! `xtask/peers/train.py` starts each side as its users would, and measures it from outside.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Bar, Better, Options, Row, median};
use crate::{peers, shell};

pub(super) const METHOD: &str = "PyTorch on two workers, beside `torchrun` DDP on Gloo with the \
    same global batch and fused optimizer, `gradient_as_bucket_view`, and `no_sync` for \
    accumulation. A round's figure is its median step. With no communication, the same two \
    processes show the floor. The memory bar is DDP's peak plus log2(micro-batches) + 1 \
    gradients plus 32 MiB, for each worker. The straggler's compute is simulated by waiting.";

/// How often each side is run. The sides take turns.
const ROUNDS: usize = 3;
const MIB: f64 = (1 << 20) as f64;

struct Case {
    name: &'static str,
    model: &'static str,
    workers: u32,
    /// Micro-batches for each worker.
    each: u32,
    bar: f64,
}

const CASES: [Case; 5] = [
    Case { name: "gpt, 1 micro-batch a worker", model: "gpt", workers: 2, each: 1, bar: 1.0 },
    Case { name: "gpt, 4 micro-batches a worker", model: "gpt", workers: 2, each: 4, bar: 1.0 },
    Case { name: "mlp, 1 micro-batch a worker", model: "mlp", workers: 2, each: 1, bar: 1.2 },
    Case { name: "mlp, 4 micro-batches a worker", model: "mlp", workers: 2, each: 4, bar: 1.0 },
    Case { name: "one of three 3x slower", model: "simulated", workers: 3, each: 7, bar: 2.0 },
];

#[derive(Deserialize)]
struct Run {
    /// The seconds of each warm step.
    steps: Vec<f64>,
    peak_pss: f64,
    gradient_bytes: Option<f64>,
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
        let arguments = format!("{} {} {}", self.model, self.workers, self.each);
        let run = |side: &OsStr| peers::measure::<Run>("train.py", side, &arguments);
        let simulated = self.model == "simulated";
        let (mut ours, mut ddp, mut floor) = (Vec::new(), Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            ours.push(run(flockstep.as_ref())?);
            ddp.push(run("ddp".as_ref())?);
            // The floor has no bar, so once is enough.
            floor.extend(
                (!simulated && round == ROUNDS / 2).then(|| run("floor".as_ref())).transpose()?,
            );
        }

        let name = |what: &str| format!("{}: {what}", self.name);
        let speed = |run: &Run| 1.0 / median(run.steps.iter().copied());
        let peak = |run: &Run| run.peak_pss / MIB;
        let beside_ddp = |of: fn(&Run) -> f64| ours.iter().map(of).zip(ddp.iter().map(of));
        let bar = Bar::AtLeast(self.bar);
        let row = Row::of_rounds(name("beside DDP"), beside_ddp(speed), "steps/s", bar);
        let mut rows = vec![row.against_rival(Better::Higher)];
        if !simulated {
            let rounds = ours[ROUNDS / 2..].iter().map(speed).zip(floor.iter().map(speed));
            rows.push(Row::of_rounds(name("beside the floor"), rounds, "steps/s", Bar::None));
            let gradient = ddp[0].gradient_bytes.context("DDP gave no gradient size")? / MIB;
            let extra = f64::from(self.each.ilog2() + 1) * gradient + 32.0;
            let bar = Bar::AtMost(1.0 + extra / median(ddp.iter().map(peak)));
            let row = Row::of_rounds(name("peak PSS, beside DDP"), beside_ddp(peak), "MiB", bar);
            rows.push(row.against_rival(Better::Lower));
        }
        Ok(rows)
    }
}
