//! A job on devices of speeds 1 : 2 : 4, beside the time that their summed speeds allow.
//!
//! The program is the `items` binary of `integration-tests`. Compute is simulated by waiting.

use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Options, Row, median};
use crate::shell;

const ROUNDS: usize = 5;

/// The seconds of one new cluster.
#[derive(Deserialize)]
struct Times {
    ideal: f64,
    cold: f64,
    warm: f64,
    equal: f64,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let program = shell::build_release(&["integration-tests"])?.join("items");
    let round = |_| Ok(serde_json::from_str(&shell::output(Command::new(&program).arg("bench"))?)?);
    let rounds: Vec<Times> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
    let of = |time: fn(&Times) -> f64| median(rounds.iter().map(time));
    let rows = [
        ("adaptive with no history", of(|times| times.cold), Bar::AtMost(1.15)),
        ("adaptive with history", of(|times| times.warm), Bar::AtMost(1.15)),
        ("equal", of(|times| times.equal), Bar::None),
    ];
    let rows = rows.into_iter().filter_map(|(strategy, ours, bar)| {
        let name = format!("job on speeds 1 : 2 : 4, {strategy}, beside the ideal");
        options.wants(&name).then(|| Row::new(name, ours, of(|times| times.ideal), "s", bar))
    });
    Ok(rows.collect())
}
