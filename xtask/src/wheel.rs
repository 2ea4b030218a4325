//! A wheel that installs with no Rust, on any Linux since glibc 2.17.

use std::path::{self, PathBuf};

use anyhow::Result;

use crate::{peers, shell};

/// Zig links against an old glibc on any host, and maturin refuses a binary that needs a newer one.
const TOOLS: [&str; 2] = ["maturin>=1.9,<2", "ziglang==0.15.*"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The folder for the wheel
    #[arg(long, value_name = "DIR", default_value = "dist")]
    out: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let tools = peers::environment("wheel-tools", &TOOLS)?;
    let mut maturin = shell::command(tools.join("maturin"));
    maturin.args(["build", "--release", "--strip", "--zig", "--compatibility", "manylinux2014"]);
    maturin.arg("--out").arg(path::absolute(&options.out)?);
    maturin.env("CARGO_ZIGBUILD_PYTHON_PATH", tools.join("python"));
    shell::run(maturin.current_dir(shell::root()))
}
