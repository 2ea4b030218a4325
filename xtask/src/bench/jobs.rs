//! A job on devices of speeds 1 : 2 : 4, beside the time that their summed speeds allow.
//!
//! The program is the `items` binary of `integration-tests`. Compute is simulated by waiting.

use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Options, Row};
use crate::shell;

pub(super) const METHOD: &str = "3,500 items in batches of 10, on three worker processes that \
    wait 4, 2 and 1 ms for each item. The ideal is the time that their summed speed allows. Each \
    round is a new cluster.";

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
    let of = |time: fn(&Times) -> f64| rounds.iter().map(move |times| (time(times), times.ideal));
    let rows = [
        ("adaptive with no history", of(|times| times.cold), Bar::AtMost(1.15)),
        ("adaptive with history", of(|times| times.warm), Bar::AtMost(1.15)),
        ("equal", of(|times| times.equal), Bar::None),
    ];
    let rows = rows.into_iter().filter_map(|(strategy, rounds, bar)| {
        let name = format!("job on speeds 1 : 2 : 4, {strategy}, beside the ideal");
        options.wants(&name).then(|| Row::of_rounds(name, rounds, "s", bar))
    });
    Ok(rows.collect())
}
