//! Benchmarks. Each figure stands beside a peer's, measured in the same run.

mod burn;
mod checkpoint;
mod comm;
mod gpu;
mod jobs;
mod observe;
mod optimizer;
mod recovery;
mod row;
mod scale;
mod train;
mod wan;

use std::path::PathBuf;

use anyhow::Result;
use row::{Bar, Row};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The case to run [default: all]
    case: Option<Case>,
    /// Measure only the parts of a case whose names contain this, such as "mlp" or "98 MiB"
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Print one JSON object for each row
    #[arg(long)]
    json: bool,
    /// The text that wan trains on [default: gpt's own download]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// The backend on which gpu runs Burn
    #[arg(long, value_parser = ["wgpu", "cuda"], default_value = "wgpu")]
    backend: String,
    /// Build gpu's Burn programs as `test --gpu` does, and run them once: a trial, with no bar
    #[arg(long)]
    unoptimised: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Case {
    /// A step of gpt beside a plain Burn loop
    Burn,
    /// Kills and stragglers beside torchrun and torchft
    Recovery,
    /// The scheduler's time for a step, with up to 1,024 simulated workers
    Scale,
    /// All-reduce beside Gloo and Open MPI
    Comm,
    /// A PyTorch step, its memory and a straggler beside torchrun DDP
    Train,
    /// DiLoCo on links of 20 Mbit/s, beside sync and beside unlimited links
    Wan,
    /// A checkpoint's stall and its time until durable, beside async_save
    Checkpoint,
    /// The fused AdamW and SGD beside Burn's own and PyTorch's
    Optimizer,
    /// A step on a GPU beside a plain Burn loop and a plain PyTorch loop
    Gpu,
    /// A job on devices of speeds 1 : 2 : 4, beside the ideal time
    Jobs,
    /// digits with its metrics and dashboard, beside the same run with neither
    Observe,
}

impl Options {
    /// Whether the row called `name` is to be measured.
    fn wants(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|text| name.contains(text))
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let all = <Case as clap::ValueEnum>::value_variants();
    for case in options.case.as_ref().map_or(all, std::slice::from_ref) {
        let rows = match case {
            Case::Burn => burn::run(options),
            Case::Recovery => recovery::run(options),
            Case::Scale => scale::run(options),
            Case::Comm => comm::run(options),
            Case::Train => train::run(options),
            Case::Optimizer => optimizer::run(options),
            Case::Gpu => gpu::run(options),
            Case::Wan => wan::run(options),
            Case::Checkpoint => checkpoint::run(options),
            Case::Observe => observe::run(options),
            Case::Jobs => jobs::run(options),
        }?;
        row::print(&rows, options.json)?;
    }
    Ok(())
}

/// The median of `values`, or NaN if there are none.
fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => f64::NAN,
        len => f64::midpoint(values[(len - 1) / 2], values[len / 2]),
    }
}
