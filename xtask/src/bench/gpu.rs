//! What the runtime adds to a step on a GPU: one worker beside a plain loop on the same device, each
//! with 8 micro-batches a step.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::burn::{self, Rounds};
use super::{Bar, Better, Options, Row};
use crate::{peers, shell};

pub(super) const METHOD: &str = "One worker with 8 micro-batches a step, beside a plain loop on \
    the same device. For PyTorch, both have a fused optimizer, pinned batches, deterministic \
    kernels and one precision. The plain loop leaves its backward pass to autograd's thread, as torch does \
    by default. The fastest loop is compiled with CUDA graphs, and has no \
    determinism. gpt2 is GPT-2 124M in bf16 with clipping, at 64k tokens a step. The sides take 3 \
    turns, by SIGSTOP, and a round's figure is its median step. Burn's `gpt` has 12 sequences in \
    a micro-batch, as PyTorch's has. A row is left out if there is no NVIDIA GPU.";

const DRIVER: &str = "/dev/nvidiactl";
const ROUNDS: usize = 3;

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for backend in ["cuda", "wgpu"] {
        // Its build is long, and a machine with no GPU has no use for it.
        if options.wants(&format!("Burn on {backend}, gpt")) && Path::new(DRIVER).exists() {
            rows.extend(with_burn(backend)?);
        }
    }
    for (model, bar) in [("gpt2", 1.05), ("gpt", 1.10), ("mlp", 1.25)] {
        let name = format!("PyTorch on cuda, {model}");
        if options.wants(&name) {
            rows.extend(with_pytorch(&name, model, bar)?);
        }
    }
    Ok(rows)
}

fn with_burn(backend: &str) -> Result<Vec<Row>> {
    let Some((folder, gpu)) = burn::find(backend, |gpu| gpu["auto"] == true)? else {
        return Ok(Vec::new());
    };
    let rounds = Rounds::of(&folder, &format!("{backend} 8 12 ours host plain pytorch"))?;
    let name = format!("Burn on {backend}, gpt ({gpu})");
    let rival = rounds.times(format!("{name}, beside PyTorch"), "ours", &["pytorch"], Bar::None);
    Ok(vec![
        rounds.times(format!("{name}, beside a plain loop"), "ours", &["plain"], burn::BAR),
        rounds.exported(&name),
        rival.against_rival(Better::Lower),
    ])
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
