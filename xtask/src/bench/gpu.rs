//! What the runtime adds to a step on a GPU: one worker beside a plain loop on the same device, each
//! with 8 micro-batches a step.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::burn::{self, Contest};
use super::{Bar, Better, Options, Row};
use crate::{peers, shell};

pub(super) const METHOD: &str = "One worker with 8 micro-batches a step, beside a plain loop on \
    the same device. For PyTorch, both have a fused optimizer, pinned batches, deterministic \
    kernels and one precision. The fastest loop is compiled with CUDA graphs, and has no \
    determinism. gpt2 is GPT-2 124M in bf16 with clipping, at 64k tokens a step. The sides take 3 \
    turns, by SIGSTOP, and a round's figure is its median step. Burn is timed as in `burn`, on \
    `--backend wgpu` or `cuda`. A row is left out if its device is not there.";

const MICRO_BATCHES: usize = 8;
const ROUNDS: usize = 3;
const BAR: Bar = Bar::AtMost(1.10);

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    if options.wants(&format!("Burn on {}", options.backend)) {
        rows.extend(with_burn(options)?);
    }
    for (model, bar) in [("gpt2", 1.05), ("gpt", 1.10), ("mlp", 1.25)] {
        let name = format!("PyTorch on cuda, {model}");
        if options.wants(&name) {
            rows.extend(with_pytorch(&name, model, bar)?);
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

fn with_pytorch(name: &str, model: &str, bar: f64) -> Result<Vec<Row>> {
    let describe = "import torch\nif torch.cuda.device_count(): \
                    print(f'{torch.cuda.get_device_name(0)}, torch {torch.__version__}', end='')";
    let gpu = shell::output(Command::new(peers::bin()?.join("python")).args(["-c", describe]))?;
    if gpu.is_empty() {
        eprintln!("SKIPPED: {name}: torch finds no CUDA device");
        return Ok(Vec::new());
    }
    let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
    let round = |_| peers::measure("gpu.py", flockstep.as_ref(), &format!("{model} cuda"));
    let rounds: Vec<BTreeMap<String, f64>> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
    let contests = [
        ("beside a plain loop", "ours", "plain", Bar::AtMost(bar)),
        ("through the host, beside a plain loop", "host", "plain", Bar::AtMost(1.15)),
        ("beside the fastest loop", "ours", "fastest", Bar::None),
        ("compiled, beside the fastest loop", "compiled", "fastest", Bar::None),
    ];
    let rows = contests.into_iter().filter(|it| rounds[0].contains_key(it.1));
    let rows = rows.map(|(what, ours, peer, bar)| {
        let steps = rounds.iter().map(|round| (1e3 * round[ours], 1e3 * round[peer]));
        Row::of_rounds(format!("{name} ({gpu}), {what}"), steps, "ms", bar)
    });
    Ok(rows.map(|row| row.against_rival(Better::Lower)).collect())
}
