//! Python environments under the target directory.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use crate::shell;

/// torchft 0.2.0 does not import with OpenTelemetry packages newer than 1.39.
const PEERS: [&str; 7] = [
    "torch==2.16.0",
    "numpy",
    "msgpack",
    "torchft==0.2.0",
    "opentelemetry-api==1.39.*",
    "opentelemetry-sdk==1.39.*",
    "opentelemetry-exporter-otlp-proto-http==1.39.*",
];

/// The `bin` folder of an environment with PyTorch and torchft: `python`, `torchrun` and the rest.
pub(crate) fn bin() -> Result<PathBuf> {
    environment("peers", &PEERS)
}

/// The path of a peer's program in `xtask/peers`.
pub(crate) fn script(name: &str) -> PathBuf {
    shell::root().join("xtask/peers").join(name)
}

/// Runs one side of a benchmark through the script `name`, and reads the JSON that it prints.
pub(crate) fn measure<T: DeserializeOwned>(name: &str, side: &OsStr, rest: &str) -> Result<T> {
    let mut python = Command::new(bin()?.join("python"));
    python.arg(script(name)).arg(side).args(rest.split_whitespace());
    // The system's folder may be in memory, where an fsync costs nothing.
    python.env("TMPDIR", shell::target_dir());
    Ok(serde_json::from_str(&shell::output(&mut python)?)?)
}

/// The `bin` folder of the virtual environment `name`, made to hold `requirements` if need be.
pub(crate) fn environment(name: &str, requirements: &[&str]) -> Result<PathBuf> {
    let folder = shell::target_dir().join(name);
    let (bin, record, wanted) =
        (folder.join("bin"), folder.join("requirements.txt"), requirements.join("\n"));
    if fs::read_to_string(&record).ok().as_ref() != Some(&wanted) || !bin.join("python").exists() {
        eprintln!("Installing {} in {}", requirements.join(" "), folder.display());
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(&folder))
            .context("Python 3 with venv is needed")?;
        shell::run(
            Command::new(bin.join("python"))
                .args(["-m", "pip", "install", "--quiet", "--compile"])
                .args(requirements),
        )?;
        fs::write(record, wanted)?;
    }
    Ok(bin)
}
