//! A PyTorch step beside `torchrun` DDP: the same model, global batch and fused optimizer.
//!
//! `xtask/peers/train.py` starts each side as its users would, and measures it from outside.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Better, Options, Row, median};
use crate::{peers, shell};

pub(super) const METHOD: &str = "PyTorch on two workers, beside `torchrun` DDP on Gloo with the \
    same global batch, fused optimizer and allocator settings, `gradient_as_bucket_view`, and \
    `no_sync` for accumulation. The floor is the same two processes with no communication. In a \
    round the sides take 5 turns, by SIGSTOP, and each is timed for a second or more from its third \
    step on. The round shown has the median ratio. PSS is for each worker, with our scheduler and \
    without either launcher; DDP's is read before its turns and ours after. Its bar is DDP's plus \
    log2(micro-batches) + 1 gradients plus 32 MiB. The straggler is one of three workers whose \
    compute is simulated by waiting. The neighbour is a process that takes a core for a quarter of \
    the time, in random bursts. The bytes a parameter are the slope of the peak PSS between 32 \
    layers of width 512 and of 1,024, with 4 micro-batches a worker and `--accumulate 4`. \
    Audits go by the clock, so the runs with and without them train at once, for two minutes, \
    with one worker of each on a core.";

/// How often the sides are started.
const ROUNDS: usize = 3;
const MIB: f64 = (1 << 20) as f64;

struct Case {
    name: &'static str,
    model: &'static str,
    workers: u32,
    /// Micro-batches for each worker.
    each: u32,
    bar: f64,
    /// Whether another process competes for the cores.
    noisy: bool,
}

const GPT: Case = Case { name: "", model: "gpt", workers: 2, each: 1, bar: 1.0, noisy: false };
const CASES: [Case; 7] = [
    Case { name: "gpt, 1 micro-batch a worker", ..GPT },
    Case { name: "gpt, 4 micro-batches a worker", each: 4, ..GPT },
    Case { name: "gpt, 1 micro-batch a worker, a noisy neighbour", noisy: true, ..GPT },
    Case { name: "gpt, 4 micro-batches a worker, a noisy neighbour", each: 4, noisy: true, ..GPT },
    Case { name: "mlp, 1 micro-batch a worker", model: "mlp", bar: 1.3, ..GPT },
    Case { name: "mlp, 4 micro-batches a worker", model: "mlp", each: 4, ..GPT },
    Case {
        name: "one of three 3x slower",
        model: "simulated",
        workers: 3,
        each: 7,
        bar: 2.0,
        ..GPT
    },
];
/// What AdamW's state, the weights and one gradient take, and a byte to spare.
const BYTES_A_PARAMETER: f64 = 17.0;

/// Each side's figures, under `ours`, `ddp` and `floor`.
#[derive(Deserialize)]
struct Round {
    /// The seconds of each timed step.
    steps: BTreeMap<String, Vec<f64>>,
    peak_pss: BTreeMap<String, f64>,
    gradient_bytes: f64,
}

impl Round {
    /// Our steps a second and `peer`'s, if it took part.
    fn speeds(&self, peer: &str) -> Option<(f64, f64)> {
        let speed = |side| self.steps.get(side).map(|it| it.len() as f64 / it.iter().sum::<f64>());
        speed("ours").zip(speed(peer))
    }

    fn mebibytes(&self) -> Option<(f64, f64)> {
        let peak = |side| self.peak_pss.get(side).map(|bytes| bytes / MIB);
        peak("ours").zip(peak("ddp"))
    }
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for case in CASES.iter().filter(|case| options.wants(case.name)) {
        let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
        rows.extend(case.measure(&flockstep)?);
    }
    let name = "`--accumulate`: peak bytes a parameter, beside DDP";
    if options.wants(name) {
        let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
        let slopes: BTreeMap<String, f64> = peers::measure("memory.py", flockstep.as_ref(), "")?;
        let bar = Bar::AtMost(BYTES_A_PARAMETER / slopes["ddp"]);
        rows.push(
            Row::new(name, slopes["ours"], slopes["ddp"], "B", bar).against_rival(Better::Lower),
        );
    }
    let name = "gpt with audits, beside none";
    if options.wants(name) {
        let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
        let round = |_| peers::measure("audits.py", flockstep.as_ref(), "");
        let rounds = (0..ROUNDS).map(round).collect::<Result<_>>()?;
        rows.push(Row::of_middle_round(name, rounds, "steps/s", Bar::AtLeast(0.99)));
    }
    Ok(rows)
}

impl Case {
    fn measure(&self, flockstep: &Path) -> Result<Vec<Row>> {
        let noise = if self.noisy { "noisy" } else { "" };
        let arguments = format!("{} {} {} {noise}", self.model, self.workers, self.each);
        let round = |_| peers::measure("train.py", flockstep.as_ref(), &arguments);
        let rounds: Vec<Round> = (0..ROUNDS).map(round).collect::<Result<_>>()?;

        let name = |what: &str| format!("{}: {what}", self.name);
        let speeds = |peer| rounds.iter().filter_map(|round| round.speeds(peer)).collect();
        let bar = Bar::AtLeast(self.bar);
        let row = Row::of_middle_round(name("beside DDP"), speeds("ddp"), "steps/s", bar);
        let mut rows = vec![row.against_rival(Better::Higher)];
        if self.model != "simulated" && !self.noisy {
            let floor = name("beside the floor");
            rows.push(Row::of_middle_round(floor, speeds("floor"), "steps/s", Bar::None));
            let peaks = Vec::from_iter(rounds.iter().filter_map(Round::mebibytes));
            let extra = f64::from(self.each.ilog2() + 1) * rounds[0].gradient_bytes / MIB + 32.0;
            let bar = Bar::AtMost(1.0 + extra / median(peaks.iter().map(|peak| peak.1)));
            let row = Row::of_rounds(name("peak PSS, beside DDP"), peaks, "MiB", bar);
            rows.push(row.against_rival(Better::Lower));
        }
        Ok(rows)
    }
}
