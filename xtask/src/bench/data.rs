//! Reading data: a host's share, the cost of size, and speed and mixing beside two other readers.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use anyhow::Result;

use super::{Bar, Better, Options, Row};
use crate::{peers, python, shell};

pub(super) const METHOD: &str = "A step has 4 micro-batches of 256 texts, and a model of two \
    parameters. **Fetched:** 4 ranks, each with its own cache, read 256 JSONL files of 8 MB over \
    HTTP by a saved registration; the figure is the largest host's. **First step:** from the \
    command's start, imports included, on 80 and on 8 Parquet files of 16 MB of text. **Memory:** \
    the peak PSS of one worker's run through an epoch of 2.6 GB and of 0.26 GB over HTTP. \
    **Speed:** 400,000 texts of 1 kB on the local disk, shuffled, with no loader processes, in turns \
    as in `train`. The peers run a plain loop with their default shuffles, and Streaming reads its \
    own uncompressed format, with no limit to `predownload`, which makes it faster. **Mixing:** the entropy of the sources in a step of 4 hosts, from each \
    library's order for 64 GiB of 4 KiB samples, sorted into 16 sources whose sizes fall as 1/n. \
    Ours is that of uncompressed files.";

/// Its own list has the clients of five clouds, and versions of numpy that torch has left behind.
const STREAMING: [&str; 7] = [
    "--no-deps",
    "mosaicml-streaming==0.13.0",
    "Brotli",
    "catalogue",
    "cramjam",
    "python-snappy",
    "zstd",
];

/// The script's name for each, the start of its rows' names, their unit and their bar.
const PARTS: [(&str, &str, &str, Bar); 5] = [
    ("locality", "fetched by a host in an epoch, beside a quarter", "MiB", Bar::AtMost(1.5)),
    ("starts", "first step, beside a tenth of the data: ", "s", Bar::AtMost(1.5)),
    ("memory", "memory, beside a tenth of the data", "MiB", Bar::AtMost(1.2)),
    ("speed", "speed: ", "samples/s", Bar::AtLeast(1.0)),
    ("mixing", "mixing: ", "bits", Bar::AtLeast(1.0)),
];

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (part, title, unit, bar) in PARTS.into_iter().filter(|part| options.wants(part.1)) {
        let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
        let mut folders = python::user_path()?;
        folders.push(python::packages(&peers::environment("streaming", &STREAMING)?)?.into());
        let mut script = Command::new(peers::bin()?.join("python"));
        script.arg(peers::script("data.py")).arg(flockstep).arg(part);
        script.env("PYTHONPATH", env::join_paths(folders)?).env("TMPDIR", shell::target_dir());
        let figures: BTreeMap<String, Vec<(f64, f64)>> =
            serde_json::from_str(&shell::output(&mut script)?)?;
        rows.extend(figures.into_iter().map(|(name, rounds)| {
            let is_ideal = name.ends_with("a full shuffle");
            let bar = if is_ideal { Bar::None } else { bar };
            let row = Row::of_rounds(format!("{title}{name}"), rounds, unit, bar);
            if matches!(bar, Bar::AtLeast(_)) { row.against_rival(Better::Higher) } else { row }
        }));
    }
    Ok(rows)
}
