//! What the runtime adds to a step on a GPU: one worker beside a plain loop on the same device, each
//! with 8 micro-batches a step.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::burn::{self, Contest};
use super::{Bar, Options, Row, median};
use crate::{peers, shell};

const MICRO_BATCHES: usize = 8;
const ROUNDS: usize = 3;
const BAR: Bar = Bar::AtMost(1.10);

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    if options.wants(&format!("Burn on {}", options.backend)) {
        rows.extend(with_burn(options)?);
    }
    for model in ["gpt", "mlp"] {
        let name = format!("PyTorch on cuda, {model}");
        if options.wants(&name) {
            rows.extend(with_pytorch(name, model)?);
        }
    }
    Ok(rows)
}

fn with_burn(Options { backend, unoptimised, .. }: &Options) -> Result<Option<Row>> {
    let binaries = burn::build(&[backend], !unoptimised)?;
    let listing = shell::output(Command::new(binaries.join("gpt")).args(["devices", "--json"]))?;
    let listing: Value = serde_json::from_str(&listing)?;
    let mut devices = listing["devices"].as_array().into_iter().flatten();
    let Some(gpu) = devices.find(|found| found["device"] == format!("{backend}:0")) else {
        eprintln!("SKIPPED: Burn on {backend}: {}", listing["notes"]);
        return Ok(None);
    };
    // A GPU that is emulated on the CPU says nothing of the bar, and gets less work.
    let real = gpu["auto"] == true && !unoptimised;
    let (rounds, size, bar) = if real { (ROUNDS, 12, BAR) } else { (1, 1, Bar::None) };
    let (ours, plain) =
        Contest { device: backend, binaries, rounds }.step_ms([MICRO_BATCHES, size])?;
    let name = format!("Burn on {backend}, gpt, {}", gpu["name"].as_str().unwrap_or_default());
    Ok(Some(Row::new(name, ours, plain, "ms", bar)))
}

fn with_pytorch(name: String, model: &str) -> Result<Option<Row>> {
    let count = "import torch; print(torch.cuda.device_count())";
    if shell::output(Command::new(peers::bin()?.join("python")).args(["-c", count]))?.trim() == "0"
    {
        eprintln!("SKIPPED: {name}: torch finds no CUDA device");
        return Ok(None);
    }
    let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
    let arguments = format!("{model} cuda {MICRO_BATCHES}");
    let run = |side: &OsStr| peers::measure::<Vec<f64>>("gpu.py", side, &arguments);
    let (mut ours, mut plain) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.extend(run(flockstep.as_ref())?);
        plain.extend(run("plain".as_ref())?);
    }
    Ok(Some(Row::new(name, 1e3 * median(ours), 1e3 * median(plain), "ms", BAR)))
}
