//! An optimizer that is shared out, beside PyTorch's two ways to do that.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Better, Row};
use crate::{peers, shell};

pub(super) const METHOD: &str = "Eight workers with AdamW, each with 2 micro-batches that it adds \
    in place. Ours keeps two copies of the state, and the peers one. Memory is the slope of a \
    worker's peak PSS between 32 layers of width 512 and of width 1024, while it trains; after a \
    kill, that is once the replacement has its share. What a save, a join or a kill adds is the \
    fullest worker's peak in it, less that in steps before it, for the larger model. A join is of a \
    ninth worker, while the run trains. After a kill, the run waits for the replacement. Both last \
    until the new worker has its share. A share is a quarter of AdamW's state. Steps are those of \
    the smaller model, in turns as in `train`. The gap is the time from commit to commit when a \
    holder is killed in the middle of a step, and no checkpoint is read.";

const BYTES_A_PARAMETER: f64 = 11.5;
/// Two copies of AdamW's 8 bytes, among eight workers.
const SHARE: f64 = 2.0;

#[derive(Deserialize)]
struct Measured {
    slopes: BTreeMap<String, f64>,
    /// Bytes for each parameter in each round, by what added them.
    added: BTreeMap<String, Vec<f64>>,
    /// Ours and the peer's, in seconds.
    steps: Vec<(f64, f64)>,
    /// Across a kill, and in a usual step.
    gaps: Vec<(f64, f64)>,
}

pub(super) fn run() -> Result<Vec<Row>> {
    let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
    let Measured { slopes, added, steps, gaps } =
        peers::measure("shard.py", flockstep.as_ref(), "")?;
    let memory = |name: &str, ours: &str, peer: &str, bar| {
        let name = format!("peak bytes a parameter{name}");
        Row::new(name, slopes[ours], slopes[peer], "B", bar).against_rival(Better::Lower)
    };
    let added = |by: &str, bar| {
        let name = format!("bytes a parameter that a {by} adds, beside a share");
        Row::of_rounds(name, added[by].iter().map(|&bytes| (bytes, SHARE)), "B", bar)
    };
    let bar = Bar::AtMost(BYTES_A_PARAMETER / slopes["zero"]);
    let timed = |name, rounds: Vec<(f64, f64)>, bar| {
        let rounds = rounds.into_iter().map(|(ours, peer)| (1e3 * ours, 1e3 * peer));
        Row::of_rounds(name, rounds, "ms", Bar::AtMost(bar))
    };
    Ok(vec![
        memory(", beside ZeRO", "ours", "zero", bar),
        memory(", beside FSDP2", "ours", "fsdp", Bar::None),
        memory(" after a kill, beside ZeRO with none", "ours, after a kill", "zero", Bar::None),
        added("save", Bar::AtMost(1.0)),
        added("join", Bar::AtMost(1.0)),
        added("kill", Bar::None),
        timed("a step, beside ZeRO", steps, 1.1).against_rival(Better::Lower),
        timed("the gap when a holder is killed, beside a step", gaps, 2.0),
    ])
}
