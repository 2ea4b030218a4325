//! The examples for Hugging Face's trainer and for Lightning's, beside the originals under torchrun.

use std::env;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Better, Options, Row};
use crate::{peers, python, shell};

pub(super) const METHOD: &str = "Each example on two workers, beside the same script with the \
    original trainer under `torchrun` on Gloo, with the settings of `train` and 10 of its turns. \
    Neither draws a progress bar, and DDP does not look for unused parameters. The texts have 16 to \
    48 words. Lightning's script validates and saves after each epoch of 64 steps, and that is \
    counted. The start-up is not.";

const ROUNDS: usize = 3;
const EXAMPLES: [&str; 3] = ["trainer_classifier", "trainer_lora", "lightning_shapes"];

/// In steps a second.
#[derive(Deserialize)]
struct Speeds {
    ours: f64,
    original: f64,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for example in EXAMPLES.into_iter().filter(|example| options.wants(example)) {
        let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
        let folders = python::user_path()?;
        let round = |_| {
            let mut script = Command::new(peers::bin()?.join("python"));
            script.arg(peers::script("adapters.py")).arg(&flockstep).arg(example);
            script.env("PYTHONPATH", env::join_paths(&folders)?);
            let Speeds { ours, original } = serde_json::from_str(&shell::output(&mut script)?)?;
            Ok((ours, original))
        };
        let rounds = (0..ROUNDS).map(round).collect::<Result<_>>()?;
        let name = format!("`{example}.py`: beside its own trainer");
        let row = Row::of_middle_round(name, rounds, "steps/s", Bar::AtLeast(1.0));
        rows.push(row.against_rival(Better::Higher));
    }
    Ok(rows)
}
