//! One optimizer step of mlp's 8.5 M parameters on one thread: ours, Burn's own and PyTorch's fused.

use std::process::Command;

use anyhow::Result;

use super::{Bar, Options, Row, burn, median};
use crate::{peers, shell};

/// How often each side is run. The sides take turns.
const ROUNDS: usize = 5;

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let cases = [("AdamW", [Bar::AtMost(1.0 / 6.0), Bar::AtMost(1.25)]), ("SGD", [Bar::None; 2])];
    let mut rows = Vec::new();
    for (name, [own, torch]) in cases.into_iter().filter(|(name, _)| options.wants(name)) {
        let program = burn::build(&[], true)?.join("examples/optimizer");
        let in_burn = |side| -> Result<Vec<f64>> {
            Ok(serde_json::from_str(&shell::output(Command::new(&program).args([name, side]))?)?)
        };
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..ROUNDS {
            times[0].extend(in_burn("fused")?);
            times[1].extend(in_burn("burn")?);
            times[2].extend(peers::measure::<Vec<f64>>("optimizer.py", name.as_ref(), "")?);
        }
        let [ours, burn, pytorch] = times.map(|seconds| 1e3 * median(seconds));
        rows.push(Row::new(format!("{name}: beside Burn's"), ours, burn, "ms", own));
        rows.push(Row::new(format!("{name}: beside PyTorch's fused"), ours, pytorch, "ms", torch));
    }
    Ok(rows)
}
