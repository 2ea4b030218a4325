//! The quick tests, and the whole gate.

use std::process::Command;
use std::thread;

use anyhow::{Context, Result};

use crate::shell::{self, BURN_PACKAGES};
use crate::{cuda, docs, lint, mutants, peers, python, servers};

#[derive(clap::Args)]
#[group(multiple = false)]
pub(crate) struct Options {
    /// Run the whole gate: lints, every test, planted bugs and the manual. A test whose tool is
    /// missing fails
    #[arg(long)]
    all: bool,
    /// Run what --all adds to the quick tests
    #[arg(long)]
    rest: bool,
    /// Run only the tests of Burn on wgpu. They need a Vulkan driver, and Mesa's software one will do
    #[arg(long)]
    gpu: bool,
    /// Only link Burn's CUDA backend, and check what it says when it finds no GPU
    #[arg(long)]
    cuda: bool,
    /// Run only the tests of the PyTorch bridge, on the oldest and the newest Python and torch
    #[arg(long)]
    pythons: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.cuda {
        return cuda::run();
    }
    if options.pythons {
        shell::run(without_burn("build").arg("--bins"))?;
        return python::test_the_extremes();
    }
    if options.gpu {
        // Unoptimised, which builds in a fraction of the time. The models are tiny.
        return shell::run(shell::cargo_for_burn("test", &["wgpu"]).args(["--tests", "gpu::"]));
    }
    // The first install of torch mostly waits for its download, so Rust is compiled meanwhile.
    thread::scope(|scope| {
        let installed = scope.spawn(python::install);
        shell::run(without_burn("build").args(["--bins", "--tests"]))?;
        installed.join().expect("it does not panic")
    })?;
    if !options.rest {
        shell::run(&mut without_burn("test"))?;
        python::test_quickly()?;
    }
    if options.all || options.rest { rest() } else { Ok(()) }
}

fn rest() -> Result<()> {
    lint::run()?;
    let mut ignored = without_burn("test");
    for server in servers::ALL {
        ignored.env(server.variable, server.program()?.with_context(|| server.how_to_get_it())?);
    }
    ignored.env("TEST_TORCHRUN", peers::bin()?.join("torchrun"));
    let tensorboard = peers::environment("tensorboard", &["tensorboard==2.*"])?;
    ignored.env("TEST_TENSORBOARD", tensorboard.join("python"));
    shell::run(ignored.args(["--tests", "--", "--ignored"]))?;
    mutants::run()?;
    shell::run(shell::cargo_for_burn("test", &[]).arg("--release"))?;
    python::test_the_rest()?;
    docs::run(&docs::Options::default())
}

/// Cargo's `subcommand` for all packages but those that need Burn.
pub(crate) fn without_burn(subcommand: &str) -> Command {
    let mut command = shell::cargo();
    command.args([subcommand, "--locked", "--workspace"]);
    command.args(BURN_PACKAGES.map(|package| format!("--exclude={package}")));
    command
}
