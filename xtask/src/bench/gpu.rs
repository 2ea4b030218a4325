//! What the runtime adds to a step on a GPU: one worker beside a plain loop on the same device, each
//! with 8 micro-batches a step.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::burn::{self, Contest};
use super::{Bar, Options, Row, median};
use crate::{peers, shell};

pub(super) const METHOD: &str = "One worker with 8 micro-batches a step, beside a plain loop on \
    the same device. PyTorch has `--deterministic off`, as the plain loop has, and a round's \
    figure is its median step. Burn is timed as in `burn`, on `--backend wgpu` or `cuda`. A row \
    is left out if its device is not there.";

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
    // A GPU that is emulated on the CPU says nothing of the bar, and gets only a trial.
    let real = gpu["auto"] == true && !unoptimised;
    if !real && !unoptimised {
        eprintln!("SKIPPED: Burn on {backend}: {} is emulated; try --unoptimised", gpu["name"]);
        return Ok(None);
    }
    let (rounds, size, bar) = if real { (ROUNDS, 12, BAR) } else { (1, 1, Bar::None) };
    let gpu = gpu["name"].as_str().unwrap_or_default();
    let name = format!("Burn on {backend}, gpt ({gpu}), beside a plain loop");
    Contest { device: backend, binaries, rounds }.row(&name, [MICRO_BATCHES, size], bar).map(Some)
}

fn with_pytorch(name: String, model: &str) -> Result<Option<Row>> {
    let describe = "import torch\nif torch.cuda.device_count(): \
                    print(f'{torch.cuda.get_device_name(0)}, torch {torch.__version__}', end='')";
    let gpu = shell::output(Command::new(peers::bin()?.join("python")).args(["-c", describe]))?;
    if gpu.is_empty() {
        eprintln!("SKIPPED: {name}: torch finds no CUDA device");
        return Ok(None);
    }
    let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
    let arguments = format!("{model} cuda {MICRO_BATCHES}");
    let ms = |side: &OsStr| -> Result<f64> {
        Ok(1e3 * median(peers::measure::<Vec<f64>>("gpu.py", side, &arguments)?))
    };
    let rounds = (0..ROUNDS).map(|_| Ok((ms(flockstep.as_ref())?, ms("plain".as_ref())?)));
    let name = format!("{name} ({gpu}), beside a plain loop");
    Ok(Some(Row::of_rounds(name, rounds.collect::<Result<Vec<_>>>()?, "ms", BAR)))
}
