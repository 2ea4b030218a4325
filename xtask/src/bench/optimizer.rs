//! One optimizer step of mlp's 8.5 M parameters on one thread: ours, Burn's own and PyTorch's fused.

use std::process::Command;

use anyhow::Result;

use super::{Bar, Better, Options, Row, burn, median};
use crate::{peers, shell};

pub(super) const METHOD: &str = "One step on mlp's 8.5 M parameters, on one thread. SGD has \
    momentum. A round's figure is the median of 20 steps.";

/// How often each side is run. The sides take turns.
const ROUNDS: usize = 5;

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let cases = [("AdamW", [Bar::AtMost(1.0 / 6.0), Bar::AtMost(1.25)]), ("SGD", [Bar::None; 2])];
    let mut rows = Vec::new();
    for (name, [own, torch]) in cases.into_iter().filter(|(name, _)| options.wants(name)) {
        let program = burn::build(&[])?.join("examples/optimizer");
        let in_burn = |side| -> Result<Vec<f64>> {
            Ok(serde_json::from_str(&shell::output(Command::new(&program).args([name, side]))?)?)
        };
        let ms = |seconds: Vec<f64>| 1e3 * median(seconds);
        let [mut beside_burn, mut beside_torch] = [const { Vec::new() }; 2];
        for _ in 0..ROUNDS {
            let ours = ms(in_burn("fused")?);
            beside_burn.push((ours, ms(in_burn("burn")?)));
            beside_torch.push((ours, ms(peers::measure("optimizer.py", name.as_ref(), "")?)));
        }
        for (peer, rounds, bar) in
            [("Burn's", beside_burn, own), ("PyTorch's fused", beside_torch, torch)]
        {
            let row = Row::of_rounds(format!("{name}: beside {peer}"), rounds, "ms", bar);
            rows.push(row.against_rival(Better::Lower));
        }
    }
    Ok(rows)
}
