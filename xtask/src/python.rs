//! Checks and tests of everything that is written in Python.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{conda, peers, shell};

/// The tools live apart, so that they never change what the peers' environment has resolved.
const TOOLS: [&str; 8] = [
    "ruff==0.14.*",
    "mypy==1.18.*",
    "pytest==9.*",
    "pytest-xdist==3.*",
    "safetensors",
    // Later ones need a newer protobuf than the peers' environment has, which comes first.
    "grpcio==1.76.*",
    "grpcio-health-checking==1.76.*",
    "grpcio-reflection==1.76.*",
];

/// Libraries whose models and trainers the tests use. Those that need torch find the peers' own.
const MODELS: [&str; 11] = [
    "transformers==5.27.*",
    "datasets",
    "mlflow-skinny==3.*",
    // As the peers' own, which comes first.
    "opentelemetry-api==1.39.*",
    "alembic",
    "cloudpickle",
    "lightning-utilities",
    "pillow",
    "psutil",
    "sqlalchemy",
    "typing-extensions",
];
const MODELS_ON_TORCH: [&str; 7] = [
    "timm==1.0.*",
    "peft==0.22.*",
    "accelerate==1.16.*",
    "torchvision==0.29.*",
    "schedulefree",
    "lightning==2.6.*",
    "torchmetrics==1.9.*",
];

/// Formatting, lints and types. Types are checked against the real torch.
pub(crate) fn lint() -> Result<()> {
    let (tools, torch) = (peers::environment("python-tools", &TOOLS)?, peers::bin()?);
    shell::run(at_root(&tools.join("ruff")).args(["format", "--check", "--no-cache"]))?;
    shell::run(at_root(&tools.join("ruff")).args(["check", "--no-cache"]))?;
    let mut mypy = at_root(&tools.join("mypy"));
    mypy.arg("--python-executable").arg(torch.join("python"));
    shell::run(mypy.arg("--cache-dir").arg(shell::target_dir().join("mypy")))
}

/// The quick tests: gradients against a plain loop, and real runs through faults.
const QUICK: [&str; 3] = ["test_gradients.py", "test_large_batch.py", "test_faults.py"];

/// Installs what the quick tests need.
pub(crate) fn install() -> Result<()> {
    peers::environment("python-tools", &TOOLS).and(peers::bin()).map(drop)
}

pub(crate) fn test_quickly() -> Result<()> {
    let files = QUICK.map(|name| format!("crates/flockstep-python/tests/{name}"));
    shell::run(pytest(&[])?.args(["-m", "not namespaces"]).args(files))
}

pub(crate) fn test_the_rest() -> Result<()> {
    let others = format!("namespaces or not ({})", QUICK.join(" or "));
    shell::run(pytest(&libraries()?)?.args(["-k", &others]))
}

/// The oldest Python and torch that Flockstep accepts, and the newest.
const EXTREMES: [(&str, &str); 2] = [("3.10", "torch==2.4.0"), ("3.15", "torch==2.16.0")];

/// The tests of the bridge, loaders among them, that need no library but torch.
const BRIDGE: [&str; 14] = [
    "audits",
    "batches",
    "data",
    "exchange",
    "faults",
    "fit",
    "gradients",
    "interrupts",
    "refusals",
    "reproducible",
    "sharing",
    "snapshots",
    "state",
    "training",
];

pub(crate) fn test_the_extremes() -> Result<()> {
    for (version, torch) in EXTREMES {
        let prefix = shell::target_dir().join(format!("python-{version}"));
        let python = prefix.join("bin/python");
        if !python.exists() {
            conda::install(&prefix, &[&format!("python={version}"), "pip"])?
                .context("install micromamba, mamba or conda")?;
        }
        let others = ["numpy", "msgpack", "cloudpickle", "safetensors", "pytest", "pytest-xdist"];
        shell::run(at_root(&python).args(["-m", "pip", "install", "--quiet", torch]).args(others))?;
        let files = BRIDGE.map(|name| format!("crates/flockstep-python/tests/test_{name}.py"));
        let mut pytest = pytest_of(&python, ["-m", "pytest"]);
        shell::run(pytest.args(files).args(["-k", "not mlflow", "-m", "not namespaces"]))?;
    }
    Ok(())
}

/// The environments of the libraries that users train with.
fn libraries() -> Result<[PathBuf; 2]> {
    let on_torch = [&["--no-deps"], &MODELS_ON_TORCH[..]].concat();
    Ok([peers::environment("models", &MODELS)?, peers::environment("torch-models", &on_torch)?])
}

/// The folders from which a user's script imports: Flockstep, then torch, then the libraries.
pub(crate) fn user_path() -> Result<Vec<PathBuf>> {
    let mut folders = vec![shell::root().join("crates/flockstep-python/python")];
    for bin in [peers::bin()?].into_iter().chain(libraries()?) {
        folders.push(packages(&bin)?.into());
    }
    Ok(folders)
}

/// pytest on the built `flockstep` binary, with the packages of these further `environments`.
pub(crate) fn pytest(environments: &[PathBuf]) -> Result<Command> {
    let tools = peers::environment("python-tools", &TOOLS)?;
    let folders = [&tools].into_iter().chain(environments).map(|bin| packages(bin));
    let folders = folders.collect::<Result<Vec<_>>>()?;
    // These packages come last, so that torch finds its own dependencies.
    let script =
        format!("import sys; sys.path += {folders:?}; import pytest; sys.exit(pytest.main())");
    Ok(pytest_of(&peers::bin()?.join("python"), ["-c", &script]))
}

/// The pytest that `python` runs when it is given `start`.
fn pytest_of(python: &Path, start: [&str; 2]) -> Command {
    let mut pytest = at_root(python);
    // A launch spends most of its time importing torch on one core, so two files run at once.
    pytest.args(start).args(["-n2", "--dist=loadfile", "-rfEs"]);
    pytest.env("TEST_FLOCKSTEP", shell::target_dir().join("debug/flockstep"));
    pytest
}

/// The folder of packages of the environment that has `bin`.
pub(crate) fn packages(bin: &Path) -> Result<String> {
    let find = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";
    shell::output(Command::new(bin.join("python")).args(["-c", find]))
}

fn at_root(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(shell::root());
    command
}
