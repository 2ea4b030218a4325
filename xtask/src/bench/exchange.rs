//! The exchange from device to device, over Gloo: its step beside DDP's, and what a kill costs it.

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Better, Options, Row};
use crate::{peers, shell};

pub(super) const METHOD: &str = "PyTorch on two workers with `--exchange gloo`, beside DDP on \
    Gloo, with the settings and the turns of `train`. A turn in which a step went through the host \
    is repeated. For the kills, three workers each wait 300 ms in place of computing a gradient of \
    1 M values. The 6 kills are spread from the start of a step to its end. The time lost is the \
    longest gap between commits less the usual one, up to when the replacement is in a new group.";

const ROUNDS: usize = 3;
/// A model, and the micro-batches of each worker.
const CASES: [(&str, &str); 3] =
    [("gpt", "1 micro-batch"), ("mlp", "1 micro-batch"), ("mlp", "4 micro-batches")];

/// In seconds.
#[derive(Deserialize)]
struct Steps {
    ours: f64,
    ddp: f64,
}

#[derive(Deserialize)]
struct Kills {
    step: f64,
    lost: Vec<f64>,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
    let (binary, mut rows) = (flockstep.as_os_str(), Vec::new());
    for (model, each) in CASES {
        let name = format!("{model}, {each} a worker: a step, beside DDP");
        if options.wants(&name) {
            let round = |_| {
                let Steps { ours, ddp } =
                    peers::measure("exchange.py", binary, &format!("steps {model} {each}"))?;
                Ok((1e3 * ours, 1e3 * ddp))
            };
            let rounds = (0..ROUNDS).map(round).collect::<Result<_>>()?;
            rows.push(
                Row::of_middle_round(name, rounds, "ms", Bar::AtMost(1.1))
                    .against_rival(Better::Lower),
            );
        }
    }
    let name = "a SIGKILL: most time lost to one, beside a step plus 200 ms";
    if options.wants(name) {
        let Kills { step, lost } = peers::measure("exchange.py", binary, "kills")?;
        let (most, limit) = (lost.into_iter().fold(0.0, f64::max), step + 0.2);
        rows.push(Row::new(name, 1e3 * most, 1e3 * limit, "ms", Bar::AtMost(1.0)));
    }
    Ok(rows)
}
