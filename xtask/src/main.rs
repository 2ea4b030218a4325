//! The project's chores: `cargo xtask --help`.

mod bench;
mod chaos;
mod conda;
mod cuda;
mod docs;
mod gather;
mod install;
mod lint;
mod markdown;
mod mutants;
mod peers;
mod python;
mod servers;
mod shell;
mod test;
mod wheel;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Flockstep's chores")]
enum Task {
    /// Run the quick tests, or with --all the whole gate
    Test(test::Options),
    /// Run the manual's commands and code, and check its flags and links
    Docs(docs::Options),
    /// Check formatting, lints, types and docs, with warnings denied
    Lint,
    /// Install the committed HEAD as the README says, in an empty folder, and package the crates
    CheckInstall(install::Options),
    /// Build a manylinux wheel, which installs with no Rust
    Wheel(wheel::Options),
    /// Measure Flockstep beside its peers
    Bench(bench::Options),
    /// Build all that `gpu_checks.py` runs into one folder, for a machine with a GPU and no Rust
    Gather,
    /// Run the real state machines through seeded faults
    #[command(disable_help_flag = true)]
    Sim(Forwarded),
    /// Plant bugs in the state machines, and require the simulator to catch each
    Mutants,
    /// Kill, freeze and add real processes during one run, and compare its digest. `chaos gloo` does
    /// that to PyTorch workers in the middle of their collectives
    #[command(disable_help_flag = true)]
    Chaos(Forwarded),
}

/// Arguments for the program that does the work.
#[derive(clap::Args)]
struct Forwarded {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Docs(options) => docs::run(&options),
        Task::Lint => lint::run(),
        Task::CheckInstall(options) => install::run(&options),
        Task::Wheel(options) => wheel::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Sim(Forwarded { arguments }) => shell::run(
            shell::cargo().args(["run", "--release", "-p", "flockstep-sim", "--"]).args(arguments),
        ),
        Task::Gather => gather::run(),
        Task::Mutants => mutants::run(),
        Task::Chaos(Forwarded { arguments }) => chaos::run(&arguments),
    }
}
