//! Checks and tests of everything that is written in Python.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{peers, shell};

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

/// Libraries whose models the tests train. Those that need torch find the peers' own.
const MODELS: [&str; 4] = ["transformers==5.27.*", "pillow", "psutil", "typing-extensions"];
const MODELS_ON_TORCH: [&str; 5] =
    ["timm==1.0.*", "peft==0.22.*", "accelerate==1.16.*", "torchvision==0.29.*", "schedulefree"];

/// Formatting, lints and types. Types are checked against the real torch.
pub(crate) fn lint() -> Result<()> {
    let (tools, torch) = (peers::environment("python-tools", &TOOLS)?, peers::bin()?);
    shell::run(at_root(&tools.join("ruff")).args(["format", "--check", "--no-cache"]))?;
    shell::run(at_root(&tools.join("ruff")).args(["check", "--no-cache"]))?;
    let mut mypy = at_root(&tools.join("mypy"));
    mypy.arg("--python-executable").arg(torch.join("python"));
    shell::run(mypy.arg("--cache-dir").arg(shell::target_dir().join("mypy")))
}

/// The package's tests, which run the `flockstep` binary.
pub(crate) fn test() -> Result<()> {
    shell::run(shell::cargo().args(["build", "--locked", "-p", "flockstep"]))?;
    let flockstep = shell::target_dir().join("debug/flockstep");
    let (tools, torch) = (peers::environment("python-tools", &TOOLS)?, peers::bin()?);
    let on_torch = [&["--no-deps"], &MODELS_ON_TORCH[..]].concat();
    let models =
        [peers::environment("models", &MODELS)?, peers::environment("torch-models", &on_torch)?];
    let packages = [packages(&tools)?, packages(&models[0])?, packages(&models[1])?];
    // The tools' packages come last, so that torch finds its own dependencies.
    // A launch spends most of its time importing torch on one core, so two files run at once.
    let pytest = "import sys; sys.path += sys.argv[1:]; import pytest; \
                  sys.exit(pytest.main(['-n2', '--dist=loadfile']))";
    let mut python = at_root(&torch.join("python"));
    shell::run(python.args(["-c", pytest]).args(packages).env("TEST_FLOCKSTEP", flockstep))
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
