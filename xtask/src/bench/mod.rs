//! Benchmarks. Each figure stands beside a peer's, measured in the same run.

mod adapters;
mod alone;
mod burn;
mod checkpoint;
mod comm;
mod data;
mod exchange;
mod gpu;
mod jobs;
mod observe;
mod optimizer;
mod overlap;
mod page;
mod recovery;
mod row;
mod scale;
mod shard;
mod train;
mod wan;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use row::{Bar, Better, Row};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The case to run [default: all, whose figures go to docs/reference/benchmarks.md]
    case: Option<Case>,
    /// Put one case's figures in docs/reference/benchmarks.md
    #[arg(long)]
    write: bool,
    /// Measure only the parts of a case whose names contain this, such as "mlp" or "98 MiB"
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Print one JSON object for each row
    #[arg(long)]
    json: bool,
    /// A copy of tiny Shakespeare, for wan [default: gpt's own download]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// A PyTorch step, its memory and a straggler beside torchrun DDP
    Train,
    /// Scripts for the trainers of Hugging Face and Lightning, beside those under torchrun
    Adapters,
    /// A host's share of the data, the cost of size, and speed beside datasets and Streaming
    Data,
    /// The gradient bytes that a lone worker exports, and its waits for the device
    Alone,
    /// The share of a transfer that the backward pass hides, and the bytes sent, beside a ring
    Overlap,
    /// The exchange from device to device, over Gloo: a step beside DDP, and the cost of a kill
    Exchange,
    /// Memory and a step with the optimizer shared out, beside ZeRO and FSDP2
    Shard,
    /// Kills and stragglers beside torchrun and torchft
    Recovery,
    /// A checkpoint's stall and its time until durable, beside async_save
    Checkpoint,
    /// A step on a GPU beside a plain Burn loop and a plain PyTorch loop
    Gpu,
    /// A step of gpt beside a plain Burn loop
    Burn,
    /// The fused AdamW and SGD beside Burn's own and PyTorch's
    Optimizer,
    /// DiLoCo on links of 20 Mbit/s, beside sync and beside unlimited links
    Wan,
    /// A job on devices of speeds 1 : 2 : 4, beside the ideal time
    Jobs,
    /// digits with its metrics and dashboard, beside the same run with neither
    Observe,
    /// The scheduler's time for a step, with up to 1,024 simulated workers
    Scale,
    /// All-reduce beside Gloo and Open MPI
    Comm,
}

impl Case {
    fn name(&self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// The case's figures, and how they were measured.
    fn run(self, options: &Options) -> Result<(Vec<Row>, &'static str)> {
        Ok(match self {
            Self::Train => (train::run(options)?, train::METHOD),
            Self::Adapters => (adapters::run(options)?, adapters::METHOD),
            Self::Data => (data::run(options)?, data::METHOD),
            Self::Alone => (alone::run()?, alone::METHOD),
            Self::Overlap => (overlap::run(options)?, overlap::METHOD),
            Self::Exchange => (exchange::run(options)?, exchange::METHOD),
            Self::Shard => (shard::run()?, shard::METHOD),
            Self::Recovery => (recovery::run(options)?, recovery::METHOD),
            Self::Checkpoint => (checkpoint::run(options)?, checkpoint::METHOD),
            Self::Gpu => (gpu::run(options)?, gpu::METHOD),
            Self::Burn => (burn::run(options)?, burn::METHOD),
            Self::Optimizer => (optimizer::run(options)?, optimizer::METHOD),
            Self::Wan => (wan::run(options)?, wan::METHOD),
            Self::Jobs => (jobs::run(options)?, jobs::METHOD),
            Self::Observe => (observe::run(options)?, observe::METHOD),
            Self::Scale => (scale::run(options)?, scale::METHOD),
            Self::Comm => (comm::run(options)?, comm::METHOD),
        })
    }
}

impl Options {
    /// Whether the row called `name` is to be measured.
    fn wants(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|text| name.contains(text))
    }
}

/// A case that fails does not cost the figures of the others.
pub(crate) fn run(options: &Options) -> Result<()> {
    let all = Case::value_variants();
    let order = Vec::from_iter(all.iter().map(Case::name));
    let everything = options.case.is_none() && options.only.is_none();
    let write = everything || options.write;
    if write {
        page::check()?;
    }
    let mut failed = Vec::new();
    for case in options.case.as_ref().map_or(all, std::slice::from_ref) {
        let (rows, method) = match case.run(options) {
            Ok((rows, _)) if rows.is_empty() => continue,
            Ok(measured) => measured,
            Err(error) => {
                eprintln!("{} failed: {error:#}", case.name());
                failed.push(case.name());
                continue;
            }
        };
        if options.json { row::print_json(&rows) } else { row::print_table(&rows) }?;
        if write {
            // A GPU's rows come from several machines.
            let by_row = options.only.is_some() || matches!(case, Case::Gpu);
            page::write(&case.name(), &order, method, &rows, by_row)?;
            eprintln!("{} has the figures of {}", page::PATH, case.name());
        }
    }
    ensure!(failed.is_empty(), "these cases failed: {}", failed.join(", "));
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
