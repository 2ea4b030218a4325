//! What a lone PyTorch worker moves and waits for. These are counts, so a CPU shows them as well as
//! a GPU would.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{Bar, Row};
use crate::{peers, shell};

pub(super) const METHOD: &str = "A small PyTorch model on the CPU, with BatchNorm, a count that is \
    a tensor, a metric and clipping, and 8 micro-batches a step. The bytes are the worker's metric \
    `exported_bytes`. The case fails unless 1 worker and 3 end with one digest. A read is a call \
    that would make the host wait for a GPU, such as `item`, `cpu` or `bool`. The workload counts \
    them in its own process, and the figure is that of the worst step after the first.";

#[derive(Deserialize)]
struct Counts {
    exported: f64,
    through_host: f64,
    reads: f64,
    digests: [String; 2],
}

pub(super) fn run() -> Result<Vec<Row>> {
    let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
    let Counts { exported, through_host, reads, digests: [one, three] } =
        peers::measure("alone.py", flockstep.as_ref(), "")?;
    ensure!(one == three, "1 worker ends with digest {one}, and 3 with {three}");
    let bytes = "gradient bytes exported in a step, beside `--exchange host`";
    let waits = "reads of a device value in a step, beside the 2 allowed";
    Ok(vec![
        Row::new(bytes, exported, through_host, "B", Bar::AtMost(0.0)),
        Row::new(waits, reads, 2.0, "reads", Bar::AtMost(1.0)),
    ])
}
